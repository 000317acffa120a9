"""Random LoRA adapters, made and run by PEFT."""

import json
import re
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file

from splitserve import to_tensor
from splitserve.v1 import LoraConfig

MODULES = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}


def make_adapter(model, folder, seed=0, spread=0.1, **settings):
    """Leaves `model` as it was."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.unload()
    return str(folder)


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(model, folder).eval()


def inline(folder, task_id):
    """A Llama's adapter with plain scaling, as a request brings it."""
    tensors, rows, config = load_file(f"{folder}/adapter_model.safetensors"), [], []
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    for name, down in tensors.items():
        if parts := re.search(r"layers\.(\d+)\.\w+\.(\w+)\.lora_A", name):
            up = tensors[name.replace("lora_A", "lora_B")] * (settings["lora_alpha"] / len(down))
            rows.append(torch.cat([down.flatten(), up.flatten()]))
            config.append([MODULES[parts[2]], int(parts[1]), len(down)])
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return LoraConfig(task_id=task_id, weights=to_tensor(weights), config=to_tensor(config, "int32"))
