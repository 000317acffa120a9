"""Reads the config.json of a drafting head: EAGLE-3 as its authors, SpecForge or Speculators save it, or ReDrafter."""

from collections.abc import Container
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from common.errors import StartupError
from common.models.card import Architecture, Head
from common.models.families import LLAMAS, architecture_of, check_family, require
from common.models.parameters import EAGLE_EMBEDDING, EAGLE_OFFSETS

_REDRAFTER = "recurrent_drafting_drafter"
_TAPS = "eagle_aux_hidden_state_layer_ids"


def is_head(settings: dict[str, Any]) -> bool:
    is_named = any("Eagle3" in name for name in settings.get("architectures") or [])
    return is_named or "draft_vocab_size" in settings or settings.get("model_type") == _REDRAFTER


def read(settings: dict[str, Any]) -> tuple[Any, Architecture, Head]:
    """The first is a transformers config."""
    return _redrafter(settings) if settings.get("model_type") == _REDRAFTER else _eagle(settings)


def _eagle(settings: dict[str, Any]) -> tuple[Any, Architecture, Head]:
    layer = settings.get("transformer_layer_config", settings) | {"architectures": None, "tie_word_embeddings": False}
    check_family(layer)
    require("model_type", layer["model_type"], *LLAMAS)
    nested = settings.get("eagle_config") or {}
    require("num_hidden_layers", layer.get("num_hidden_layers"), 1)
    require("eagle_config.use_aux_hidden_state", nested.get("use_aux_hidden_state", True), True)
    for variant in "norm_output", "norm_before_fc":
        require(variant, settings.get(variant) or False, False)
    # SpecForge names the layers whose outputs are read, and Speculators those whose inputs are.
    taps = [index + 1 for index in nested.get(_TAPS) or []] or settings.get(_TAPS) or []
    require(f"the length of {_TAPS}", len(taps) or 3, 3)
    model = architecture_of(config := transformers.AutoConfig.for_model(**layer))
    vocab_size = settings.get("draft_vocab_size") or model.vocab_size
    if not 0 < vocab_size <= model.vocab_size:
        raise StartupError(f"config.json: draft_vocab_size is {vocab_size}; it must be 1 to {model.vocab_size}")
    is_normed = bool(settings.get("norm_before_residual"))
    return config, model, Head("eagle3", vocab_size, sorted(taps), layer_name="midlayer", normed_residual=is_normed)


def _redrafter(settings: dict[str, Any]) -> tuple[Any, Architecture, Head]:
    require("rnn", settings.get("rnn", False), True)
    names = "vocab_size", "hidden_size", "exit_dim", "num_draft_layers"
    for name in names:
        if not isinstance(settings.get(name), int) or settings[name] < 1:
            raise StartupError(f"config.json: {name} is {settings.get(name)!r}; it must be a number above 0")
    vocab_size, hidden, exit_size, blocks = (settings[name] for name in names)
    shape = {"vocab_size": vocab_size, "hidden_size": hidden, "intermediate_size": exit_size, "head_dim": 2}
    config = transformers.AutoConfig.for_model("llama", **shape, num_hidden_layers=0, num_attention_heads=1)
    return config, architecture_of(config), Head("redrafter", vocab_size, blocks=blocks)


def as_stored(head: Head, tensors: Container[str]) -> Head:
    name = "layers.0" if "layers.0.hidden_norm.weight" in tensors else head.layer_name
    return replace(head, has_embedding=EAGLE_EMBEDDING in tensors, layer_name=name)


def check_offsets(offsets: torch.Tensor | None, head: Head, model: Architecture) -> None:
    if offsets is None and head.vocab_size == model.vocab_size:
        return
    if offsets is None or offsets.shape != (head.vocab_size,) or offsets.is_floating_point():
        raise StartupError(f"draft_vocab_size needs a tensor {EAGLE_OFFSETS} of {head.vocab_size} integers")
    tokens = offsets + torch.arange(head.vocab_size)
    if tokens.min() < 0 or tokens.max() >= model.vocab_size or len(tokens.unique()) < len(tokens):
        raise StartupError(f"{EAGLE_OFFSETS} leads outside the vocabulary of {model.vocab_size}, or twice to one token")
