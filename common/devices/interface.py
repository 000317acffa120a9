"""What the engine may ask of a device.

Work runs in the order in which it was asked for, but maybe much later. Work inside `copy_stream` has an order of
its own, and may overtake the rest or fall behind it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from common.devices.sharing import Cores
from common.kernels.interface import Kernels
from common.models.card import ModelCard
from common.models.sharding import WHOLE, Shard
from common.models.weights import Weights
from common.speculation.worth import Costs


class Marker(Protocol):
    """A point in the order of work."""

    def query(self) -> bool:
        """Whether all work before it has completed."""

    def synchronize(self) -> None: ...


class StepShape(NamedTuple):
    tokens: int
    blocks: int
    outputs: int
    has_detours: bool  # some draft is a tree
    has_adapters: bool = False

    def fits(self, step: "StepShape") -> bool:
        """Whether `step` can be padded to this shape."""
        sizes_fit = step.tokens <= self.tokens and step.blocks <= self.blocks and step.outputs <= self.outputs
        return sizes_fit and step.has_detours <= self.has_detours and step.has_adapters == self.has_adapters


class Device(Protocol):
    place: torch.device
    steps_ahead: int  # how many steps may be unfinished when the host launches another
    cores: Cores | None  # if steps run on the host's cores
    default_batch_size: int
    default_num_tokens: int
    draft_costs: Costs
    warm_up_steps: tuple[tuple[int, int], ...]  # (sequences, tokens each) that reach every variant of every kernel

    @property
    def kernels(self) -> Kernels: ...

    def load_weights(self, card: ModelCard, shard: Shard = WHOLE) -> Weights: ...

    def pool_bytes(self, whole_context: int) -> int:
        """The memory that the KV pool may take now, given the bytes that the longest sequence needs."""

    def allocate_pool(self, shape: tuple[int, ...]) -> Tensor: ...

    def allocate_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that `copy` can reach."""

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        """The shapes of step to record, smallest first. A step takes the first that fits, or runs unrecorded."""

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Returns a faster way to do what `calls` does. It may run `calls` too."""

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        """`values` may be changed as soon as this returns."""

    def download(self, source: Tensor) -> Tensor:
        """A new host tensor, to be read once a later marker has been reached."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Within the device; or to or from host memory that `allocate_host` or `staging_for` has prepared."""

    def staging_for(self, host: Tensor) -> Tensor:
        """Prepares host memory for `copy`, and returns memory of its size that kernels can reach: maybe itself."""

    def mark(self) -> Marker: ...

    def copy_stream(self, after: Marker) -> AbstractContextManager[object]: ...
