"""The scheduler with its pools and prefix indexes, under every policy."""

from collections import deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from common.decoding.settings import Candidate, Features, Reading, Sampling, Search, Stopping
from common.engine.budget import Budget
from common.engine.intake import Intake
from common.engine.messages import Admitted, Goal, Job, NewBeams, NewToken, Preempted, Proceed, PromptReadings
from common.engine.plan import Outcome
from common.engine.policy import Policy
from common.engine.scheduler import Scheduler
from common.engine.sequence import Phase
from common.engine.speculator import Speculator
from common.kv.cache import KvCache
from common.kv.groups import Group, PoolShape, Span, without
from common.kv.pool import HOLE, Reuse
from common.kv.retention import Keep, Retention
from common.options import Options
from common.speculation.settings import Lookahead, Speculation
from common.speculation.worth import Costs
from tests.support.tuple_device import PAGE, TupleDevice, expected_output

FEATURES = [
    *[Features()] * 3,
    Features(sequences=3),
    Features(speculation=Speculation(lookahead=Lookahead(3, 3, 2), insists=True)),
    Features(sequences=2, speculation=Speculation(lookahead=Lookahead(2, 4, 4), insists=True)),
    Features(search=Search(2, [2], 0)),
    Features(search=Search(3, [3, 1, 2], 0)),
    Features(sequences=2, prompt_reading=Reading()),
]
GROUPS = [[Group([0])], [Group([0], 5)], [Group([0], 3, 2), Group([1])], [Group([0], 1, 5), Group([1], 9)]]
POLICIES = [
    Policy(reserves, is_static, is_chunked, shares_chunks)
    for reserves, is_static in [(False, False), (False, False), (True, False), (True, True)]
    for is_chunked, shares_chunks in [(True, False), (True, True), (False, False)]
]
RETENTIONS = [Retention(), Retention([0, 6], [Keep(90), Keep(0)]), Retention([4], [Keep(60, 3)])]
STEMS = [], [1] * 9, [1] * 30, [2, 1] * 11


