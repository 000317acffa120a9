"""What a forward pass reads. All are tensors on the device, filled before each step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from common.kernels.interface import Blocks, Runs, Tokens


class Sizes(NamedTuple):
    """The most in a step, and in a sequence."""

    tokens: int
    outputs: int
    length: int


class Adapters(NamedTuple):
    store: Tensor
    places: dict[str, tuple[Tensor, Tensor]]  # by matrix: of the weights down to the low rank, and up from it
    runs: Runs


class Live(NamedTuple):
    """The rows that go through a layer."""

    rows: Tensor
    blocks: Blocks
    adapters: Adapters | None = None


class Embedded(NamedTuple):
    """Embeddings that requests have brought."""

    rows: Tensor
    values: Tensor
    tokens: Tensor  # int32: whose embedding each replaces


class Cross(NamedTuple):
    """What each token sees of its encoder's output."""

    page_table: Tensor
    blocks: Blocks  # without the detours of drafts
    lengths: Tensor
    masks: Tensor  # float32 [heads, any], to add to the scores
    mask_offsets: Tensor
    attending: Tensor  # int32: each token's own number, or -1 if it skips cross-attention


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # DecoderState.ids
    page_tables: list[Tensor]  # for each cache group, int32 [slots, pages]
    tokens: list[Tokens]  # for each cache group; they differ in their kv_slots
    all: Live
    outputs: Live  # the tokens that need logits, one to a block
    output_tokens: Tensor  # int32 [outputs]: which tokens those are
    # For drafting heads, int32 [tokens]: the slot of the hidden state before each token, and before its draft's root.
    parent_slots: Tensor
    context_slots: Tensor
    draft_rows: Tensor  # how many of the tokens are drafts
    bias_offsets: Tensor | None = None  # see `bias_offsets`
    embedded: Embedded | None = None
    cross: Cross | None = None


def bias_offsets(start: int, stop: int, longest: int) -> range:
    """For the tokens at these positions: where key 0 lies in a table of position biases by distance."""
    return range(longest - start, longest - stop, -1)
