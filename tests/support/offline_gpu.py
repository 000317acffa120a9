"""Triton's real binder and compiler, for a GPU that is not there."""

import contextlib
from dataclasses import dataclass, field
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from common.kernels.cuda.gpu import Gpu, compile_concurrently

MAX_SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 100: 227 << 10}


@dataclass(frozen=True)
class OfflineGpu(Gpu):
    """It is also Triton's driver. Without one, the code for Hopper would not be compiled."""

    variants: dict = field(default_factory=dict)  # launches, by what Triton specialises it on

    def get_current_device(self):
        return self.capability  # Triton keeps a binder and compiled kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launch(self, kernel, grid, *arguments, uses_pdl=True, compile_only=False, **keywords):
        *_, binder = kernel.device_caches[self.get_current_device()]
        values, specialization, options = binder(*arguments, **keywords)
        assert min(grid) > 0
        for (name, value), (bound_type, _) in zip(values.items(), specialization, strict=True):
            assert is_launchable(value, bound_type), f"{kernel.__name__}: {name}={value!r} is bound as {bound_type}"
        key = kernel.__name__, tuple(specialization), tuple(options.items()), uses_pdl
        self.variants.setdefault(key, partial(super().launch, kernel, grid, *arguments, uses_pdl=uses_pdl, **keywords))

    def compile_variants(self):
        return compile_concurrently(list(self.variants.values()))


def is_launchable(value, bound_type):
    """Whether the launcher can convert `value` to the type that the binder gave it."""
    if bound_type == "constexpr":
        return True
    if isinstance(value, torch.Tensor):
        return value.is_meta and bound_type.startswith("*")
    if isinstance(value, int):
        return bound_type == "i32" and -(1 << 31) <= value < 1 << 31
    if isinstance(value, float):
        return bound_type == "fp32"
    return value is not None and bound_type.startswith("tensordesc")


@contextlib.contextmanager
def activate_offline_gpu(capability):
    gpu = OfflineGpu(torch.device("meta"), "offline", capability, 132, MAX_SHARED_BYTES[capability])
    triton.runtime.driver.set_active(gpu)
    try:
        yield gpu
    finally:
        triton.runtime.driver.set_active(None)  # the default driver is looked up again at its next use
