"""Runs each kind of work once, so that no request waits for a kernel to be compiled or loaded."""

import itertools

from common.decoding.settings import PLAIN, Candidate, Features, Reading, Sampling, Search, Seat, Stopping
from common.engine.kv_mover import KvMover
from common.engine.messages import Job
from common.engine.plan import Branch, Check, Choice, Encoding, Outputs, Plan, Row, SearchStep
from common.engine.runner import Runner
from common.engine.sequence import Family, Growing, Sequence
from common.inputs.values import Source
from common.speculation.draft import ROOT, Draft
from common.speculation.growth import Growth, Record
from common.speculation.settings import Tree


def warm_up(runner: Runner, mover: KvMover) -> None:
    """It writes to the pool's first pages and the ring's first slot, so it has to come before any request."""
    for sequences, length in runner.device.warm_up_steps:
        length = min(length, runner.max_num_tokens, runner.max_seq_len - 1)
        _run(runner, _prompts(runner, min(sequences, runner.max_batch_size, runner.max_num_tokens // length), length))

    plan = _prompts(runner, 1, 1, Features(search=Search(1, [1], 2)))
    search = SearchStep([0], first=0, live=1, next_width=1, candidates=2, reports_candidates=False)
    plan.outputs = Outputs(beams=[Choice(0, 0, Reading(top=1))], searches=[search], is_steered=True, has_readings=True)
    _run(runner, plan)

    plan = _prompts(runner, 1, 1)
    plan.given, plan.given_tokens = plan.outputs, [Candidate(0, 0.0)]
    runner.set_up(plan)
    runner.chooser.adopt(plan).read()
    _speculate(runner)
    _encode(runner)
    for group, inward in itertools.product(range(len(runner.kv.caches)), (False, True)):
        mover.launch_copy(group, [0], 0, inward).synchronize()


def _speculate(runner: Runner) -> None:
    for parents in [ROOT], [ROOT, ROOT]:
        if min(runner.max_num_tokens, runner.max_outputs, runner.max_seq_len - 1) <= len(parents):
            return
        plan, draft = _prompts(runner, 1, 1), Draft([0] * len(parents), parents, [1] * len(parents))
        for node in range(len(draft)):
            plan.add_row(Row(0, 1, 2, 1, None, Branch(0, [node], [0])), plan.tables[0], runner.page_size)
        plan.outputs.checks = [Check(0, 0, draft, 1, [], wants_best=True)]
        plan.outputs.has_readings = len(draft) > 1
        _run(runner, plan)
    runner.move_tokens([[0]] * len(runner.kv.caches), [0])
    if runner.drafter:
        sequence = Sequence(job := Job(0, [0], Sampling(), Stopping(1), "", ""), Family(job, b"", 0), 0, [0])
        sequence.slot, sequence.tables = 0, plan.tables[0]
        for tree in Tree(), Tree(width=2):
            runner.drafter.grow([Growing(sequence, 0, Growth(tree, 2, 2, 0, Record().odds))], Plan(), {})


def _encode(runner: Runner) -> None:
    """Features always have one length, which has been recorded."""
    if runner.encoder and (own := runner.card.architecture.encoder) and not own.mel_bins:
        for length in {min(own.max_positions, sequences * each) for sequences, each in runner.device.warm_up_steps}:
            plan = _prompts(runner, 1, 1)
            plan.outputs.encodings.append(Encoding(0, Source([0] * length, b"", length, 1, b""), 0, [0], False))
            _run(runner, plan)


def _prompts(runner: Runner, sequences: int, length: int, features: Features = PLAIN) -> Plan:
    plan, tables = Plan(), [list(range(shape.pages_for(length))) for shape in runner.kv.shapes]
    for slot in range(sequences):
        plan.seats.append(Seat(slot, [0] * length, 0.0, length + 1, Sampling(1.0), Stopping(1), features, length))
        plan.show_tables(slot, tables)  # the same for all, as is what they write there
        plan.outputs.draws.append(Choice(plan.add_row(Row(slot, 0, length, 1), tables, runner.page_size), slot))
    return plan


def _run(runner: Runner, plan: Plan) -> None:
    runner.set_up(plan)
    runner.step(plan).read()
