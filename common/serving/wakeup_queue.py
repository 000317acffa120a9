"""Schedules the streams' handlers so that they cannot starve admission."""

import asyncio
from collections import deque

_ARRIVAL_TIMEOUT_SECONDS = 0.002  # without a further call for this long, the backlog counts as empty
_MAX_PAUSE_SECONDS = 0.05


class WakeupQueue:
    """Resumes waiting tasks in FIFO order, one per event loop iteration, and pauses while calls keep arriving.

    grpc.aio accepts one call at a time, and each accept queues behind the completions of all pending writes. libuv
    accepts one connection per iteration. If every stream wrote in each iteration, the accept rate would fall with the
    batch size, and calls would wait in gRPC or in the listen backlog, where they can be neither counted nor refused.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiters = deque[asyncio.Future[None]]()
        self._is_scheduled = False
        self._pause_start_time = self._pause_end_time = 0.0
        self._overdue_count = 0  # waiters that the last pause delayed; they are resumed before the next pause
        self._is_paused = False

    def add(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        if not self._is_scheduled:
            self._wake_next()

    def record_arrival(self) -> None:
        """More calls may be queued behind this one. If no stream is being resumed, they need no pause."""
        if not self._is_scheduled or self._overdue_count:
            return
        now = self._loop.time()
        if not self._is_paused:
            self._is_paused, self._pause_start_time = True, now
        self._pause_end_time = min(now + _ARRIVAL_TIMEOUT_SECONDS, self._pause_start_time + _MAX_PAUSE_SECONDS)

    def _wake_next(self) -> None:
        if self._is_paused:
            if (remaining_seconds := self._pause_end_time - self._loop.time()) > 0:
                self._loop.call_later(remaining_seconds, self._wake_next)
                return
            self._is_paused, self._overdue_count = False, len(self._waiters)
        self._is_scheduled = bool(self._waiters)
        if self._is_scheduled:
            self._overdue_count = max(self._overdue_count - 1, 0)
            if not (waiter := self._waiters.popleft()).cancelled():
                waiter.set_result(None)
            self._loop.call_soon(self._wake_next)
