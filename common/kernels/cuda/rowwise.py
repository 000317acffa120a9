"""Operations on one row at a time. Each program takes one row, or one block of it."""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit


@jit
def copy_rows(
    x: tl.tensor,
    ids: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With ids, the sources are indices into those, as in `embed`."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if chain.has_row(rows):
        source = row if sources is None else tl.load(sources + row)
        if ids is not None:
            source = tl.where(source < 0, -1 - source, tl.maximum(0, tl.load(ids + source, source >= 0, other=0)))
        if source >= 0:
            target = row if targets is None else tl.load(targets + row)
            values = tl.load(x + source.to(tl.int64) * X_STRIDE + columns, columns < WIDTH)
            place = out + target.to(tl.int64) * OUT_STRIDE + columns
            if ACCUMULATE:
                values = values.to(tl.float32) + tl.load(place, columns < WIDTH)
            tl.store(place, values, columns < WIDTH)


@jit
def norm(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    rows: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A layer norm with a bias, and an RMS norm without."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if chain.takes_part(row < tl.load(rows)):
        inside = columns < WIDTH
        gains = tl.load(gain + columns, inside)
        chain.wait()
        values = tl.load(x + row * X_STRIDE + columns, inside, other=0).to(tl.float32)
        if bias is not None:
            values = tl.where(inside, values - tl.sum(values) / WIDTH, 0)
        values = values * (1 / tl.sqrt(tl.sum(values * values) / WIDTH + epsilon)) * gains
        if bias is not None:
            values += tl.load(bias + columns, inside)
        tl.store(out + row * OUT_STRIDE + columns, values, inside)
