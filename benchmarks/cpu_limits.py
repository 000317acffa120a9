"""Measures how fast this machine's cores read memory and multiply, with loops that do nothing else."""

import mmap
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workloads import Machine
from common.kernels.cpu import target
from common.kernels.cpu.panel import PANEL, multiply
from common.kernels.cpu.program import Program, keep_compiled_code_in
from common.kernels.cpu.target import TILE_ROWS
from common.kernels.cpu.team import Team
from common.kernels.cpu.vectors import LANES, Pointer, as_floats, compiled, load, prefetch, splat, store
from common.options import Options
from common.resources import advise_huge_pages, usable_cores

_READ_BYTES = 1 << 30
_DEPTH, _PRODUCTS = 128, 50_000  # the operands stay in L1


@compiled
def read_memory(start: int, stop: int, part: int, scratch: Pointer, memory: Pointer, count: int) -> None:
    total = splat(0.0)
    for i in range(part * count, (part + 1) * count, LANES):
        prefetch(memory + i + 64 * LANES)
        total += load(memory + i)
    store(as_floats(scratch), total)


@compiled
def multiply_in_cache(start: int, stop: int, part: int, scratch: Pointer, x: Pointer, panel: Pointer) -> None:
    for _ in range(_PRODUCTS):
        multiply(TILE_ROWS, x, _DEPTH, panel, _DEPTH, as_floats(scratch), PANEL, False, x, 0)


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def measure() -> Machine:
    keep_compiled_code_in(Options().cache_folder / "kernels")
    cores, one_row = usable_cores(), torch.ones(1, dtype=torch.int32)
    team, reading, multiplying = Team(cores), Program(), Program()

    advise_huge_pages(pages := mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE))
    memory = torch.frombuffer(pages, dtype=torch.float32).fill_(1)
    reading.add(read_memory, one_row, 1, cores, LANES, memory, len(memory) // cores // LANES * LANES)

    dtype = torch.bfloat16 if target.HAS_BF16_DOT else torch.float32
    x, panel = torch.randn(TILE_ROWS, _DEPTH, dtype=dtype), torch.randn(_DEPTH, PANEL, dtype=dtype)
    multiplying.add(multiply_in_cache, one_row, 1, cores, TILE_ROWS * PANEL, x, panel)
    flops = 2 * x.numel() * PANEL * _PRODUCTS * cores

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = f"{cores} cores of {model[1] if model else 'a CPU'} ({target.ARITHMETIC})"
    seconds = [_best_seconds(lambda program=program: team.run(program)) for program in (reading, multiplying)]  # type: ignore[misc]
    return Machine(name, _READ_BYTES / seconds[0], flops / seconds[1])


if __name__ == "__main__":
    print(measure())
