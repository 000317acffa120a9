"""Work that is repeated in the background, and that a request may ask to have done now."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable

from generation_server.link import Dialler

log = logging.getLogger(__name__)
_LEAST_PAUSE_SECONDS = 0.05  # however many requests ask


class Routine:
    def __init__(self, dialler: Dialler, work: Callable[[], Awaitable[None]], interval: float) -> None:
        self._work, self._interval = work, interval
        self._hurry, self._this_run, self._next_run = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._began, self._ended = math.inf, -math.inf
        self._task = contextvars.Context().run(dialler.in_background, self._repeat())  # it belongs to no call

    @property
    def running_for(self) -> float:
        return max(0, time.monotonic() - self._began)

    @property
    def has_just_run(self) -> bool:
        return time.monotonic() - self._ended < _LEAST_PAUSE_SECONDS

    async def run_now(self) -> None:
        """Returns when a run has ended that began after this call."""
        self._hurry.set()
        await self._next_run.wait()

    async def until_idle(self) -> None:
        await self._this_run.wait()

    def stop(self) -> None:
        self._task.cancel()
        self._this_run.set()

    async def _repeat(self) -> None:
        while True:
            self._this_run, self._next_run, self._began = self._next_run, asyncio.Event(), time.monotonic()
            self._hurry.clear()
            try:
                await self._work()
            except Exception:  # such as no thread to be had just now; without its routines, a server goes blind
                log.exception("a background task has failed, and will be repeated")
            self._began, self._ended = math.inf, time.monotonic()
            self._this_run.set()
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval - _LEAST_PAUSE_SECONDS):
                    await self._hurry.wait()
