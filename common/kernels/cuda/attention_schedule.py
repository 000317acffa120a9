"""Distributes a step's attention over the GPU, once for all layers. It decides no bit of the result.

A query tile whose keys are a large share of the step's gets several programs, each with some of its splits. Any other
gets one. So a long context fills the GPU alone, and does not delay a large batch of short ones. Partial results
have limited memory, which goes to the first tiles: those of decodes.
"""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit
from common.kernels.interface import SPAN_FIELDS

# A work item is a span, then these. The partial results of its token t and split s have the index
# PARTIAL_INDEX + t * split count + s.
PART_INDEX, PART_COUNT, PARTIAL_INDEX, ITEM_FIELDS = (tl.constexpr(SPAN_FIELDS + i) for i in range(4))
# A merge item is one token: its output row, its attention length, and the index of its first partial result.
MERGE_FIELDS = tl.constexpr(3)
_SPAN_FIELDS = tl.constexpr(SPAN_FIELDS)
_TILES_PER_ITERATION = tl.constexpr(256)


@jit
def _load_query_tiles(
    spans: tl.tensor,
    block_count: tl.tensor,
    lengths: tl.tensor,
    first_tile: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    TILES_PER_BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each tile's span, its offset in that span, its token count and its split count."""
    tile_index = first_tile + tl.arange(0, _TILES_PER_ITERATION)
    block = tile_index // TILES_PER_BLOCK
    span = spans + _SPAN_FIELDS * block
    offset = tile_index % TILES_PER_BLOCK * TILE_TOKENS
    token_count = tl.minimum(tl.maximum(tl.load(span + 1, block < block_count, other=0) - offset, 0), TILE_TOKENS)
    last_token = tl.load(span, token_count > 0, other=0) + offset + token_count - 1
    return span, offset, token_count, tl.cdiv(tl.load(lengths + last_token, token_count > 0, other=0), SPLIT)


@jit
def schedule_attention(
    spans: tl.tensor,
    blocks: tl.tensor,
    lengths: tl.tensor,
    item_counts: tl.tensor,
    work_items: tl.tensor,
    merge_items: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    TILES_PER_BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
    MAX_EXTRA_ITEMS: tl.constexpr,
    MAX_MERGE_ITEMS: tl.constexpr,
    MAX_PARTIALS: tl.constexpr,
) -> None:
    """One program. It counts work items, at most MAX_EXTRA_ITEMS more than there are tiles, and merge items."""
    chain.wait()
    block_count = tl.load(blocks)
    total_splits = tl.full((), 0, tl.int32)
    for first_tile in range(0, block_count * TILES_PER_BLOCK, _TILES_PER_ITERATION):
        total_splits += tl.sum(
            _load_query_tiles(spans, block_count, lengths, first_tile, TILE_TOKENS, TILES_PER_BLOCK, SPLIT)[3]
        )
    splits_per_item = tl.maximum(1, tl.cdiv(total_splits, MAX_EXTRA_ITEMS))

    item_count = tl.full((), 0, tl.int32)
    merge_count = tl.full((), 0, tl.int32)
    partial_count = tl.full((), 0, tl.int32)
    for first_tile in range(0, block_count * TILES_PER_BLOCK, _TILES_PER_ITERATION):
        span, offset, token_count, split_count = _load_query_tiles(
            spans, block_count, lengths, first_tile, TILE_TOKENS, TILES_PER_BLOCK, SPLIT
        )
        merged_tokens = tl.where(split_count > splits_per_item, token_count, 0)
        merge_end = merge_count + tl.cumsum(merged_tokens)
        partial_end = partial_count + tl.cumsum(merged_tokens * split_count)
        merged_tokens = tl.where((merge_end <= MAX_MERGE_ITEMS) & (partial_end <= MAX_PARTIALS), merged_tokens, 0)
        partial_index = partial_end - merged_tokens * split_count
        part_count = tl.where(merged_tokens > 0, tl.cdiv(split_count, splits_per_item), (token_count > 0).to(tl.int32))
        first_item = item_count + tl.cumsum(part_count) - part_count

        first_token = tl.load(span, token_count > 0, other=0) + offset
        table_row = tl.load(span + 2, token_count > 0, other=0)
        out_row = tl.load(span + 3, token_count > 0, other=0) + offset
        detour = tl.load(span + 4, token_count > 0, other=0)
        for part_index in range(tl.max(part_count)):
            item = work_items + (first_item + part_index) * ITEM_FIELDS
            has_item = part_index < part_count
            tl.store(item, first_token, has_item)
            tl.store(item + 1, token_count, has_item)
            tl.store(item + 2, table_row, has_item)
            tl.store(item + 3, out_row, has_item)
            tl.store(item + 4, detour, has_item)
            tl.store(item + PART_INDEX, part_index, has_item)
            tl.store(item + PART_COUNT, part_count, has_item)
            tl.store(item + PARTIAL_INDEX, partial_index, has_item)
        for token in range(tl.max(merged_tokens)):
            merge = merge_items + (merge_end - merged_tokens + token) * MERGE_FIELDS
            has_merge = token < merged_tokens
            tl.store(merge, out_row + token, has_merge)
            tl.store(merge + 1, tl.load(lengths + first_token + token, has_merge), has_merge)
            tl.store(merge + 2, partial_index + token * split_count, has_merge)
        item_count += tl.sum(part_count)
        merge_count += tl.sum(merged_tokens)
        partial_count += tl.sum(merged_tokens * split_count)
    tl.store(item_counts, item_count)
    tl.store(item_counts + 1, merge_count)
