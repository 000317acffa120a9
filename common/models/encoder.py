"""The encoder: from whole inputs to the KV that the decoder's cross-attention reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from common.kernels.interface import Activation, Heads, Kernels, Scoring, Tokens
from common.models.batch import Live, Sizes
from common.models.card import Architecture
from common.models.parameters import ENCODER
from common.models.ranks import Ranks
from common.models.stack import Stack
from common.models.weights import Weights


class EncoderBatch(NamedTuple):
    page_table: Tensor  # a row for each input, into the encoder's own cache
    tokens: Tokens  # likewise
    results: Tokens  # the same tokens, with their places in the pool
    live: Live
    bias_offsets: Tensor | None
    frames: Tensor  # how many are live, in an encoder of features


class Encoder(Stack):
    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        kernels: Kernels,
        pages: int,
        page_size: int,
        max_rank: int,
        ranks: Ranks,
    ) -> None:
        """`model` and `weights` are the whole model's. Each layer's KV is needed only once, so one cache serves all."""
        own = model.encoder
        assert own is not None
        self._decoder_layers = model.num_layers
        weights = {
            name.removeprefix(ENCODER): tensor
            for name, tensor in weights.items()
            if name.startswith(ENCODER) or name == "embedding"
        }
        super().__init__(own, weights, kernels, Sizes(own.max_positions, 0, own.max_positions), max_rank, ranks)
        place, width = self.rotary.device, kernels.cache_width(own.head_size)
        self._cache = torch.empty(pages, self.heads.kv, 2, page_size, width, dtype=kernels.dtype, device=place)
        self.output = self._normed  # after a forward pass
        # Without gaps between rows, so that three neighbours are one row of a product. The outermost stay zero.
        rows = 2 * own.max_positions + 2 if own.mel_bins else 2
        self._features = torch.zeros(rows, own.mel_bins, dtype=kernels.operand_dtype, device=place)
        self._convolved = torch.zeros(rows, own.hidden_size, dtype=kernels.operand_dtype, device=place)
        self._unactivated = kernels.activations(rows - 2, own.hidden_size, kernels.result_dtype)
        self.features = torch.zeros(rows - 2, own.mel_bins, device=place)  # of one input, before a forward pass

    def forward(self, batch: EncoderBatch, pool: Tensor) -> None:
        kernels, tokens, live = self._kernels, batch.tokens, batch.live
        blocks = kernels.schedule_attention(self.heads, live.blocks, tokens.attention_lengths, len(tokens.positions))
        hidden = self._embed(batch) if self._leads else self._hidden[: len(tokens.positions)]
        self._ranks.hand_out(hidden, live.rows)
        attended = self._attended[: len(hidden)]
        scoring = Scoring(self._model.attention_scale, bias=self._position_bias, offsets=batch.bias_offsets)
        for layer in range(self._model.num_layers):
            source = self._norm(hidden, f"{layer}.attention_norm", live.rows)
            queries = self._store_kv(layer, source, live, tokens, self._cache)
            sight = batch.page_table, blocks, tokens.attention_lengths, None, 0
            kernels.attend(queries, self.heads, self._cache, *sight, attended, scoring)
            self._add_linear(attended, f"{layer}.attention_output", live, hidden)
            self._mlp(layer, hidden, live)
        output, heads = self._norm(hidden, "final_norm", live.rows), Heads(0, self.heads.kv, self.heads.size)
        kv = self._qkv[: len(hidden), : 2 * heads.kv * heads.size]
        for layer in range(self._decoder_layers):
            self._linear(output, f"{layer}.cross_kv", live, kv)
            kernels.rotate_and_store(kv, heads, None, self.rotary, batch.results, pool[:, layer], self._queries)

    def _embed(self, batch: EncoderBatch) -> Tensor:
        kernels, tokens = self._kernels, batch.tokens
        hidden = self._hidden[: len(tokens.positions)]
        if self._model.mel_bins:
            kernels.copy_rows(self.features, None, batch.frames, self._features[1:-1])
            self._convolve(self._features, "convolution_1", 1, batch.frames, self._convolved[1:-1])
            self._convolve(self._convolved, "convolution_2", 2, tokens.rows, hidden)
        else:  # the indices are the ids themselves
            kernels.embed(self._weights["embedding"], tokens.id_indices, tokens.id_indices, tokens.rows, hidden)
        self._add_positions(hidden, tokens)
        return hidden

    def _convolve(self, padded: Tensor, name: str, stride: int, rows: Tensor, out: Tensor) -> None:
        width, sums = padded.shape[1], self._unactivated[: len(out)]
        neighbours = padded.as_strided((len(out), 3 * width), (stride * width, 1))
        self._kernels.linear(neighbours, *self._matrix(name), rows, sums)
        self._kernels.activate(sums, None, Activation.GELU, rows, out)