class Serving(RuleBasedStateMachine):
    """It plays the engine, the mover and the other server."""

    @initialize(
        groups=st.sampled_from(GROUPS),
        policy=st.sampled_from(POLICIES),
        pages=st.integers(6, 24),
        host_pages=st.sampled_from([0, 2, 9]),
        reuse=st.sampled_from([(True, True), (True, True), (True, False), (False, True)]),
        slots=st.integers(1, 7),
        budget=st.sampled_from([1, 3, 5, 12, 40]),
        steps_ahead=st.integers(0, 1),
    )
    def start(self, groups, policy, pages, host_pages, reuse, slots, budget, steps_ahead):
        self.policy, self.slots, self.budget, self.steps_ahead = policy, slots, budget, steps_ahead
        self.shapes = [PoolShape(group, pages, PAGE, budget, host_pages, grain=2 * PAGE) for group in groups]
        self.events, self.jobs, self.cancelled, self.in_flight, self.time = [], [], set(), deque(), 0
        self.cache = KvCache(self.shapes, Reuse(*reuse, clock=lambda: self.time))
        self.scheduler = Scheduler(self.cache, policy, slots, 3, self.events)
        self.intake = Intake(self.scheduler, self.events)
        self.seating, self.exports, self.frames_allowed = self.scheduler.seating, {}, {}
        self.device = TupleDevice(self.seating)
        self.speculator = Speculator(self.seating, None, Costs(50, 0, 9), 20, Options(), self._set_up, self.events)

    def _set_up(self, plan):
        self.device.set_up(plan, [job.cache_salt for job in self.jobs])

    @rule(
        stem=st.sampled_from(STEMS),
        ending=st.lists(st.integers(1, 2), min_size=1, max_size=9),
        max_tokens=st.sampled_from([1, 2, 5, 9, 30]),
        salt=st.sampled_from("aaab"),
        goal=st.sampled_from([*[Goal.WHOLE_OUTPUT] * 4, Goal.FIRST_TOKEN, Goal.KV_ONLY]),
        features=st.sampled_from(FEATURES),
        frames=st.sampled_from([None, None, 0, 2, 99]),
        head_start=st.sampled_from([0, 0, 3]),
        retention=st.sampled_from(RETENTIONS),
        steps=st.sampled_from([0, 0, 1, 4, 20]),
    )
    def submit(self, stem, ending, max_tokens, salt, goal, features, frames, head_start, retention, steps):
        longest = min(shape.longest for shape in self.shapes)
        prompt, number = (stem + ending)[: longest - 1], len(self.jobs)
        stopping = Stopping(min(max_tokens, longest - len(prompt)), [number])  # by that, the device finds the salt
        job = Job(number, prompt, Sampling(), stopping, salt, "", goal, rank=number - head_start, retention=retention)
        job.features = features if goal is not Goal.KV_ONLY and self._fits(job, features) else Features()
        if goal is Goal.WHOLE_OUTPUT:
            job.receives_kv, self.frames_allowed[number] = frames is not None, frames
        elif frames is None:
            job.leased = goal is Goal.FIRST_TOKEN
        else:
            job.sends = list(self._offer(len(prompt)))
        self.jobs.append(job)
        sequence = self.seating.enqueue(job)
        if job.sends:
            sequence.holds, self.exports[number] = 1, sequence
        for _ in range(steps):
            self.step()

    def _fits(self, job, features):
        """What validation makes sure of."""
        width, size = features.slots, (len(job.prompt), job.stopping.max_tokens)
        together = width if features.search or self.policy.reserves else 1
        has_pages = all(shape.most_pages(*size, together) <= shape.pages for shape in self.shapes)
        return has_pages and width <= min(self.slots, self.budget if features.search else width)

    def _offer(self, length):
        for group, (head, tail) in enumerate(self.cache.kept(length - 1, offered=length)):
            ranges = [(0, min(length, head * PAGE)), (tail * PAGE, length)] if head < tail else [(0, length)]
            yield from (Span(group, start, stop) for start, stop in ranges if start < stop)

    @rule()
    def step(self):
        self.time, before, was_empty = self.time + 1, len(self.events), not self.seating.seated
        self._set_up(plan := self.scheduler.plan(budget := Budget(self.budget)))
        if plan.rows:
            self.speculator.add_drafts(plan, budget)
        assert sum(row.stop - row.start for row in plan.rows) <= self.budget
        assert sum(len(probe.targets) for probe in plan.outputs.probes) <= 3
        self.in_flight.append((plan.outputs, self.device.run(plan)))
        for event in self.events[before:]:
            assert not (self.policy.reserves and isinstance(event, Preempted))
            assert was_empty or not (self.policy.is_static and isinstance(event, Admitted))
            if isinstance(event, Admitted) and self.jobs[event.id].receives_kv:
                self._receive(event.id, event.missing)
        while len(self.in_flight) > (self.steps_ahead if plan.rows and not plan.outputs.checks else 0):
            self.speculator.learn(*self.in_flight[0])
            self.intake.finish(*self.in_flight.popleft())
        for number, sequence in list(self.exports.items()):
            if sequence.slot >= 0 and sequence.settled >= len(sequence.job.prompt):
                for span in sequence.job.sends:
                    assert self.device.places(sequence, span).items() <= self.device.cache.items()
                self.seating.let_go(self.exports.pop(number))

    def _receive(self, number, missing):
        """The transfer breaks after the frames that it is allowed."""
        sequence = self.scheduler.receiver(number)
        for _ in range(self.frames_allowed[number]):
            if missing:
                span = min(missing, key=lambda span: span.start)
                self.device.cache |= self.device.places(
                    sequence, span := span._replace(stop=min(span.stop, span.start + 3))
                )
                missing = without(missing, span)
        held = min((span.start for span in missing), default=sequence.length)
        self.scheduler.proceed(Proceed(number, held, None, True))

    @precondition(lambda self: self.seating.families)
    @rule(choice=st.integers(0, 9))
    def cancel(self, choice):
        self.cancelled.add(number := list(self.seating.families)[choice % len(self.seating.families)])
        self.scheduler.cancel(number)
        if sequence := self.exports.pop(number, None):
            self.seating.let_go(sequence)

    @invariant()
    def pages_are_held_by_those_who_have_them_and_no_more_than_the_window_needs(self):
        seated = self.seating.seated.values()
        holders = [tables for one in seated for tables in (one.tables, *(one.beams.tables if one.beams else ()))]
        for group, pool in enumerate(self.cache.pools):
            held = {page for tables in (*holders, *self.cache._leases.values()) for page in tables[group]} - {HOLE}
            assert sum(not pool.is_on_host(page) for page in held) == pool.shape.pages - pool.available
            for table in (tables[group] for tables in holders):
                assert len(table) - table.count(HOLE) <= pool.shape.reach(self.budget)

    def teardown(self):
        if not hasattr(self, "seating"):
            return
        for _ in range(5000):
            if self.seating.families:
                self.step()
        assert not self.seating.families
        for job in self.jobs:
            self._check_output(job)
            self.scheduler.end_lease(job.id)
        for pool in self.cache.pools:
            assert sorted(pool.take() for _ in range(pool.shape.pages)) == list(range(pool.shape.pages))
        assert self.seating.load.running == 0 and not any(self.seating._claimed)

    def _check_output(self, job):
        outputs, read = [[] for _ in range(job.features.sequences)], b""
        for event in (event for event in self.events if event.id == job.id):
            if isinstance(event, NewToken):
                outputs[event.index].append(event.token)
            elif isinstance(event, NewBeams):
                outputs[0][event.made - 1 :] = [[(beam.parent, beam.token) for beam in event.live]]
            elif isinstance(event, PromptReadings):
                read += event.data
        expected = [expected_output(job, index) for index in range(len(outputs))]
        positions = bytes(range(len(job.prompt) if job.features.prompt_reading else 0))
        for got, whole in zip([*outputs, read], [*expected, positions], strict=True):
            assert got == (whole[: len(got)] if job.id in self.cancelled else whole)


