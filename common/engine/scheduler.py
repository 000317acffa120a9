"""Decides what runs in each step.

Like the seating and the page pool, it holds only integers, and never touches the device.
"""

import itertools
from collections.abc import Iterable, Iterator

from common.decoding.settings import Candidate, Search
from common.engine.backfill import select_overtakers
from common.engine.budget import Budget
from common.engine.messages import Event, Failed, Goal, Proceed
from common.engine.plan import Choice, Encoding, Outputs, Plan, Probe, SearchStep
from common.engine.policy import Policy
from common.engine.seating import Seating
from common.engine.sequence import Beams, Phase, Sequence
from common.kv.cache import KvCache

_LEAST_SHARE = 16  # tokens of a step: with less for each, prompts take turns


class Scheduler:
    def __init__(
        self, cache: KvCache, policy: Policy, slots: int, max_probes: int, events: list[Event], shelf_size: int = 0
    ) -> None:
        """`max_probes` is how many prompt positions a step can take readings at."""
        self.seating, self._policy = Seating(cache, slots, policy.reserves, events, shelf_size), policy
        self._events, self._page_size, self._max_probes = events, cache.page_size, max_probes
        self._may_admit = False  # in the plan that is being made
        self._plan, self._budget, self._probes_left = Plan(), Budget(0), 0
        self._steps = 0

    @property
    def has_streams(self) -> bool:
        seated = self.seating.seated.values()
        return any(one.job.goal is Goal.WHOLE_OUTPUT and one.phase is Phase.RUNNING for one in seated)

    # Commands.

    def receiver(self, job_id: int) -> Sequence | None:
        """The job's sequence, if it waits for KV."""
        family = self.seating.families.get(job_id)
        first = family.members.get(0) if family else None
        return first if first and first.phase is Phase.RECEIVING else None

    def proceed(self, command: Proceed) -> None:
        if (sequence := self.receiver(command.id)) is None:
            return
        family, length = sequence.family, sequence.length
        sequence.phase, sequence.cacheable, family.given = Phase.RUNNING, command.cacheable, command.first_tokens
        sequence.scheduled = sequence.settled = command.held
        sequence.is_encoded |= command.held > 0
        if family.given is not None:
            family.unread, family.is_encoder_unread = length, False  # the readings came with them
            family.first_drafts = [family.given[0].token, *command.drafts] if command.drafts else []
        else:  # drawing takes the last prompt token's logits
            sequence.scheduled = min(command.held, length - 1)
        is_unread = family.unread < min(command.held, length) or (family.is_encoder_unread and sequence.is_encoded)
        if is_unread or not self.seating.can_go_on(sequence):
            self.seating.leave(sequence, Phase.PREEMPTED)  # earlier positions must be run, in pages of its own

    def cancel(self, job_id: int, index: int | None = None) -> None:
        family = self.seating.families.get(job_id)
        for sequence in list(family.members.values()) if family else ():
            if index in (None, sequence.index):
                self.seating.leave(sequence, Phase.ENDED)

    def fail(self, failure: Failed) -> None:
        self._events.append(failure)
        self.cancel(failure.id, failure.index)

    def end_lease(self, job_id: int) -> None:
        if family := self.seating.families.get(job_id):  # its lease may not have begun yet
            family.job.leased = False
        self.seating.cache.end_lease(job_id)

    # Planning.

    def plan(self, budget: Budget) -> Plan:
        """The sequences of its `given` and its `outputs` are held until `Intake.finish` is called for each."""
        seating = self.seating
        plan = self._plan = seating.plan = Plan()
        plan.given.step, plan.outputs.step = self._steps + 1, self._steps + 1
        self._budget, self._probes_left = budget, self._max_probes
        # KV that is still being copied in must not be read, nor overwritten, by a step.
        ready = [one for one in seating.seated.values() if one.phase is Phase.RUNNING and not one.copies_in]
        for sequence in list(ready):
            if (given := sequence.family.given) and sequence.is_in_prompt and sequence.scheduled == sequence.length:
                ready += self._give(sequence, given)
        self._may_admit = not (self._policy.is_static and seating.seated)
        if not self._policy.is_chunked:  # one that is still here has not fitted beside the last step's decodes
            self._add_prompts(filter(self._is_prefilling, ready))
        # Decodes come first, so a long prompt never stalls them. Those with the same adapter read it once.
        for sequence in sorted(ready, key=lambda one: one.family.inputs.adapter):
            if sequence.beams:
                self._may_admit &= self._add_beams(sequence, sequence.beams)
            elif sequence.length - sequence.scheduled == 1 and self._wants_step(sequence):
                self._add_row(sequence, budget.tokens)
        started = [one for one in ready if self._is_prefilling(one)] if self._policy.is_chunked else []
        self._add_prompts(itertools.chain(started, self._newcomers()))
        plan.page_copies = seating.cache.take_copies()
        self._steps += bool(plan.rows)
        return plan

    def _newcomers(self) -> Iterator[Sequence]:
        """Admits one at a time, and yields those that have a prompt to run."""
        seating = self.seating
        while self._may_admit and seating.waiting and self._can_start(sequence := seating.waiting.first):
            if not seating.admit(sequence, _get_first_phase(sequence)):
                yield from self._admit_overtakers()
                return
            yield from self._start(sequence)

    def _admit_overtakers(self) -> Iterator[Sequence]:
        for sequence in select_overtakers(self.seating):
            if not (self._may_admit and self._can_start(sequence)):
                return
            if self.seating.admit(sequence, _get_first_phase(sequence)):
                sequence.family.has_overtaken = True
                yield from self._start(sequence)

    def _can_start(self, sequence: Sequence) -> bool:
        """One that could not start now would only miss the pages that those before it are about to cache."""
        is_eager = self._policy.is_static or self._policy.shares_chunks
        return is_eager or _get_first_phase(sequence) is Phase.RECEIVING or self._budget.chunk(sequence.length) > 0

    def _start(self, sequence: Sequence) -> Iterator[Sequence]:
        sequence.last_turn = self._steps
        if sequence.scheduled == sequence.length:  # only KV was requested, and all of it is cached
            self.seating.leave(sequence, Phase.ENDED)
        elif sequence.phase is Phase.RUNNING:
            yield sequence

    def _add_prompts(self, prompts: Iterable[Sequence]) -> None:
        budget = self._budget
        if self._policy.shares_chunks:
            turns = sorted(prompts, key=lambda one: one.last_turn)
            turns = turns[: max(1, budget.chunk(0) // _LEAST_SHARE)]
            # The shortest first, so that what it leaves of its share goes to the others.
            for done, sequence in enumerate(sorted(turns, key=lambda one: one.length - one.scheduled)):
                self._add_row(sequence, -(-budget.chunk(sequence.scheduled) // (len(turns) - done)))
            return
        for sequence in prompts:
            if self._policy.is_chunked:
                self._add_row(sequence, budget.chunk(sequence.scheduled))
            elif sequence.length - sequence.scheduled <= budget.tokens or not self._plan.rows:
                self._add_row(sequence, budget.tokens)  # a preempted one may have outgrown a step
            else:
                self._may_admit = False

    def _wants_step(self, sequence: Sequence) -> bool:
        last = sequence.max_length if sequence.job.goal is Goal.WHOLE_OUTPUT else len(sequence.job.prompt) + 1
        return sequence.phase is Phase.RUNNING and sequence.length < last and sequence.last_turn <= self._steps

    def _is_prefilling(self, sequence: Sequence) -> bool:
        return sequence.length - sequence.scheduled > 1 and self._wants_step(sequence)

    def _add_row(self, sequence: Sequence, room: int) -> None:
        job, family, outputs = sequence.job, sequence.family, self._plan.outputs
        start, stop = sequence.scheduled, min(sequence.length, sequence.scheduled + room)
        probes = 0
        if family.unread < len(job.prompt):
            stop = min(stop, family.unread + self._probes_left)
            probes = max(0, stop - family.unread)
        if stop <= start or sequence.phase is not Phase.RUNNING:  # a row before it may have preempted it
            return
        if not self.seating.make_writable(sequence, sequence.slot, sequence.tables, start, stop):
            self._may_admit = False
            return
        chooses = stop == sequence.length and job.goal is not Goal.KV_ONLY
        chooses = chooses and not (family.given and sequence.is_in_prompt)
        row = sequence.row(start, stop, chooses + probes)
        self._budget.spend(row)
        if not sequence.is_encoded and (source := family.inputs.source):
            outputs.encodings.append(
                Encoding(sequence.slot, source, family.inputs.adapter, sequence.cross_pages, family.is_encoder_unread)
            )
            sequence.is_encoded, family.is_encoder_unread = True, False
            self._budget.spend_on_encoder(source.length)
        last = self._plan.add_row(row, sequence.tables, self._page_size)
        sequence.scheduled, sequence.last_turn = stop, self._steps + 1
        if probes and (reading := job.features.prompt_reading):
            following = [*job.prompt[family.unread + 1 : stop + 1], 0][:probes]  # nothing follows the last
            targets = [max(0, token) for token in following]
            outputs.probes.append(Probe(last + 1 - probes, sequence.slot, reading, targets))
            outputs.has_readings, family.unread, self._probes_left = True, stop, self._probes_left - probes
        if chooses:
            self._choose(outputs, sequence, last)
        else:
            self._hold(outputs, sequence)

    def _give(self, sequence: Sequence, given: list[Candidate]) -> list[Sequence]:
        """Returns the sequences that have forked."""
        if sequence.job.features.search:
            self._plan.given_candidates.append(given)
        else:
            self._plan.given_tokens += given
        return self._choose(self._plan.given, sequence, 0)[1:]

    def _choose(self, outputs: Outputs, sequence: Sequence, token: int) -> list[Sequence]:
        """Plans the next token from the logits at `token`. The first one makes a job's several sequences or beams."""
        features = sequence.job.features
        if features.search:
            self.seating.begin_search(sequence)
            self._add_search_step(outputs, sequence, features.search, [token], 0)
            return [sequence]
        outputs.has_first_tokens |= sequence.job.goal is Goal.FIRST_TOKEN
        members = self.seating.fork(sequence) if sequence.spare_slots else [sequence]
        for member in members:
            outputs.draws.append(Choice(token, member.slot, features.token_reading))
            member.unseen += 1
            self._hold(outputs, member)
        return members

    def _add_beams(self, sequence: Sequence, beams: Beams) -> bool:
        """All of a search's beams run in the same step, or none. False if pages are short."""
        search, made = sequence.job.features.search, len(beams.outputs[0])
        if (
            not search
            or beams.in_flight
            or sequence.phase is not Phase.RUNNING
            or self._budget.tokens < len(beams.tables)
        ):
            return True
        position, seats = sequence.length + made - 1, list(zip(sequence.slots, beams.tables, strict=False))
        if not all(
            self.seating.make_writable(sequence, slot, tables, position, position + 1) for slot, tables in seats
        ):
            return False
        self.seating.show_beams(sequence, beams)
        tokens = []
        for slot, tables in seats:
            self._budget.spend(row := sequence.row(position, position + 1)._replace(slot=slot))
            tokens.append(self._plan.add_row(row, tables, self._page_size))
        beams.in_flight = True
        self._add_search_step(self._plan.outputs, sequence, search, tokens, made)
        return True

    def _add_search_step(
        self, outputs: Outputs, sequence: Sequence, search: Search, tokens: list[int], made: int
    ) -> None:
        job, slots, width = sequence.job, sequence.slots, search.widths[min(made, len(search.widths) - 1)]
        reports = job.goal is Goal.FIRST_TOKEN
        outputs.searches.append(SearchStep(slots, len(outputs.beams), len(tokens), width, search.candidates, reports))
        outputs.beams += (Choice(*place, job.features.token_reading) for place in zip(tokens, slots, strict=False))
        self._hold(outputs, sequence)

    @staticmethod
    def _hold(outputs: Outputs, sequence: Sequence) -> None:
        features = sequence.job.features
        sequence.holds += 1
        outputs.holds.append((sequence.slot, sequence.scheduled))
        if not features.is_plain:
            outputs.is_steered |= features.is_steered
            outputs.needs_host |= features.needs_host
            outputs.has_readings |= bool(features.token_reading)
            outputs.wants_drafts |= bool(features.speculation)


def _get_first_phase(sequence: Sequence) -> Phase:
    return Phase.RECEIVING if sequence.job.receives_kv and not sequence.family.was_admitted else Phase.RUNNING
