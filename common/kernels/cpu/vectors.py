"""The language that CPU kernels are written in: typed pointers, and vectors of 16 float32 lanes.

`pointer + n` moves by n elements. `load` and `store` convert from and to the pointer's element type, so a kernel
is written once for bfloat16, float16 and float32. Vectors take + - * / and comparisons, with each other or with
numbers. Nothing is reassociated: the order of operations in the source is the order in the machine.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, overload

from common.kernels.cpu import ir as code
from common.kernels.cpu.ir import (
    F32,
    FLOATS,
    I1,
    I16,
    I32,
    I64,
    MASK,
    STORAGE,
    VECTOR,
    WORDS,
    Address,
    Builder,
    Code,
    MaskType,
    PointerType,
    VectorType,
    primitive,
)

# These exist only inside compiled code, where Numba checks them.
type Pointer = Any
type Vector = Any

LANES = code.LANES
LOG2_E = 1.4426950408889634
LOWEST = -3.0e38
f32: Callable[[Any], float] = numba.float32

_Integer, _BITS = types.Integer, code.lanes_of(I1)
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def by_element[Function: Callable[..., Any]](default: Function, **special: Function) -> Function:
    """One of several compiled functions, chosen by the element type of the first argument."""

    def choose(*kinds: Any) -> Any:
        function = special.get(kinds[0].element, default)
        return lambda *kinds: function(*kinds)

    overload(choose, strict=False, jit_options={"forceinline": True, **_OPTIONS})(choose)
    return cast(Function, choose)


# Pointers. Indexing reads and writes single integers and float32 values.


@primitive(lambda pointer, _: pointer, PointerType, _Integer, implements=operator.add)
def _advance(b: Builder, pointer: Address, count: Code) -> Code:
    return pointer.plus(b, count).code


@primitive(
    lambda pointer, _: types.float32 if pointer.element == "float32" else types.int64,
    PointerType,
    _Integer,
    implements=operator.getitem,
)
def _read(b: Builder, pointer: Address, index: Code) -> Code:
    value = b.load(pointer.plus(b, index).code)
    return value if value.type in (F32, I64) else b.sext(value, I64)


@primitive(types.none, PointerType, _Integer, types.Number, implements=operator.setitem)
def _write(b: Builder, pointer: Address, index: Code, value: Code) -> None:
    stored = STORAGE[pointer.element]
    if value.type != stored:
        value = b.sitofp(value, F32) if stored == F32 else b.trunc(value, stored)
    b.store(value, pointer.plus(b, index).code)


@primitive(lambda _, model: model, PointerType, PointerType)
def like(b: Builder, memory: Address, model: Address) -> Code:
    """The same memory, seen as elements of the model's type."""
    return b.bitcast(memory.code, model.code.type)


def _view(element: str) -> Callable[..., Any]:
    return primitive(PointerType(element), PointerType)(lambda b, memory: memory.to(b, STORAGE[element]))


as_floats, as_bfloats, as_integers, as_bytes = map(_view, ("float32", "bfloat16", "int32", "uint8"))


@primitive(types.boolean, PointerType)
def present(b: Builder, pointer: Address) -> Code:
    """False for an argument that was None."""
    return b.icmp_unsigned("!=", b.ptrtoint(pointer.code, I64), I64(0))


