"""A pytest plug-in that builds the CPU kernels as for AVX-512 BF16, with its two instructions spelled out."""

from common.kernels.cpu import ir, target

target.HAS_BF16_DOT = True  # `ir` has read it already, and so rounds to bfloat16 without the instruction
target.TILE_ROWS, target.WIDE_ROWS, target.COMPACT_ROWS = target.ROWS_WITH_AVX512
_call = ir.call


def call(b, name, returns, *arguments):
    if name != "llvm.x86.avx512bf16.dpbf16ps.512":
        return _call(b, name, returns, *arguments)
    total, *operands = arguments
    left, right = (ir.split_pairs(b, b.bitcast(operand, ir.WORDS)) for operand in operands)
    for half in 1, 0:  # the instruction's order
        total = ir.multiply_add(b, left[half], right[half], total)
    return total


ir.call = call
