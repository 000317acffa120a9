"""Reads exposed frames through NIXL, from a context server's ring into this server's."""

import asyncio
import contextlib
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from common.engine.messages import Frame
from common.kv.groups import Span
from common.serving.engine_client import EngineClient
from common.transfer.frames import check_values
from common.transfer.nixl_agent import Agent, NixlError, Piece
from generation_server.link import Confirm, Dialler
from splitserve.v1 import ExposedFrame

_KNOWN_AGENTS = 256
_LONGEST_PAUSE_SECONDS = 0.5


class Puller:
    """A read cannot be called back. Its slots stay out of use until it is over, whatever has become of its request."""

    def __init__(self, agent: Agent, engine: EngineClient, dialler: Dialler) -> None:
        self._agent, self._engine, self._dialler = agent, engine, dialler
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._names: OrderedDict[bytes, bytes] = OrderedDict()  # by metadata, least recently used first
        # One read at a time from each agent, so that one which hangs takes few slots with it.
        self._turns = weakref.WeakValueDictionary[bytes, asyncio.Lock]()

    async def pull(
        self, job_id: int, metadata: bytes, frames: Sequence[tuple[Span, ExposedFrame]], confirm: Confirm
    ) -> int:
        """Passes some of the first on to the engine, and returns how many."""
        ring, free = self._engine.ring, self._engine.free_slots
        turn = self._turns.setdefault(metadata, asyncio.Lock())
        with contextlib.ExitStack() as waiting:
            try:
                async with asyncio.timeout(self._dialler.patience):
                    await turn.acquire()
                    waiting.callback(turn.release)
                    slots = [await free.get()]
            except TimeoutError:
                raise NixlError("earlier reads have not ended") from None
            waiting.pop_all()
        # At most half of what is left, so that reads which hang leave some for other servers.
        slots += (free.get_nowait() for _ in range(min(len(frames) - 1, free.qsize() // 2)))
        frames = frames[: len(slots)]
        parts = [ring.part(slot, span) for slot, (span, _) in zip(slots, frames, strict=True)]
        into = [(self._agent.address + part.start, part.stop - part.start) for part in parts]
        reading = self._dialler.in_background(
            self._read(metadata, into, [(one.address, one.size) for _, one in frames])
        )
        reading.add_done_callback(lambda _: turn.release())
        try:
            if not (await asyncio.wait([reading], timeout=self._dialler.patience))[0]:
                raise NixlError(f"a read has not ended in {self._dialler.patience:g} s")
            reading.result()
            if not await confirm([one.ticket for _, one in frames]):
                raise NixlError("the sender gave up frames before they were read")
            for part, (span, _) in zip(parts, frames, strict=True):
                check_values(ring.memory[part], ring.layouts[span.group])
        except BaseException:
            reading.add_done_callback(lambda _: self._give_back(reading, slots))
            raise
        for slot, (span, _) in zip(slots, frames, strict=True):
            self._engine.send(Frame(job_id, slot, span))
        return len(slots)

    def _give_back(self, reading: "asyncio.Task[None]", slots: list[int]) -> None:
        if not reading.cancelled():  # which happens only as the server stops
            reading.exception()
            for slot in slots:
                self._engine.free_slots.put_nowait(slot)

    async def _read(self, metadata: bytes, into: list[Piece], source: list[Piece]) -> None:
        async with self._knowing(metadata) as name:
            # The list lets the thread drop the handle, which calls the agent.
            handle, began = [await self._in_thread(self._agent.prepare_read, name, into, source)], time.monotonic()
            try:
                is_new = True
                while not await self._in_thread(lambda is_new=is_new: self._agent.advance(handle[0], is_new)):
                    is_new = False
                    await asyncio.sleep(min((time.monotonic() - began) / 16, _LONGEST_PAUSE_SECONDS))
            finally:
                self._thread.submit(handle.clear)

    @contextlib.asynccontextmanager
    async def _knowing(self, metadata: bytes) -> AsyncIterator[bytes]:
        """An agent is met anew after an error. Servers come and go, so only so many are kept."""
        try:
            if metadata not in self._names:
                self._names[metadata] = await self._in_thread(self._agent.meet, metadata)
            self._names.move_to_end(metadata)
            yield self._names[metadata]
        except NixlError:
            if metadata in self._names:
                self._thread.submit(self._agent.forget, self._names.pop(metadata))
            raise
        finally:
            if len(self._names) > _KNOWN_AGENTS and (oldest := next(iter(self._names))) not in self._turns:
                self._thread.submit(self._agent.forget, self._names.pop(oldest))

    async def _in_thread(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
