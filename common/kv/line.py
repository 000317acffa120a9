"""A priority queue that anyone can leave."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Any


class Line[Item: Hashable]:
    """The lowest rank is first, and among equals the one that has waited longest."""

    def __init__(self) -> None:
        self._heap: list[list[Any]] = []  # [rank, number, item], where the item of one who has left is None
        self._entries: dict[Item, list[Any]] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def first(self) -> Item:
        while self._heap[0][2] is None:
            heapq.heappop(self._heap)
        item: Item = self._heap[0][2]
        return item

    def list_first(self, count: int) -> list[Item]:
        return [item for _, _, item in heapq.nsmallest(count, self._entries.values())]

    def rank_of(self, item: Item) -> Any:
        return self._entries[item][0] if item in self._entries else None

    def add(self, item: Item, rank: Any) -> None:
        entry = self._entries[item] = [rank, next(self._numbers), item]
        heapq.heappush(self._heap, entry)

    def discard(self, item: Item) -> None:
        if entry := self._entries.pop(item, None):
            entry[2] = None
            if len(self._heap) > 2 * len(self._entries):
                self._heap = sorted(self._entries.values())
