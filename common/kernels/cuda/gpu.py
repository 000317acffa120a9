"""The GPU that kernels are launched on, and the options of every launch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton

from common.resources import usable_cores


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: int  # 90 for compute capability 9.0
    multiprocessor_count: int
    max_shared_bytes: int  # of one program

    @staticmethod
    def from_device(device: torch.device) -> "Gpu":
        properties = torch.cuda.get_device_properties(device)
        return Gpu(
            device=device,
            name=properties.name,
            capability=10 * properties.major + properties.minor,
            multiprocessor_count=properties.multi_processor_count,
            max_shared_bytes=properties.shared_memory_per_block_optin,
        )

    @property
    def has_tma(self) -> bool:
        """On Blackwell, descriptors of small tensors need a workaround for the driver that Triton 3.6 lacks."""
        triton_version = tuple(map(int, triton.__version__.split(".")[:2]))
        return self.capability == 90 or (self.capability > 90 and triton_version >= (3, 9))

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: object,
        uses_pdl: bool = True,
        compile_only: bool = False,
        **keywords: object,
    ) -> Any:
        """Returns the compiled kernel. With `uses_pdl`, it may start before the last one has ended: see `chain`."""
        return kernel.run(
            *arguments,
            **keywords,
            grid=grid,
            warmup=compile_only,
            launch_pdl=uses_pdl and self.capability >= 90,
            enable_fp_fusion=False,  # or the compiler could round differently in two variants of a kernel
        )


def compile_concurrently(launches: Sequence[Callable[..., Any]]) -> list[Any]:
    """Returns the kernels of these calls of `Gpu.launch`, which are compiled but not run."""
    with ThreadPoolExecutor(usable_cores()) as threads, triton.AsyncCompileMode(threads):
        for launch in launches:
            launch(compile_only=True)
    return [launch(compile_only=True) for launch in launches]  # the first calls return only futures


INTERPRETER = Gpu(torch.device("cpu"), "interpreter", capability=90, multiprocessor_count=2, max_shared_bytes=227 << 10)


def round_up_to_power_of_2(size: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (size - 1).bit_length())
