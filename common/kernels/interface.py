"""What a model may ask of a device. Every row's result is independent of the other rows.

Kernels write into tensors that the caller owns, and check no bounds. Tensors may have more rows than a step uses:
`rows` is a one-element int32 tensor on the device that says how many are live, so that a recorded step can be
replayed for any batch that fits. What kernels leave in the other rows is unspecified.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

SPAN_FIELDS = 5
RUN_FIELDS, RUN_ROWS = 3, 16
PLACE_FIELDS = 3


class Activation(IntEnum):
    SILU = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.queries // self.kv


@dataclass(frozen=True)
class Tokens:
    """The tokens of a step. All int32 [tokens]."""

    rows: Tensor
    id_indices: Tensor  # into the flattened DecoderState.ids; or if negative, ~token
    kv_slots: Tensor  # page * page size + offset: where the token's KV goes
    positions: Tensor  # for the rotary embedding
    attention_lengths: Tensor  # how many cached tokens it sees, itself included


@dataclass(frozen=True)
class AttentionSchedule:
    """How a GPU distributes a step's attention over its programs. All int32."""

    item_counts: Tensor  # of live work items and merge items
    work_items: Tensor
    merge_items: Tensor
    tile_rows: int


@dataclass(frozen=True)
class Blocks:
    """Runs of neighbouring tokens of one sequence, which attend together. Lengths never fall within a run.

    The branches of a draft have their KV one after another. A run's detour makes its own branch seem to follow the
    root, so that it is summed exactly as it would be there. It is a position, then where each from there on really is.
    """

    rows: Tensor
    # int32 [blocks, SPAN_FIELDS]: first token, token count, row of the page table, first output row, detour
    spans: Tensor
    detours: Tensor | None = None  # int32. A span's is an index into this, or -1
    schedule: AttentionSchedule | None = None  # set by `schedule_attention`, on a device that needs one


@dataclass(frozen=True)
class Scoring:
    """How attention's scores differ from the usual: (query . key + bias[head, offsets[token] + key]) * scale."""

    scale: float | None = None  # unless it is 1 / sqrt(head size)
    skips_first: bool = False  # no token sees the key at position 0
    bias: Tensor | None = None  # float32 [heads, any]
    offsets: Tensor | None = None  # int32 [tokens]; negative for a token without a bias

    def log2_scale(self, heads: Heads) -> float:
        """For a softmax that takes powers of 2."""
        return math.log2(math.e) * (self.scale or 1 / math.sqrt(heads.size))


USUAL_SCORING = Scoring()


