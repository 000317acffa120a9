"""Decides which sequences of a step get a draft, from which proposer, and how much of it is checked.

Drafts come last: they get only the tokens and pages that are left. Like the scheduler, it holds integers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from common.engine.budget import Budget
from common.engine.messages import Event, FirstDrafts, Goal
from common.engine.plan import Check, Outcome, Outputs, Plan
from common.engine.seating import Seating
from common.engine.sequence import Growing, Phase, Sequence
from common.options import Options
from common.speculation.draft import Draft
from common.speculation.growth import HOPED_ODDS, Growth, Record
from common.speculation.lookahead import Jacobi
from common.speculation.lookup import Lookup
from common.speculation.settings import Speculation, Tree
from common.speculation.worth import Costs, worthwhile

_USUAL, _CHAIN = Speculation(), Tree()


class Drafter(Protocol):
    is_model: bool  # and no head: it computes its own KV, for every token
    cost: float  # of one pass, as a share of the model's step

    def grow(self, growing: list[Growing], step: Plan, seated: dict[int, Sequence]) -> None: ...


@dataclass(slots=True)
class _Offer:
    """For the tokens after a sequence's last, which is at `root`."""

    sequence: Sequence
    draw: int
    root: int
    room: int
    draft: Draft = field(default_factory=Draft)
    growth: Growth | None = None
    is_firm: bool = False  # it is checked whatever it costs
    wants_best: bool = False

    @property
    def asked(self) -> Speculation:
        return self.sequence.job.features.speculation or _USUAL


