"""The two ways in which a transfer's frames leave: in its stream, or exposed for the receiver to read through NIXL."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from common.engine.messages import Failed, FrameSent, SlotFree
from common.errors import RequestError
from common.serving.engine_client import EngineClient, ExportedKv, Inbox
from common.transfer.frames import fill_frame
from common.transfer.nixl_agent import Agent
from splitserve.v1 import TransferResponse

Write = Callable[[TransferResponse], Awaitable[None]]
_FRAMES_IN_A_RESPONSE = 16


class Outlet:
    """For one transfer. This one writes frames into the stream."""

    def __init__(self, engine: EngineClient, job_id: int, write: Write) -> None:
        self._engine, self._job_id, self._write = engine, job_id, write

    async def send(self, frames: list[ExportedKv]) -> None:
        for frame in frames:
            fill_frame((response := TransferResponse()).frame, self._engine.ring.layouts, frame.span, frame.data)
            await self._write(response)
            self._engine.send(FrameSent(self._job_id))

    async def finish(self) -> None:
        """After the last response."""

    def close(self) -> None:
        pass


class Exposures:
    """The frames of all transfers that wait to be read."""

    def __init__(self, agent: Agent, patience: float) -> None:
        self.agent, self.patience = agent, patience
        self.outlets: dict[int, ExposingOutlet] = {}  # by ticket

    def confirm(self, tickets: list[int]) -> bool:
        is_intact = all(ticket in self.outlets for ticket in tickets)
        for ticket in tickets:
            if outlet := self.outlets.pop(ticket, None):
                outlet.note_read(ticket)
        return is_intact


class ExposingOutlet(Outlet):
    """A slot is given up when the call ends, read or not. A late reader then learns that from its confirmation."""

    def __init__(self, engine: EngineClient, job_id: int, write: Write, exposures: Exposures, inbox: Inbox) -> None:
        super().__init__(engine, job_id, write)
        self._exposures, self._inbox, self._agent = exposures, inbox, exposures.agent.metadata
        self._slots: dict[int, int] = {}  # by ticket
        self._timer: asyncio.TimerHandle | None = None
        self._is_settled = asyncio.Event()
        self._is_settled.set()

    async def send(self, frames: list[ExportedKv]) -> None:
        ring = self._engine.ring
        for first in range(0, len(frames), _FRAMES_IN_A_RESPONSE):
            response = TransferResponse()
            response.exposed.agent, self._agent = self._agent, b""
            for frame in frames[first : first + _FRAMES_IN_A_RESPONSE]:
                part, ticket = ring.part(frame.slot, frame.span), secrets.randbits(64)
                address, size = self._exposures.agent.address + part.start, part.stop - part.start
                fill_frame(
                    response.exposed.frames.add(address=address, size=size, ticket=ticket).frame,
                    ring.layouts,
                    frame.span,
                )
                self._slots[ticket], self._exposures.outlets[ticket] = frame.slot, self
            if self._timer is None:
                self._watch()
            await self._write(response)

    def note_read(self, ticket: int) -> None:
        assert self._inbox.kept_slots is not None
        self._inbox.kept_slots.remove(slot := self._slots.pop(ticket))
        self._engine.send(SlotFree(slot))
        self._engine.send(FrameSent(self._job_id))
        self._watch()

    def _watch(self) -> None:
        """A receiver that stops reading must not keep the ring from others."""
        if self._timer:
            self._timer.cancel()
        self._timer = (
            asyncio.get_running_loop().call_later(self._exposures.patience, self._give_up) if self._slots else None
        )
        (self._is_settled.clear if self._slots else self._is_settled.set)()

    def _give_up(self) -> None:
        self._inbox.put(Failed(self._job_id, 0, "UNAVAILABLE", self._complaint))
        self._is_settled.set()

    @property
    def _complaint(self) -> str:
        return f"the caller has read no frame for {self._exposures.patience:g} s"

    async def finish(self) -> None:
        await self._is_settled.wait()
        if self._slots:
            raise RequestError(self._complaint, "UNAVAILABLE")

    def close(self) -> None:
        for ticket in self._slots:
            del self._exposures.outlets[ticket]
        self._slots.clear()
        self._watch()
