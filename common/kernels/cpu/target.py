"""The processor that kernels are compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another than the host."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_features = {feature[1:] for feature in _listed.split(",") if feature.startswith("+")}

IS_X86 = platform.machine() == "x86_64"
HAS_BF16_DOT = "avx512bf16" in _features
HAS_FLOAT16 = not IS_X86 or "f16c" in _features

# How many rows of sums fit in registers: at all, with a whole panel's width at once, and while decoding compact
# weights. Without AVX-512 a vector takes two registers or four.
ROWS_WITH_AVX512 = 12, 12, 8
TILE_ROWS, WIDE_ROWS, COMPACT_ROWS = ROWS_WITH_AVX512 if "avx512f" in _features else (6, 2, 4)

# Only these change results: vector width does not, since a vector always has the same number of lanes.
ARITHMETIC = "-".join([platform.machine(), *sorted(_features & {"avx512bf16", "fma"})])
