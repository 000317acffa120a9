"""A device whose memory is the host's, and whose work is done when the call returns."""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from common.devices.interface import Marker, StepShape
from common.devices.sharing import Cores, Sharing
from common.kernels.interface import Kernels
from common.models.card import ModelCard
from common.models.sharding import WHOLE, Shard
from common.models.weights import Weights, packed_weights
from common.options import Options
from common.resources import advise_huge_pages, free_memory
from common.speculation.worth import Costs

_DEFAULT_POOL_BYTES = 4 << 30  # cached prefixes fill any pool in time, and host memory has other users


def host_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """It takes no memory until it is touched."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    advise_huge_pages(memory)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class _Reached:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class HostDevice:
    place = torch.device("cpu")
    steps_ahead = 0
    cores: Cores | None = None
    default_batch_size = 64
    default_num_tokens = 256
    draft_costs = Costs(step=5, checking=0.5, busy=16, short_steps=(4.5, 6.7, 6.7, 7.2))  # measured with AVX2
    warm_up_steps: tuple[tuple[int, int], ...] = ((1, 1),)

    def __init__(self, kernels: Kernels, options: Options, sharing: Sharing) -> None:
        self.kernels, self._options, self._sharing = kernels, options, sharing
        self._mapped_bytes = 0  # of weights, which must stay in memory though the system counts them as free

    def load_weights(self, card: ModelCard, shard: Shard = WHOLE) -> Weights:
        return dict(packed_weights(card, self.kernels, self.place, shard))

    def pool_bytes(self, whole_context: int) -> int:
        fraction = self._options.kv_cache_memory_fraction
        ranks = self._options.tensor_parallel
        allowed = int((free_memory() / ranks - self._mapped_bytes) * (fraction or 0.5) / self._sharing.servers)
        sized = fraction or self._options.kv_cache_max_tokens
        return allowed if sized else min(allowed, max(_DEFAULT_POOL_BYTES // ranks, whole_context))

    def allocate_pool(self, shape: tuple[int, ...]) -> Tensor:
        return host_tensor(shape, self.kernels.dtype)

    def allocate_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return host_tensor(shape, dtype)

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return []

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        target.numpy()[...] = values

    def download(self, source: Tensor) -> Tensor:
        return source.clone()

    def copy(self, target: Tensor, source: Tensor) -> None:
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)

    def staging_for(self, host: Tensor) -> Tensor:
        return host

    def mark(self) -> Marker:
        return _Reached()

    def copy_stream(self, after: Marker) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()
