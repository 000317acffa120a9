"""What the GPU figures are compared with: the card's own limits, and transformers.

Each function runs in a process of its own, which imports torch.
"""

import functools
import time
from collections.abc import Callable

from benchmarks.workloads import Machine


def _measure_best_seconds(work: Callable[[], object], repeat_count: int) -> float:
    import torch

    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_card() -> Machine:
    import torch

    size = 8192
    source, target = torch.randn(2, 32 * size, size, dtype=torch.bfloat16, device="cuda")
    copy_seconds = _measure_best_seconds(lambda: target.copy_(source), 10)
    matmul_seconds = _measure_best_seconds(lambda: [source[:size] @ target[:size] for _ in range(10)], 5) / 10
    return Machine(torch.cuda.get_device_name(), 2 * source.nbytes / copy_seconds, 2 * size**3 / matmul_seconds)


def _load_generate(model_directory: str, device: str, input_tokens: int) -> Callable[..., object]:
    import torch
    import transformers

    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(model_directory)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, input_tokens), device=device)
    return functools.partial(
        model.generate, prompt, do_sample=True, top_k=50, eos_token_id=None, cache_implementation="static"
    )


def measure_transformers(model_directory: str, device: str, input_tokens: int, output_tokens: int) -> float:
    """Returns one stream's decode tokens per second. The first run compiles the decode step into a CUDA graph."""
    generate = _load_generate(model_directory, device, input_tokens)
    total_seconds = _measure_best_seconds(lambda: generate(max_new_tokens=output_tokens), 3)
    prefill_seconds = _measure_best_seconds(lambda: generate(max_new_tokens=1), 2)
    return (output_tokens - 1) / (total_seconds - prefill_seconds)
