"""Tells a step what each of its tokens sees of an encoder's output."""

import dataclasses

import numpy as np
import torch

from common.devices.interface import Device, StepShape
from common.engine.arrays import Arrays
from common.engine.plan import Plan
from common.inputs.values import Source
from common.kernels.interface import SPAN_FIELDS, Blocks
from common.models.batch import Batch, Cross, Sizes, bias_offsets
from common.models.card import Architecture

_MASKED = np.float32(-1e6)  # beyond any score, yet small enough that rounding it errs by less than 1
_UNSEEN = Source([], b"", 1, 1, b"", is_skipped=True)  # for the steps that warm up


class Crossing:
    def __init__(self, device: Device, encoder: Architecture, most: Sizes, slots: int, page_size: int) -> None:
        self._device, self._longest, self._heads = device, most.length, encoder.num_heads
        sizes = dict.fromkeys(["lengths", "mask_offsets", "attending", "bias_offsets"], most.tokens)
        self._arrays = Arrays(device, sizes | {"blocks": SPAN_FIELDS * most.tokens})
        pages = -(-encoder.max_positions // page_size)
        self._page_table = torch.zeros(slots, pages, dtype=torch.int32, device=device.place)
        self._masks = torch.empty(most.tokens * encoder.max_positions, device=device.place)

    def seat(self, slot: int, pages: list[int]) -> None:
        self._device.upload(self._page_table[slot, : len(pages)], np.array(pages, np.int32))

    def load(self, plan: Plan, blocks: list[int]) -> None:
        lengths, offsets, attending, distances, used = list[int](), list[int](), list[int](), list[int](), 0
        for row in plan.rows:
            source, count = row.inputs.source or _UNSEEN, row.stop - row.start
            attending += [-1] * count if source.is_skipped else range(len(lengths), len(lengths) + count)
            lengths += [source.seen] * count
            distances += bias_offsets(row.start, row.stop, self._longest)
            if not source.mask:
                offsets += [-1] * count
                continue
            mask = np.frombuffer(source.mask, bool).reshape(-1, source.seen)
            own = mask[min(row.start, len(mask) - 1) : row.stop]
            self._device.upload(self._masks[used : used + own.size], ~own.ravel() * _MASKED)
            offsets += (used + min(token, len(own) - 1) * source.seen for token in range(count))
            used += own.size
        straight = list(blocks)
        straight[SPAN_FIELDS - 1 :: SPAN_FIELDS] = [-1] * (len(blocks) // SPAN_FIELDS)
        self._arrays.upload(
            lengths=lengths, mask_offsets=offsets, attending=attending, bias_offsets=distances, blocks=straight
        )

    def added_to(self, batch: Batch, shape: StepShape) -> Batch:
        lengths, offsets, attending, distances = (
            self._arrays.view(name, shape.tokens) for name in ("lengths", "mask_offsets", "attending", "bias_offsets")
        )
        blocks = Blocks(
            batch.all.blocks.rows, self._arrays.view("blocks", SPAN_FIELDS * shape.blocks).view(-1, SPAN_FIELDS)
        )
        cross = Cross(self._page_table, blocks, lengths, self._masks.expand(self._heads, -1), offsets, attending)
        return dataclasses.replace(batch, cross=cross, bias_offsets=distances)