class Speculator:
    def __init__(
        self,
        seating: Seating,
        drafter: Drafter | None,
        costs: Costs,
        max_outputs: int,
        options: Options,
        set_up: Callable[[Plan], None],
        events: list[Event],
    ) -> None:
        self._seating, self._drafter, self._costs, self._max_outputs = seating, drafter, costs, max_outputs
        self._options, self._set_up, self._events = options, set_up, events
        self._most = 0 if options.debug_folder else options.max_draft_tokens  # rounds overwrite what a dump shows
        self._offers: list[_Offer] = []  # of the step in flight: no other is planned until its drafts are checked

    def add_drafts(self, plan: Plan, budget: Budget) -> None:
        """To a plan that has rows and has been set up."""
        outputs, load = plan.outputs, len(plan.kv_slots[0])
        room, offers = min(budget.tokens, self._max_outputs - outputs.plain_rows), list[_Offer]()
        is_quiet = self._options.speculation and load <= self._costs.busy
        if (is_quiet or outputs.wants_drafts) and room > 0:
            offers = self._offered(plan, room, self._costs.bar(load) if is_quiet else math.inf)
        self._grow(offers, plan)
        if not (offers := [offer for offer in offers if offer.draft]):
            return

        optional = [offer for offer in offers if not offer.is_firm]
        for offer in offers:
            if offer.is_firm:
                offer.draft = offer.draft.first(room)
                room -= len(offer.draft)
        if load > 1:  # the others gain nothing by a long step
            room = min(room, budget.drafts_in_time)
        drafts = worthwhile([offer.draft for offer in optional], load, room, self._costs, len(optional) < len(offers))
        for offer, draft in zip(optional, drafts, strict=True):
            offer.draft = draft
        for offer in offers:
            offer.draft = offer.draft.first(self._take_pages(offer, len(offer.draft)))
        self._offers = [offer for offer in offers if offer.draft]
        for offer in self._offers:
            self._add_check(plan, offer)
            budget.spend_on_drafts(len(offer.draft))

    def _offered(self, plan: Plan, room: int, bar: float) -> list[_Offer]:
        decoding, offers = {row.slot for row in plan.rows if row.stop - row.start == 1}, []
        for index, draw in enumerate(plan.outputs.draws):
            sequence = self._seating.seated[draw.slot]
            length = sequence.scheduled
            is_decode = draw.slot in decoding and sequence.phase is Phase.RUNNING and length > len(sequence.job.prompt)
            if is_decode and (own := min(self._most, sequence.max_length - length - 1)) > 0:
                offers.append(_Offer(sequence, index, length - 1, own))
        offers.sort(key=lambda offer: not offer.asked.insists)
        for offer in offers:
            offer.room = min(offer.room, room)
            self._propose(offer, offer.sequence.tokens, bar)
            room -= offer.room if offer.growth else 0  # the drafter's rows are limited too
        return offers

    def _propose(self, offer: _Offer, tokens: list[int], bar: float) -> None:
        """Gives it a draft, a growth or nothing. The bar is infinite in a busy step."""
        sequence, job, asked, unseen = offer.sequence, offer.sequence.job, offer.asked, offer.root + 1 - len(tokens)
        if asked.external and (rest := _rest(asked.external.tokens, tokens, job.output_start, unseen)):
            offer.draft, offer.is_firm = Draft.chain(rest[: offer.room]), True
            return
        if bar == math.inf and not asked.insists:
            return
        offer.is_firm = asked.insists or bool(asked.lookahead)
        if asked.lookahead:
            sequence.jacobi = sequence.jacobi or Jacobi(asked.lookahead, tokens)
            offer.draft, offer.wants_best = sequence.jacobi.propose(tokens, unseen).first(offer.room), True
        elif rest := _rest(sequence.family.first_drafts, tokens, len(job.prompt), unseen):
            offer.draft = Draft.chain(rest[: offer.room], HOPED_ODDS)
        elif self._drafter:
            self._start_growth(offer, tokens, 0 if asked.insists else bar + self._drafter.cost, self._drafter.is_model)
        else:
            sequence.lookup = sequence.lookup or Lookup()
            offer.draft = sequence.lookup.propose(tokens, unseen, offer.room, bar)

    def _start_growth(self, offer: _Offer, tokens: list[int], bar: float, runs_anyway: bool) -> None:
        if bar >= HOPED_ODDS and not runs_anyway:
            return
        sequence, tree, depth = offer.sequence, offer.asked.tree or _CHAIN, self._options.draft_depth
        offer.room = self._take_pages(offer, min(offer.room, len(tree.choices) or tree.width * depth))
        if offer.room:
            record = sequence.record = sequence.record or Record()
            record.learn(tokens)
            offer.growth = Growth(tree, depth, offer.room, bar, record.odds)
            record.remember(offer.root + 1, offer.growth)

    def _grow(self, offers: list[_Offer], step: Plan) -> None:
        if self._drafter:
            growing = [Growing(offer.sequence, offer.root, offer.growth) for offer in offers if offer.growth]
            self._drafter.grow(growing, step, self._seating.seated)
            for offer in offers:
                if offer.growth:
                    offer.draft = offer.growth.draft.likeliest(offer.room)

    def _take_pages(self, offer: _Offer, tokens: int, with_root: bool = False) -> int:
        """Returns how many of that many tokens after the root have a place."""
        seating, start = self._seating, offer.root + (not with_root)
        pages = seating.plan = Plan()
        stop = seating.make_spare_room(offer.sequence, start, offer.root + 1 + tokens)
        if pages.new_pages:
            pages.page_copies = seating.cache.take_copies()
            self._set_up(pages)
        return max(0, stop - offer.root - 1)

    def _add_check(self, plan: Plan, offer: _Offer) -> None:
        sequence, draft, first = offer.sequence, offer.draft, len(plan.kv_slots[0])
        for run in draft.runs():
            row = sequence.branch(offer.root, draft.path(run[-1]), draft.tokens[run.start : run.stop])
            plan.add_row(row, sequence.tables, self._seating.cache.page_size)
        kv_slots = [slots[first:] for slots in plan.kv_slots]
        plan.outputs.checks.append(Check(offer.draw, sequence.slot, draft, first, kv_slots, offer.wants_best))

    def learn(self, outputs: Outputs, outcome: Outcome) -> None:
        """Before the step is taken in."""
        if outputs.checks:
            offers, self._offers = self._offers, []
            for offer, verdict in zip(offers, outcome.verdicts, strict=True):
                sequence, growth = offer.sequence, offer.growth
                if offer.wants_best and sequence.jacobi:
                    sequence.jacobi.iterate(int(outcome.new_tokens[offer.draw][0]), verdict.best)
                if self._drafter and self._drafter.is_model:
                    run = len(growth.places) if growth and growth.is_chain else 0
                    sequence.undrafted = max(0, len(verdict.new_tokens) - run)
        if outputs.has_first_tokens and self._options.speculation:
            self._send_first_drafts(outputs, outcome)

    def _send_first_drafts(self, outputs: Outputs, outcome: Outcome) -> None:
        """As a chain, for the generation server's first step."""
        offers = []
        for index, draw in enumerate(outputs.draws):
            token, log_prob, _, finish = outcome.new_tokens[index]
            sequence = self._seating.seated[draw.slot]
            job, length = sequence.job, len(sequence.tokens)
            goes_on = sequence.phase is Phase.RUNNING and math.isfinite(log_prob) and not finish
            if job.goal is Goal.FIRST_TOKEN and goes_on and job.features.slots == 1 and not job.features.speculation:
                offer = _Offer(sequence, index, length, min(self._most, sequence.max_length - length - 2))
                if self._drafter:
                    offer.room = self._take_pages(offer, min(offer.room, self._options.draft_depth), with_root=True)
                if offer.room > 0:
                    self._propose(offer, [*sequence.tokens, int(token)], self._costs.bar(1))
                    offers.append(offer)
        self._grow(offers, Plan())
        self._events += (FirstDrafts(offer.sequence.job.id, offer.draft.tokens) for offer in offers if offer.draft)


def _rest(guess: list[int], tokens: list[int], start: int, unseen: int) -> list[int]:
    """Of a guess at tokens[start:], what is yet to come, if it has been right so far."""
    made = len(tokens) - start
    return guess[made + unseen :] if made < len(guess) and tokens[start:] == guess[:made] else []
