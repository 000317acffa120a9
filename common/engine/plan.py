"""What the device is to do in one step and what comes of it, as plain values that could be sent to another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from common.decoding.settings import Candidate, Hypothesis, Reading, Seat
from common.engine.shelf import Shelved
from common.inputs.values import NO_INPUTS, Inputs, Source
from common.speculation.draft import Draft


class Branch(NamedTuple):
    """Of a draft. Its KV lies behind the root's, but other branches' may lie between."""

    root: int  # its position
    places: list[int]  # of each token from the one after the root to the row's last, counted from the former's position
    tokens: list[int]  # the row's own

    @property
    def is_straight(self) -> bool:
        return self.places[-1] == len(self.places) - 1


class Row(NamedTuple):
    """Tokens [start, stop) of a sequence or beam. A decode is a row of one token."""

    slot: int
    start: int
    stop: int
    outputs: int  # how many rows of logits come of it
    positions: list[int] | None = None  # for the rotary embedding, unless they are start to stop
    branch: Branch | None = None
    inputs: Inputs = NO_INPUTS


class Encoding(NamedTuple):
    """A run of the encoder."""

    slot: int
    source: Source
    adapter: int
    pages: list[int]  # for its KV
    is_read: bool


class Choice(NamedTuple):
    """A row of logits from which a slot's next token is chosen."""

    token: int  # among the step's tokens
    slot: int
    reading: Reading | None = None


class Probe(NamedTuple):
    """Rows of logits of neighbouring prompt tokens, which are only read."""

    token: int  # the first, among the step's tokens
    slot: int
    reading: Reading
    targets: list[int]  # the prompt token that follows each


class SearchStep(NamedTuple):
    slots: list[int]
    first: int  # its beams' place in Outputs.beams
    live: int
    next_width: int
    candidates: int
    reports_candidates: bool


class Check(NamedTuple):
    """A draft, whose every token gets a row of logits."""

    draw: int  # of its root, in Outputs.draws
    slot: int
    draft: Draft
    token: int  # its first, among the step's tokens
    kv_slots: list[list[int]]  # of its tokens, for each cache group
    wants_best: bool  # the likeliest token after each


@dataclass(slots=True)
class Outputs:
    """What to make of a step's logits, whose rows are the draws, the beams, the probes and the checks."""

    draws: list[Choice] = field(default_factory=list)
    beams: list[Choice] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    searches: list[SearchStep] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)  # which come before the step
    is_steered: bool = False
    needs_host: bool = False
    has_readings: bool = False
    wants_drafts: bool = False  # a request has its own say in speculation
    has_first_tokens: bool = False  # for a hand-off
    holds: list[tuple[int, int]] = field(default_factory=list)  # a sequence's slot, and its tokens that then have KV
    step: int = 0  # its number

    @property
    def decides_next_plan(self) -> bool:
        """Beams' parents and a draft's verdict must be known first, or those would only run in every other step."""
        return bool(self.searches or self.checks)

    def tokens(self) -> list[tuple[int, int]]:
        """For each row of logits, its place among the step's tokens, and its slot."""
        rows = [choice[:2] for choice in self.draws + self.beams]
        runs = [(one.token, len(one.targets), one.slot) for one in self.probes]
        runs += ((one.token, len(one.draft), one.slot) for one in self.checks)
        return rows + [(token, slot) for first, count, slot in runs for token in range(first, first + count)]

    @property
    def plain_rows(self) -> int:
        """Of logits, before the checks'."""
        return len(self.draws) + len(self.beams) + sum(len(probe.targets) for probe in self.probes)


@dataclass(slots=True)
class Plan:
    """Carried out in the order of its fields."""

    adapter_loads: list[Shelved] = field(default_factory=list)
    seats: list[Seat] = field(default_factory=list)
    page_copies: list[tuple[int, int, int]] = field(default_factory=list)  # group, target, source
    new_pages: list[tuple[int, int, int, list[int]]] = field(default_factory=list)  # group, slot, place, pages
    # Choices that another server has made: a token for each draw, and candidates for each search.
    given: Outputs = field(default_factory=Outputs)
    given_tokens: list[Candidate] = field(default_factory=list)
    given_candidates: list[list[Candidate]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    has_inputs: bool = False
    tables: list[list[list[int]]] = field(default_factory=list)  # of each row
    kv_slots: list[list[int]] = field(default_factory=list)  # for each cache group, one for each token of the rows
    outputs: Outputs = field(default_factory=Outputs)

    def show_tables(self, slot: int, tables: list[list[int]]) -> None:
        self.new_pages += [(group, slot, 0, list(table)) for group, table in enumerate(tables) if table]

    def add_row(self, row: Row, tables: list[list[int]], page_size: int) -> int:
        """Returns the place of its last token among the step's."""
        self.rows.append(row)
        self.has_inputs |= row.inputs is not NO_INPUTS
        self.tables.append(tables)
        stop = row.branch.root + 2 + row.branch.places[-1] if row.branch else row.stop
        self.kv_slots = self.kv_slots or [[] for _ in tables]
        for slots, table in zip(self.kv_slots, tables, strict=True):
            slots += kv_slots(table, page_size, stop - row.stop + row.start, stop)
        return len(self.kv_slots[0]) - 1


class SearchOutcome(NamedTuple):
    live: list[Hypothesis]
    finished: list[Hypothesis]
    candidates: list[Candidate]  # of its first beam, if they were to be reported
    is_over: bool
    is_broken: bool  # the logits were not finite


class Verdict(NamedTuple):
    path: list[int]  # the draft's nodes that were drawn
    new_tokens: list[list[float]]  # that followed them
    readings: list[bytes]  # for each of those at least; or empty
    best: list[int]


class Outcome(NamedTuple):
    new_tokens: list[list[float]]  # the rows of DecoderState.new_tokens, one for each draw
    searches: list[SearchOutcome]
    readings: list[bytes]  # for each draw, beam and probe; or empty
    verdicts: Sequence[Verdict] = ()
    encoder_outputs: Sequence[bytes] = ()  # of the encodings that are read


def kv_slots(pages: list[int], page_size: int, start: int, stop: int) -> list[int]:
    slots: list[int] = []
    while start < stop:
        page, offset = divmod(start, page_size)
        first, count = pages[page] * page_size + offset, min(stop - start, page_size - offset)
        slots += range(first, first + count)
        start += count
    return slots
