"""Copies KV between the pools and the ring, beside the steps."""

import time
from collections import deque
from dataclasses import dataclass

from common.devices.interface import Marker
from common.engine.frame_copier import FrameCopier
from common.engine.messages import Event, Frame, SlotFree
from common.engine.plan import Plan, kv_slots
from common.engine.runner import Runner
from common.engine.scheduler import Scheduler
from common.engine.sequence import Sequence
from common.kv.groups import CROSS_GROUP, Span, without
from common.transfer.ring import Ring

# Of each turn. On a CPU, a copy into memory that has never been touched can take as long as a step.
_IMPORT_SECONDS = 0.004


@dataclass
class _Export:
    sequence: Sequence
    unsent: list[Span]
    # Frames that may yet wait in the front end. This bounds what a slow receiver costs, and they hold no ring slot.
    credit: int


class KvMover:
    def __init__(self, runner: Runner, scheduler: Scheduler, ring: Ring, events: list[Event]) -> None:
        self._kv, self._followers, self._scheduler = runner.kv, runner.followers, scheduler
        self._ring, self._events = ring, events
        self._copier = FrameCopier(runner, ring)
        self._free_slots = list(reversed(range(ring.slots)))
        self._unadmitted: dict[int, _Export] = {}
        self._exports: dict[int, _Export] = {}
        self._arrived: deque[tuple[Sequence, Frame]] = deque()
        self._copies: deque[tuple[Marker, Sequence, Frame]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._copies or self._arrived)

    def start_export(self, sequence: Sequence, spans: list[Span]) -> None:
        sequence.holds += 1
        self._unadmitted[sequence.job.id] = _Export(sequence, list(spans), max(1, self._ring.slots // 2))

    def note_seats(self, plan: Plan) -> None:
        for seat in plan.seats:
            sequence = self._scheduler.seating.seated.get(seat.slot)
            if sequence and (export := self._unadmitted.pop(sequence.job.id, None)):
                self._exports[sequence.job.id] = export

    def stop_export(self, job_id: int) -> None:
        if export := self._exports.pop(job_id, None) or self._unadmitted.pop(job_id, None):
            self._scheduler.seating.let_go(export.sequence)

    def frame_sent(self, job_id: int) -> None:
        if export := self._exports.get(job_id):
            export.credit += 1

    def slot_free(self, slot: int) -> None:
        self._free_slots.append(slot)

    def receive(self, frame: Frame) -> None:
        if (sequence := self._scheduler.receiver(frame.id)) is None:
            self._events.append(SlotFree(frame.slot))
            return
        assert sequence.scheduled <= frame.span.start < frame.span.stop
        assert _is_cross(sequence, frame.span) or frame.span.stop <= len(sequence.job.prompt)
        sequence.copies_in += 1
        sequence.holds += 1
        self._arrived.append((sequence, frame))

    def start_imports(self) -> None:
        began = time.monotonic()
        while self._arrived and time.monotonic() - began < _IMPORT_SECONDS:
            self._copy(*self._arrived.popleft())

    def advance(self) -> bool:
        """Starts the exports that can start, and concludes the copies that are done. False if there were none."""
        for job_id, export in list(self._exports.items()):
            while export.unsent and export.credit and self._free_slots and (span := self._next_span(export)):
                export.sequence.holds += 1
                self._copy(export.sequence, Frame(job_id, self._free_slots.pop(), span))
                export.credit -= 1
            if not export.unsent:
                self.stop_export(job_id)

        before = len(self._copies)
        while self._copies and self._copies[0][0].query():
            _, sequence, frame = self._copies.popleft()
            sequence.copies_in -= sequence.job.receives_kv
            self._events.append(SlotFree(frame.slot) if sequence.job.receives_kv else frame)
            self._scheduler.seating.let_go(sequence)
        return len(self._copies) < before

    def _next_span(self, export: _Export) -> Span | None:
        """The earliest tokens first, so that a transfer which breaks has left a whole beginning."""
        span = min(export.unsent, key=lambda span: span.start)
        size = self._ring.layouts[span.group].frame_tokens
        settled = export.sequence.settled
        written = span.stop if settled and _is_cross(export.sequence, span) else settled
        stop = min(span.stop, written, span.start // size * size + size)
        if stop <= span.start:
            return None
        export.unsent = without(export.unsent, span := span._replace(stop=stop))
        return span

    def _copy(self, sequence: Sequence, frame: Frame) -> None:
        group, start, stop = frame.span
        group, pages = (0, sequence.cross_pages) if _is_cross(sequence, frame.span) else (group, sequence.tables[group])
        places = kv_slots(pages, self._kv.shapes[group].page_size, start, stop)
        assert min(places) >= 0, "outside the window"
        self._copies.append((self.launch_copy(group, places, frame.slot, sequence.job.receives_kv), sequence, frame))

    def launch_copy(self, group: int, places: list[int], slot: int, inward: bool) -> Marker:
        if not self._followers:
            return self._copier.launch(group, places, slot, inward)
        return self._followers.copy_frame(group, places, slot, inward, self._copier.launch)


def _is_cross(sequence: Sequence, span: Span) -> bool:
    return span.group == CROSS_GROUP and bool(sequence.cross_pages)
