"""Lets a kernel start while those before it still run, from Hopper on: programmatic dependent launch (PDL).

A decode step is hundreds of short kernels. Until it has called `wait`, a kernel may write nothing, and read only
what the host has uploaded or what was written before `wait_for_prior_kernels`.
"""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from common.kernels.cuda.jit import jit

_PIECES = tl.constexpr(128)  # one for each thread of four warps


@jit
def start_next() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@jit
def wait() -> None:
    """For the kernel before this one, which has waited for the one before that."""
    if cuda_capability_geq(9):
        gdc_wait()


@jit
def wait_for_prior_kernels() -> None:
    """An empty kernel. Launched without PDL, it lets later kernels read earlier results before they wait."""


@jit
def takes_part(has_work: tl.tensor) -> tl.tensor:
    """Programs without work make room at once, but one of them stays so that the chain of waits has no gap."""
    start_next()
    if (tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0) & (has_work == 0):
        wait()
    return has_work


@jit
def has_row(rows: tl.tensor) -> tl.tensor:
    """The start of a kernel whose first axis is rows, and which has nothing to do before it waits."""
    is_live = takes_part(tl.program_id(0) < tl.load(rows))
    if is_live:
        wait()
    return is_live


@jit
def slot_of_row(slots: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Likewise. It is negative for a row to skip."""
    return tl.load(slots + tl.program_id(0), has_row(rows), other=-1)


@jit
def prefetch(first: tl.tensor, stride: int, count: tl.tensor, size: int, ROWS: tl.constexpr) -> None:
    """Asks L2 for the first `size` bytes of `count` rows, so that memory is busy while short kernels run."""
    if cuda_capability_geq(9):
        piece = tl.arange(0, _PIECES)
        per_row: tl.constexpr = max(1, _PIECES // ROWS)
        piece_size = size // (16 * per_row) * 16
        start = (first + (piece // per_row).to(tl.int64) * stride).to(tl.int64) + piece % per_row * piece_size
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [start, tl.where(piece // per_row < count, piece_size, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
