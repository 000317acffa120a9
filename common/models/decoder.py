"""The decoder: from a step's tokens to their KV and logits."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from common.kernels.interface import Kernels, Scoring
from common.kv.groups import layer_groups
from common.models.batch import Batch, Cross, Live, Sizes
from common.models.card import Architecture
from common.models.ranks import ALONE, Ranks
from common.models.stack import Stack
from common.models.weights import Weights


class Decoder(Stack):
    _skips_first_key = False

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        kernels: Kernels,
        sizes: Sizes,
        *,
        first_group: int = 0,
        taps: Sequence[int] = (),
        fetch_weights: Callable[[int], None] = lambda _: None,
        max_rank: int = 1,
        ranks: Ranks = ALONE,
    ) -> None:
        """`taps` are as in `Head`. `fetch_weights` is called before each layer."""
        super().__init__(model, weights, kernels, sizes, max_rank, ranks)
        self._taps, self._fetch_weights = taps, fetch_weights
        # For each layer, its cache group and its place there.
        self._homes = {
            layer: (number, group.layers.index(layer))
            for number, group in enumerate(layer_groups(model), first_group)
            for layer in group.layers
        }
        result = kernels.result_dtype
        self._output_hidden = kernels.activations(sizes.outputs, model.hidden_size, result)
        self._crossed = kernels.activations(sizes.tokens if model.encoder else 0, model.hidden_size, result)
        self.logits = kernels.activations(sizes.outputs, model.vocab_size, result)
        own = ranks.shard.vocabulary(model)
        self._own_logits = kernels.activations(sizes.outputs, own, result) if own < model.vocab_size else None
        self.final_hidden = self._normed  # after a forward pass: what the logits were made from
        self.tapped = kernels.activations(sizes.tokens, len(taps) * model.hidden_size, kernels.operand_dtype)

    def forward(self, batch: Batch, caches: list[Tensor]) -> None:
        """Writes the tokens' KV into the cache, and the outputs' logits into `self.logits`."""
        kernels, model, lengths = self._kernels, self._model, batch.tokens[0].attention_lengths
        batch = self._schedule_attention(batch)
        hidden = self._embed(batch, caches) if self._leads else self._hidden[: len(lengths)]
        live = batch.all
        self._ranks.hand_out(hidden, live.rows)
        scoring = Scoring(model.attention_scale, self._skips_first_key, self._position_bias, batch.bias_offsets)
        for layer, window in enumerate(model.windows):
            self._fetch_weights(layer)
            for tapped in self._tapped(layer, len(hidden)):
                kernels.copy_rows(hidden, None, live.rows, tapped)
            queries, cache = self._write_kv(layer, hidden, batch, caches)
            # Once all KV is written, only the outputs matter.
            if layer == model.num_layers - 1 and model.num_layers not in self._taps and not batch.cross:
                hidden, live = self._outputs(hidden, batch), batch.outputs

            attended, table = self._attended[: len(hidden)], batch.page_tables[self._homes[layer][0]]
            sight = lengths, window, model.sinks if window else 0
            kernels.attend(queries, self.heads, cache, table, live.blocks, *sight, attended, scoring)
            self._add_linear(attended, f"{layer}.attention_output", live, hidden)
            if batch.cross:
                self._attend_to_encoder(layer, hidden, live, batch.cross, cache)
            self._mlp(layer, hidden, live)
        for tapped in self._tapped(model.num_layers, len(hidden)):
            kernels.copy_rows(self._norm(hidden, "final_norm", live.rows), None, live.rows, tapped)
        if live is batch.all:
            hidden, live = self._outputs(hidden, batch), batch.outputs
        head = self._matrix("head" if "head" in self._weights else "embedding")
        logits = self.logits[: len(hidden)]
        part = logits if self._own_logits is None else self._own_logits[: len(hidden)]
        kernels.linear(self._norm(hidden, "final_norm", live.rows), *head, live.rows, part)
        self._ranks.gather(part, live.rows, logits)

    def _schedule_attention(self, batch: Batch) -> Batch:
        lengths = batch.tokens[0].attention_lengths
        schedule = partial(self._kernels.schedule_attention, self.heads)
        all_blocks = schedule(batch.all.blocks, lengths, len(lengths))
        output_blocks = schedule(batch.outputs.blocks, lengths, len(batch.output_tokens))
        cross = batch.cross
        return dataclasses.replace(
            batch,
            all=batch.all._replace(blocks=all_blocks),
            outputs=batch.outputs._replace(blocks=output_blocks),
            cross=cross and cross._replace(blocks=schedule(cross.blocks, cross.lengths, len(lengths))),
        )

    def _embed(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        tokens = batch.tokens[0]
        hidden = self._hidden[: len(tokens.positions)]
        self._kernels.embed(self._weights["embedding"], batch.ids, tokens.id_indices, tokens.rows, hidden)
        if own := batch.embedded:
            self._kernels.copy_rows(own.values, None, own.rows, hidden, own.tokens)
        self._add_positions(hidden, tokens)
        return hidden

    def _attention_input(self, layer: int, hidden: Tensor, rows: Tensor) -> Tensor:
        return self._norm(hidden, f"{layer}.attention_norm", rows)

    def _write_kv(self, layer: int, hidden: Tensor, batch: Batch, caches: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the queries, and the layer's cache."""
        group, place = self._homes[layer]
        cache, source = caches[group][:, place], self._attention_input(layer, hidden, batch.all.rows)
        return self._store_kv(layer, source, batch.all, batch.tokens[group], cache), cache

    def _attend_to_encoder(self, layer: int, hidden: Tensor, live: Live, cross: Cross, cache: Tensor) -> None:
        """Its KV has the shape of the decoder's own, and lies in other pages of the same cache."""
        queries, attended, crossed = (one[: len(hidden)] for one in (self._queries, self._attended, self._crossed))
        self._linear(self._norm(hidden, f"{layer}.cross_norm", live.rows), f"{layer}.cross_query", live, queries)
        scoring = Scoring(self._model.attention_scale, bias=cross.masks, offsets=cross.mask_offsets)
        self._kernels.attend(
            queries, self.heads, cache, cross.page_table, cross.blocks, cross.lengths, None, 0, attended, scoring
        )
        self._linear(attended, f"{layer}.cross_output", live, crossed)
        self._ranks.add_up(crossed, live.rows)
        self._kernels.copy_rows(crossed, cross.attending, live.rows, hidden, accumulate=True)

    def _outputs(self, hidden: Tensor, batch: Batch) -> Tensor:
        kept = self._output_hidden[: len(batch.output_tokens)]
        self._kernels.copy_rows(hidden, batch.output_tokens, batch.outputs.rows, kept)
        return kept

    def _tapped(self, layer: int, tokens: int) -> list[Tensor]:
        """They lie side by side."""
        size = self._model.hidden_size
        return [self.tapped[:tokens, i * size : (i + 1) * size] for i, tap in enumerate(self._taps) if tap == layer]
