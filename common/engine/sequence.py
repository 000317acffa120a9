"""The scheduler's records of a request, its sequences and its beams."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from common.decoding.settings import Candidate
from common.engine.messages import Job
from common.engine.plan import Branch, Row
from common.inputs.values import NO_INPUTS, Inputs
from common.kv.cache import Tables
from common.kv.prefix_index import Key
from common.speculation.growth import Growth, Record
from common.speculation.lookahead import Jacobi
from common.speculation.lookup import Lookup


class Phase(enum.Enum):
    WAITING = enum.auto()  # for slots and pages
    RECEIVING = enum.auto()  # its prompt's KV, from a context server
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()  # waits again once the device has let go of it
    ENDED = enum.auto()  # is forgotten once the device has let go of it


@dataclass(eq=False, slots=True)
class Family:
    """The sequences of one job. Sequence 0 runs the prompt alone; the others fork from it with their first tokens."""

    job: Job
    root: Key
    unread: int  # the next prompt position to take a reading at; the prompt's length if there is none
    members: dict[int, "Sequence"] = field(default_factory=dict)  # by index, until they are forgotten
    inputs: Inputs = NO_INPUTS
    cross_key: Key = b""
    is_encoder_unread: bool = False
    was_admitted: bool = False
    has_overtaken: bool = False  # a waiting request that did not fit
    pages_taken: int = 0
    claim: list[int] = field(default_factory=list)  # the pages of each group that are set aside for it
    is_past_prompt: bool = False
    given: list[Candidate] | None = None  # first tokens from a context server
    first_drafts: list[int] = field(default_factory=list)  # its guess at the output, from that token on


@dataclass(eq=False, slots=True)
class Beams:
    """A search's live beams, best first. Beam i runs in its sequence's i-th slot."""

    tables: list[Tables]  # each holds its pages, and shares those of a common past
    outputs: list[list[int]]
    in_flight: bool = True  # the next step depends on this one's parents


@dataclass(eq=False, slots=True)
class Sequence:
    """Invariant: indexed_pages * page size <= settled <= scheduled <= length.

    In beam search it stands for the whole search, and its own tokens and pages stay those of the prompt.
    """

    job: Job
    family: Family
    index: int
    tokens: list[int]  # the prompt, and the output that the host has seen
    phase: Phase = Phase.WAITING
    cum_log_prob: float = 0.0
    cacheable: bool = True
    beams: Beams | None = None
    refused_at: int | None = None  # the cache's release count when it last lacked pages: matching it again takes long

    slot: int = -1
    spare_slots: list[int] = field(default_factory=list)  # for its beams, or for the sequences that are yet to fork
    tables: Tables = field(default_factory=list)
    cross_pages: list[int] = field(default_factory=list)  # the KV of its encoder's output
    is_encoded: bool = True  # those have been written, or are about to be. It is so once any token is scheduled
    is_cross_offered: bool = True  # to the prefix index
    last_turn: int = 0  # the latest step that has a row of it, or that came before its admission
    scheduled: int = 0  # tokens whose KV has been written, or is about to be
    settled: int = 0  # tokens whose KV is known to be written
    unseen: int = 0  # tokens that the device is making
    undrafted: int = 0  # the last of the settled tokens, whose KV a draft model has yet to write
    holds: int = 0  # steps and copies that may still touch its slots or pages
    copies_in: int = 0  # those of them that bring received KV

    indexed_pages: int = 0  # leading pages that have been offered to the prefix index
    key: Key = b""  # of the page after those

    # What its proposers know of it.
    lookup: Lookup | None = None
    jacobi: Jacobi | None = None
    record: Record | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    @property
    def max_length(self) -> int:
        return len(self.job.prompt) + self.job.stopping.max_tokens

    @property
    def rank(self) -> tuple[float, int, int]:
        return self.job.rank, self.job.id, self.index

    @property
    def offered(self) -> int | None:
        """The length of its prompt, if another server may ask for that KV."""
        return len(self.job.prompt) if self.job.leased or self.job.sends else None

    @property
    def slots(self) -> list[int]:
        return [self.slot, *self.spare_slots]

    @property
    def is_in_prompt(self) -> bool:
        """Its first token has not been planned."""
        return self.length == len(self.job.prompt) and self.beams is None

    def row(self, start: int, stop: int, outputs: int = 1) -> Row:
        return Row(self.slot, start, stop, outputs, self.positions(start, stop), None, self.family.inputs)

    def branch(self, root: int, places: list[int], tokens: list[int]) -> Row:
        start, stop = root + 1 + len(places) - len(tokens), root + 1 + len(places)
        branch = Branch(root, places, tokens)
        return Row(self.slot, start, stop, len(tokens), self.positions(start, stop), branch, self.family.inputs)

    def positions(self, start: int, stop: int) -> list[int] | None:
        if not (given := self.family.inputs.positions):
            return None
        shift = given[-1] + 1 - len(given)
        return [*given[start:stop], *range(max(start, len(given)) + shift, stop + shift)]


class Growing(NamedTuple):
    sequence: Sequence
    root: int  # the position of its last token
    growth: Growth
