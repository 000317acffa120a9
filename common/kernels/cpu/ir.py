"""Numba types for pointers and vectors, and the LLVM code that moves values between them.

A vector is always 16 float32 lanes. LLVM splits it to fit the processor's registers, so one kernel serves
AVX-512, AVX2 and Arm, and sums in the same order on each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from common.kernels.cpu.target import HAS_BF16_DOT

type Builder = Any
type Code = Any  # an LLVM value

LANES = 16
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
STORAGE = {"bfloat16": I16, "float16": I16, "float32": F32, "uint8": I8, "int16": I16, "int32": I32, "int64": I64}


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def lanes_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


BF16 = _BFloat()
FLOATS, WORDS = lanes_of(F32), lanes_of(I32)


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"{element}*")


class VectorType(types.Type):  # type: ignore[misc]
    pass


class MaskType(types.Type):  # type: ignore[misc]
    pass


VECTOR, MASK = VectorType("vector"), MaskType("mask")
register_model(PointerType)(lambda dmm, t: models.PrimitiveModel(dmm, t, STORAGE[t.element].as_pointer()))
register_model(VectorType)(lambda dmm, t: models.PrimitiveModel(dmm, t, FLOATS))
register_model(MaskType)(lambda dmm, t: models.PrimitiveModel(dmm, t, I16))


@dataclass(frozen=True)
class Address:
    """A pointer argument, as an emitter sees it."""

    code: Code
    element: str

    def plus(self, b: Builder, elements: Code) -> "Address":
        return Address(b.gep(self.code, [I64(elements) if isinstance(elements, int) else elements]), self.element)

    def to(self, b: Builder, pointee: Any) -> Code:
        return b.bitcast(self.code, pointee.as_pointer())


def primitive(returns: Any, *accepts: Any, implements: Any = None) -> Callable[[Any], Callable[..., Any]]:
    """Makes a function that emits LLVM code callable from kernels, or makes it the meaning of an operator.

    `accepts` has a Numba type class for each argument. Integers arrive as 64 bits and floats as 32; a number
    is spread over all lanes where a vector is accepted. `returns` is a type, or a function of the argument types.
    """

    def fits(given: Any, wanted: Any) -> bool:
        return isinstance(given, (VectorType, types.Number) if wanted is VectorType else wanted)

    def register(emit: Any) -> Callable[..., Any]:
        function = implements or emit

        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = function

            def generic(self, given: Any, _: Any) -> Any:
                if len(given) != len(accepts) or not all(map(fits, given, accepts)):
                    return None
                if implements and all(isinstance(one, types.Number) for one in given):
                    return None  # plain arithmetic stays Numba's
                given = [VECTOR if wanted is VectorType else one for one, wanted in zip(given, accepts, strict=True)]
                return signature(returns if isinstance(returns, types.Type) else returns(*given), *map(_widest, given))

        def lower(context: Any, b: Builder, typed: Any, codes: Any) -> Code:
            pairs = zip(codes, typed.args, strict=True)
            result = emit(b, *(Address(c, t.element) if isinstance(t, PointerType) else c for c, t in pairs))
            return context.get_dummy_value() if result is None else result

        infer_global(function, types.Function(Typing))
        lower_builtin(function, *accepts)(lower)
        return function  # type: ignore[no-any-return]

    return register


def _widest(given: Any) -> Any:
    if isinstance(given, types.Integer):
        return types.int64
    return types.float32 if isinstance(given, types.Float) else types.unliteral(given)


def call(b: Builder, name: str, returns: Any, *arguments: Code) -> Code:
    function_type = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, function_type, name), arguments)


def spread(b: Builder, value: Code, count: int = LANES) -> Code:
    first = b.insert_element(ir.Constant(lanes_of(value.type, count), None), value, I32(0))
    return b.shuffle_vector(first, first, ir.Constant(lanes_of(I32, count), None))


def constant(kind: Any, value: float) -> Code:
    return ir.Constant(kind, [value] * kind.count)


def multiply_add(b: Builder, x: Code, y: Code, addend: Code) -> Code:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, addend)


def widen(b: Builder, stored: Code, element: str) -> Code:
    if element == "bfloat16":
        return b.bitcast(b.shl(b.zext(stored, WORDS), constant(WORDS, 16)), FLOATS)
    if element == "float16":
        return b.fpext(b.bitcast(stored, lanes_of(ir.HalfType())), FLOATS)
    return stored


def split_pairs(b: Builder, pairs: Code) -> list[Code]:
    """Words of two bfloat16 values -> a vector of the first ones, and one of the second."""
    halves = b.shl(pairs, constant(WORDS, 16)), b.and_(pairs, constant(WORDS, -0x10000))
    return [b.bitcast(half, FLOATS) for half in halves]


def narrow(b: Builder, vector: Code, element: str) -> Code:
    """Rounds to the nearest stored value, ties to even."""
    if element == "float32":
        return vector
    if element == "float16":
        return b.bitcast(b.fptrunc(vector, lanes_of(ir.HalfType())), lanes_of(I16))
    if HAS_BF16_DOT:
        return b.bitcast(call(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", lanes_of(BF16), vector), lanes_of(I16))
    bits = b.bitcast(vector, WORDS)
    odd = b.and_(b.lshr(bits, constant(WORDS, 16)), constant(WORDS, 1))
    rounded = b.add(bits, b.add(odd, constant(WORDS, 0x7FFF)))
    return b.trunc(b.lshr(rounded, constant(WORDS, 16)), lanes_of(I16))


def load_vector(b: Builder, source: Address) -> Code:
    return widen(b, b.load(source.to(b, lanes_of(STORAGE[source.element])), align=1), source.element)


def store_vector(b: Builder, target: Address, vector: Code) -> None:
    stored = narrow(b, vector, target.element)
    b.store(stored, target.to(b, stored.type), align=1)


def prefetch_line(b: Builder, address: Code) -> None:
    """Asks for a cache line to be brought into L2. Any address is safe."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(address, I8.as_pointer()), I32(0), I32(2), I32(1))
