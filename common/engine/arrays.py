"""Named int32 arrays that share one buffer, so that filling them takes one upload."""

import numpy as np
import torch
from torch import Tensor

from common.devices.interface import Device


class Arrays:
    def __init__(self, device: Device, sizes: dict[str, int]) -> None:
        # Each array starts at a multiple of 16 bytes, which Triton specialises on.
        starts = np.cumsum([0, *(size + -size % 4 for size in sizes.values())]).tolist()
        self._device, self._starts = device, dict[str, int](zip(sizes, starts, strict=False))
        self._host = np.zeros(starts[-1], np.int32)
        self._buffer = torch.zeros(starts[-1], dtype=torch.int32, device=device.place)

    def upload(self, **arrays: list[int]) -> None:
        """The others keep their values."""
        for name, values in arrays.items():
            self._host[self._starts[name] : self._starts[name] + len(values)] = values
        self._device.upload(self._buffer, self._host)

    def view(self, name: str, size: int = 1) -> Tensor:
        return self._buffer[self._starts[name] : self._starts[name] + size]
