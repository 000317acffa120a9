"""Copies one rank's heads of a frame between its pool and the ring."""

import torch

from common.devices.interface import Marker
from common.engine.runner import Runner
from common.kv.groups import Span
from common.transfer.ring import Ring


class FrameCopier:
    def __init__(self, runner: Runner, ring: Ring) -> None:
        self._kv, self._device, self._shard, self._ring = runner.kv, runner.device, runner.shard, ring
        self._host = torch.frombuffer(ring.memory, dtype=torch.uint8)
        self._staging = self._device.staging_for(self._host)
        self._kv_slots = self._kv.slot_buffer(max(layout.frame_tokens for layout in ring.layouts))

    def launch(self, group: int, places: list[int], slot: int, inward: bool) -> Marker:
        device, shard, heads = self._device, self._shard, self._ring.layouts[group].kv_heads
        own = shard.span(heads, count := self._kv.shapes[group].group.kv_heads)
        part = self._ring.part(slot, Span(group, 0, len(places)))
        host, staging = (memory[part].view(heads, -1)[own].flatten() for memory in (self._host, self._staging))
        with device.copy_stream(after=self._kv.pages_copied):
            if not inward and shard.rank and shard._replace(rank=shard.rank - 1).span(heads, count) == own:
                return device.mark()  # the rank before has the same head
            if inward:
                device.copy(staging, host)
            self._kv.copy_frame(group, places, self._kv_slots, staging.view(device.kernels.dtype), inward)
            if not inward:
                device.copy(host, staging)
            return device.mark()
