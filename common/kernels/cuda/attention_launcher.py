"""Chooses the tiles and grids of attention, and launches its kernels."""

import dataclasses
import math

import torch
from torch import Tensor

from common.kernels.cuda import attention, attention_schedule, chain
from common.kernels.cuda.gpu import Gpu, round_up_to_power_of_2
from common.kernels.interface import AttentionSchedule, Blocks, Heads, Scoring

# These two decide the bits of a result. The rest only distribute the work.
_SPLIT = 256  # keys; at least as many as there can be sinks
_TILE_KEYS = 64  # half as many for wide heads

_TILE_ROWS = 64  # tokens times the query heads of one KV head; 16 for each warp
_MIN_TOKENS_FOR_LARGE_TILES = 768  # fewer would not fill the GPU with tiles of twice the rows
_PROGRAMS_PER_MULTIPROCESSOR = 4  # a program without work still needs its shared memory, so the grid stays small
_EXTRA_PROGRAMS_PER_MULTIPROCESSOR = 4
_STAGE_COUNT = 5  # it holds three tiles of keys and values, since the page table's loads take stages too
_MAX_MERGE_ITEMS = 256
_MAX_PARTIALS = 8192  # each is float32 [query heads, head size]
_MERGE_HEADS = 4
_MAX_WINDOW = 1 << 30


class AttentionLauncher:
    def __init__(self, dtype: torch.dtype, gpu: Gpu) -> None:
        self._itemsize = dtype.itemsize
        self._gpu = gpu

    def _has_heads_within_256_bytes(self, heads: Heads) -> bool:
        return heads.size * self._itemsize <= 256

    def _has_large_tiles(self, heads: Heads) -> bool:
        """On Hopper, both sizes give each warp 16 whole rows, so they sum a row in the same order."""
        is_hopper = self._gpu.capability == 90
        return (
            is_hopper and self._itemsize == 2 and self._has_heads_within_256_bytes(heads) and heads.group <= _TILE_ROWS
        )

    def get_block_tokens(self, heads: Heads) -> int:
        return max(1, _TILE_ROWS // heads.group) * (2 if self._has_large_tiles(heads) else 1)

    def schedule(self, heads: Heads, blocks: Blocks, lengths: Tensor, row_count: int) -> Blocks:
        tile_rows = round_up_to_power_of_2(heads.group, _TILE_ROWS)
        has_long_prompt = row_count >= max(_MIN_TOKENS_FOR_LARGE_TILES, len(blocks.spans) + 1)
        if has_long_prompt and self._has_large_tiles(heads) and blocks.detours is None:  # draft trees are rare there
            tile_rows *= 2
        tile_tokens = tile_rows // heads.group
        tiles_per_block = math.ceil(self.get_block_tokens(heads) / tile_tokens)
        extra_programs = _EXTRA_PROGRAMS_PER_MULTIPROCESSOR * self._gpu.multiprocessor_count
        max_extra_items = math.ceil(extra_programs / heads.kv)
        max_items = min(row_count, len(blocks.spans) * tiles_per_block) + max_extra_items
        schedule = AttentionSchedule(
            item_counts=lengths.new_empty(2),
            work_items=lengths.new_empty(max_items, attention_schedule.ITEM_FIELDS.value),
            merge_items=lengths.new_empty(min(row_count, _MAX_MERGE_ITEMS), attention_schedule.MERGE_FIELDS.value),
            tile_rows=tile_rows,
        )
        self._gpu.launch(
            attention_schedule.schedule_attention,
            (1,),
            spans=blocks.spans,
            blocks=blocks.rows,
            lengths=lengths,
            item_counts=schedule.item_counts,
            work_items=schedule.work_items,
            merge_items=schedule.merge_items,
            TILE_TOKENS=tile_tokens,
            TILES_PER_BLOCK=tiles_per_block,
            SPLIT=_SPLIT,
            MAX_EXTRA_ITEMS=max_extra_items,
            MAX_MERGE_ITEMS=_MAX_MERGE_ITEMS,
            MAX_PARTIALS=_MAX_PARTIALS,
        )
        self._gpu.launch(
            chain.wait_for_prior_kernels, (1,), uses_pdl=False
        )  # attention reads its schedule before it waits
        return dataclasses.replace(blocks, schedule=schedule)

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
        scoring: Scoring,
    ) -> None:
        schedule = blocks.schedule
        assert schedule is not None, "blocks must come from schedule_attention"
        window = window and min(window, _MAX_WINDOW)
        page_size = cache.shape[-2]
        block_size = round_up_to_power_of_2(heads.size, 16)
        key_count = _TILE_KEYS if self._has_heads_within_256_bytes(heads) else _TILE_KEYS // 2
        pipelined_bytes = (schedule.tile_rows + 6 * key_count + 1) * block_size * self._itemsize
        partial_count = min(_MAX_PARTIALS, len(out) * math.ceil(page_table.shape[1] * page_size / _SPLIT))
        partial_size = heads.size + attention.PARTIAL_PADDING.value
        partials = out.new_empty((partial_count, heads.queries, partial_size), dtype=torch.float32)
        # Before Hopper, a branch between the two products makes Triton spread a row over several warps.
        is_plain = window is None and scoring.bias is None and not scoring.skips_first
        skips_causal_mask = is_plain and self._gpu.capability == 90  # for key tiles that all rows see
        max_programs = _PROGRAMS_PER_MULTIPROCESSOR * self._gpu.multiprocessor_count
        self._gpu.launch(
            attention.attend,
            (min(len(schedule.work_items) * heads.kv, max_programs),),
            queries=queries,
            cache=cache,
            page_table=page_table,
            detours=blocks.detours,
            item_counts=schedule.item_counts,
            work_items=schedule.work_items,
            lengths=lengths,
            window=window,
            sinks=sinks,
            scale=scoring.log2_scale(heads),
            bias=scoring.bias,
            bias_offsets=scoring.offsets,
            partials=partials,
            out=out,
            BIAS_STRIDE=0 if scoring.bias is None else scoring.bias.stride(0),
            QUERY_STRIDE=queries.stride(0),
            OUT_STRIDE=out.stride(0),
            TABLE_STRIDE=page_table.stride(0),
            PAGE_STRIDE=cache.stride(0),
            PAGE_SIZE=page_size,
            KV_HEADS=heads.kv,
            GROUP=heads.group,
            SIZE=heads.size,
            SKIPS_FIRST=scoring.skips_first,
            ALWAYS_MASKS=not skips_causal_mask,
            ROWS=schedule.tile_rows,
            KEYS=key_count,
            SPLIT=_SPLIT,
            BLOCK_SIZE=block_size,
            num_warps=schedule.tile_rows // 16,
            num_stages=_STAGE_COUNT if pipelined_bytes <= self._gpu.max_shared_bytes else 3,
        )
        self._gpu.launch(
            attention.merge_splits,
            (len(schedule.merge_items), math.ceil(heads.queries / _MERGE_HEADS)),
            partials=partials,
            item_counts=schedule.item_counts,
            merge_items=schedule.merge_items,
            window=window,
            sinks=sinks,
            out=out,
            OUT_STRIDE=out.stride(0),
            SIZE=heads.size,
            HEADS=heads.queries,
            SPLIT=_SPLIT,
            BLOCK_HEADS=_MERGE_HEADS,
            BLOCK_SIZE=block_size,
        )
