"""Operations on one row at a time."""

import math

from common.kernels.cpu.vectors import (
    LANES,
    Pointer,
    as_floats,
    compiled,
    f32,
    fma,
    lane_sum,
    load_first,
    present,
    splat,
    store_first,
)


@compiled
def normalize(x: Pointer, gain: Pointer, epsilon: float, out: Pointer, width: int) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load_first(x + i, width - i)
        squares = fma(value, value, squares)
    scale = f32(1) / math.sqrt(lane_sum(squares) / f32(width) + epsilon)
    for i in range(0, width, LANES):
        store_first(out + i, load_first(x + i, width - i) * scale * load_first(gain + i, width - i), width - i)


@compiled
def rms_norm(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    gain: Pointer,
    epsilon: float,
    out: Pointer,
    out_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        normalize(x + row * x_stride, gain, epsilon, out + row * out_stride, width)


@compiled
def layer_norm(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    gain: Pointer,
    bias: Pointer,
    epsilon: float,
    out: Pointer,
    out_stride: int,
    width: int,
) -> None:
    centred = as_floats(scratch)
    for row in range(start, stop):
        total = splat(0.0)
        for i in range(0, width, LANES):
            total += load_first(x + row * x_stride + i, width - i)
        mean = lane_sum(total) / f32(width)
        for i in range(0, width, LANES):
            store_first(centred + i, load_first(x + row * x_stride + i, width - i) - mean, width - i)
        normalize(centred, gain, epsilon, centred, width)
        for i in range(0, width, LANES):
            store_first(
                out + row * out_stride + i,
                load_first(centred + i, width - i) + load_first(bias + i, width - i),
                width - i,
            )


@compiled
def copy_rows(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    sources: Pointer,
    targets: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    accumulate: int,
) -> None:
    for row in range(start, stop):
        source, target = sources[row] if present(sources) else row, targets[row] if present(targets) else row
        for i in range(0, width if source >= 0 else 0, LANES):
            place, value = out + target * out_stride + i, load_first(x + source * x_stride + i, width - i)
            store_first(place, value + load_first(place, width - i) if accumulate else value, width - i)