TestEveryJobEndsWithItsOwnTokensAndNoPageIsLost = Serving.TestCase
# Shrinking a failure would take minutes.
Serving.TestCase.settings = settings(derandomize=True, deadline=None, stateful_step_count=30, phases=["generate"])


class Clockwork:
    """A scheduler on a device whose token at each position is that position."""

    def __init__(self, pages=999, slots=8, budget=64, window=None, **policy):
        self.events, self._budget = [], budget
        cache = KvCache([PoolShape(Group([0], window), pages, PAGE, budget, grain=PAGE)], Reuse())
        self.scheduler = Scheduler(cache, Policy(**policy), slots, 1, self.events)
        self.intake = Intake(self.scheduler, self.events)

    def submit(self, number, length, max_tokens=1, **fields):
        return self.scheduler.seating.enqueue(
            Job(number, [number] * length, Sampling(), Stopping(max_tokens), "", "", **fields)
        )

    def step(self):
        """The tokens that each job has run."""
        plan, seated = self.scheduler.plan(Budget(self._budget)), dict(self.scheduler.seating.seated)
        self.intake.finish(plan.given, Outcome([[one.token, 0, 0, 0] for one in plan.given_tokens], [], []))
        drawing = [seated[draw.slot] for draw in plan.outputs.draws]
        drawn = [[sequence.scheduled, 0, 0, sequence.length == sequence.max_length] for sequence in drawing]
        self.intake.finish(plan.outputs, Outcome(drawn, [], []))
        return {seated[row.slot].job.id: row.stop - row.start for row in plan.rows}


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        ({}, [{1: 64}, {1: 36, 2: 10, 3: 18}, {3: 42}]),
        ({"shares_chunks": True}, [{1: 27, 2: 10, 3: 27}, {1: 32, 3: 32}, {1: 41, 3: 1}]),
        ({"is_chunked": False}, [{1: 64}, {1: 36, 2: 10}, {3: 60}]),
    ],
)
def test_how_prompts_share_a_step(policy, steps):
    clockwork = Clockwork(**policy)
    for number, length in (1, 100), (2, 10), (3, 60):
        clockwork.submit(number, length)
    assert [clockwork.step() for _ in steps] == steps


def test_more_prompts_than_shares_take_turns():
    clockwork = Clockwork(budget=32, shares_chunks=True)
    for number in range(4):
        clockwork.submit(number, 100)
    assert [clockwork.step() for _ in range(3)] == [{0: 16, 1: 16}, {2: 16, 3: 16}, {0: 16, 1: 16}]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    clockwork = Clockwork(budget=32, shares_chunks=True)
    clockwork.submit(0, 200)
    for number in range(1, 400):
        clockwork.submit(number, 5)
    assert sum(clockwork.step().get(0, 0) for _ in range(60)) == 200


def test_under_a_window_a_reservation_shrinks_once_the_prompt_is_done():
    clockwork = Clockwork(pages=60, window=8, reserves=True)
    for number in range(4):
        clockwork.submit(number, 200, max_tokens=900)
    assert [clockwork.step() for _ in range(20)][-1] == {0: 1, 1: 1, 2: 1, 3: 1}


