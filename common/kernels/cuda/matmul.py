"""A matrix product that sums over the depth in one fixed order, whatever its tile and its number of rows."""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.activations import SILU, gated
from common.kernels.cuda.jit import jit

_GROUP_ROW_TILES = tl.constexpr(16)  # row tiles that run together, and so share each weight tile in L2
_MAX_STORE_ELEMENTS = tl.constexpr(128 * 64)  # a larger epilogue spills registers


@jit
def _locate_tile(
    tile_index: tl.tensor, row_tile_count: tl.tensor, column_tile_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and column index of an output tile."""
    group_size = _GROUP_ROW_TILES * column_tile_count
    first_row_tile = tile_index // group_size * _GROUP_ROW_TILES
    group_height = tl.minimum(row_tile_count - first_row_tile, _GROUP_ROW_TILES)
    return first_row_tile + tile_index % group_size % group_height, tile_index % group_size // group_height


@jit
def _load_operand(
    matrix: tl.tensor,
    stride: int,
    first_row: tl.tensor,
    row_count: tl.tensor,
    start: tl.tensor,
    depth: int,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    USES_TMA: tl.constexpr,
) -> tl.tensor:
    """Loads [ROWS, DEPTH] elements, with zeros beyond `depth`."""
    if USES_TMA:
        operand = matrix.load([first_row, start])
    else:
        row = first_row + tl.arange(0, ROWS)[:, None]
        i = start + tl.arange(0, DEPTH)[None, :]
        operand = tl.load(matrix + row.to(tl.int64) * stride + i, (row < row_count) & (i < depth), other=0)
    return operand


@jit
def _store_tile(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    first_row: tl.tensor,
    row_count: tl.tensor,
    first_column: tl.tensor,
    width: int,
    ACCUMULATE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """The epilogue: bias, then either the SiLU gate or the residual."""
    ROWS: tl.constexpr = sums.shape[0]
    COLUMNS: tl.constexpr = sums.shape[1]
    if ROWS * COLUMNS > _MAX_STORE_ELEMENTS * (1 + GATED):
        left, right = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        middle = first_column + COLUMNS // 2
        _store_tile(left, bias, out, out_stride, first_row, row_count, first_column, width, ACCUMULATE, GATED)
        _store_tile(right, bias, out, out_stride, first_row, row_count, middle, width, ACCUMULATE, GATED)
    else:
        row = first_row + tl.arange(0, ROWS)[:, None]
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        out_rows = out + row.to(tl.int64) * out_stride
        if bias is not None:
            bias_index = column % 2 * (width // 2) + column // 2 if GATED else column  # a bias is not interleaved
            sums += tl.load(bias + bias_index, column < width, other=0)
        if GATED:
            out_column = first_column // 2 + tl.arange(0, COLUMNS // 2)[None, :]
            tl.store(out_rows + out_column, gated(sums, SILU), (row < row_count) & (2 * out_column < width))
        else:
            mask = (row < row_count) & (column < width)
            if ACCUMULATE:
                sums += tl.load(out_rows + column, mask, other=0)
            tl.store(out_rows + column, sums, mask)


@jit
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    weight_pointer: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    x_stride: int,
    weight_stride: int,
    out_stride: int,
    depth: int,
    width: int,
    prefetch_bytes: int,
    ACCUMULATE: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USES_TMA: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """out (+)= x @ weight.T + bias. With USES_TMA, `x` and `weight` are tensor descriptors.

    TRANSPOSED makes the weights the left operand, so that a few rows can use Hopper's 64-row instructions.
    PERSISTENT is for a grid with fewer programs than tiles: the loads of one tile overlap the last one's epilogue.
    """
    row_count = tl.load(rows)
    row_tile_count = tl.cdiv(row_count, ROWS)
    column_tile_count = tl.cdiv(width, COLUMNS)
    tile_count = row_tile_count * column_tile_count
    if chain.takes_part(tl.program_id(0) < tile_count):
        if row_tile_count == 1:
            prefetched_row = tl.program_id(0) * COLUMNS
            first_weight = weight_pointer + prefetched_row.to(tl.int64) * weight_stride
            chain.prefetch(first_weight, weight_stride, width - prefetched_row, prefetch_bytes, COLUMNS)
        chain.wait()
        for tile_index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=PERSISTENT):
            row_tile, column_tile = _locate_tile(tile_index, row_tile_count, column_tile_count)
            first_row = row_tile * ROWS
            first_column = column_tile * COLUMNS
            sums = tl.zeros((COLUMNS, ROWS) if TRANSPOSED else (ROWS, COLUMNS), tl.float32)
            for step in range(tl.cdiv(depth, DEPTH)):
                start = step * DEPTH
                inputs = _load_operand(x, x_stride, first_row, row_count, start, depth, ROWS, DEPTH, USES_TMA)
                weights = _load_operand(
                    weight, weight_stride, first_column, width, start, depth, COLUMNS, DEPTH, USES_TMA
                )
                if TRANSPOSED:
                    sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
                else:
                    sums = tl.dot(inputs, weights.T, sums, input_precision="ieee")
            tile = sums.T if TRANSPOSED else sums
            _store_tile(tile, bias, out, out_stride, first_row, row_count, first_column, width, ACCUMULATE, GATED)
