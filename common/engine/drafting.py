"""Runs a drafter on the device. It waits for each depth of a draft, since that decides the next."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from common.decoding import settings
from common.decoding.state import DecoderState
from common.devices.interface import Device, StepShape
from common.engine.inputs import StepInputs
from common.engine.plan import Choice, Plan, Row
from common.engine.recordings import Recordings
from common.engine.sequence import Growing, Sequence
from common.kernels.interface import Heads
from common.kv.groups import layer_groups
from common.models.batch import Batch, Sizes
from common.models.card import ModelCard
from common.models.decoder import Decoder
from common.models.heads import Eagle, Recurrent, token_offsets
from common.models.parameters import parameters
from common.speculation.draft import ROOT
from common.speculation.settings import MAX_CHILDREN


class Drafter:
    def __init__(self, device: Device, card: ModelCard, embedding: Tensor, sizes: Sizes, page_size: int) -> None:
        """`card` and `embedding` are the model's. `start` has to follow."""
        own = card.drafter
        assert own is not None
        model, head, kernels, group = own.architecture, own.head, device.kernels, len(layer_groups(card.architecture))
        self._device, self._page_size, self._offsets = device, page_size, token_offsets(own)
        self._sizes = sizes = sizes._replace(tokens=sizes.tokens + sizes.outputs)  # a row may have a token to make up
        weights = {"embedding": embedding} | device.load_weights(own)
        self._model: Decoder | Recurrent
        if head is None:
            self._model = Decoder(model, weights, kernels, sizes, first_group=group)
        elif head.kind == "eagle3":
            self._model = Eagle(model, head, weights, kernels, sizes, group)
        else:
            self._model = Recurrent(model, head, weights, kernels, sizes.outputs)
        self.is_model = head is None
        self.block_tokens = kernels.block_tokens(Heads(model.num_heads, model.num_kv_heads, model.head_size))
        read = sum(
            math.prod(shape)
            for one in parameters(model, head)
            if one.name != "embedding" or model.tied_embeddings
            for shape in one.sources.values()
        )
        self.cost = read / (card.architecture.layer_weights + card.architecture.head_weights)
        self._wanted = torch.zeros(sizes.outputs, 2, dtype=torch.int32, device=device.place)
        self._ranks = torch.zeros(sizes.outputs, 1 + MAX_CHILDREN, settings.RANK_FIELDS, device=device.place)

    def start(self, state: DecoderState, page_tables: list[Tensor], caches: list[Tensor]) -> None:
        device, self._caches = self._device, caches
        self._inputs = StepInputs(
            device, self._sizes, self.block_tokens, self._page_size, state.ids, page_tables, not self.is_model
        )
        # A draft model draws as the model will, with the same noise: far more of its guesses then come true.
        self._state = copy.copy(state)
        for name in "sequence_lengths", "flags", "new_tokens", "normalized_log_probs", "floors":
            setattr(self._state, name, torch.zeros_like(getattr(state, name)))
        nodes = self._sizes.outputs
        largest = self._inputs.largest if self.is_model else StepShape(nodes, nodes, nodes, True)
        self._forward = Recordings(
            device,
            device.recorded_shapes(largest),
            lambda shape: self._model.forward(self._inputs.batch(shape), caches),
        )

    def keep_up(self, tapped: Tensor, batch: Batch) -> None:
        """A head's part in each of the model's steps."""
        if isinstance(self._model, Eagle | Recurrent):
            self._model.keep_up(tapped, batch, self._caches)

    def grow(self, growing: list[Growing], step: Plan, seated: dict[int, Sequence]) -> None:
        """Before that step. A draft model has to run all its rows, to have their KV."""
        plan, roots = Plan(), {one.sequence.slot for one in growing}
        for row, tables in zip(step.rows, step.tables, strict=True) if self.is_model else ():
            if row.slot not in roots:
                sequence = seated.get(row.slot)
                plan.add_row(self._made_up(sequence, row) if sequence else row, tables, self._page_size)
        while plan.rows or growing:
            for sequence, root, growth in growing:
                for node in growth.frontier:
                    if node == ROOT:
                        row = self._made_up(sequence, sequence.row(root, root + 1))
                    else:
                        places = [growth.places[earlier] for earlier in growth.draft.path(node)]
                        row = sequence.branch(root, places, [growth.draft.tokens[node]])
                    plan.outputs.draws.append(Choice(plan.add_row(row, sequence.tables, self._page_size), row.slot))
            self._forward.run(self._inputs.load(plan))
            if growing:
                guesses = iter(self._guesses(plan, growing))
                for _, _, growth in growing:
                    growth.grow([next(guesses) for _ in growth.frontier])
            plan, growing = Plan(), [one for one in growing if one.growth.frontier]

    def _made_up(self, sequence: Sequence, row: Row) -> Row:
        """With the accepted tokens before it that the draft model has not run."""
        behind, sequence.undrafted = sequence.undrafted, 0
        if behind > 1:
            (plan := Plan()).add_row(sequence.row(row.start - behind, row.start), sequence.tables, self._page_size)
            self._forward.run(self._inputs.load(plan))
        return sequence.row(row.start - 1, row.stop) if behind == 1 else row

    def _guesses(self, plan: Plan, growing: list[Growing]) -> list[list[tuple[int, float]]]:
        device, state, count = self._device, self._state, len(plan.outputs.draws)
        logits, live = self._model.logits[:count], self._inputs.count("outputs")
        if self.is_model and all(one.growth.is_chain for one in growing):
            lengths = np.zeros(len(state.ids), np.int32)
            lengths[[row.slot for row in plan.rows]] = [row.stop for row in plan.rows]
            device.upload(state.sequence_lengths, lengths)
            device.kernels.draw(logits, self._inputs.output_slots(count), live, state)
            found = device.download(state.new_tokens[:count])[:, None]
        else:
            wanted = [(0, one.growth.wanted(node)) for one in growing for node in one.growth.frontier]
            device.upload(self._wanted[:count], np.array(wanted, np.int32))
            device.kernels.rank(logits, logits, self._wanted, live, self._ranks)
            found = device.download(self._ranks[:count])[:, 1 : 1 + max(wanted)[1]]
        device.mark().synchronize()
        return [[(self._token(int(token)), log_prob) for token, log_prob, *_ in row] for row in found.tolist()]

    def _token(self, own: int) -> int:
        return own + self._offsets[own] if own < len(self._offsets) else own