def test_a_long_prompt_does_not_evict_other_windows_and_a_short_turn_keeps_its_seat():
    clockwork = Clockwork(pages=30, budget=8, window=16)
    for number, length in (1, 40), (2, 400):
        clockwork.submit(number, length)
        while clockwork.step():
            pass
    clockwork.submit(1, 50, receives_kv=True)
    clockwork.step()
    assert (clockwork.events[-1].reused, clockwork.events[-1].can_go_on) == (40, True)


def test_an_unchunked_prompt_does_not_wait_for_the_streams_to_end():
    clockwork = Clockwork(is_chunked=False)
    clockwork.submit(1, 2, max_tokens=99)
    clockwork.step()
    clockwork.submit(2, 64)
    assert [clockwork.step() for _ in range(3)] == [{1: 1}, {2: 64}, {1: 1}]


def test_the_last_rank_is_admitted_last_and_preempted_first():
    clockwork = Clockwork(pages=6, slots=2)
    clockwork.submit(1, 3, max_tokens=20, rank=1)
    clockwork.step()
    clockwork.submit(2, 3, max_tokens=20, rank=2)
    clockwork.submit(3, 3, max_tokens=20, rank=0)
    assert clockwork.step() == {1: 1, 3: 3}
    while clockwork.step():
        pass
    assert next(event.id for event in clockwork.events if isinstance(event, Preempted)) == 1
    assert [event.id for event in clockwork.events if isinstance(event, NewToken) and event.finish] == [3, 1, 2]


LARGE_REQUESTS = {
    "slots": ({}, {"length": 3, "features": Features(sequences=8)}),
    "pages": ({"pages": 100}, {"length": 95 * PAGE}),
    "reserved pages": ({"pages": 100, "reserves": True}, {"length": 3, "max_tokens": 95 * PAGE}),
}


@pytest.mark.parametrize("resource", LARGE_REQUESTS)
def test_requests_that_fit_overtake_a_large_one_but_do_not_starve_it(resource):
    settings, large_request = LARGE_REQUESTS[resource]
    clockwork = Clockwork(budget=1000, **settings)
    clockwork.submit(1, 6 * PAGE, max_tokens=40)
    clockwork.step()
    clockwork.submit(2, **large_request)
    for step in range(1, 70):
        if step % 3 == 0:  # so that several are always running
            clockwork.submit(100 + step, 2, max_tokens=10)
        if 2 in (tokens := clockwork.step()):
            break
        assert step % 3 or step >= 40 or 100 + step in tokens
    assert 40 <= step <= 50


def test_only_much_shorter_requests_overtake_once_an_overtaker_is_all_that_blocks():
    clockwork = Clockwork()
    clockwork.submit(1, 3, max_tokens=5)
    clockwork.step()
    clockwork.submit(2, 3, features=Features(sequences=8))
    clockwork.submit(3, 3, max_tokens=100)
    assert [clockwork.step() for _ in range(10)][-1] == {3: 1}
    clockwork.submit(4, 3, max_tokens=80)
    clockwork.submit(5, 3, max_tokens=4)
    assert clockwork.step() == {3: 1, 5: 3}
    assert [clockwork.step() for _ in range(90)][-2:] == [{3: 1}, {2: 3}]


def test_a_preempted_request_is_not_overtaken():
    clockwork = Clockwork(pages=12)
    clockwork.submit(1, 3, max_tokens=10 * PAGE)
    clockwork.step()
    clockwork.submit(2, 3, features=Features(sequences=8))
    clockwork.submit(3, 3, max_tokens=10 * PAGE)
    while 3 in clockwork.step():
        pass
    assert Preempted(3) in clockwork.events
    clockwork.submit(4, 1)
    assert clockwork.step() == {1: 1}


def test_a_first_token_is_not_repeated_after_a_preemption_during_the_last_copy():
    clockwork = Clockwork(pages=3, slots=2)
    clockwork.submit(1, 3, max_tokens=4)
    younger = clockwork.submit(2, 5, max_tokens=4, receives_kv=True)
    clockwork.step(), clockwork.step()
    younger.copies_in, younger.holds = 1, 1
    clockwork.scheduler.proceed(Proceed(2, 5, [Candidate(5, 0.0)], True))
    clockwork.step()
    assert younger.phase is Phase.PREEMPTED
    younger.copies_in = 0
    clockwork.scheduler.seating.let_go(younger)
    for _ in range(12):
        clockwork.step()
    assert [event.token for event in clockwork.events if isinstance(event, NewToken) and event.id == 2] == [5, 6, 7, 8]
