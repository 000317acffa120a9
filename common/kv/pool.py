"""Counts who holds each KV page of one group, and decides which cached page goes when one is needed."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from common.kv.groups import PoolShape
from common.kv.line import Line
from common.kv.prefix_index import TOKEN_BYTES, Key, PrefixIndex, Spelled
from common.kv.retention import USUAL, Keep

HOLE = -1  # in a page table, where the window has moved on


@dataclass(frozen=True)
class Reuse:
    keeps_idle: bool = True  # pages stay cached when nobody holds them
    is_partial: bool = True  # a page that only begins like a prompt is copied
    offload_priority: int = 30  # pages below it are dropped, not moved to the host
    clock: Callable[[], float] = time.monotonic


class _Tier:
    """The pages of one memory that nobody holds."""

    def __init__(self, pages: range) -> None:
        self.free = list(reversed(pages))  # a stack, so that untouched memory stays untouched
        self._idle: dict[int, OrderedDict[int, None]] = {}  # by priority, least recently used first
        self.idle_count = 0

    @property
    def available(self) -> int:
        return len(self.free) + self.idle_count

    @property
    def victim(self) -> int:
        return next(iter(self._idle[min(self._idle)]))

    def rest(self, page: int, priority: int) -> None:
        self._idle.setdefault(priority, OrderedDict())[page] = None
        self.idle_count += 1

    def hasten(self, page: int, priority: int) -> None:
        self._idle[priority].move_to_end(page, last=False)

    def wake(self, page: int, priority: int) -> None:
        del self._idle[priority][page]
        self.idle_count -= 1
        if not self._idle[priority]:
            del self._idle[priority]


class PagePool:
    """A page is held (by sequences or leases), or idle but still cached, or free. Host pages follow the device's."""

    def __init__(self, shape: PoolShape, reuse: Reuse) -> None:
        self.shape, self._reuse = shape, reuse
        total = shape.pages + shape.host_pages
        self.index = PrefixIndex()
        self.copies: list[tuple[int, int]] = []  # (target, source), for the device to make in this order
        self.offloaded = self.onboarded = 0  # pages so far
        self._device, self._host = _Tier(range(shape.pages)), _Tier(range(shape.pages, total))
        self._holders, self._keeps = [0] * total, [USUAL] * total
        self._expiries: Line[int] = Line()  # of idle pages

    @property
    def available(self) -> int:
        return self._device.available

    def is_on_host(self, page: int) -> bool:
        return page >= self.shape.pages

    def is_private(self, page: int) -> bool:
        """Whether its holder may write to it."""
        return self._holders[page] == 1 and page not in self.index

    def take(self) -> int:
        """One must be available."""
        if not self._device.free:
            self._expire()
            self._evict(self._device.victim)
        self._holders[page := self._device.free.pop()] = 1
        return page

    def onboard(self, page: int) -> int:
        """Swaps the caller's hold on a host page for one on its copy, which takes its place in the cache."""
        self.copies.append((target := self.take(), page))
        self._move(page, target)
        self.release([page])
        self.onboarded += 1
        return target

    def offer(self, key: Key, spelled: Spelled, page: int, keep: Keep) -> None:
        """Caches a held page, unless another has these tokens."""
        shared, other = self.index.closest(key, spelled)
        if shared * TOKEN_BYTES == len(spelled):
            self.share([other])
            self.prefer(other, keep)
            self.release([other])
        elif page not in self.index:
            self.index.add(key, spelled, page)
            self._keeps[page] = keep

    def prefer(self, page: int, keep: Keep) -> None:
        """For a cached page that is held. Nobody can lower what another request has asked for."""
        self._keeps[page] = self._keeps[page].raised_by(keep)

    def share(self, pages: Iterable[int]) -> None:
        self._expire()
        for page in pages:
            if page != HOLE:
                if not self._holders[page]:
                    self._wake(page)
                self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted first, since it is useless without its beginning
            if page == HOLE:
                continue
            assert self._holders[page] > 0
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self.index and self._reuse.keeps_idle:
                self._rest(page)
            else:
                self._free(page)

    def shed(self, page: int, stays_cached: bool) -> None:
        """Releases one that a window has left. It goes first, or one long prompt would evict every cached window."""
        self.release([page])
        if not self._holders[page] and page in self.index:
            if stays_cached:
                self._device.hasten(page, self._keeps[page].priority)
            else:
                self._wake(page)
                self._free(page)

    def _tier(self, page: int) -> _Tier:
        return self._host if self.is_on_host(page) else self._device

    def _rest(self, page: int, expiry: float | None = None) -> None:
        priority, seconds = self._keeps[page]
        self._tier(page).rest(page, priority)
        if seconds < math.inf:
            self._expiries.add(page, self._reuse.clock() + seconds if expiry is None else expiry)

    def _wake(self, page: int) -> None:
        self._tier(page).wake(page, self._keeps[page].priority)
        self._expiries.discard(page)

    def _free(self, page: int) -> None:
        self.index.discard(page)
        self._keeps[page] = USUAL
        self._tier(page).free.append(page)

    def _move(self, page: int, target: int) -> None:
        self.index.move(page, target)
        self._keeps[target] = self._keeps[page]

    def _expire(self) -> None:
        while self._expiries and self._expiries.rank_of(page := self._expiries.first) <= self._reuse.clock():
            self._wake(page)
            self._keeps[page] = USUAL
            self._rest(page)

    def _evict(self, page: int) -> None:
        expiry, priority, host = self._expiries.rank_of(page), self._keeps[page].priority, self._host
        self._wake(page)
        if not self.is_on_host(page) and priority >= self._reuse.offload_priority:
            if host.idle_count and not host.free and self._keeps[host.victim].priority <= priority:
                self._evict(host.victim)
            if host.free:
                self.copies.append((target := host.free.pop(), page))
                self._move(page, target)
                self._rest(target, expiry)
                self.offloaded += 1
        self._free(page)
