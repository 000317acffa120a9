"""The CPU kernels as compiled for other processors than this one."""

import os
import platform
import subprocess
import sys

import pytest

from common.kernels.cpu import target
from tests.support.servers import Server, answer, cold_request, sources

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the whole suite takes the portable path here")
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


def run_kernel_suites(environment, *flags):
    files = "tests/test_kernels.py", "tests/test_compact_weights.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *flags, *files]
    ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout


@pytest.mark.slow
def test_the_kernel_suite_passes_with_avx2():
    run_kernel_suites(AVX2)


@pytest.mark.skipif(target.HAS_BF16_DOT, reason="the whole suite uses the real instructions here")
@pytest.mark.slow
def test_the_kernel_suite_passes_with_emulated_avx512_bf16(tmp_path):
    run_kernel_suites({"XDG_CACHE_HOME": str(tmp_path)}, "-p", "tests.support.emulated_bf16", "-k", "not float32")


@pytest.mark.slow
def test_vector_width_does_not_change_float32_results(tiny, unsplit, context):
    with Server("generation", tiny, context=context.address, environment=AVX2) as narrow:
        result = narrow.generate(cold_request(70))
        assert "avx512" not in narrow.log
    assert (answer(result), sources(result)) == (answer(unsplit.generate(cold_request(70))), (0, 70, 0))
