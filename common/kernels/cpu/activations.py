"""The functions between an MLP's two products."""

import math

from common.kernels.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    compiled,
    exp2,
    fma,
    inlined,
    load_first,
    maximum,
    present,
    store_first,
)
from common.kernels.interface import Activation

_SILU, _RELU, _GELU = map(int, (Activation.SILU, Activation.RELU, Activation.GELU))
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@inlined
def _times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (exp2(maximum(-80.0, of) * -LOG2_E) + 1.0)


@inlined
def silu_of(x: Vector) -> Vector:
    return _times_sigmoid(x, x)


@inlined
def _gelu_of(x: Vector) -> Vector:
    """With erfc from Abramowitz and Stegun 7.1.26, which is within 1.5e-7."""
    size = maximum(x, x * -1.0)
    t = 1.0 / fma(size, 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592) * t
    return maximum(0.0, x) - size * 0.5 * series * exp2(x * x * (-0.5 * LOG2_E))


@inlined
def _apply(kind: int, x: Vector) -> Vector:
    if kind == _SILU:
        return silu_of(x)
    if kind == _RELU:
        return maximum(0.0, x)
    if kind == _GELU:
        return _gelu_of(x)
    return _times_sigmoid(x, fma(x * x, 0.044715, 1.0) * x * _TANH_SLOPE)


@compiled
def activate(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    bias: Pointer,
    kind: int,
    is_gated: int,
    out: Pointer,
    out_stride: int,
    width: int,
    accumulate: int,
) -> None:
    for row in range(start, stop):
        for i in range(0, width, LANES):
            source, target, left = x + row * x_stride + (i << is_gated), out + row * out_stride + i, width - i
            result = load_first(source, left)
            result = _apply(kind, result + load_first(bias + i, left) if present(bias) else result)
            if is_gated:
                value = load_first(source + LANES, left)
                result = result * (value + load_first(bias + width + i, left) if present(bias) else value)
            store_first(target, result + load_first(target, left) if accumulate else result, left)
