"""Copies that change the order of values, a block at a time."""

from llvmlite import ir
from numba.core import types

from common.kernels.cpu.ir import I16, I32, I64, Address, Builder, Code, PointerType, lanes_of, primitive
from common.kernels.cpu.panel import PANEL

SIDE = 8


def _picked(b: Builder, first: Code, second: Code, lanes: list[int]) -> Code:
    return b.shuffle_vector(first, second, ir.Constant(lanes_of(I32, len(lanes)), lanes))


def _zipped(b: Builder, first: Code, second: Code) -> list[Code]:
    """The two halves of their lanes in turn."""
    count = first.type.count
    lanes = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
    return [_picked(b, first, second, half) for half in (lanes[:count], lanes[count:])]


@primitive(types.none, PointerType, types.Integer, PointerType, types.Integer)
def transpose(b: Builder, target: Address, target_stride: Code, source: Address, source_stride: Code) -> None:
    """SIDE by SIDE words of 32 bits."""
    kind = lanes_of(I32, SIDE)
    rows = [b.load(source.plus(b, b.mul(source_stride, I64(row))).to(b, kind), align=1) for row in range(SIDE)]
    for _ in range(SIDE.bit_length() - 1):
        rows = [half for row in range(SIDE // 2) for half in _zipped(b, rows[row], rows[row + SIDE // 2])]
    for row, words in enumerate(rows):
        b.store(words, target.plus(b, b.mul(target_stride, I64(row))).to(b, kind), align=1)


@primitive(types.none, PointerType, PointerType, PointerType)
def pair_up(b: Builder, pairs: Address, first: Address, second: Address) -> None:
    """PANEL values of 16 bits from each."""
    kind = lanes_of(I16, PANEL)
    for half, values in enumerate(_zipped(b, *(b.load(one.to(b, kind), align=1) for one in (first, second)))):
        b.store(values, pairs.plus(b, half * PANEL).to(b, kind), align=1)


@primitive(types.none, PointerType, PointerType, PointerType)
def pair_off(b: Builder, pairs: Address, first: Address, second: Address) -> None:
    """The reverse."""
    kind = lanes_of(I16, PANEL)
    low, high = (b.load(pairs.plus(b, half * PANEL).to(b, kind), align=1) for half in range(2))
    for start, target in enumerate((first, second)):
        b.store(_picked(b, low, high, list(range(start, 2 * PANEL, 2))), target.to(b, kind), align=1)
