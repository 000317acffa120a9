"""The step loop, the same for both roles."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from common.engine import messages
from common.engine.budget import Budget
from common.engine.choosing import Pending
from common.engine.dumps import Dumps
from common.engine.host_steering import HostSteering
from common.engine.intake import Intake
from common.engine.kv_mover import KvMover
from common.engine.messages import Command, Event, Job
from common.engine.pacing import Pacer
from common.engine.plan import Outputs, Plan
from common.engine.policy import Policy
from common.engine.runner import Runner
from common.engine.scheduler import Scheduler
from common.engine.speculator import Speculator
from common.kv.cache import KvCache
from common.kv.pool import Reuse
from common.options import Options
from common.transfer.ring import Ring

_COMPILE_POLL_SECONDS = 0.001


class Engine:
    def __init__(self, runner: Runner, ring: Ring, options: Options, report: Callable[[Sequence[Event]], None]) -> None:
        self._runner, self._report = runner, report
        self._events: list[Event] = []
        reuse = Reuse(options.kv_cache_reuse, options.kv_cache_partial_reuse, options.kv_offload_min_priority)
        cache, policy = KvCache(runner.kv.shapes, reuse), Policy.of(options)
        self.scheduler = Scheduler(
            cache, policy, runner.max_batch_size, runner.max_probes, self._events, runner.adapters.size
        )
        drafting = runner.drafter, runner.device.draft_costs, runner.max_outputs
        self._speculator = Speculator(self.scheduler.seating, *drafting, options, runner.set_up, self._events)
        self._steps_ahead = runner.device.steps_ahead if options.overlap else 0
        self._dumps = Dumps(runner, options.debug_folder, options) if options.debug_folder else None
        self.pacer = Pacer(runner.max_num_tokens, runner.work_model, runner.device.cores)
        self.mover = KvMover(runner, self.scheduler, ring, self._events)
        self.steering = HostSteering(runner, self.scheduler, lambda: self._finish_steps(wait=True))
        self._guides, self._intake = self.steering.guides, Intake(self.scheduler, self._events)
        self._in_flight: deque[tuple[Outputs, Pending]] = deque()
        self._load = self.scheduler.seating.load
        self._is_pinged = False

    @property
    def patience(self) -> float | None:
        """How long to wait for a command, after a turn in which nothing could happen."""
        return _COMPILE_POLL_SECONDS if self._guides.is_compiling else self.pacer.rest

    def turn(self, commands: Iterable[Command]) -> bool:
        """Launches at most one step. False if nothing can happen until a command comes or `patience` has passed."""
        for command in commands:
            self._apply(command)
        for job in self._guides.take_compiled():
            self._submit(job)
        moved = self._finish_steps() | self.mover.advance()
        ahead = 0 if self._in_flight and self._in_flight[-1][0].decides_next_plan else self._steps_ahead
        if len(self._in_flight) > ahead:
            self.mover.start_imports()
            self._send_events()  # polling, not waiting: many frames of KV have to move during one long step
            return True

        plan = self.scheduler.plan(budget := self.pacer.budget())
        self.pacer.set_busy(bool(plan.rows))
        self._runner.set_up(plan)
        if plan.given.holds:
            self._in_flight.append((plan.given, self._runner.chooser.adopt(plan)))
        if plan.seats:
            self.mover.note_seats(plan)
            moved |= self.mover.advance()  # cached KV need not wait for the step
        # An event may be a preemption, which has made room for the next plan.
        active = moved or self.mover.busy or bool(self._in_flight or plan.rows or plan.seats or self._events)
        self._finish_steps()
        self._send_events()  # before the step, since on a CPU the launch is the step

        if plan.rows:
            self._step(plan, budget)
        self.mover.start_imports()  # after the step, for which streams wait
        return active

    def _step(self, plan: Plan, budget: Budget) -> None:
        self._speculator.add_drafts(plan, budget)
        with self._dumps.around(plan) if self._dumps else contextlib.nullcontext():
            self._in_flight.append((plan.outputs, self._runner.step(plan, self.steering)))
        self._finish_steps()
        self.pacer.note_step(budget, self.scheduler.has_streams)
        self._send_events()  # now, as the next commands may take long

    def _finish_steps(self, wait: bool = False) -> bool:
        """Takes in the steps that are done. False if there were none."""
        before = len(self._in_flight)
        while self._in_flight and (wait or self._in_flight[0][1].done.query()):
            outputs, pending = self._in_flight.popleft()
            self._runner.keep_accepted(outputs, outcome := pending.read())
            self._speculator.learn(outputs, outcome)
            self._intake.finish(outputs, outcome)
        if self._is_pinged and (len(self._in_flight) < before or not before):
            self._is_pinged = False
            self._events.append(messages.Ping())
        return len(self._in_flight) < before

    def _send_events(self) -> None:
        if (load := self.scheduler.seating.load) != self._load:
            self._load = load
            self._events.insert(0, load)  # so that a client who has its last token finds the gauges up to date
        self._report(self._events)
        self._events.clear()

    def _submit(self, job: Job) -> None:
        sequence = self.scheduler.seating.enqueue(job)
        if job.sends:
            self.mover.start_export(sequence, job.sends)

    def _apply(self, command: Command) -> None:
        match command:
            case Job() if command.features.guide:
                self._guides.compile(command)
            case Job():
                self._submit(command)
            case messages.AddAdapter() | messages.DropAdapter():
                self._runner.change_adapters(command)
            case messages.Cancel():
                self.scheduler.cancel(command.id)
                self.mover.stop_export(command.id)
                self._guides.forget(command.id)
            case messages.EndSequence():
                self.scheduler.cancel(command.id, command.index)
            case messages.Proceed():
                self.scheduler.proceed(command)
            case messages.EndLease():
                self.scheduler.end_lease(command.id)
            case messages.Frame():
                self.mover.receive(command)
            case messages.FrameSent():
                self.mover.frame_sent(command.id)
            case messages.Ping():
                self._is_pinged = True
            case messages.SlotFree():
                self.mover.slot_free(command.slot)
