"""Kernel calls as rows of integers, so that compiled code can run a whole step without Python.

A kernel is a compiled function `kernel(start, stop, part, scratch, *arguments)`. A call splits its live rows into
blocks, and runs the kernel once for each block [start, stop) and each part: one task. Tasks must be independent.
"""

import functools
import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from common.kernels.cpu.compile_cache import configure_numba_cache
from common.kernels.cpu.ir import F32, I32, I64, STORAGE, Builder, Code, PointerType

# The words of a row.
ENTRY, LIVE_ROWS, BLOCK_ROWS, PARTS, ARGUMENTS = range(5)
ROW_WORDS = 28

Argument = Tensor | int | float | None
_kernels: dict[str, Any] = {}


@functools.cache
def source_digest() -> str:
    """Changes with any kernel. Numba alone would miss a change to a function in another file than its caller."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.parent / "interface.py", *sorted(here.parents[1].glob("*/settings.py"))]
    return hashlib.sha256(b"".join([numba.__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


def keep_compiled_code_in(directory: Path) -> None:
    configure_numba_cache(directory / source_digest())


def _numba_type(kind: str) -> Any:
    return {"int": types.int64, "float": types.float32}.get(kind) or PointerType(kind)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _invoke(typing: Any, description: Any, words: Any, start: Any, stop: Any, part: Any, scratch: Any) -> Any:
    """Calls the kernel that `description` names, with its arguments read from `words`."""
    if not isinstance(description, types.StringLiteral):
        return None  # Numba's second try, after a kernel has failed to compile: its error is the one to show
    name, *kinds = description.literal_value.split()
    kernel = types.Dispatcher(_kernels[name])
    wanted = (types.int64,) * 3 + tuple(map(_numba_type, ["uint8", *kinds]))
    typed = typing.resolve_function_type(kernel, wanted, {})

    def emit(context: Any, b: Builder, _: Any, given: list[Code]) -> Code:
        def decode(word: Code, kind: str) -> Code:
            if kind == "float":
                return b.bitcast(b.trunc(word, I32), F32)
            return word if kind == "int" else b.inttoptr(word, STORAGE[kind].as_pointer())

        arguments = [decode(b.load(b.gep(given[1], [I64(i)])), kind) for i, kind in enumerate(kinds)]
        function = context.get_function(kernel, typed)
        context.add_linking_libs(function.libs if hasattr(function, "libs") else ())
        function(b, [*given[2:5], decode(given[5], "uint8"), *arguments])
        return context.get_dummy_value()

    return types.none(description, words, start, stop, part, scratch), emit


@functools.cache
def _entry_point(description: str) -> Any:
    """One C function for a kernel and its argument types. It is compiled once, then loaded from disk."""

    def entry(words: Any, start: int, stop: int, part: int, scratch: int) -> None:
        _invoke(description, words, start, stop, part, scratch)

    # Numba names both the symbol and the cache file after the function.
    entry.__qualname__ = f"{description.split()[0]}_{hashlib.sha256(description.encode()).hexdigest()[:8]}"
    return numba.cfunc(types.void(types.CPointer(types.int64), *[types.int64] * 4), cache=True)(entry)


def _encode(argument: Argument) -> tuple[str, int]:
    if isinstance(argument, Tensor):
        return str(argument.dtype).removeprefix("torch."), argument.data_ptr()
    if isinstance(argument, float):
        return "float", struct.unpack("i", struct.pack("f", argument))[0]
    return ("float32", 0) if argument is None else ("int", int(argument))


@dataclass
class Program:
    rows: list[list[int]] = field(default_factory=list)
    scratch_bytes: int = 0  # that each thread needs
    keeps_alive: list[Any] = field(default_factory=list)

    def add(
        self,
        kernel: Callable[..., None],
        live_rows: Tensor,
        block_rows: int,
        parts: int,
        scratch_floats: int,
        *arguments: Argument,
    ) -> None:
        kinds, words = zip(*map(_encode, arguments), strict=True)
        _kernels[kernel.__name__] = kernel
        entry = _entry_point(" ".join([kernel.__name__, *kinds]))
        row = [entry.address, live_rows.data_ptr(), block_rows, parts, *words]
        assert len(row) <= ROW_WORDS
        self.rows.append(row + [0] * (ROW_WORDS - len(row)))
        self.scratch_bytes = max(self.scratch_bytes, 4 * scratch_floats)
        self.keeps_alive += [live_rows, arguments]

    @functools.cached_property
    def address(self) -> int:
        """Of the rows as an array. None may be added after this is asked for."""
        self.keeps_alive.append(table := np.array(self.rows, np.int64))
        return int(table.ctypes.data)
