"""How streams and prompts share cores. The clock is the test's own."""

import select
from types import SimpleNamespace

import pytest

from common.devices.sharing import Cores, Sharing
from common.engine import pacing
from common.engine.budget import Budget, WorkModel
from common.engine.pacing import Pacer
from common.engine.plan import Row

DECODE, GAP = Row(0, 99, 100, True), 0.08


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def run_step(pacer, clock, row, seconds):
    (budget := pacer.budget()).spend(row)
    clock.now += seconds
    pacer.note_step(budget, streams_run=True)


def chunk_beside_a_stream(budget, start=0):
    budget.spend(DECODE)
    return budget.chunk(start)


def test_a_prompt_is_held_back_only_while_a_token_is_awaited():
    assert Budget(256, work=101).chunk(0) == 256
    assert chunk_beside_a_stream(Budget(256, work=101)) == 100


def test_later_chunks_are_shorter_but_a_prompt_always_advances():
    chunks = [chunk_beside_a_stream(Budget(256, 200, WorkModel(per_key=0.001)), start) for start in (0, 2000, 10**6)]
    assert chunks[0] > 2 * chunks[1] > 2 * chunks[2] > 0


def test_chunks_follow_the_measured_speed(clock):
    pacer = Pacer(256, WorkModel(), Cores(GAP, 1, None, None))
    for tokens_per_second in 1000, 500, 2000:
        for _ in range(60):
            run_step(pacer, clock, Row(1, 0, 200, False), 200 / tokens_per_second)
        assert chunk_beside_a_stream(pacer.budget()) == pytest.approx(GAP * tokens_per_second, abs=3)


def test_chunks_recover_from_one_slow_step(clock):
    pacer = Pacer(256, WorkModel(), Cores(GAP, 1, None, None))
    run_step(pacer, clock, Row(1, 0, 8, False), 0.03)
    for _ in range(60):
        chunk = chunk_beside_a_stream(pacer.budget())
        run_step(pacer, clock, Row(1, 0, chunk, False), chunk / 3000)
    assert chunk == pytest.approx(GAP * 3000, abs=3)


def test_on_a_gpu_only_tokens_limit_a_step(clock):
    pacer = Pacer(256, WorkModel(), None)
    run_step(pacer, clock, Row(1, 0, 200, False), 10)
    assert chunk_beside_a_stream(pacer.budget()) == 255


def test_decoding_rests_for_a_busy_neighbour_until_a_token_is_due(clock):
    context, generation = Sharing.between_two()
    neighbour, _ = context.signals()
    pacer = Pacer(256, WorkModel(), Cores(GAP, 2, *generation.signals()))
    neighbour.set(True)
    run_step(pacer, clock, DECODE, 0.02)
    assert (pacer.budget().tokens, pacer.rest) == (0, pytest.approx(GAP - 0.02))
    clock.now += GAP - 0.019
    assert (pacer.budget().tokens, pacer.rest) == (256, None)

    run_step(pacer, clock, DECODE, 0.02)
    neighbour.set(False)
    assert (pacer.budget().tokens, pacer.rest) == (256, None)


def test_the_other_server_sees_a_signal_and_can_wait_for_it():
    context, generation = Sharing.between_two()
    ours, seen = context.signals()[0], generation.signals()[1]
    for busy in False, True, True, False, False, True:
        ours.set(busy)
        assert (bool(seen), bool(select.select([seen], [], [], 0)[0])) == (busy, not busy)
