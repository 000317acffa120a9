"""Products in which each run of rows has a weight of its own."""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit
from common.kernels.interface import RUN_FIELDS, RUN_ROWS

_RUN_FIELDS, _RUN_ROWS = tl.constexpr(RUN_FIELDS), tl.constexpr(RUN_ROWS)


@jit
def adapted_linear(
    x: tl.tensor,
    store: tl.tensor,
    places: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PLACE_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    span, is_live = spans + _RUN_FIELDS * tl.program_id(0), tl.program_id(0) < tl.load(runs)
    place, first = places + tl.load(span + 2, is_live, other=0) * PLACE_STRIDE, tl.program_id(1) * COLUMNS
    width = tl.load(place + 1, is_live, other=0).to(tl.int32)
    if chain.takes_part(first < width):
        weight, depth = store + tl.multiple_of(tl.load(place), 16), tl.load(place + 2).to(tl.int32)
        row, column = tl.arange(0, _RUN_ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
        live, row, stride = row < tl.load(span + 1), tl.load(span).to(tl.int64) + row, tl.cdiv(depth, 16) * 16
        chain.wait()
        sums = tl.zeros((_RUN_ROWS, COLUMNS), tl.float32)
        for start in range(0, stride, DEPTH):
            i = start + tl.arange(0, DEPTH)
            left = tl.load(x + row * X_STRIDE + i[None, :], live & (i[None, :] < stride), other=0)
            right = tl.load(weight + column * stride + i[:, None], (column < width) & (i[:, None] < stride), other=0)
            sums = tl.dot(tl.where(i[None, :] < depth, left, 0), right, sums, input_precision="ieee")
        target, inside = out + row * OUT_STRIDE + column, live & (column < width)
        if ACCUMULATE:
            sums += tl.load(target, inside, other=0)
        tl.store(target, sums, inside)
