"""Which sequence has which slots and pages. What the device has to do about it goes into the current plan.

A sequence takes the pages of its known tokens when it is admitted, and later pages as it grows; under a window, it
takes and gives up pages as it goes. Forks and beams share pages, and copy one before they write to it. When no page is
left, the sequence of the last rank gives up its own and is computed again later, with the same result. A search then
starts again from its prompt.
"""

import itertools
from collections.abc import Iterator

from common.decoding.settings import Hypothesis, Seat
from common.engine.messages import Admitted, Event, Goal, Job, Load, Preempted
from common.engine.plan import Plan
from common.engine.sequence import Beams, Family, Phase, Sequence
from common.engine.shelf import Shelf
from common.inputs.values import NO_INPUTS
from common.kv import cross
from common.kv.cache import KvCache, Match, Tables
from common.kv.groups import CROSS_GROUP, Kept, Span
from common.kv.line import Line
from common.kv.pool import HOLE
from common.kv.prefix_index import marked, next_key, root_key, spell


class Seating:
    def __init__(self, cache: KvCache, slots: int, reserves: bool, events: list[Event], shelf_size: int = 0) -> None:
        self.cache, self._events, self.slot_count, self._reserves = cache, events, slots, reserves
        self.families: dict[int, Family] = {}
        self.waiting: Line[Sequence] = Line()
        self.seated: dict[int, Sequence] = {}  # by first slot, oldest first
        self.plan = Plan()
        self._free_slots = list(reversed(range(slots)))
        self.adapter_capacity = shelf_size
        self._shelf = Shelf(shelf_size, slots)
        self._claimed = [0] * len(cache.pools)

    @property
    def load(self) -> Load:
        return Load(
            self.cache.tokens_in_use, self.slot_count - len(self._free_slots), len(self.waiting), *self.cache.moves
        )

    @property
    def free_slot_count(self) -> int:
        return len(self._free_slots)

    def enqueue(self, job: Job) -> Sequence:
        features, inputs = job.features, job.inputs or NO_INPUTS
        root = root_key(job.cache_salt, job.numerics_id, inputs.root, job.cache_secret)
        family = Family(job, root, features.read_from if features.prompt_reading else len(job.prompt), inputs=inputs)
        if inputs.source:
            family.cross_key = root_key(job.cache_salt, job.numerics_id, inputs.source.digest, job.cache_secret)
            family.is_encoder_unread = features.encoder_reading > 0
        sequence = family.members[0] = Sequence(job, family, 0, list(job.prompt))
        self.families[job.id] = family
        self.waiting.add(sequence, sequence.rank)
        return sequence

    # Admitting.

    def admit(self, sequence: Sequence, phase: Phase) -> bool:
        job, family, tokens = sequence.job, sequence.family, sequence.tokens
        slots = job.features.slots if sequence.is_in_prompt else 1
        if len(self._free_slots) < slots or sequence.refused_at == self.cache.releases:
            return False
        claim = self.get_claim(family)
        if any(
            held and held + own > shape.pages
            for held, own, shape in zip(self._claimed, claim, self.cache.shapes, strict=True)
        ):
            return False
        # A token that is run for its logits needs a page of the sequence's own: the last, and those still to be read.
        reusable = len(tokens) - (job.goal is not Goal.KV_ONLY)
        if family.unread < len(job.prompt) and phase is not Phase.RECEIVING:
            reusable = family.unread
        if family.inputs.adapter and not self._hold_adapter(family):
            return False
        pool, count = self.cache.pools[0], self._cross_pages_of(family)
        must_encode = family.is_encoder_unread and phase is not Phase.RECEIVING
        cached = [] if must_encode else cross.share(pool, family.cross_key, count)
        is_encoded = len(cached) == count  # if not, no token counts as cached: the encoder runs with the first
        match = self.cache.match(family.root, tokens[: reusable * is_encoded], sequence.offered, family.inputs.marks)
        beside = count - len(cached) + sum(map(pool.is_on_host, cached))
        if (tables := self._take_pages(sequence, match, phase is Phase.RECEIVING, slots, beside)) is None:
            pool.release(cached)
            sequence.refused_at = self.cache.releases
            return False
        sequence.cross_pages = [pool.onboard(page) if pool.is_on_host(page) else page for page in cached]
        sequence.cross_pages += (self._take(sequence, 0) for _ in range(count - len(cached)))
        sequence.is_encoded, sequence.is_cross_offered = is_encoded, not count

        self.waiting.discard(sequence)
        self._set_claim(family, claim)
        sequence.slot, *sequence.spare_slots = (self._free_slots.pop() for _ in range(slots))
        sequence.tables, sequence.phase, sequence.refused_at = tables, phase, None
        sequence.indexed_pages, sequence.key = match.tokens // self.cache.page_size, match.key
        sequence.scheduled = sequence.settled = match.tokens
        sequence.undrafted = 0
        self._seat(sequence)
        if not family.was_admitted:
            missing = list(self._missing(sequence)) if phase is Phase.RECEIVING else []
            self._events.append(
                Admitted(job.id, match.tokens, self.plan.outputs.step, missing, self.can_go_on(sequence))
            )
        family.was_admitted = True
        return True

    def _hold_adapter(self, family: Family) -> bool:
        def in_use() -> set[int]:
            return {one.family.inputs.adapter for one in self.seated.values()} - {0}

        return self._shelf.hold(family.inputs.adapter, family.inputs.adapter_size, in_use, self.plan.adapter_loads)

    def _cross_pages_of(self, family: Family) -> int:
        return family.inputs.source.pages(self.cache.page_size) if family.inputs.source else 0

    def get_claim(self, family: Family) -> list[int]:
        """The pages that a job which cannot be preempted may come to hold, unless it takes them all at once."""
        job = family.job
        grows = job.goal is Goal.WHOLE_OUTPUT
        size = len(job.prompt), job.stopping.max_tokens * grows, job.features.slots if grows else 1
        return [
            shape.most_pages(*size, grows and family.is_past_prompt) + self._cross_pages_of(family)
            if self._reserves or (shape.group.window and not grows)
            else 0
            for shape in self.cache.shapes
        ]

    def _set_claim(self, family: Family, claim: list[int]) -> None:
        changes = itertools.zip_longest(self._claimed, claim, family.claim, fillvalue=0)
        self._claimed, family.claim = [held + new - old for held, new, old in changes], claim

    def _take_pages(self, sequence: Sequence, match: Match, receives: bool, slots: int, beside: int) -> Tables | None:
        """It leaves room for `beside` more."""
        cache, grows = self.cache, sequence.job.goal is Goal.WHOLE_OUTPUT
        kept = cache.kept(match.tokens, sequence.offered)
        if receives:
            # One that lacks only a little keeps what it takes to run that by itself.
            last = cache.kept(sequence.length - 1)
            is_short = sequence.length - match.tokens <= 2 * cache.shapes[0].chunk
            kept = kept if is_short and all(tail * cache.page_size <= match.tokens for _, tail in last) else last
        tables = cache.share(match.needed(kept))
        places = range(len(tables[0]), cache.shapes[0].pages_for(sequence.length + grows))
        # Or the newcomer would be preempted at once.
        headroom = len(self.seated) // 2 + slots - 1 if grows and self.seated and not self._reserves else 0
        for group, (pool, table) in enumerate(zip(cache.pools, tables, strict=True)):
            room_left = pool.shape.reach(pool.shape.chunk) - len(table) + table.count(HOLE)
            needed = min(sum(map(kept[group].has, places)), room_left) + sum(map(pool.is_on_host, table))
            if not cache.make_room(group, needed + headroom + beside):
                cache.release(tables)
                return None
        for group, table in enumerate(tables):
            is_stepwise = cache.shapes[group].group.window and not receives
            partial = match.partial_pages[group] if match.partial_pages else None
            self._fill(
                sequence, group, table, kept[group], places[: partial is not None] if is_stepwise else places, partial
            )
        return tables

    def _fill(
        self, sequence: Sequence, group: int, table: list[int], kept: Kept, places: range, partial: int | None
    ) -> None:
        """Brings the matched pages to the device, and adds new ones for `places`."""
        pool, matched = self.cache.pools[group], len(table)
        if partial is not None and kept.has(matched):
            # Copy on write, before anything else can be put where the source is. Taking a page may evict a source on
            # the device, which leaves it intact; but it could overwrite one on the host.
            pool.share(pinned := [partial] * pool.is_on_host(partial))
            table.append(self._take(sequence, group))
            pool.copies.append((table[-1], partial))
            pool.release(pinned)
        for place, page in enumerate(table[:matched]):
            if page != HOLE:
                table[place] = pool.onboard(page) if pool.is_on_host(page) else page
                pool.prefer(table[place], sequence.job.retention.at(place * self.cache.page_size))
        table += [self._take(sequence, group) if kept.has(place) else HOLE for place in range(len(table), places.stop)]

    def _take(self, sequence: Sequence, group: int) -> int:
        sequence.family.pages_taken += not group  # one group stands for all
        return self.cache.pools[group].take()

    def _missing(self, sequence: Sequence) -> Iterator[Span]:
        size, start, length = self.cache.page_size, sequence.scheduled, sequence.length
        if not sequence.is_encoded and (source := sequence.family.inputs.source):
            yield Span(CROSS_GROUP, 0, source.seen)
        for group, (head, tail) in enumerate(self.cache.kept(length - 1)):
            for first, stop in [(0, head * size), (tail * size, length)] if head < tail else [(0, length)]:
                if max(first, start) < stop:
                    yield Span(group, max(first, start), stop)

    def can_go_on(self, sequence: Sequence) -> bool:
        """From `scheduled`. Not if a transfer has broken off before it reached the windows."""
        kept = self.cache.kept(sequence.scheduled)
        return all(HOLE not in table[tail:] for table, (_, tail) in zip(sequence.tables, kept, strict=True))

    def _seat(self, sequence: Sequence) -> None:
        self.seated[sequence.slot] = sequence
        self._fill_slot(sequence, sequence.slot)
        self.plan.show_tables(sequence.slot, sequence.tables)

    def _fill_slot(self, sequence: Sequence, slot: int) -> None:
        job = sequence.job
        sampling = job.sampling.of_sequence(sequence.index)
        history = list(sequence.tokens), sequence.cum_log_prob, sequence.max_length
        self.plan.seats.append(
            Seat(slot, *history, sampling, job.stopping, job.features, job.output_start, sequence.cross_pages)
        )

    # From one sequence to several. All of the prompt's KV has been scheduled by then.

    def fork(self, first: Sequence) -> list[Sequence]:
        """All sequences of the job, in order."""
        family = first.family
        for index, slot in enumerate(first.spare_slots, 1):
            fork = family.members[index] = Sequence(first.job, family, index, list(first.tokens), Phase.RUNNING)
            fork.slot, fork.tables, fork.cacheable = slot, self._shared_prompt(first), first.cacheable
            fork.scheduled, fork.settled = first.scheduled, first.settled
            fork.indexed_pages, fork.key = first.indexed_pages, first.key
            fork.cross_pages = first.cross_pages
            self.cache.pools[0].share(fork.cross_pages)
            self._seat(fork)
        first.spare_slots = []
        return list(family.members.values())

    def begin_search(self, sequence: Sequence) -> None:
        for slot in sequence.spare_slots:
            self._fill_slot(sequence, slot)
        sequence.beams = Beams([self._shared_prompt(sequence)], [[]])

    def _shared_prompt(self, sequence: Sequence) -> Tables:
        pages = self.cache.shapes[0].pages_for(len(sequence.job.prompt))
        return self.cache.share([table[:pages] for table in sequence.tables])

    def move_beams(self, sequence: Sequence, beams: Beams, live: list[Hypothesis]) -> None:
        """Each new beam takes over its parent's pages. The device learns of that in `show_beams`."""
        inherited = [self.cache.share(beams.tables[beam.parent]) for beam in live]
        for tables in beams.tables:
            self.cache.release(tables)
        for tables in inherited if self.cache.has_windows else ():
            self.cache.trim(tables, self.cache.kept(sequence.length + len(beams.outputs[0])), sequence.length)
        beams.tables, beams.outputs = inherited, [[*beams.outputs[beam.parent], beam.token] for beam in live]
        beams.in_flight = False

    def show_beams(self, sequence: Sequence, beams: Beams) -> None:
        for slot, tables in zip(sequence.slots, beams.tables, strict=False):
            self.plan.show_tables(slot, tables)

    # Growing.

    def make_writable(self, sequence: Sequence, slot: int, tables: Tables, start: int, stop: int) -> bool:
        """Makes sure that these positions lie in pages that nobody else reads. False if the sequence cannot run now."""
        size = self.cache.page_size
        for group, table in enumerate(tables):
            pool = self.cache.pools[group]
            for place in range(start // size, (stop - 1) // size + 1):
                if place < len(table) and pool.is_private(table[place]):
                    continue
                if not self._make_room_for(sequence, group):
                    return False
                page = self._take(sequence, group)
                if place < len(table):
                    pool.copies.append((page, table[place]))
                    pool.release([table.pop()])
                table.append(page)
                self.plan.new_pages.append((group, slot, place, [page]))
        return True

    def make_spare_room(self, sequence: Sequence, start: int, stop: int) -> int:
        """For drafts, at nobody's cost. Returns the position up to which there is room."""
        cache, size = self.cache, self.cache.page_size
        held = min(map(len, sequence.tables))
        lacking = cache.shapes[0].pages_for(stop) - held
        # Only a whole output without windows has a claim to more than it needs now.
        may_grow = not self._reserves or (sequence.job.goal is Goal.WHOLE_OUTPUT and not cache.has_windows)
        if lacking > 0 and not (may_grow and all(pool.available >= lacking + len(self.seated) for pool in cache.pools)):
            stop = held * size
        has_room = start < stop and self.make_writable(sequence, sequence.slot, sequence.tables, start, stop)
        return stop if has_room else start

    def _make_room_for(self, sequence: Sequence, group: int) -> bool:
        while not self.cache.make_room(group, 1):
            seated = self.seated.values()
            if any(one.phase in (Phase.PREEMPTED, Phase.ENDED) for one in seated):
                return False  # pages are on their way
            if not (victim := max(filter(_can_preempt, seated), key=lambda one: one.rank, default=None)):
                return False
            self._events.append(Preempted(victim.job.id))
            self.leave(victim, Phase.PREEMPTED)
            if victim is sequence:
                return False
        return True

    def note_settled(self, sequence: Sequence) -> None:
        if sequence.settled >= (sequence.indexed_pages + 1) * self.cache.page_size or not sequence.is_cross_offered:
            self._index_pages(sequence)
        if self.cache.has_windows:
            kept = self.cache.kept(min(sequence.settled, sequence.scheduled), sequence.offered)
            self.cache.trim(sequence.tables, kept, sequence.job.output_start)
            family = sequence.family
            if self._reserves and not family.is_past_prompt and sequence.settled >= len(family.job.prompt):
                family.is_past_prompt = True
                self._set_claim(family, self.get_claim(family))

    def _index_pages(self, sequence: Sequence, last_too: bool = False) -> None:
        """Offers full pages to later prompts; and the last one, once this sequence will not write to it any more."""
        size, known = self.cache.page_size, min(sequence.settled - sequence.undrafted, len(sequence.tokens))
        family = sequence.family
        if sequence.cacheable and known and not sequence.is_cross_offered:
            cross.offer(self.cache.pools[0], family.cross_key, sequence.cross_pages, sequence.job.retention.at(0))
            sequence.is_cross_offered = True
        while sequence.cacheable and (start := sequence.indexed_pages * size) < known:
            if known < start + size and not last_too:
                break
            key = marked(sequence.key, family.inputs.marks, sequence.indexed_pages)
            spelled = spell(sequence.tokens[start : min(known, start + size)])
            for pool, table in zip(self.cache.pools, sequence.tables, strict=True):
                if (page := table[sequence.indexed_pages]) != HOLE:
                    pool.offer(key, spelled, page, sequence.job.retention.at(start))
            sequence.indexed_pages, sequence.key = sequence.indexed_pages + 1, next_key(key, spelled)

    # Leaving.

    def let_go(self, sequence: Sequence) -> None:
        """Ends one hold."""
        sequence.holds -= 1
        if sequence.phase in (Phase.PREEMPTED, Phase.ENDED):
            self.leave(sequence, sequence.phase)

    def leave(self, sequence: Sequence, phase: Phase) -> None:
        if sequence.phase is Phase.RECEIVING:
            sequence.cacheable = False  # nobody has vouched for its frames
        sequence.phase, family = phase, sequence.family
        self.waiting.discard(sequence)
        if sequence.holds:
            return
        if sequence.slot >= 0:
            self._unseat(sequence)
        if phase is Phase.ENDED:
            del family.members[sequence.index]
            if not family.members:
                del self.families[sequence.job.id]
        else:
            sequence.phase = Phase.WAITING
            self.waiting.add(sequence, sequence.rank)
        if family.claim and (phase is Phase.PREEMPTED or not family.members):
            self._set_claim(family, [])

    def _unseat(self, sequence: Sequence) -> None:
        job = sequence.job
        self._index_pages(sequence, last_too=True)
        if job.leased and sequence.index == 0:
            family, pool = sequence.family, self.cache.pools[0]
            held = cross.share(pool, family.cross_key, len(sequence.cross_pages))
            self.cache.lease(job.id, family.root, job.prompt, family.inputs.marks, held)
        self.cache.pools[0].release(sequence.cross_pages)
        for tables in *(sequence.beams.tables if sequence.beams else ()), sequence.tables:
            self.cache.release(tables)
        self._free_slots += reversed(sequence.slots)
        del self.seated[sequence.slot]
        sequence.slot, sequence.spare_slots, sequence.tables, sequence.beams = -1, [], [], None
        sequence.cross_pages = []


def _can_preempt(sequence: Sequence) -> bool:
    return sequence.phase is Phase.RUNNING and sequence.job.goal is Goal.WHOLE_OUTPUT
