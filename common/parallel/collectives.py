"""The sums and copies between ranks within a forward pass: NCCL on CUDA, Gloo on a CPU."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from common.devices.interface import Device
from common.models.ranks import Ranks
from common.models.sharding import Shard
from common.parallel.control import FOR_EVER, Control


class Collectives(Ranks):
    def __init__(self, control: Control, device: Device, deterministic: bool) -> None:
        self.shard, self._control, self._kernels = Shard(control.rank, control.size), control, device.kernels
        self._on_gpu = device.place.type == "cuda"
        self._has_fixed_order = deterministic or not self._on_gpu
        with control.guarded():
            group = dist.new_group(timeout=FOR_EVER, backend="nccl" if self._on_gpu else "gloo")
        assert isinstance(group, dist.ProcessGroup)  # every rank is a member
        self._group = group
        if self._on_gpu:  # NCCL takes its memory at first use, which must come before the KV pool takes the rest
            x = torch.zeros(1, 16, device=device.place)
            self.add_up(x, x)
            self.gather(x, x, x.repeat(1, control.size))

    def hand_out(self, x: Tensor, rows: Tensor) -> None:
        self._in_place(x, rows, lambda own: dist.broadcast(own, 0, self._group))

    def add_up(self, x: Tensor, rows: Tensor) -> None:
        self._in_place(x, rows, self._add_up)

    def _add_up(self, own: Tensor) -> None:
        """The libraries' order of a sum depends on a value's index in the batch. That of two terms does not matter."""
        rank_count = self.shard.size
        if not self._has_fixed_order or rank_count == 2:
            dist.all_reduce(own, group=self._group)
            return
        # A reduce-scatter in rank order, then an all-gather: each rank adds up one slice for all.
        values = own.view(-1)
        padding = -len(values) % rank_count
        padded = torch.nn.functional.pad(values, (0, padding)) if padding else values
        received = torch.empty_like(padded)
        dist.all_to_all_single(received, padded, group=self._group)
        total, *terms = received.chunk(rank_count)
        for term in terms:
            total += term
        dist.all_gather_into_tensor(padded, total, self._group)
        if padding:
            values.copy_(padded[: len(values)])

    def gather(self, part: Tensor, rows: Tensor, out: Tensor) -> None:
        def collect(own: Tensor) -> None:
            parts = [] if self.shard.rank else list(own.new_empty(self.shard.size, *own.shape))
            dist.gather(own, parts, 0, self._group)
            for target, source in zip(out[: len(own)].split(own.shape[1], 1), parts, strict=False):
                target.copy_(source[:, : target.shape[1]])

        self._in_place(part, rows, collect)

    def _in_place(self, x: Tensor, rows: Tensor, exchange: Callable[[Tensor], object]) -> None:
        def action() -> None:
            live = x if self._on_gpu else x[: int(rows)]  # a graph has one size, and must not read `rows`
            if len(live):
                with self._control.guarded():
                    exchange(packed := live.contiguous())
                if packed is not live:
                    live.copy_(packed)

        self._kernels.between(action)

    def least(self, values: list[int]) -> list[int]:
        with self._control.guarded():
            dist.all_reduce(agreed := torch.tensor(values), dist.ReduceOp.MIN)
        return agreed.tolist()
