"""Linear layers, and the embedding lookup that shares their weights. A weight is a row of panels, maybe compact."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.kernels.cpu.activations import silu_of
from common.kernels.cpu.compact import GROUP, LEVEL_BYTES, compact_panel, compress, expand, multiply_compact
from common.kernels.cpu.panel import PANEL, multiply, panel_index
from common.kernels.cpu.target import COMPACT_ROWS
from common.kernels.cpu.vectors import (
    LANES,
    Pointer,
    as_bfloats,
    as_bytes,
    as_floats,
    by_element,
    compiled,
    convert,
    element_size,
    inlined,
    like,
    load,
    load_first,
    present,
    store_first,
)
from common.kernels.interface import RUN_FIELDS

PANELS_PER_RUN_TASK = 32
_ADAPTER_FETCH_BYTES = 4096  # ahead of what is read: its panels are either too short or too long to go by


def pack(weight: Tensor, gated: bool, may_compress: bool = True) -> Tensor:
    """A gated panel is one vector of gates and one of their values."""
    compact = may_compress and weight.dtype == torch.bfloat16 and weight.shape[1] % GROUP == 0
    if gated:
        halves = [pad(half, (0, 0, 0, -len(half) % LANES)).unflatten(0, (-1, LANES)) for half in weight.chunk(2)]
        weight = torch.stack(halves, 1).flatten(0, 2)
    weight = pad(weight, (0, weight.shape[1] % 2, 0, -len(weight) % PANEL))
    pairing = 2 if weight.dtype == torch.bfloat16 else 1
    panels = weight.view(len(weight) // PANEL, PANEL, -1, pairing).transpose(1, 2).flatten(1).contiguous()
    return compress(panels) if compact else panels


def scratch_floats(rows: int, depth: int) -> int:
    return (rows + depth + 1) * PANEL + depth


@inlined
def _plain_product(
    weight: Pointer, panel_size: int, panel: int, depth: int, rows: int, x: Pointer, x_stride: int, sums: Pointer
) -> None:
    values = weight + panel * panel_size
    multiply(rows, x, x_stride, values, depth, sums, PANEL, False, values + panel_size, PANEL * element_size(weight))


@inlined
def _compact_product(
    weight: Pointer, panel_size: int, panel: int, depth: int, rows: int, x: Pointer, x_stride: int, sums: Pointer
) -> None:
    if rows <= COMPACT_ROWS:
        multiply_compact(rows, x, x_stride, compact_panel(weight, panel), depth, sums)
    else:
        plain = like(sums + rows * PANEL, x)
        expand(compact_panel(weight, panel), depth, plain)
        multiply(rows, x, x_stride, plain, depth, sums, PANEL, False, compact_panel(weight, panel + 1), LEVEL_BYTES)


# Writes the sums [rows, PANEL] of one panel, and fetches the next, which this thread most likely takes next.
_product = by_element(_plain_product, int32=_compact_product)


@inlined
def _put(
    sums: Pointer, rows: int, panel: int, bias: Pointer, out: Pointer, out_stride: int, width: int, accumulate: int
) -> None:
    for row in range(rows):
        for lane in range(0, PANEL, LANES):
            column = panel * PANEL + lane
            target, left = out + row * out_stride + column, width - column
            value = load(sums + row * PANEL + lane)
            if present(bias):
                value += load_first(bias + column, left)
            if accumulate:
                value += load_first(target, left)
            store_first(target, value, left)


@compiled
def linear(
    start: int,
    stop: int,
    panel: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    depth: int,
    weight: Pointer,
    panel_size: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    accumulate: int,
) -> None:
    sums = as_floats(scratch)
    _product(weight, panel_size, panel, depth, stop - start, x + start * x_stride, x_stride, sums)
    _put(sums, stop - start, panel, bias, out + start * out_stride, out_stride, width, accumulate)


@compiled
def gated_linear(
    start: int,
    stop: int,
    panel: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    depth: int,
    weight: Pointer,
    panel_size: int,
    bias: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
) -> None:
    sums = as_floats(scratch)
    _product(weight, panel_size, panel, depth, stop - start, x + start * x_stride, x_stride, sums)
    column = panel * LANES
    left = width - column
    for row in range(start, stop):
        gate, value = load(sums + (row - start) * PANEL), load(sums + (row - start) * PANEL + LANES)
        if present(bias):
            gate += load_first(bias + column, left)
            value += load_first(bias + width + column, left)
        store_first(out + row * out_stride + column, silu_of(gate) * value, left)


@compiled
def adapted_linear(
    run: int,
    _: int,
    part: int,
    scratch: Pointer,
    x: Pointer,
    x_stride: int,
    store: Pointer,
    places: Pointer,
    place_stride: int,
    spans: Pointer,
    out: Pointer,
    out_stride: int,
    accumulate: int,
    no_bias: Pointer,
) -> None:
    span = spans + RUN_FIELDS * run
    start, rows, place = span[0], span[1], places + span[2] * place_stride
    weight, width, depth = store + place[0], place[1], place[2]
    size, first = (depth + depth % 2) * PANEL, part * PANELS_PER_RUN_TASK
    for panel in range(first, min(first + PANELS_PER_RUN_TASK, -(-width // PANEL))):
        values, sums, level = weight + panel * size, as_floats(scratch), PANEL * element_size(store)
        ahead = as_bytes(values) + _ADAPTER_FETCH_BYTES
        multiply(rows, x + start * x_stride, x_stride, values, depth, sums, PANEL, False, ahead, level)
        _put(sums, rows, panel, no_bias, out + start * out_stride, out_stride, width, accumulate)


@inlined
def _panel_in_place(weight: Pointer, panel_size: int, panel: int, depth: int, scratch: Pointer) -> Pointer:
    return weight + panel * panel_size


@inlined
def _panel_expanded(weight: Pointer, panel_size: int, panel: int, depth: int, scratch: Pointer) -> Pointer:
    expand(compact_panel(weight, panel), depth, as_bfloats(scratch))
    return as_bfloats(scratch)


_plain_panel = by_element(_panel_in_place, int32=_panel_expanded)


@compiled
def embed(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    table: Pointer,
    panel_size: int,
    ids: Pointer,
    indices: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        panel, column = divmod(max(0, ids[indices[row]]) if indices[row] >= 0 else -1 - indices[row], PANEL)
        values = _plain_panel(table, panel_size, panel, width, scratch)
        gathered = like(as_floats(scratch) + width * PANEL, values)
        for i in range(width):
            gathered[i] = values[panel_index(values, i, column)]
        convert(out + row * out_stride, gathered, width)
