"""A device made of tuples, for the scheduler.

A cache slot holds the tokens that led up to it, so any page that is lost, shared wrongly or read too early shows.
"""

import itertools
import random

from common.decoding.settings import Finish, Hypothesis
from common.engine.messages import Goal
from common.engine.plan import Outcome, SearchOutcome, Verdict, kv_slots
from common.kv.pool import HOLE

PAGE, END = 4, 0


def next_token(seed, history):
    return random.Random(str((seed, history))).choice([END, *[1, 2] * 9])


def next_beams(histories, width):
    """Parents and tokens, at random."""
    draw = random.Random(str(histories))
    return [(draw.randrange(len(histories)), draw.randint(1, 2)) for _ in range(width)]


def expected_output(job, index):
    start, search = [job.cache_salt, *job.prompt], job.features.search
    histories, output = [start], []
    for made in range({Goal.KV_ONLY: 0, Goal.FIRST_TOKEN: 1}.get(job.goal, job.stopping.max_tokens)):
        if search:
            output.append(next_beams(histories, search.widths[min(made, len(search.widths) - 1)]))
            histories = [[*histories[parent], token] for parent, token in output[-1]]
        elif END not in output:
            output.append(next_token(index, start + output))
    return output


class TupleDevice:
    def __init__(self, seating):
        self.seating, self.cache, self.ids, self.seats, self.tables = seating, {}, {}, {}, {}

    def places(self, sequence, span):
        """Of a transfer, each with what it must hold."""
        group, start, stop = span
        assert HOLE not in sequence.tables[group][start // PAGE : (stop - 1) // PAGE + 1]
        history, slots = (
            (sequence.job.cache_salt, *sequence.tokens),
            kv_slots(sequence.tables[group], PAGE, start, stop),
        )
        return {(group, slot): history[: position + 2] for position, slot in enumerate(slots, start)}

    def set_up(self, plan, salts):
        for seat in plan.seats:
            self.ids[seat.slot], self.seats[seat.slot] = [salts[seat.stopping.end_ids[0]], *seat.tokens], seat
        for group, target, source in plan.page_copies:
            self.cache |= {(group, target * PAGE + i): self.cache.get((group, source * PAGE + i)) for i in range(PAGE)}
        for group, slot, first, pages in plan.new_pages:
            self.tables[group, slot] = self.tables.get((group, slot), [])[:first] + pages

    def run(self, plan):
        tokens = [(row.slot, position) for row in plan.rows for position in range(row.start, row.stop)]
        histories = [tuple(self.ids[slot][: position + 2]) for slot, position in tokens]
        for check in plan.outputs.checks:
            for node in range(len(check.draft)):
                path = [check.draft.tokens[earlier] for earlier in check.draft.path(node)]
                histories[check.token + node] = (*self.ids[check.slot], *path)
        for group, places in enumerate(plan.kv_slots):
            pool = self.seating.cache.pools[group]
            assert len(set(places)) == len(places)
            for history, place in zip(histories, places, strict=True):
                assert place // PAGE not in pool.index and 0 <= place // PAGE < pool.shape.pages
                self.cache[group, place] = history
            for row, end in zip(
                plan.rows, itertools.accumulate(row.stop - row.start for row in plan.rows), strict=True
            ):
                self._check_sight(group, pool.shape, row, histories[end - 1])
        outputs = plan.outputs
        for choice in outputs.draws + outputs.beams:
            assert self.cache[0, plan.kv_slots[0][choice.token]] == tuple(self.ids[choice.slot])
        readings = [b""] * len(outputs.draws + outputs.beams)
        readings += (bytes(tokens[one.token + i][1] for i in range(len(one.targets))) for one in outputs.probes)
        drawn = [self.draw(one.slot) for one in outputs.draws]
        verdicts = [self.verify(check, drawn[check.draw]) for check in outputs.checks]
        return Outcome(drawn, list(map(self.search, outputs.searches)), readings, verdicts)

    def _check_sight(self, group, shape, row, history):
        """A kernel reads whole pages."""
        root, places = row.branch[:2] if row.branch else (row.stop, [])
        for position in filter(lambda position: shape.kept(row.start).has(position // PAGE), range(row.stop)):
            real = position if position <= root else root + 1 + places[position - root - 1]
            [place] = kv_slots(self.tables[group, row.slot], PAGE, real, real + 1)
            assert 0 <= place < shape.pages * PAGE
            assert self.cache[group, place] == history[: position + 2]

    def verify(self, check, first):
        draft, path, new_tokens = check.draft, [-1], [first]
        while found := [node for node in draft.children(path[-1]) if draft.tokens[node] == new_tokens[-1][0]]:
            path.append(found[0])
            if new_tokens[-1][3]:
                break
            new_tokens.append(self.draw(check.slot))
        for group, slots in enumerate(check.kv_slots):
            self.cache |= {(group, slots[at]): self.cache[group, slots[node]] for at, node in enumerate(path[1:])}
        return Verdict(path[1:], new_tokens[1:], [], [2] * len(draft))

    def draw(self, slot):
        ids, seat = self.ids[slot], self.seats[slot]
        ids.append(token := next_token(seat.sampling.seed, ids))
        return [token, 0, 0, Finish.END_ID if token == END else Finish.LENGTH if len(ids) > seat.max_length else 0]

    def search(self, step):
        histories = [self.ids[slot] for slot in step.slots[: step.live]]
        beams = next_beams(histories, step.next_width)
        self.ids |= {
            slot: [*histories[parent], token] for slot, (parent, token) in zip(step.slots, beams, strict=False)
        }
        live = [Hypothesis(token, 0, 0, parent, 0, 0, 0) for parent, token in beams]
        return SearchOutcome(live, [], [], len(histories[0]) == self.seats[step.slots[0]].max_length, False)
