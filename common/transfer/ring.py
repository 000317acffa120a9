"""Shared memory through which frames pass between a server's two processes.

It is a memfd, because a container's /dev/shm may be as small as 64 MB. Frames go one way in each server. The
writer hands out the slots, and gets each back once the reader has copied it.
"""

import mmap
import os

from common.kv.groups import Span
from common.models.card import ModelCard
from common.options import Options
from common.resources import memory_file
from common.transfer.layout import frame_layouts


def create_ring() -> int:
    return memory_file("kv")


class Ring:
    def __init__(self, descriptor: int, card: ModelCard, options: Options) -> None:
        self.layouts = frame_layouts(card)
        self._slot_bytes = -(-max(layout.frame_bytes for layout in self.layouts) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.slots = max(1, (options.transfer_buffer_mib << 20) // self._slot_bytes)
        os.ftruncate(descriptor, self.slots * self._slot_bytes)
        self.memory = memoryview(mmap.mmap(descriptor, 0))

    def part(self, slot: int, span: Span) -> slice:
        start = slot * self._slot_bytes
        return slice(start, start + (span.stop - span.start) * self.layouts[span.group].token_bytes)
