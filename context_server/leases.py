"""Leases keep a prompt's KV cached between Prefill and its transfer. The engine drops them when it needs the pages.

They keep the prompt's readings too, so that those are computed only once. They give way in the same manner.
"""

import asyncio
import secrets

from common.engine.messages import EndLease
from common.serving.engine_client import EngineClient
from context_server.opening import Opening


class Leases:
    def __init__(self, engine: EngineClient, seconds: float, max_reading_bytes: int) -> None:
        self._engine, self.seconds, self._spare_bytes = engine, seconds, max_reading_bytes
        self._open: dict[bytes, tuple[int, bytes, asyncio.TimerHandle]] = {}
        self._openings: dict[bytes, Opening] = {}  # oldest first

    def grant(self, opening: Opening) -> bytes:
        """The id is random, so that it names nothing on a restarted server, and nobody can guess another's."""
        lease_id = secrets.token_bytes(16)
        timer = asyncio.get_running_loop().call_later(self.seconds, self.release, lease_id)
        self._open[lease_id] = opening.job.id, opening.job.cache_secret, timer
        if opening.readings:
            self._openings[lease_id] = opening
            self._spare_bytes -= opening.size
            while self._spare_bytes < 0:
                self._drop_opening(next(iter(self._openings)))
        return lease_id

    def cache_secret(self, lease_id: bytes) -> bytes | None:
        """Under which the lease's KV is found, even with reuse off."""
        return self._open[lease_id][1] if lease_id in self._open else None

    def opening(self, lease_id: bytes) -> Opening | None:
        return self._openings.get(lease_id)

    def release(self, lease_id: bytes) -> None:
        if lease := self._open.pop(lease_id, None):
            job_id, _, timer = lease
            timer.cancel()
            self._engine.send(EndLease(job_id))
            self._drop_opening(lease_id)

    def _drop_opening(self, lease_id: bytes) -> None:
        if opening := self._openings.pop(lease_id, None):
            self._spare_bytes += opening.size
