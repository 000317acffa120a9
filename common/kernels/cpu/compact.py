"""A lossless form of bfloat16 panels in about 12 bits a weight, since a step of few rows waits for memory.

Nearly all exponents of a panel lie within 16 of its largest. Such a weight is coded as its bits minus the panel's
base, which leaves bits 11 to 14 clear, and three codes carry a fourth there. A group, GROUP levels of depth, is
coded if all its weights fit, and otherwise stays plain. Products see the very same values either way.

In int32 words, a matrix is the cache line at which each panel starts and the last ends, then the panels. A panel is
a header (its base in both halves of a word, then a byte for each group: 1 if plain), then the groups. Every part
starts on a cache line.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba.core import cgutils, types
from numpy.typing import NDArray
from torch import Tensor

from common.kernels.cpu import ir as code
from common.kernels.cpu.ir import I8, I64, WORDS, Address, Builder, Code, PointerType, primitive
from common.kernels.cpu.panel import PANEL, Tile, for_each_count, passes
from common.kernels.cpu.target import COMPACT_ROWS
from common.kernels.cpu.vectors import LANES, Pointer, inlined

GROUP = 8
_PAIRS, _VECTORS = GROUP // 2, PANEL // LANES  # a plain group is [pairs, vectors] cache lines
_CODE_BITS = 0x87FF
# Where the bits of a fourth code lie: in which of the three others, shifted left by how much, and which they are.
_CARRIED = (0, 11, 0x000F), (1, 7, 0x00F0), (2, 3, 0x0700), (2, -1, 0x8000)
LEVEL_BYTES = 50  # about what a level of depth takes, with the plain groups
_LOOK_AHEAD_BYTES = 3072
_WEIGHTS_AT_ONCE = 1 << 22  # bounds the memory that packing takes


def compress(panels: Tensor) -> Tensor:
    """bfloat16 [panels, elements], with a depth that GROUP divides -> int32 [words]."""
    bits = panels.view(torch.int16).numpy().view(np.uint16).reshape(len(panels), -1, _PAIRS, _VECTORS, 2 * LANES)
    at_once = max(1, _WEIGHTS_AT_ONCE // panels.shape[1])
    lines, counts = zip(*(_compress(bits[i : i + at_once]) for i in range(0, len(bits), at_once)), strict=True)
    table = np.zeros((len(panels) // LANES + 1) * LANES, np.int32)
    table[: len(panels) + 1] = len(table) // LANES + np.concatenate([[0], *counts]).cumsum()
    return torch.from_numpy(np.concatenate([table, *(part.view(np.int32).ravel() for part in lines)]))


def _compress(bits: NDArray[np.uint16]) -> tuple[NDArray[np.uint16], NDArray[np.int64]]:
    """The cache lines of some panels, and how many each panel has."""
    count, groups = bits.shape[:2]
    exponents = (bits & 0x7F80).reshape(count, groups, -1)
    base = np.maximum(exponents.max((1, 2)), 15 << 7) - (15 << 7)
    plain = exponents.min(2) < base[:, None]
    codes = bits - base.reshape(-1, 1, 1, 1, 1)
    for carrier, shift, part in _CARRIED:
        fourth = codes[:, :, 3] & part
        codes[:, :, carrier] |= fourth << shift if shift > 0 else fourth >> -shift
    codes[plain] = bits[plain]
    header = np.zeros((count, _header_lines(groups) * 2 * LANES), np.uint16)
    header[:, :2], header.view(np.uint8)[:, 4 : 4 + groups] = base[:, None], plain
    kept = np.ones(bits.shape[:4], bool)
    kept[:, :, 3] = plain[:, :, None]
    lines = np.hstack([header, codes.reshape(count, -1)]).reshape(count, -1, 2 * LANES)
    wanted = np.hstack([np.ones((count, _header_lines(groups)), bool), kept.reshape(count, -1)])
    return lines[wanted], wanted.sum(1)


def _header_lines(groups: int) -> int:
    return (4 + groups + 63) // 64


@inlined
def compact_panel(matrix: Pointer, panel: int) -> Pointer:
    return matrix + matrix[panel] * LANES


def _for_each_pair(
    b: Builder, panel: Address, depth: Code, vectors: list[int], use: Callable[[Code, list[Code]], None]
) -> None:
    """Calls use(level of depth, pairs of weights for each vector) in the order of depth."""

    def both_halves(bits: int) -> Code:
        return code.constant(WORDS, bits << 16 | bits)

    def line(pair: int, vector: int) -> Code:
        return b.load(group.plus(b, (pair * _VECTORS + vector) * LANES).to(b, WORDS), align=4)

    def decoded(pair: int, vector: int) -> Code:
        if pair < 3:
            return b.add(b.and_(line(pair, vector), both_halves(_CODE_BITS)), base)
        total = base
        for carrier, shift, part in _CARRIED:
            moved = (b.lshr if shift > 0 else b.shl)(line(carrier, vector), code.constant(WORDS, abs(shift)))
            total = b.add(total, b.and_(moved, both_halves(part)))
        return total

    groups, base = b.udiv(depth, I64(GROUP)), code.spread(b, b.load(panel.code))
    header_lines = b.udiv(b.add(groups, I64(4 + 63)), I64(64))
    # One pass fetches just ahead of itself. Each of two passes fetches its half of the next panel.
    lead = I64(_LOOK_AHEAD_BYTES) if len(vectors) == _VECTORS else b.mul(depth, I64(LEVEL_BYTES))
    cursor = cgutils.alloca_once_value(b, panel.plus(b, b.mul(header_lines, I64(LANES))).code)
    with cgutils.for_range(b, groups) as loop:
        group = Address(b.load(cursor), panel.element)
        is_plain = b.icmp_unsigned("!=", b.load(b.gep(panel.plus(b, 1).to(b, I8), [loop.index])), I8(0))
        with b.if_else(is_plain, likely=False) as branches:
            for branch, read, pairs in zip(branches, (line, decoded), (_PAIRS, _PAIRS - 1), strict=True):
                with branch:
                    for pair in range(_PAIRS):
                        for vector in vectors if pair < pairs else ():
                            wanted = group.plus(b, (pair * _VECTORS + vector) * LANES)
                            code.prefetch_line(b, b.gep(wanted.to(b, I8), [lead]))
                        level = b.add(b.mul(loop.index, I64(GROUP)), I64(2 * pair))
                        use(level, [read(pair, vector) for vector in vectors])
                    b.store(group.plus(b, pairs * _VECTORS * LANES).code, cursor)


@primitive(types.none, PointerType, types.Integer, PointerType)
def expand(b: Builder, panel: Address, depth: Code, plain: Address) -> None:
    """Writes a plain panel, in bfloat16 or float32."""

    def write(level: Code, pairs: list[Code]) -> None:
        levels = plain.plus(b, b.mul(level, I64(PANEL)))
        for vector, words in enumerate(pairs):
            if plain.element == "bfloat16":
                b.store(words, levels.plus(b, 2 * LANES * vector).to(b, WORDS), align=4)
            else:
                for index, weights in enumerate(code.split_pairs(b, words)):
                    code.store_vector(b, levels.plus(b, index * PANEL + LANES * vector), weights)

    _for_each_pair(b, panel, depth, list(range(_VECTORS)), write)


@primitive(types.none, types.Integer, PointerType, types.Integer, PointerType, types.Integer, PointerType)
def multiply_compact(
    b: Builder, rows: Code, x: Address, x_stride: Code, panel: Address, depth: Code, out: Address
) -> None:
    """out[rows, PANEL] = x[rows, depth] @ panel, for up to COMPACT_ROWS rows. It gives the same bits as `multiply`."""

    def emit(count: int) -> None:
        for vectors in passes(count + 1):  # decoding takes about the registers of a row
            tile = Tile(b, count, vectors, x, x_stride, out, I64(PANEL))
            _for_each_pair(b, panel, depth, vectors, tile.add_pairs)
            tile.store()

    for_each_count(b, rows, COMPACT_ROWS, emit)