@primitive(types.int64, PointerType)
def element_size(_: Builder, pointer: Address) -> Code:
    return I64(4 if pointer.element == "float32" else STORAGE[pointer.element].width // 8)


# Loads and stores. The `_first` forms touch only the first `count` lanes, and load zeros in the others.


@primitive(VECTOR, PointerType)
def load(b: Builder, source: Address) -> Code:
    return code.load_vector(b, source)


@primitive(types.none, PointerType, VectorType)
def store(b: Builder, target: Address, vector: Code) -> None:
    code.store_vector(b, target, vector)


@primitive(MASK, _Integer)
def first_lanes(b: Builder, count: Code) -> Code:
    clamped = code.call(b, "llvm.smin.i64", I64, code.call(b, "llvm.smax.i64", I64, count, I64(0)), I64(LANES))
    return b.trunc(b.sub(b.shl(I64(1), clamped), I64(1)), I16)


@primitive(MASK, _Integer)
def lanes_of_bits(b: Builder, bits: Code) -> Code:
    return b.trunc(bits, I16)


def _suffix(element: str) -> str:
    return f"v{LANES}{STORAGE[element].intrinsic_name}"


@primitive(VECTOR, PointerType, MaskType)
def _load_lanes(b: Builder, source: Address, mask: Code) -> Code:
    stored = code.lanes_of(STORAGE[source.element])
    arguments = source.to(b, stored), I32(1), b.bitcast(mask, _BITS), ir.Constant(stored, None)
    return code.widen(
        b, code.call(b, f"llvm.masked.load.{_suffix(source.element)}.p0", stored, *arguments), source.element
    )


@primitive(types.none, PointerType, VectorType, MaskType)
def _store_lanes(b: Builder, target: Address, vector: Code, mask: Code) -> None:
    stored = code.narrow(b, vector, target.element)
    arguments = stored, target.to(b, stored.type), I32(1), b.bitcast(mask, _BITS)
    code.call(b, f"llvm.masked.store.{_suffix(target.element)}.p0", ir.VoidType(), *arguments)


@inlined
def load_first(source: Pointer, count: int) -> Vector:
    return load(source) if count >= LANES else _load_lanes(source, first_lanes(count))


@inlined
def store_first(target: Pointer, vector: Vector, count: int) -> None:
    if count >= LANES:
        store(target, vector)
    else:
        _store_lanes(target, vector, first_lanes(count))


@inlined
def convert(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store_first(target + i, load_first(source + i, count - i), count - i)


@primitive(types.none, PointerType)
def prefetch(b: Builder, address: Address) -> None:
    code.prefetch_line(b, address.code)


# Arithmetic.


@lower_cast(types.Number, VectorType)  # type: ignore[untyped-decorator]
def _spread_number(context: Any, b: Builder, given: Any, _: Any, value: Code) -> Code:
    return code.spread(b, context.cast(b, value, given, types.float32))


VectorType.can_convert_from = lambda self, context, other: Conversion.safe if isinstance(other, types.Number) else None


def _define_operators() -> None:
    for name, instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
        for form in name, f"i{name}":
            primitive(VECTOR, VectorType, VectorType, implements=getattr(operator, form))(
                lambda b, x, y, instruction=instruction: getattr(b, instruction)(x, y)
            )
    for name, symbol in ("ge", ">="), ("gt", ">"):
        primitive(MASK, VectorType, VectorType, implements=getattr(operator, name))(
            lambda b, x, y, symbol=symbol: b.bitcast(b.fcmp_ordered(symbol, x, y), I16)
        )


_define_operators()


@primitive(VECTOR, VectorType)
def splat(_: Builder, number: Code) -> Code:
    return number


@primitive(VECTOR, VectorType, VectorType, VectorType)
def fma(b: Builder, x: Code, y: Code, addend: Code) -> Code:
    return code.multiply_add(b, x, y, addend)


@primitive(VECTOR, MaskType, VectorType, VectorType)
def where(b: Builder, mask: Code, chosen: Code, otherwise: Code) -> Code:
    return b.select(b.bitcast(mask, _BITS), chosen, otherwise)


@primitive(types.boolean, MaskType)
def any_lane(b: Builder, mask: Code) -> Code:
    return b.icmp_unsigned("!=", mask, I16(0))


def _larger(b: Builder, x: Code, y: Code) -> Code:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(VECTOR, VectorType, VectorType)
def maximum(b: Builder, x: Code, y: Code) -> Code:
    """y where either is NaN."""
    return _larger(b, x, y)


def _fold(b: Builder, vector: Code, combine: Callable[[Code, Code], Code]) -> Code:
    for distance in 8, 4, 2, 1:
        partners = ir.Constant(WORDS, [lane ^ distance for lane in range(LANES)])
        vector = combine(vector, b.shuffle_vector(vector, vector, partners))
    return b.extract_element(vector, I32(0))


@primitive(types.float32, VectorType)
def lane_sum(b: Builder, vector: Code) -> Code:
    return _fold(b, vector, b.fadd)


@primitive(types.float32, VectorType)
def lane_max(b: Builder, vector: Code) -> Code:
    return _fold(b, vector, lambda x, y: _larger(b, x, y))


@primitive(types.int64, types.Float)
def bits_of(b: Builder, value: Code) -> Code:
    return b.sext(b.bitcast(value, I32), I64)


@primitive(types.float32, _Integer)
def from_bits(b: Builder, bits: Code) -> Code:
    return b.bitcast(b.trunc(bits, I32), F32)


@primitive(VECTOR, VectorType)
def _low_bits_as_exponent(b: Builder, vector: Code) -> Code:
    return b.bitcast(b.shl(b.bitcast(vector, WORDS), code.constant(WORDS, 23)), FLOATS)


@inlined
def exp2(x: Vector) -> Vector:
    """2**x for x up to 127, within 2e-7, and exactly 1 at 0. It stops falling at 2**-80, far from slow denormals."""
    x = maximum(-80.0, x)
    shifted = x + 12583039.0  # 1.5 * 2**23 + 127: the low bits become the biased exponent of round(x)
    r = x - (shifted - 12583039.0)
    series = fma(fma(fma(r, 1.32647272e-3, 9.67151265e-3), r, 5.55073374e-2), r, 2.40222421e-1)
    return fma(fma(series, r, 6.93146978e-1), r, 1.0) * _low_bits_as_exponent(shifted)
