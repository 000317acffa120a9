"""The front end's side of the engine process."""

import asyncio
import contextlib
import itertools
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from common.devices.sharing import Sharing
from common.engine import link
from common.engine.messages import (
    Admitted,
    Cancel,
    Command,
    Event,
    Failed,
    FirstDrafts,
    Frame,
    Job,
    Launch,
    Load,
    NewBeams,
    NewToken,
    Ping,
    Preempted,
    PromptReadings,
    Ready,
    Refused,
    SlotFree,
)
from common.errors import RequestError, StartupError
from common.kv.groups import Span
from common.processes import start_child, stop_child
from common.serving.metrics import Metrics
from common.serving.wakeup_queue import WakeupQueue
from common.transfer.ring import Ring, create_ring


@dataclass(frozen=True)
class ExportedKv:
    span: Span
    data: bytes  # empty if it is left in the ring
    slot: int


@dataclass(frozen=True)
class Interrupted:
    reason: int


Update = Admitted | Preempted | PromptReadings | FirstDrafts | NewToken | NewBeams | Failed | ExportedKv | Interrupted


class Inbox:
    """What has become of one job since its handler last looked."""

    def __init__(self, keeps_slots: bool = False, wakeups: WakeupQueue | None = None) -> None:
        self._wakeups = wakeups or WakeupQueue()
        self.kept_slots: set[int] | None = set() if keeps_slots else None  # of the ring, with its frames
        self._updates: list[Update] = []
        self._waiter: asyncio.Future[None] | None = None
        self._engine_died = False
        self.token_times: dict[int, float] = {}  # when each sequence's latest came

    def put(self, update: Update) -> None:
        self._updates.append(update)
        self._wake()

    def note_engine_died(self) -> None:
        self._engine_died = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter:
            self._wakeups.add(self._waiter)
            self._waiter = None

    async def take(self) -> list[Update]:
        """Passes through the wakeup queue even if updates are pending, or a stream that lags would bypass it."""
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        if self._updates or self._engine_died:
            self._wake()
        await waiter
        if not self._updates:
            raise RequestError("the server's engine process has died", "UNAVAILABLE")
        updates, self._updates = self._updates, []
        return updates


class EngineClient(asyncio.Protocol):
    """The process starts at once, so that it imports torch while the front end finds the model."""

    def __init__(self, metrics: Metrics, sharing: Sharing) -> None:
        self._metrics = metrics
        self._socket, theirs = socket.socketpair()
        self._ring_descriptor = create_ring()
        descriptors = theirs.fileno(), self._ring_descriptor
        with theirs:
            self._process = start_child(
                "common.engine.process", *map(str, descriptors), inherits=[*descriptors, *sharing.inherited_fds]
            )
        self._loop = asyncio.get_running_loop()
        self._decoder: link.Decoder[Event] = link.Decoder(Event)
        self._started: asyncio.Future[Ready | Refused] = self._loop.create_future()
        self._unsent: list[Command] = []
        self._inboxes: dict[int, Inbox] = {}
        self.wakeups = WakeupQueue()
        self.free_slots: asyncio.LifoQueue[int] = asyncio.LifoQueue()  # for frames to the engine
        self.load = Load(0, 0, 0)
        self.job_ids = itertools.count(1)
        self.died = asyncio.Event()
        self.cause_of_death = "the engine process has died"
        self.owes_answer = False  # to a Ping

    async def launch(self, launch: Launch) -> None:
        self.ring = Ring(self._ring_descriptor, launch.card, launch.options)
        for slot in reversed(range(self.ring.slots)):
            self.free_slots.put_nowait(slot)
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=self._socket)
        self._transport.write(link.encode([launch]))

    async def ready(self) -> Ready:
        outcome = await self._started
        if isinstance(outcome, Refused):
            raise StartupError(outcome.reason)
        return outcome

    @property
    def pid(self) -> int:
        return self._process.pid

    def ping(self) -> None:
        if self._inboxes and not self.owes_answer:  # an idle engine is left asleep
            self.owes_answer = True
            self.send(Ping())

    async def deliver(self, command: Command) -> None:
        """Returns once an engine without jobs has carried it out."""
        self.owes_answer = True
        self.send(command)
        self.send(Ping())
        while self.owes_answer and not self.died.is_set():
            await asyncio.sleep(0.005)

    def kill(self, cause: str) -> None:
        self.cause_of_death = cause
        self._process.kill()

    def stop(self) -> None:
        stop_child(self._process, number=signal.SIGKILL)

    def send(self, command: Command) -> None:
        """Commands of one pass of the event loop travel together."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(command)

    @contextlib.contextmanager
    def running(self, job: Job, keeps_slots: bool = False) -> Iterator[Inbox]:
        """However the block is left, the engine drops the job, and gets back the slots that it has kept."""
        inbox = self._inboxes[job.id] = Inbox(keeps_slots, self.wakeups)
        if self.died.is_set():
            inbox.note_engine_died()
        self.send(job)
        try:
            yield inbox
        finally:
            del self._inboxes[job.id]
            self.send(Cancel(job.id))
            for slot in inbox.kept_slots or ():
                self.send(SlotFree(slot))

    async def import_kv(self, job_id: int, span: Span, data: bytes) -> None:
        slot = await self.free_slots.get()
        self.ring.memory[self.ring.part(slot, span)] = data
        self.send(Frame(job_id, slot, span))

    def _flush(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(link.encode(self._unsent))
        self._unsent = []

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        for event in self._decoder.feed(data):
            match event:
                case NewToken() | NewBeams():
                    if inbox := self._inboxes.get(event.id):
                        self._time_gap(inbox, event.index if isinstance(event, NewToken) else 0, now)
                        inbox.put(event)
                case Admitted() | Preempted() | PromptReadings() | FirstDrafts() | Failed():
                    if inbox := self._inboxes.get(event.id):
                        inbox.put(event)
                case Frame():
                    self._take_frame(event, self._inboxes.get(event.id))
                case SlotFree():
                    self.free_slots.put_nowait(event.slot)
                case Ping():
                    self.owes_answer = False
                case Load():
                    self._metrics.show_load(event, self.load)
                    self.load = event
                case Ready() | Refused():
                    self._started.set_result(event)

    def _take_frame(self, frame: Frame, inbox: Inbox | None) -> None:
        if inbox and inbox.kept_slots is not None:
            inbox.kept_slots.add(frame.slot)
            inbox.put(ExportedKv(frame.span, b"", frame.slot))
            return
        if inbox:
            inbox.put(
                ExportedKv(frame.span, bytes(self.ring.memory[self.ring.part(frame.slot, frame.span)]), frame.slot)
            )
        self.send(SlotFree(frame.slot))

    def _time_gap(self, inbox: Inbox, sequence: int, now: float) -> None:
        """Here, and not in the call's handler, where a slow client would show."""
        if before := inbox.token_times.get(sequence):
            self._metrics.token_gap.observe(now - before)
        inbox.token_times[sequence] = now

    def connection_lost(self, exc: Exception | None) -> None:
        self.died.set()
        if not self._started.done():
            self._started.set_result(Refused("the engine process died while starting"))
        for inbox in self._inboxes.values():
            inbox.note_engine_died()
