"""How a request is decoded, as plain values that both processes of a server use."""

from array import array
from enum import IntEnum
from typing import NamedTuple

import msgspec

from common.speculation.settings import Speculation

MAX_END_IDS = 16
MAX_STOP_WORDS = 64
MAX_STOP_WORD_TOKENS = 62
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_TOKENS = 31
MAX_TOP_LOG_PROBS = 64

# Kernels see DecoderState.stops as rows of: finish reason, token count, tokens. The first row that matches wins.
STOP_ROWS = MAX_END_IDS + MAX_STOP_WORDS
STOP_WIDTH = 2 + MAX_STOP_WORD_TOKENS
BAD_WORD_WIDTH = 1 + MAX_BAD_WORD_TOKENS  # a row of DecoderState.bad_words: token count, tokens from the last back
SCORE_LIMIT = 1e30  # bias and penalties saturate here, so that only a ban makes a score infinite

# The bits of DecoderState.flags.
STEERED = 1  # tokens are chosen from DecoderState.scores, which `steer` writes, and not from the logits
EDITED = 2  # a post-processor has put its result there, for `steer` to start from
MASKED = 4
BIASED = 8
SEARCHED = 16  # `steer` works on log-probs, as transformers does in beam search
NORMALIZED = 32

# The columns of DecoderState.rules (int32), .rates (float32), .beams and .candidates; of `searches`; and of .checks.
OUTPUT_START, MIN_TOKENS, NGRAM_SIZE, BAD_WORD_COUNT, RESET_ID, EARLY_STOPPING, RULES = range(7)
REPETITION, PRESENCE, FREQUENCY, FIRST_TOP_P, TOP_P_DECAY, TOP_P_MIN, LENGTH_PENALTY, DIVERSITY, RATES = range(9)
TOKEN, LOG_PROB, SCORE, PARENT, CUM_LOG_PROB, LENGTH, FINISH, BEAM_FIELDS = range(8)
RANK_FIELDS = 3  # a ranked token has the first three of those
FIRST_ROW, LIVE, NEXT_WIDTH, WIDTH, CANDIDATES, SEARCH_SLOTS = range(6)
SLOT, DRAFT_LENGTH, FIRST_LOGITS, NEW_ROW, DRAWN, ACCEPTED, CHECK_FIELDS = range(7)


class Finish(IntEnum):
    """The values of the contract's FinishReason."""

    NOT_FINISHED = 0
    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    TIMED_OUT = 4
    CANCELLED = 5


class Sampling(msgspec.Struct, frozen=True):
    """The defaults switch each filter off. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def of_sequence(self, index: int) -> "Sampling":
        return msgspec.structs.replace(self, seed=(self.seed + index) % (1 << 64))


class Stopping(msgspec.Struct, frozen=True):
    max_tokens: int
    end_ids: list[int] = []
    stop_words: list[list[int]] = []


class Steering(msgspec.Struct, frozen=True):
    """What changes the logits before a token is chosen. The defaults change nothing."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0
    top_p_decay: float = 1.0
    top_p_min: float = 0.0
    top_p_reset_id: int = -1
    bad_words: bytes = b""  # from `pack_bad_words`
    bias: bytes = b""  # float32 [vocabulary]


def pack_bad_words(words: list[list[int]]) -> bytes:
    """As DecoderState has them, so that the engine need not work that out for each slot."""
    return b"".join(array("i", [len(word), *word[::-1]]).tobytes().ljust(4 * BAD_WORD_WIDTH, b"\0") for word in words)


class Search(msgspec.Struct, frozen=True):
    """Beam search."""

    width: int  # of the finished pool; no step is wider
    widths: list[int]  # after each step; the last stays
    candidates: int  # how many continuations a step looks at
    length_penalty: float = 1.0
    early_stopping: int = 0
    diversity_rate: float = 0.0


class Guide(msgspec.Struct, frozen=True):
    grammar: str  # in llguidance's Lark dialect. Empty in an Order: FrontEnd.add_grammar fills it in
    min_tokens: int  # before that many, an end token is allowed only where nothing else is


class Reading(msgspec.Struct, frozen=True):
    """What to read off the model at one position, beside a log-prob. `readings.py` has the layout."""

    top: int = 0  # how many of the likeliest tokens
    logits: int = 0  # the vocabulary's size, if they are wanted
    hidden: int = 0  # likewise, the hidden size
    normalized: bool = False


class Features(msgspec.Struct, frozen=True):
    """All that goes beyond drawing one sequence. A request pays only for what it sets."""

    sequences: int = 1
    search: Search | None = None
    steering: Steering | None = None
    guide: Guide | None = None
    processor: str = ""
    client_id: int | None = None  # for the processor
    first_sequence_index: int = 0  # likewise
    resumed: int = 0  # how many tokens at the end of the job's prompt are earlier output
    token_reading: Reading | None = None
    prompt_reading: Reading | None = None
    read_from: int = 0  # the first prompt position that is read
    encoder_reading: int = 0  # bytes of the encoder's output, which come before the prompt's readings
    speculation: Speculation | None = None

    @property
    def is_plain(self) -> bool:
        return self == PLAIN

    @property
    def slots(self) -> int:
        return self.search.width if self.search else self.sequences

    @property
    def needs_host(self) -> bool:
        """Whether Python has to see each token before the next is chosen."""
        return bool(self.guide or self.processor or (self.speculation and self.speculation.overrules_draws))

    @property
    def is_steered(self) -> bool:
        return bool(self.steering or self.search or self.guide or self.processor)

    @property
    def reads_prompt(self) -> bool:
        return bool(self.prompt_reading or self.encoder_reading)

    @property
    def has_readings(self) -> bool:
        return bool(self.token_reading) or self.reads_prompt


PLAIN = Features()


class Seat(NamedTuple):
    """What a slot is filled with."""

    slot: int
    tokens: list[int]
    cum_log_prob: float
    max_length: int
    sampling: Sampling
    stopping: Stopping
    features: Features = PLAIN
    output_start: int = 0
    cross_pages: list[int] | None = None


class History(NamedTuple):
    """The tokens that lead up to a row of logits."""

    row: int
    job_id: int
    sequence_index: int
    features: Features
    output_start: int
    tokens: list[int]
    sampling: Sampling


class Candidate(NamedTuple):
    """A first token: of a sequence, or in beam search, one that may start a beam."""

    token: int
    log_prob: float
    score: float = 0.0


class Hypothesis(NamedTuple):
    """A row of DecoderState.beams: a beam, known by its last token and the beam that this continues."""

    token: int
    log_prob: float
    score: float  # in the finished pool, after the length penalty
    parent: int  # among the beams that were live a step before
    cum_log_prob: float
    length: int  # of the output, with this token
    finish: int
