"""Drafters that read the model's hidden states.

The last cache holds one for each token: what `keep_up` has made of the model's, or for a token that the model has yet
to see, the head's own. In a head's forward pass, every token is an output.
"""

import dataclasses

from safetensors import safe_open
from torch import Tensor

from common.kernels.interface import Activation, Kernels
from common.models.batch import Batch, Sizes
from common.models.card import Architecture, Head, ModelCard
from common.models.decoder import Decoder
from common.models.parameters import EAGLE_OFFSETS
from common.models.weights import Weights


def _states(caches: list[Tensor]) -> Tensor:
    return caches[-1].flatten(0, 1)


def token_offsets(card: ModelCard) -> list[int]:
    """What to add to each id of a drafter to get the model's. Empty if they are the same."""
    for file in card.weight_files:
        reader = safe_open(file, "pt")
        if EAGLE_OFFSETS in list(reader.keys()):
            return list(reader.get_tensor(EAGLE_OFFSETS).tolist())
    return []


class Eagle(Decoder):
    """EAGLE-3 (Li et al., 2025): one layer, whose input is a token and the hidden state before it.

    Its KV lies at that token's position, so a page depends on no later token. Position 0 is then a blank.
    """

    _skips_first_key = True

    def __init__(
        self, model: Architecture, head: Head, weights: Weights, kernels: Kernels, sizes: Sizes, group: int
    ) -> None:
        super().__init__(model, weights, kernels, sizes, first_group=group)
        self._has_normed_residual, self.logits = head.normed_residual, self.logits[:, : head.vocab_size]
        self._joined = kernels.activations(sizes.tokens, 2 * model.hidden_size, kernels.operand_dtype)

    def forward(self, batch: Batch, caches: list[Tensor]) -> None:
        super().forward(batch, caches)
        made = self._output_hidden[: len(batch.output_tokens)]
        self._kernels.copy_rows(made, None, batch.outputs.rows, _states(caches), batch.tokens[-1].kv_slots)

    def keep_up(self, tapped: Tensor, batch: Batch, caches: list[Tensor]) -> None:
        """After the model's forward pass on the same batch."""
        tokens = batch.tokens[-1]
        fused = self._hidden[: len(tokens.positions)]
        self._kernels.linear(tapped[: len(fused)], *self._matrix("fusion"), tokens.rows, fused)
        self._kernels.copy_rows(fused, None, tokens.rows, _states(caches), tokens.kv_slots)
        batch = dataclasses.replace(batch, all=batch.all._replace(adapters=None))  # those are the model's
        self._write_kv(0, self._embed(batch, caches), batch, caches)

    def _embed(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        hidden, rows = super()._embed(batch, caches), batch.tokens[0].rows
        left = self._joined[: len(hidden), : hidden.shape[1]]
        self._kernels.rms_norm(hidden, self._weights["0.attention_norm"], self._model.norm_epsilon, rows, left)
        self._kernels.copy_rows(_states(caches), batch.parent_slots, rows, hidden)
        return hidden

    def _attention_input(self, layer: int, hidden: Tensor, rows: Tensor) -> Tensor:
        right = self._joined[: len(hidden), hidden.shape[1] :]
        self._kernels.rms_norm(hidden, self._weights["hidden_norm"], self._model.norm_epsilon, rows, right)
        if self._has_normed_residual:
            self._kernels.copy_rows(right, None, rows, hidden)
        return self._joined[: len(hidden)]


class Recurrent:
    """ReDrafter (Cheng et al., 2024): an RNN over the draft, read together with the state that the root came from."""

    def __init__(self, model: Architecture, head: Head, weights: Weights, kernels: Kernels, rows: int) -> None:
        self._blocks, self._weights, self._kernels = head.blocks, weights, kernels
        hidden, exit_size = model.hidden_size, model.mlp_size
        self._inputs = [
            kernels.activations(rows, size, kernels.operand_dtype) for size in (hidden, 2 * hidden, exit_size)
        ]
        self._sums = [kernels.activations(rows, size, kernels.result_dtype) for size in (hidden, exit_size, exit_size)]
        self._zeros = kernels.activations(rows, hidden, kernels.operand_dtype).zero_()
        self.logits = kernels.activations(rows, head.vocab_size, kernels.result_dtype)

    def forward(self, batch: Batch, caches: list[Tensor]) -> None:
        """On roots alone, whose RNN starts from zero, or on drafts alone."""
        kernels, weights, tokens, states = self._kernels, self._weights, batch.tokens[-1], _states(caches)
        count, rows = len(batch.output_tokens), tokens.rows
        single, joined, operand, before, hidden, inner = (one[:count] for one in (*self._inputs, *self._sums))
        context, state = joined.chunk(2, 1)
        kernels.embed(weights["embedding"], batch.ids, tokens.id_indices, rows, single)
        kernels.linear(single, weights["input"], weights["recurrence.bias"], rows, before)
        kernels.copy_rows(self._zeros, None, rows, single)
        kernels.copy_rows(states, batch.parent_slots, batch.draft_rows, single)
        kernels.linear(single, weights["recurrence"], None, rows, before, accumulate=True)
        kernels.activate(before, None, Activation.SILU, rows, state)
        kernels.copy_rows(state, None, rows, states, tokens.kv_slots)
        kernels.copy_rows(states, batch.context_slots, rows, context)

        if "entry" in weights:
            kernels.linear(joined, weights["entry"], weights["entry.bias"], rows, hidden)
        else:
            kernels.copy_rows(joined, None, rows, hidden)
        for block in range(self._blocks):
            kernels.copy_rows(hidden, None, rows, operand)
            kernels.linear(operand, weights[f"block_{block}"], weights[f"block_{block}.bias"], rows, inner)
            kernels.activate(inner, None, Activation.SILU, rows, hidden, accumulate=True)
        kernels.copy_rows(hidden, None, rows, operand)
        kernels.linear(operand, weights["head"], None, rows, self.logits[:count])

    def keep_up(self, tapped: Tensor, batch: Batch, caches: list[Tensor]) -> None:
        """After the model's forward pass on the same batch."""
        tokens = batch.tokens[-1]
        self._kernels.copy_rows(tapped[: len(tokens.positions)], None, tokens.rows, _states(caches), tokens.kv_slots)