@dataclass(frozen=True)
class Runs:
    """Neighbouring rows that have the same adapter, at most RUN_ROWS in each."""

    rows: Tensor
    spans: Tensor  # int32 [runs, RUN_FIELDS]: first row, row count, adapter


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each query and key head, applied before the rotation."""

    query_gain: Tensor
    key_gain: Tensor
    epsilon: float


class Slots(Protocol):
    """The tensors of DecoderState, which documents them."""

    ids: Tensor
    log_probs: Tensor
    sequence_lengths: Tensor
    cum_log_probs: Tensor
    finish_reasons: Tensor
    max_lengths: Tensor
    seeds: Tensor
    sampling: Tensor
    stop_counts: Tensor
    stops: Tensor
    flags: Tensor
    rules: Tensor
    rates: Tensor
    bad_words: Tensor
    bias: Tensor
    beams: Tensor
    masks: Tensor
    scores: Tensor
    candidates: Tensor
    normalized_log_probs: Tensor
    floors: Tensor
    new_tokens: Tensor
    checks: Tensor
    draft_tokens: Tensor
    draft_parents: Tensor
    accepted_paths: Tensor
    all_new_tokens: Tensor
    going_slots: Tensor
    going_logits: Tensor


class Kernels(Protocol):
    """Gains, biases and the rotary table are float32. A cache is [pages, layers, kv heads, 2, page size, width].

    Rows with a negative slot are skipped.
    """

    dtype: torch.dtype  # of weights and KV
    operand_dtype: torch.dtype  # of what goes into a matrix product
    result_dtype: torch.dtype  # of what comes out of one, and of the residual stream
    numerics_id: str
    gate_block: int  # a packed gated weight has this many gates, then their values, and so on

    def between(self, action: Callable[[], None]) -> None:
        """Runs torch operations at this place among the kernels, also in a recording."""

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        """A weight [outputs, inputs] as the kernels want it. A gated one is the gate's rows, then the value's."""

    def pack_flat(self, weight: Tensor, gated: bool = False) -> Tensor:
        """Likewise for `adapted_linear`: on the host, with one dimension, and at most `flat_size` long."""

    def activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised [rows, width] tensor with the row stride that suits the device."""

    def cache_width(self, head_size: int) -> int:
        """The last dimension of a cache. The order within its last two dimensions is the kernels' own."""

    def block_tokens(self, heads: Heads) -> int:
        """The most tokens in one run of `Blocks`."""

    def embed(self, table: Tensor, ids: Tensor, indices: Tensor, rows: Tensor, out: Tensor) -> None:
        """out[i] = table[ids.flatten()[indices[i]]], for a packed table. A negative index is ~id itself.

        A negative id, which is a virtual token's, counts as 0.
        """

    def copy_rows(
        self,
        x: Tensor,
        sources: Tensor | None,
        rows: Tensor,
        out: Tensor,
        targets: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """out[targets[i]] (+)= x[sources[i]], unless that source is negative. None stands for 0, 1, 2..."""

    def activate(
        self, x: Tensor, bias: Tensor | None, kind: Activation, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        """out (+)= f(x + bias). An x that is wider than out is of a packed gated weight, and gives f(gate) * value."""

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, rows: Tensor, out: Tensor) -> None: ...

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, rows: Tensor, out: Tensor) -> None: ...

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        """out (+)= x @ weight.T + bias"""

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor) -> None:
        """out = silu(gate) * value, where [gate, value] = x @ weight.T + bias"""

    def adapted_linear(
        self, x: Tensor, store: Tensor, places: Tensor, runs: Runs, out: Tensor, accumulate: bool = False
    ) -> None:
        """For the rows of each run: out[:, :outputs] (+)= x[:, :inputs] @ weight.T, with its own adapter's weight.

        places is int64 [adapters, PLACE_FIELDS]: where that weight begins in the store, its outputs and its inputs.
        """

    def rotate_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        norms: HeadNorms | None,
        rotary: Tensor,
        tokens: Tokens,
        cache: Tensor,
        queries: Tensor,
    ) -> None:
        """Rotates queries and keys; writes keys and values into one layer's cache. rotary is [position, cos + sin]."""

    def schedule_attention(self, heads: Heads, blocks: Blocks, lengths: Tensor, row_count: int) -> Blocks:
        """Returns the blocks that `attend` takes, for all layers of a step. They have at most `row_count` tokens."""

    def attend(
        self,
        queries: Tensor,
        heads: Heads,
        cache: Tensor,
        page_table: Tensor,
        blocks: Blocks,
        lengths: Tensor,
        window: int | None,
        sinks: int,
        out: Tensor,
        scoring: Scoring = USUAL_SCORING,
    ) -> None:
        """Attention over one layer's cache: to the last `window` tokens, and to the first `sinks`, at most 256.

        Cached values past a token's length never matter, even if NaN. Pages that no token of a block sees are not read.
        """

    def steer(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        """For the rows of steered slots: state.scores = logits after mask, bias, penalties and bans. It decays top-p.

        All is worked out from state.ids, so there is nothing to replay after a preemption, a hand-off or a beam's move.
        Virtual tokens count for nothing.
        """

    def draw(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        """Chooses a token for each row of logits, into state.new_tokens.

        Its log-prob is NaN if the logits are not finite, and -inf if the scores leave nothing to choose.
        """

    def rank(self, logits: Tensor, scores: Tensor, wanted: Tensor, rows: Tensor, out: Tensor) -> None:
        """wanted is int32 [rows, 2]: a token and a count. out is float32 [rows, 1 + the most, RANK_FIELDS].

        out[i, 0] gets that token's log-prob. Then come the tokens with the highest scores, the lower id first among
        equals; where fewer are above -inf, the rest have that score. Rows with a negative count are skipped.
        """

    def select_beams(self, searches: Tensor, rows: Tensor, state: Slots) -> None:
        """One step of each search: from state.candidates to state.beams, with each new beam's ids in its slot.

        A row of searches is the columns up to SEARCH_SLOTS, then its slots. The first LIVE of those hold its beams.
        """

    def commit(self, slots: Tensor, rows: Tensor, state: Slots) -> None:
        """Appends state.new_tokens to their sequences, and checks whether those have ended."""

    def verify(self, count: int, rows: Tensor, state: Slots) -> None:
        """Keeps the new token of each of the first `count` checks, and moves on to the draft token that equals it."""

    def read_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        """Copies tokens' KV into a frame [kv heads, layers, 2, tokens, head size]."""

    def write_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        """The reverse of read_kv."""
