"""Opens the device that the options ask for. Each is imported only when chosen, as each needs its own compiler."""

import os

import torch

from common.devices.interface import Device
from common.devices.nvidia_driver import check_cpu_fallback, describe_cuda_failure
from common.devices.sharing import Sharing
from common.errors import StartupError
from common.options import Options


def open_device(dtype: torch.dtype, options: Options, sharing: Sharing) -> Device:
    if options.device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":  # the CUDA kernels, without a GPU
        from common.devices.host import HostDevice
        from common.kernels.cuda.backend import TritonKernels
        from common.kernels.cuda.gpu import INTERPRETER

        if dtype == torch.bfloat16:
            raise StartupError("Triton's interpreter computes bfloat16 wrongly: use --dtype float32 or float16")
        kernels = TritonKernels(dtype, INTERPRETER, options.deterministic)
        return HostDevice(kernels, options, sharing)
    if options.device != "cpu" and torch.cuda.is_available():
        from common.devices.cuda import CudaDevice

        return CudaDevice(dtype, options, sharing)
    if options.device == "cuda":
        raise StartupError(f"--device cuda: no GPU is usable: {describe_cuda_failure()}")
    if options.device == "auto":
        check_cpu_fallback()
    if options.device_id or options.gpu_weights_fraction < 1:
        raise StartupError("--device-id and --gpu-weights-fraction need a GPU, and this server runs on the CPU")
    from common.devices.cpu import CpuDevice

    return CpuDevice(dtype, options, sharing)
