"""Decides where on the device each adapter lies, and which goes when another needs the room. It holds integers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Shelved(NamedTuple):
    adapter: int
    slot: int
    start: int
    stop: int


class Shelf:
    def __init__(self, size: int = 0, slots: int = 0) -> None:
        """With a slot for each sequence, one is always to be had."""
        self._size, self._free_slots = size, list(range(slots))
        self._held: OrderedDict[int, Shelved] = OrderedDict()  # least recently admitted first

    def hold(self, adapter: int, size: int, in_use: Callable[[], set[int]], loads: list[Shelved]) -> bool:
        """False if it has to wait for adapters in use. One that was not there is added to `loads`."""
        if adapter in self._held:
            self._held.move_to_end(adapter)
            return True
        used = in_use()
        if self._gap(size, (self._held[one] for one in used)) is None:
            return False
        idle = (one for one in list(self._held) if one not in used)
        while (start := self._gap(size, self._held.values())) is None or not self._free_slots:
            self._free_slots.append(self._held.pop(next(idle)).slot)
        self._held[adapter] = Shelved(adapter, self._free_slots.pop(), start, start + size)
        loads.append(self._held[adapter])
        return True

    def _gap(self, size: int, held: Iterable[Shelved]) -> int | None:
        start = 0
        for one in sorted(held, key=lambda one: one.start):
            if one.start - start >= size:
                break
            start = one.stop
        return start if start + size <= self._size else None
