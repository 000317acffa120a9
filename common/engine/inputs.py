"""Turns a plan's rows into the arrays that kernels read."""

from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from common.devices.interface import Device, StepShape
from common.engine.arrays import Arrays
from common.engine.crossing import Crossing
from common.engine.extras import Extras
from common.engine.plan import Outputs, Plan, kv_slots
from common.kernels.interface import SPAN_FIELDS, Blocks, Tokens
from common.models.batch import Batch, Live, Sizes
from common.speculation.settings import MAX_DRAFT_TOKENS

Count = Literal["tokens", "blocks", "outputs", "draws", "choices", "searches", "checks", "drafts"]


class StepInputs:
    def __init__(
        self,
        device: Device,
        most: Sizes,
        block_tokens: int,
        page_size: int,
        ids: Tensor,
        page_tables: list[Tensor],
        has_head: bool,
        extras: Extras | None = None,
        crossing: Crossing | None = None,
    ) -> None:
        """A drafter does without the last two, and at worst guesses less well."""
        self._extras, self._crossing = extras, crossing
        self._device, self._block_tokens, self._ids, self._page_tables = device, block_tokens, ids, page_tables
        self._page_size, self._has_head = page_size, has_head
        self._kv_slots = [f"kv_slots_{group}" for group in range(len(page_tables))]
        rows = len(ids) + most.outputs  # one for each slot, and a draft's branches
        self.largest = StepShape(most.tokens, min(most.tokens, most.tokens // block_tokens + rows), most.outputs, True)
        sizes = {f"num_{name}": 1 for name in get_args(Count)}
        sizes |= dict.fromkeys(["id_indices", *self._kv_slots, "positions", "attention_lengths"], most.tokens)
        sizes |= dict.fromkeys(["parent_slots", "context_slots"], most.tokens * has_head)
        sizes |= {"blocks": SPAN_FIELDS * self.largest.blocks, "outputs": SPAN_FIELDS * most.outputs}
        sizes |= dict.fromkeys(["output_tokens", "output_slots"], most.outputs)
        self._arrays = Arrays(device, sizes)
        self._upload, self._view = self._arrays.upload, self._arrays.view
        self._counts = {name: self._view(f"num_{name}") for name in get_args(Count)}
        self._detours = torch.zeros(most.outputs * (1 + MAX_DRAFT_TOKENS), dtype=torch.int32, device=device.place)

    def load(self, plan: Plan) -> StepShape:
        id_indices: list[int] = []
        lengths: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        detours: list[int] = []
        drafts: dict[int, int] = {}  # for each such token, its detour
        capacity = self._ids.shape[1]
        for slot, start, stop, _, own_positions, branch, _ in plan.rows:
            first, end, detour = len(positions), len(positions) + stop - start, -1
            if branch:
                if not branch.is_straight:
                    detour = len(detours)
                    detours += branch.root + 1, *(branch.root + 1 + place for place in branch.places)
                id_indices += (~token for token in branch.tokens)
                drafts |= dict.fromkeys(range(first, end), detour)
            else:
                id_indices += range(slot * capacity + start, slot * capacity + stop)
            lengths += range(start + 1, stop + 1)
            positions += own_positions or range(start, stop)
            for token in range(first, end, self._block_tokens):
                blocks += token, min(self._block_tokens, end - token), slot, token, detour
        outputs: list[int] = []
        for row, (token, slot) in enumerate(plan.outputs.tokens()):
            outputs += token, 1, slot, row, drafts.get(token, -1)
        shape = StepShape(len(positions), len(blocks) // SPAN_FIELDS, len(outputs) // SPAN_FIELDS, bool(detours))
        assert self.largest.fits(shape), shape
        if self._extras and self._extras.load(plan, positions):
            shape = shape._replace(has_adapters=True)
        if self._crossing:
            self._crossing.load(plan, blocks)
        if detours:
            self._device.upload(self._detours[: len(detours)], np.array(detours, np.int32))
        self._upload(
            num_tokens=[shape.tokens],
            num_blocks=[shape.blocks],
            num_outputs=[shape.outputs],
            num_drafts=[len(drafts)],
            id_indices=id_indices,
            positions=positions,
            attention_lengths=lengths,
            blocks=blocks,
            outputs=outputs,
            output_tokens=outputs[::SPAN_FIELDS],
            output_slots=outputs[2::SPAN_FIELDS],
            **dict(zip(self._kv_slots, plan.kv_slots, strict=True)),
            **self._for_head(plan) if self._has_head else {},
            **_counts(plan.outputs),
        )
        return shape

    def _for_head(self, plan: Plan) -> dict[str, list[int]]:
        """Position 0 has nothing before it, and gets its own hidden state."""
        parents: list[int] = []
        contexts: list[int] = []
        for row, tables in zip(plan.rows, plan.tables, strict=True):
            count, parent, context = row.stop - row.start, row.start - 1, row.start - 1
            if branch := row.branch:
                parent, context = branch.root + 1 + [-1, *branch.places][-count - 1], branch.root - 1
            before, shared = (
                kv_slots(tables[-1], self._page_size, max(0, at), max(0, at) + 1) for at in (parent, context)
            )
            parents += before + plan.kv_slots[-1][len(parents) : len(parents) + count - 1]
            contexts += shared * count
        return {"parent_slots": parents, "context_slots": contexts}

    def load_given(self, given: Outputs) -> None:
        self._upload(output_slots=[draw.slot for draw in given.draws], **_counts(given))

    def batch(self, shape: StepShape) -> Batch:
        per_token = (("id_indices", slots, "positions", "attention_lengths") for slots in self._kv_slots)
        batch = Batch(
            ids=self._ids,
            page_tables=self._page_tables,
            tokens=[
                Tokens(self.count("tokens"), *(self._view(name, shape.tokens) for name in names)) for names in per_token
            ],
            all=Live(self.count("tokens"), self._blocks("blocks", shape.blocks, shape.has_detours)),
            outputs=Live(self.count("outputs"), self._blocks("outputs", shape.outputs, shape.has_detours)),
            output_tokens=self._view("output_tokens", shape.outputs),
            parent_slots=self._view("parent_slots", shape.tokens * self._has_head),
            context_slots=self._view("context_slots", shape.tokens * self._has_head),
            draft_rows=self.count("drafts"),
        )
        batch = self._extras.added_to(batch, shape) if self._extras else batch
        return self._crossing.added_to(batch, shape) if self._crossing else batch

    def _blocks(self, name: Count, count: int, has_detours: bool) -> Blocks:
        spans = self._view(name, SPAN_FIELDS * count).view(-1, SPAN_FIELDS)
        return Blocks(self.count(name), spans, self._detours if has_detours else None)

    def output_slots(self, count: int) -> Tensor:
        return self._view("output_slots", count)

    def count(self, name: Count) -> Tensor:
        """How many are live in this step."""
        return self._counts[name]


def _counts(outputs: Outputs) -> dict[str, list[int]]:
    draws = len(outputs.draws)
    counts = {"draws": draws, "choices": draws + len(outputs.beams)}
    counts |= {"searches": len(outputs.searches), "checks": len(outputs.checks)}
    return {f"num_{name}": [count] for name, count in counts.items()}
