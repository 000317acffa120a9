"""Tells an engine that hangs from one that is slow, and ends it."""

import asyncio
from collections.abc import Awaitable, Callable

from common.resources import cpu_ticks
from common.serving.engine_client import EngineClient

_CHECK_SECONDS = 0.25
_STUCK_SECONDS = 1


class Watchdog:
    """It counts checks, not time, so that a pause of the whole machine is no hang."""

    def __init__(self, engine: EngineClient, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        # The engine owes an answer and does not even run. Work goes elsewhere, long before the engine is given up.
        self.is_stuck = False

    async def run(self, on_change: Callable[[bool], Awaitable[None]]) -> None:
        """`on_change` gets `is_stuck`."""
        engine, unanswered, motionless, ticks = self._engine, 0, 0, None
        while unanswered * _CHECK_SECONDS < self._timeout:
            engine.ping()
            await asyncio.sleep(_CHECK_SECONDS)
            ticks, before = cpu_ticks(engine.pid) if engine.owes_answer else None, ticks
            unanswered = unanswered + 1 if engine.owes_answer else 0
            motionless = motionless + 1 if engine.owes_answer and ticks == before else 0
            if self.is_stuck != (motionless * _CHECK_SECONDS >= _STUCK_SECONDS):
                self.is_stuck = not self.is_stuck
                await on_change(self.is_stuck)
            if motionless * _CHECK_SECONDS >= max(self._timeout / 4, _STUCK_SECONDS):
                engine.kill(f"the engine has not run for {motionless * _CHECK_SECONDS:g} s, though it has work")
                return
        engine.kill(f"the engine has made no progress for {self._timeout:g} s (--engine-timeout)")
