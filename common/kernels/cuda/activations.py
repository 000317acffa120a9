"""The functions between an MLP's two products."""

import math

import triton.language as tl
from torch import Tensor

from common.kernels.cuda import chain
from common.kernels.cuda.gpu import Gpu
from common.kernels.cuda.jit import jit
from common.kernels.interface import Activation

SILU, _RELU, _GELU = (tl.constexpr(int(kind)) for kind in (Activation.SILU, Activation.RELU, Activation.GELU))
_TANH_SLOPE, _ROOT_HALF = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(math.sqrt(0.5))
_BLOCK = 1024


@jit
def _apply(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == SILU:
        result = x * tl.sigmoid(x)
    elif KIND == _RELU:
        result = tl.where(x < 0, 0, x)
    elif KIND == _GELU:
        result = 0.5 * x * (1 + tl.erf(x * _ROOT_HALF))
    else:
        result = x * tl.sigmoid(x * _TANH_SLOPE * (1 + 0.044715 * x * x))
    return result


@jit
def gated(both: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Of [rows, columns], where each gate is followed by its value."""
    gates, values = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    return _apply(gates, KIND) * values


@jit
def activate(
    x: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """PARTS is 2 if it is gated."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    if chain.has_row(rows):
        inputs, columns = PARTS * first + tl.arange(0, PARTS * BLOCK)[None, :], first + tl.arange(0, BLOCK)[None, :]
        sums = tl.load(x + row * X_STRIDE + inputs, inputs < PARTS * WIDTH, other=0).to(tl.float32)
        if bias is not None:
            sums += tl.load(bias + inputs % PARTS * WIDTH + inputs // PARTS, inputs < PARTS * WIDTH, other=0)
        target = out + row * OUT_STRIDE + columns
        result = gated(sums, KIND) if PARTS == 2 else _apply(sums, KIND)
        if ACCUMULATE:
            result += tl.load(target, columns < WIDTH, other=0)
        tl.store(target, result, columns < WIDTH)


def launch_activate(
    gpu: Gpu, x: Tensor, bias: Tensor | None, kind: Activation, rows: Tensor, out: Tensor, accumulate: bool = False
) -> None:
    width = out.shape[1]
    gpu.launch(
        activate,
        (len(x), math.ceil(width / _BLOCK)),
        x=x,
        bias=bias,
        rows=rows,
        out=out,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        WIDTH=width,
        KIND=int(kind),
        PARTS=2 if x.shape[1] > width else 1,
        ACCUMULATE=accumulate,
        BLOCK=_BLOCK,
    )
