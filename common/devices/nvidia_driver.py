"""Explains why torch finds no GPU, so that a server does not run on the CPU by accident."""

import logging
import os
from pathlib import Path

import torch

from common.errors import StartupError

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"
_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA's major version


def describe_cuda_failure() -> str:
    """Call it only if torch.cuda.is_available() is false."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    description = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    if min_driver_version := _MIN_DRIVER_VERSIONS.get(torch.version.cuda.partition(".")[0]):
        description += f", which needs NVIDIA driver {min_driver_version} or later"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        description += f". It reports: {error}"
    return description


def check_cpu_fallback() -> None:
    """Raises if this process has been given a GPU that a CUDA build of torch cannot use. Warns of any other GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    # A container has device files only for its own GPUs, but sees all of its host's on the PCI bus.
    has_device_file = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if has_device_file and torch.version.cuda:
        raise StartupError(
            f"--device auto: an NVIDIA GPU is present but unusable (--device cpu serves without it): "
            f"{describe_cuda_failure()}"
        )
    if has_device_file or any(map(_is_nvidia_gpu, _PCI_DEVICES.glob("*"))):
        log.warning("serving on the CPU, although this host has an NVIDIA GPU: %s", describe_cuda_failure())


def _is_nvidia_gpu(pci_device: Path) -> bool:
    is_nvidia = (pci_device / "vendor").read_text().strip() == _NVIDIA_VENDOR_ID
    return is_nvidia and (pci_device / "class").read_text().startswith(_DISPLAY_CONTROLLER_CLASS)
