"""Paged attention.

Keys are cut into tiles of KEYS tokens and splits of SPLIT tokens, at fixed positions. Each split is summed by itself,
and the splits are merged in order: by the program that summed them, or by `merge_splits` if the schedule gave them to
several. Both do the same arithmetic, and a masked key adds exactly 0, so a token's result does not depend on its batch.

The softmax state of a row is its maximum score, its sum of weights and its weighted sum of values.
"""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.attention_schedule import ITEM_FIELDS, MERGE_FIELDS, PART_COUNT, PART_INDEX, PARTIAL_INDEX
from common.kernels.cuda.jit import jit
from common.kernels.cuda.paged_kv import key_offset

PARTIAL_PADDING = tl.constexpr(4)  # floats after a partial result's values: its maximum and sum, then alignment
_MIN_SCORE = tl.constexpr(-1e30)
_MERGE_STAGE_COUNT = tl.constexpr(10)  # the merge is sequential, so the loads of many splits must be in flight


@jit
def _merge_states(
    maximum: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    split_maximum: tl.tensor,
    split_total: tl.tensor,
    split_output: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fused multiply-adds are explicit, so that the compiler cannot choose differently in the two kernels."""
    new_maximum = tl.maximum(maximum, split_maximum)
    old_scale = tl.exp2(maximum - new_maximum)
    split_scale = tl.exp2(split_maximum - new_maximum)
    total = tl.fma(total, old_scale, split_total * split_scale)
    return new_maximum, total, tl.fma(output, old_scale[:, None], split_output * split_scale[:, None])


@jit
def _make_empty_state(ROWS: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.full((ROWS,), _MIN_SCORE, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, BLOCK_SIZE), tl.float32),
    )


@jit
def _get_first_key(length: tl.tensor, window: tl.tensor) -> tl.tensor:
    return length * 0 if window is None else tl.maximum(0, length - window)


@jit
def attend(
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    detours: tl.tensor,
    item_counts: tl.tensor,
    work_items: tl.tensor,
    lengths: tl.tensor,
    window: int | None,
    sinks: int,
    scale: float,
    bias: tl.tensor,
    bias_offsets: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    BIAS_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    ALWAYS_MASKS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A program takes one KV head of one work item at a time. A row is one query head of one token."""
    task_count = tl.load(item_counts) * KV_HEADS
    chain.takes_part(tl.program_id(0) < task_count)
    for task in tl.range(tl.program_id(0), task_count, tl.num_programs(0), disable_licm=True):
        kv_head = task % KV_HEADS
        item = work_items + ITEM_FIELDS * ((task_count - 1 - task) // KV_HEADS)  # a prompt's last tiles take longest
        first_token = tl.load(item)
        token_count = tl.load(item + 1)
        pages = page_table + tl.load(item + 2) * TABLE_STRIDE
        part_index = tl.load(item + PART_INDEX)
        part_count = tl.load(item + PART_COUNT)
        min_length = tl.load(lengths + first_token)
        end = tl.load(lengths + first_token + token_count - 1)
        first_key = _get_first_key(min_length, window)

        row = tl.arange(0, ROWS)
        i = tl.arange(0, BLOCK_SIZE)[None, :]
        head = kv_head * GROUP + row % GROUP
        is_live = row < token_count * GROUP
        row_mask = is_live[:, None] & (i < SIZE)
        length = tl.load(lengths + first_token + row // GROUP, is_live, other=0)[:, None]
        if detours is not None:
            detour = detours + tl.load(item + 4)
            fork = tl.load(detour, tl.load(item + 4) >= 0, other=end)
        if bias is not None:
            bias_offset = tl.load(bias_offsets + first_token + row // GROUP, is_live, other=-1)[:, None]

        # A segment is a run of key tiles whose splits this program merges: all of them, or with several parts, one.
        split_count = tl.cdiv(end, SPLIT)
        first_split = first_key // SPLIT
        segment_keys = tl.where(part_count == 1, split_count, 1) * SPLIT
        segment_count = tl.where(part_count == 1, 1, split_count - first_split)
        first_segment = part_index
        if window is not None:  # sinks in a split before the window's are segment -1
            first_segment -= ((part_count > 1) & (sinks > 0) & (first_split > 0)).to(tl.int32)
        first_partial = tl.load(item + PARTIAL_INDEX)
        out_row = tl.load(item + 3) + row // GROUP

        chain.wait()
        query_offsets = (first_token + row // GROUP) * QUERY_STRIDE + head * SIZE
        query = tl.load(queries + query_offsets[:, None] + i, row_mask, other=0)
        for segment in tl.range(first_segment, segment_count, part_count, disable_licm=True):
            split = tl.where(segment < 0, 0, first_split + segment)
            first_tile = tl.maximum(split * SPLIT, first_key) // KEYS
            end_tile = tl.maximum(first_tile, tl.cdiv(tl.minimum(split * SPLIT + segment_keys, end), KEYS))
            sink_tiles = 0
            if window is not None:  # they come first
                has_sinks = (split == 0) | (part_count == 1)
                sink_tiles = tl.where(has_sinks, tl.minimum(tl.cdiv(sinks, KEYS), first_tile), 0)

            maximum, total, output = _make_empty_state(ROWS, BLOCK_SIZE)
            split_maximum, split_total, split_output = _make_empty_state(ROWS, BLOCK_SIZE)
            for tile in range(first_tile - sink_tiles, end_tile):
                start = tile * KEYS
                begins_split = (start % SPLIT == 0) & (tile > first_tile)
                if window is not None:
                    start = tl.where(tile < first_tile, tile - first_tile + sink_tiles, tile) * KEYS
                    begins_split |= (tile == first_tile) & (start >= SPLIT)
                position = start + tl.arange(0, KEYS)
                is_read = position < end
                if window is not None:
                    is_read &= (position >= first_key) | (position < sinks)
                key = position
                if detours is not None:
                    key = tl.where(key < fork, key, tl.load(detour + 1 + key - fork, is_read & (key >= fork), other=0))
                if PAGE_SIZE >= KEYS and detours is None:
                    page = tl.load(pages + start // PAGE_SIZE)
                    key = start % PAGE_SIZE + tl.arange(0, KEYS)
                else:
                    page = tl.load(pages + key // PAGE_SIZE, is_read, other=0)
                    key %= PAGE_SIZE
                cached = cache + key_offset(page, kv_head, key, PAGE_STRIDE, PAGE_SIZE, SIZE)[:, None] + i
                cache_mask = is_read[:, None] & (i < SIZE)
                scores = tl.dot(query, tl.load(cached, cache_mask, other=0).T, input_precision="ieee")

                if ALWAYS_MASKS or start + KEYS > min_length:
                    is_visible = position[None, :] < length
                    if window is not None:
                        is_visible &= (position[None, :] >= length - window) | (position[None, :] < sinks)
                    if SKIPS_FIRST:
                        is_visible &= position[None, :] > 0
                    if bias is not None:
                        biases = bias + head[:, None] * BIAS_STRIDE + bias_offset + position[None, :]
                        scores += tl.load(biases, is_visible & (bias_offset >= 0), other=0)
                    scores = tl.where(is_visible, scores, float("-inf"))

                # Placed after the second product, this would make ptxas serialize Hopper's matrix instructions.
                if begins_split:
                    maximum, total, output = _merge_states(
                        maximum, total, output, split_maximum, split_total, split_output
                    )
                    split_maximum, split_total, split_output = _make_empty_state(ROWS, BLOCK_SIZE)
                new_maximum = tl.maximum(split_maximum, tl.max(scores, 1) * scale)
                correction = tl.exp2(split_maximum - new_maximum)
                weights = tl.exp2(tl.fma(scores, scale, -new_maximum[:, None]))
                split_maximum = new_maximum
                split_total = tl.fma(split_total, correction, tl.sum(weights, 1))
                values = tl.load(cached + PAGE_SIZE * SIZE, cache_mask, other=0)
                split_output *= correction[:, None]
                split_output = tl.dot(weights.to(values.dtype), values, split_output, input_precision="ieee")

            if part_count == 1:
                maximum, total, output = _merge_states(maximum, total, output, split_maximum, split_total, split_output)
                result = output / tl.where(is_live, total, 1)[:, None]
                tl.store(out + (out_row * OUT_STRIDE + head * SIZE)[:, None] + i, result, row_mask)
            else:
                partial_index = first_partial + row // GROUP * split_count + split
                partial = partials + (partial_index * KV_HEADS * GROUP + head) * (SIZE + PARTIAL_PADDING)
                tl.store(partial[:, None] + i, split_output, row_mask)
                tl.store(partial + SIZE, split_maximum, is_live)
                tl.store(partial + SIZE + 1, split_total, is_live)


@jit
def merge_splits(
    partials: tl.tensor,
    item_counts: tl.tensor,
    merge_items: tl.tensor,
    window: int | None,
    sinks: int,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A program takes BLOCK_HEADS query heads of one merge item."""
    item = merge_items + MERGE_FIELDS * tl.program_id(0)
    if chain.takes_part(tl.program_id(0) < tl.load(item_counts + 1)):
        out_row = tl.load(item)
        length = tl.load(item + 1)
        first_partial = tl.load(item + 2)
        head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        i = tl.arange(0, BLOCK_SIZE)[None, :]
        first_split = _get_first_key(length, window) // SPLIT
        sink_splits = ((sinks > 0) & (first_split > 0)).to(tl.int32)  # split 0 holds all sinks
        end_split = tl.cdiv(length, SPLIT)
        chain.wait()
        maximum, total, output = _make_empty_state(BLOCK_HEADS, BLOCK_SIZE)
        for step in tl.range(first_split - sink_splits, end_split, num_stages=_MERGE_STAGE_COUNT):
            split = tl.where(step < first_split, 0, step)
            partial = partials + ((first_partial + split) * HEADS + head) * (SIZE + PARTIAL_PADDING)
            maximum, total, output = _merge_states(
                maximum,
                total,
                output,
                tl.load(partial + SIZE, head < HEADS, other=0),
                tl.load(partial + SIZE + 1, head < HEADS, other=0),
                tl.load(partial[:, None] + i, (head < HEADS)[:, None] & (i < SIZE), other=0),
            )
        result = output / tl.where(head < HEADS, total, 1)[:, None]
        tl.store(out + out_row * OUT_STRIDE + head[:, None] * SIZE + i, result, (head < HEADS)[:, None] & (i < SIZE))
