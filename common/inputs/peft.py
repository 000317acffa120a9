"""Reads a LoRA adapter from a folder as PEFT saves it."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from common.errors import StartupError
from common.inputs.adapter import Targets, Update
from common.inputs.floats import SAFETENSORS_DTYPES, widened
from common.models.names import usual_name

_TENSOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# Other initialisations, such as PiSSA's, change the model's own weights.
_CHOICES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
_SCALING = {"lora_alpha", "alpha_pattern", "use_rslora"}
# These show in the tensors, or matter only in training. Any further setting that is on is refused, new ones included.
_WITHOUT_EFFECT = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}


def read_peft(folder: Path, targets: Targets) -> list[Update]:
    try:
        settings = _checked_settings(json.loads((folder / "adapter_config.json").read_bytes()))
        modules = _modules((folder / "adapter_model.safetensors").read_bytes())
        return [_update(module, sides, settings, targets) for module, sides in modules.items()]
    except (OSError, ValueError, TypeError, AttributeError, re.error, safetensors.SafetensorError) as error:
        raise StartupError(f"cannot read adapter_config.json and adapter_model.safetensors: {error}") from error


def _checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    for name, value in settings.items():
        is_harmless = not value or name in _SCALING | _WITHOUT_EFFECT
        is_implemented = value in _CHOICES[name] if name in _CHOICES else is_harmless
        if not is_implemented:
            raise StartupError(f"adapter_config.json: {name} = {value!r} is not implemented")
    return settings


def _modules(file: bytes) -> dict[str, dict[str, NDArray[np.float32]]]:
    """Without those of a vision tower, which runs on the client."""
    modules: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name, tensor in sorted(safetensors.deserialize(file)):
        if not (parts := _TENSOR.fullmatch(name)) or tensor["dtype"] not in SAFETENSORS_DTYPES:
            raise StartupError(f"the tensor {name}, in {tensor['dtype']}, is not implemented")
        if usual_name(parts["module"]):
            values = widened(tensor["data"], SAFETENSORS_DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            modules.setdefault(parts["module"], {})[parts["side"]] = values
    if not modules:
        raise StartupError("it changes none of the model's layers")
    return modules


def _update(module: str, sides: dict[str, NDArray[np.float32]], settings: dict[str, Any], targets: Targets) -> Update:
    if not (target := targets.by_module.get(usual_name(module) or "")):
        raise StartupError(f"it changes {module}, which is no linear layer within the model's layers")
    shapes = [sides[side].shape if side in sides else () for side in "AB"]
    rank, outputs = shapes[0][0] if shapes[0] else 0, target.stop - target.start
    if not rank or shapes != [(rank, target.inputs), (outputs, rank)]:
        raise StartupError(
            f"its tensors for {module} have the shapes {shapes}; "
            f"the model has {target.inputs} inputs and {outputs} outputs there"
        )
    down, up = sides["A"], sides["B"] * np.float32(_scale(module, rank, settings))
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise StartupError(f"its tensors for {module} hold NaN or infinity")
    return Update(target, rank, down.tobytes(), up.tobytes())


def _scale(module: str, rank: int, settings: dict[str, Any]) -> float:
    patterns = settings.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha: float = next(matching, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
