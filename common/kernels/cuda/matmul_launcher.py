"""Launches a matrix product with a given tile, or through cuBLAS."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from common.kernels.cuda import activations, matmul
from common.kernels.cuda.gpu import Gpu
from common.kernels.cuda.tiles import Tile
from common.kernels.interface import Activation

_PREFETCH_BYTES = 8 << 20  # of a matrix, while the kernels before its product run


class Product(NamedTuple):
    """out (+)= x @ weight.T + bias, for the live `rows`. A gated product writes silu(gate) * value instead."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    rows: Tensor
    out: Tensor
    accumulate: bool = False
    is_gated: bool = False


def launch_matmul(gpu: Gpu, product: Product, tile: Tile, compile_only: bool = False) -> Any:
    """Returns the compiled kernel."""
    x, weight = product.x, product.weight
    width, depth = weight.shape
    tile_depth = tile.depth_bytes // x.itemsize
    program_count = math.ceil(len(x) / tile.rows) * math.ceil(width / tile.columns)
    if tile.is_persistent:
        program_count = min(program_count, gpu.multiprocessor_count)
    return gpu.launch(
        matmul.matmul,
        (program_count,),
        x=TensorDescriptor.from_tensor(x, [tile.rows, tile_depth]) if tile.uses_tma else x,
        weight=TensorDescriptor.from_tensor(weight, [tile.columns, tile_depth]) if tile.uses_tma else weight,
        weight_pointer=weight,
        bias=product.bias,
        rows=product.rows,
        out=product.out,
        x_stride=x.stride(0),
        weight_stride=weight.stride(0),
        out_stride=product.out.stride(0),
        depth=depth,
        width=width,
        prefetch_bytes=min(depth * x.itemsize, _PREFETCH_BYTES // min(width, program_count * tile.columns)),
        ACCUMULATE=product.accumulate,
        GATED=product.is_gated,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile_depth,
        USES_TMA=tile.uses_tma,
        TRANSPOSED=tile.is_transposed,
        PERSISTENT=tile.is_persistent,
        num_warps=tile.warp_count,
        num_stages=tile.stage_count,
        compile_only=compile_only,
    )


def launch_cublas(gpu: Gpu, product: Product) -> None:
    """cuBLAS picks the order of its sums by the number of rows. It also multiplies the rows that are not live."""
    x, weight, bias, rows, out, accumulate, is_gated = product
    if is_gated:
        activations.launch_activate(gpu, torch.mm(x, weight.T), bias, Activation.SILU, rows, out)
        return
    if accumulate:
        torch.addmm(out, x, weight.T, out_dtype=out.dtype, out=out)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    if bias is not None:
        out.add_(bias)
