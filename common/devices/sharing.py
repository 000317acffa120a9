"""How the two servers of `splitserve serve` divide one machine."""

import contextlib
import mmap
import os
import select
from typing import NamedTuple

import msgspec

from common.resources import memory_file

_WORD_BYTES = 8


class BusySignal:
    """Whether a server is using its cores: a shared word to read, and a descriptor that is readable while it is 0."""

    def __init__(self, word_fd: int, idle_fd: int) -> None:
        self.word = memoryview(mmap.mmap(word_fd, _WORD_BYTES)).cast("q")
        self._idle_fd = idle_fd

    def __bool__(self) -> bool:
        return bool(self.word[0])

    def set(self, busy: bool) -> None:
        if busy and not self:
            with contextlib.suppress(BlockingIOError):  # a server before this one may have died between two lines
                os.eventfd_read(self._idle_fd)
            self.word[0] = 1
        elif self and not busy:
            self.word[0] = 0
            os.eventfd_write(self._idle_fd, 1)

    def fileno(self) -> int:
        return self._idle_fd

    def wait_until_idle(self) -> None:
        select.select([self], [], [])


class Cores(NamedTuple):
    """How a server that computes on the CPU shares its time."""

    token_gap: float  # seconds
    slowdown: float  # of a step, without the neighbour's cores
    busy: BusySignal | None
    neighbour: BusySignal | None


class Sharing(msgspec.Struct, frozen=True):
    """The default describes a server that has the machine to itself."""

    index: int = 0
    signal_fds: tuple[tuple[int, int], ...] = ()  # of each server's BusySignal
    rank: int = 0  # within the server. Only the first has those descriptors

    @staticmethod
    def between_two() -> tuple["Sharing", "Sharing"]:
        signal_fds = tuple((memory_file("cores"), os.eventfd(1, os.EFD_NONBLOCK)) for _ in range(2))
        for word_fd, _ in signal_fds:
            os.ftruncate(word_fd, _WORD_BYTES)
        return Sharing(0, signal_fds), Sharing(1, signal_fds)

    @property
    def servers(self) -> int:
        return len(self.signal_fds) or 1

    @property
    def inherited_fds(self) -> list[int]:
        return [fd for fds in self.signal_fds for fd in fds]

    def own_threads(self, threads: int) -> int:
        return max(1, (threads + self.index) // self.servers)

    def clear_signal(self) -> None:
        """For a server that has died, so that the other may use its cores."""
        BusySignal(*self.signal_fds[self.index]).set(False)

    def signals(self) -> tuple[BusySignal, BusySignal] | tuple[None, None]:
        """Ours and the other server's."""
        if self.rank or not self.signal_fds:
            return None, None
        return BusySignal(*self.signal_fds[self.index]), BusySignal(*self.signal_fds[1 - self.index])
