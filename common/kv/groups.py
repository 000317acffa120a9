"""Layers with the same attention window form a cache group, which has a pool and page tables of its own.

A drafter's KV and the hidden states that it reads are further groups, so they are cached and sent like the rest; the
halves of a hidden state count as key and value. The KV of an encoder's output is a group without a pool of its own.
"""

import bisect
import sys
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from common.models.card import Architecture, ModelCard

LARGEST_PAGE = 256
CROSS_GROUP = 1  # in a model with an encoder, whose only other group is its decoder's


class Group(msgspec.Struct, frozen=True):
    layers: list[int]
    window: int | None = None
    sinks: int = 0  # leading tokens that are seen beside the window
    kv_heads: int = 1
    head_size: int = 1
    holds: Literal["kv", "drafter_kv", "hidden_states", "cross_kv"] = "kv"

    @property
    def token_values(self) -> int:
        return len(self.layers) * self.kv_heads * 2 * self.head_size

    def oldest_seen(self, position: int) -> int:
        """By the token at this position, apart from the sinks."""
        return max(0, position + 1 - self.window) if self.window else 0


def layer_groups(model: Architecture) -> list[Group]:
    layers = {window: [layer for layer, own in enumerate(model.windows) if own == window] for window in model.windows}
    return [
        Group(own, window, model.sinks if window else 0, model.num_kv_heads, model.head_size)
        for window, own in layers.items()
    ]


def groups_of(card: ModelCard) -> list[Group]:
    """The model's come first, and hidden states last."""
    groups = layer_groups(card.architecture)
    if card.architecture.encoder:
        groups.append(replace(groups[0], holds="cross_kv"))
    if drafter := card.drafter:
        groups += (replace(group, holds="drafter_kv") for group in layer_groups(drafter.architecture))
        if drafter.head:
            groups.append(Group([0], head_size=card.architecture.hidden_size // 2, holds="hidden_states"))
    return groups


class Span(NamedTuple):
    """Tokens [start, stop) of one group."""

    group: int
    start: int
    stop: int


def without(spans: list[Span], done: Span) -> list[Span]:
    """`done` begins one of the spans."""
    rest = (span._replace(start=done.stop) if span[:2] == done[:2] else span for span in spans)
    return [span for span in rest if span.start < span.stop]


class Kept(NamedTuple):
    """The places of a page table that are still needed: the sinks' before `head`, and the window's from `tail` on."""

    head: int
    tail: int

    def has(self, place: int) -> bool:
        return not self.head <= place < self.tail


class PoolShape(msgspec.Struct, frozen=True):
    group: Group
    pages: int
    page_size: int
    chunk: int  # the most tokens in a step
    host_pages: int = 0
    grain: int = LARGEST_PAGE  # another server asks for whole pages of its own, which may be this large

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def kept(self, position: int, offered: int | None = None) -> Kept:
        """For going on from this position; and for sending a prompt of `offered` tokens to any server."""
        sinks, oldest = self.group.sinks, self.group.oldest_seen(position)
        if offered is not None:
            sinks += -sinks % self.grain
            oldest = min(oldest, self.group.oldest_seen(offered - 1) // self.grain * self.grain)
        return Kept(self.pages_for(sinks), oldest // self.page_size)

    def reach(self, chunk: int) -> int:
        """The most pages that a sequence holds, however long it is, with two steps of `chunk` tokens under way."""
        if not self.group.window:
            return sys.maxsize
        return self.kept(0, offered=1).head + self.pages_for(self.group.window + self.grain + 2 * chunk) + 1

    @property
    def longest(self) -> int:
        """The longest sequence that fits."""
        return sys.maxsize if self.pages >= self.reach(self.chunk) else self.pages * self.page_size

    def most_pages(self, prompt: int, output: int, width: int = 1, is_past_prompt: bool = False) -> int:
        """Of a request with `width` sequences or beams. At worst they share only the prompt's whole pages."""
        window = self.group.window
        decoding = self.kept(0).head + self.pages_for(window + 2) + 1 if window else sys.maxsize
        in_prompt = 0 if is_past_prompt else min(self.pages_for(prompt), self.reach(self.chunk))
        if width == 1:
            return min(self.pages_for(prompt + output), max(min(in_prompt + 1, self.reach(self.chunk)), decoding))
        each = min(self.pages_for(prompt % self.page_size + output), decoding)
        # Each may write two tokens before the prompt's last chunk has been taken in.
        return max(min(prompt // self.page_size + 1, decoding) + width * each, in_prompt + width * min(each, 2))


def in_tokens(shapes: list[PoolShape], pages: list[int]) -> int:
    """Pages of each group, as the tokens that would take as much memory in all layers."""
    values = sum(count * one.page_size * one.group.token_values for one, count in zip(shapes, pages, strict=True))
    return -(-values // sum(shape.group.token_values for shape in shapes))


def fit_pools(largest: list[PoolShape], slots: int, tokens: int) -> list[PoolShape]:
    """Shrinks pools to the memory of `tokens`. They get equally many pages, but a window's no more than it can use."""

    def sized(pages: int) -> list[PoolShape]:
        # Twice what a full batch holds, so that ended sequences stay cached.
        return [
            replace(one, pages=min(pages, one.pages, 2 * slots * one.reach(1) + one.reach(one.chunk)))
            for one in largest
        ]

    def memory(pages: int) -> int:
        return in_tokens(largest, [shape.pages for shape in sized(pages)])

    return sized(bisect.bisect_right(range(1, max(shape.pages for shape in largest) + 1), tokens, key=memory))
