"""The one matrix product that linear layers and both halves of attention are made of.

The right-hand side is a panel: PANEL columns, stored [depth][PANEL]. In bfloat16, neighbours in depth are stored
side by side, [depth / 2][PANEL][2], as the processor's dot-product instruction reads them.

Each sum runs over the depth in order, in its own lane. So a row's result does not depend on the rows beside it,
and a product may stop at an even depth and be continued later with the same result.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils, types

from common.kernels.cpu import ir as code
from common.kernels.cpu.ir import FLOATS, I8, I32, I64, WORDS, Address, Builder, Code, PointerType, primitive
from common.kernels.cpu.target import TILE_ROWS, WIDE_ROWS
from common.kernels.cpu.vectors import LANES, Pointer, as_bytes, compiled, inlined

PANEL = 2 * LANES


@primitive(types.int64, PointerType)
def pairing(_: Builder, panel: Address) -> Code:
    """How many neighbours in depth are stored side by side."""
    return I64(2 if panel.element == "bfloat16" else 1)


@inlined
def panel_index(panel: Pointer, depth: int, column: int) -> int:
    within: int = depth & (pairing(panel) - 1)
    return (depth - within) * PANEL + column * int(pairing(panel)) + within


class Tile:
    """Emits the sums of a few rows for some vectors of a panel. LLVM keeps them in registers."""

    def __init__(
        self, b: Builder, rows: int, vectors: list[int], x: Address, x_stride: Code, out: Address, out_stride: Code
    ) -> None:
        self._b, self._vectors = b, vectors
        self._x = [x.plus(b, b.mul(x_stride, I64(row))) for row in range(rows)]
        cells = [(row, vector) for row in range(rows) for vector in vectors]
        self._targets = {(r, v): out.plus(b, b.add(b.mul(out_stride, I64(r)), I64(LANES * v))) for r, v in cells}
        self._sums = {cell: cgutils.alloca_once_value(b, ir.Constant(FLOATS, None)) for cell in cells}

    def load(self) -> None:
        for cell, total in self._sums.items():
            self._b.store(code.load_vector(self._b, self._targets[cell]), total)

    def store(self) -> None:
        for cell, total in self._sums.items():
            code.store_vector(self._b, self._targets[cell], self._b.load(total))

    def add_levels(self, panel: Address, depth: Code, count: int) -> None:
        """Adds 1 or 2 levels from an even depth. With 1, the second is never used: it may be NaN."""
        b = self._b
        panel = panel.plus(b, b.mul(depth, I64(PANEL)))
        if panel.element == "bfloat16":
            lines = [panel.plus(b, 2 * LANES * vector).to(b, WORDS) for vector in self._vectors]
            self.add_pairs(depth, [b.load(line, align=1) for line in lines], count)
            return
        for level in range(count):
            sources = [panel.plus(b, PANEL * level + LANES * vector) for vector in self._vectors]
            self._add(b.add(depth, I64(level)), [code.load_vector(b, source) for source in sources])

    # Both go row by row through all vectors: vector by vector, every row's input would have to stay in a register.

    def add_pairs(self, depth: Code, pairs: list[Code], count: int = 2) -> None:
        b = self._b
        if self._x[0].element != "bfloat16":
            for level in range(count):
                self._add(b.add(depth, I64(level)), [code.split_pairs(b, words)[level] for words in pairs])
            return
        halves, used = code.lanes_of(code.BF16, 2 * LANES), code.constant(WORDS, 0xFFFF if count == 1 else -1)
        for row, x in enumerate(self._x):
            inputs = code.spread(b, b.load(x.plus(b, depth).to(b, I32), align=1))
            for vector, words in zip(self._vectors, pairs, strict=True):
                left, right = (b.bitcast(b.and_(operand, used), halves) for operand in (words, inputs))
                total = self._sums[row, vector]
                b.store(code.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, b.load(total), left, right), total)

    def _add(self, depth: Code, weights: list[Code]) -> None:
        b = self._b
        for row, x in enumerate(self._x):
            inputs = code.spread(b, b.load(x.plus(b, depth).code))
            for vector, values in zip(self._vectors, weights, strict=True):
                total = self._sums[row, vector]
                b.store(code.multiply_add(b, values, inputs, b.load(total)), total)


def passes(rows: int) -> list[list[int]]:
    """A panel's vectors together, or one after the other if their sums would not fit in registers."""
    return [[0, 1]] if rows <= WIDE_ROWS else [[0], [1]]


def for_each_count(b: Builder, rows: Code, most: int, emit: Callable[[int], None]) -> None:
    """Emits code of its own for each number of rows, since registers cannot be indexed."""
    done = b.append_basic_block()
    switch = b.switch(rows, done)
    for count in range(1, most + 1):
        switch.add_case(I64(count), case := b.append_basic_block())
        b.position_at_end(case)
        emit(count)
        b.branch(done)
    b.position_at_end(done)


_INT = types.Integer


@primitive(types.none, _INT, PointerType, _INT, PointerType, _INT, PointerType, _INT, types.Boolean, PointerType, _INT)
def _tile(
    b: Builder,
    rows: Code,
    x: Address,
    x_stride: Code,
    panel: Address,
    depth: Code,
    out: Address,
    out_stride: Code,
    accumulate: Code,
    ahead: Address,
    pace: Code,
) -> None:
    def emit(count: int) -> None:
        for vectors in passes(count):
            tile = Tile(b, count, vectors, x, x_stride, out, out_stride)
            with b.if_then(accumulate):
                tile.load()
            with cgutils.for_range(b, b.lshr(depth, I64(1))) as loop:
                for vector in vectors:
                    lines = b.add(b.shl(loop.index, I64(1)), I64(vector))
                    code.prefetch_line(b, b.gep(ahead.to(b, I8), [b.mul(lines, pace)]))
                tile.add_levels(panel, b.shl(loop.index, I64(1)), 2)
            with b.if_then(b.trunc(depth, code.I1)):
                tile.add_levels(panel, b.sub(depth, I64(1)), 1)
            tile.store()

    for_each_count(b, rows, TILE_ROWS, emit)


@compiled
def multiply(
    rows: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    ahead: Pointer,
    level_bytes: int,
) -> None:
    """out[rows, PANEL] (+)= x[rows, depth] @ panel.

    Meanwhile it fetches `level_bytes` for each level of depth from `ahead`, evenly, so that arithmetic hides the wait.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (level_bytes + tiles - 1) // tiles
    start = 0
    for tile in range(tiles):
        count = (rows - start) // (tiles - tile)  # tiles of even size: one of few rows would wait on its own sums
        fetch = as_bytes(ahead) + tile * depth * pace
        _tile(
            count,
            x + start * x_stride,
            x_stride,
            panel,
            depth,
            out + start * out_stride,
            out_stride,
            accumulate,
            fetch,
            pace,
        )
        start += count
