"""The parts of a transformer's layer, written once against the kernel interface."""

import numpy as np
import torch
from torch import Tensor

from common.kernels.interface import Activation, HeadNorms, Heads, Kernels, Tokens
from common.models.batch import Live, Sizes
from common.models.card import Architecture
from common.models.ranks import Ranks
from common.models.rotation import rotation
from common.models.weights import Weights


class Stack:
    """Decoders and encoders are made of these. Each part works on as many rows as `hidden` has."""

    def __init__(
        self, model: Architecture, weights: Weights, kernels: Kernels, sizes: Sizes, max_rank: int, ranks: Ranks
    ) -> None:
        """`model` is the whole, and `weights` are this rank's."""
        model = ranks.shard.of(model)
        self._ranks, self._leads = ranks, ranks.shard.rank == 0
        self._model, self._weights, self._kernels = model, weights, kernels
        self.heads = Heads(model.num_heads, model.num_kv_heads, model.head_size)
        place, operand, result = weights["final_norm"].device, kernels.operand_dtype, kernels.result_dtype
        # A row for each position, and then one for each token of a step that brings its own rotation.
        positions = np.arange(sizes.length + sizes.tokens * bool(model.mrope_sections))[:, None]
        self.rotary = torch.from_numpy(rotation(model, positions)).to(place)
        self._position_bias = _by_distance(model, weights["buckets"], sizes.length) if model.bucket_count else None

        attention_size = model.num_heads * model.head_size
        self._hidden = kernels.activations(sizes.tokens, model.hidden_size, result)
        rows = max(sizes.tokens, sizes.outputs)  # one token may be the first output of many sequences
        self._normed = kernels.activations(rows, model.hidden_size, operand)
        self._qkv = kernels.activations(sizes.tokens, attention_size + 2 * model.num_kv_heads * model.head_size, result)
        self._queries = kernels.activations(sizes.tokens, attention_size, operand)
        self._attended = kernels.activations(rows, attention_size, operand)
        wide = 2 * (model.mlp_size + -model.mlp_size % kernels.gate_block) if model.is_gated else model.mlp_size
        self._wide = kernels.activations(rows, wide, result)
        self._activated = kernels.activations(rows, model.mlp_size, operand)
        self._low_rank = kernels.activations(rows, 3 * max_rank + -3 * max_rank % 16, operand)

    def _add_positions(self, hidden: Tensor, tokens: Tokens) -> None:
        if self._model.learned_positions:
            self._kernels.copy_rows(self._weights["positions"], tokens.positions, tokens.rows, hidden, accumulate=True)

    def _store_kv(self, layer: int, source: Tensor, live: Live, tokens: Tokens, cache: Tensor) -> Tensor:
        """Returns the queries."""
        qkv, queries = self._qkv[: len(source)], self._queries[: len(source)]
        self._linear(source, f"{layer}.qkv", live, qkv)
        self._kernels.rotate_and_store(qkv, self.heads, self._head_norms(layer), self.rotary, tokens, cache, queries)
        return queries

    def _mlp(self, layer: int, hidden: Tensor, live: Live) -> None:
        kernels, model, name = self._kernels, self._model, f"{layer}.up"
        normed, activated = self._norm(hidden, f"{layer}.mlp_norm", live.rows), self._activated[: len(hidden)]
        weight, bias = self._matrix(name)
        if model.is_gated and model.activation == "silu" and not live.adapters:
            kernels.gated_linear(normed, weight, bias, live.rows, activated)
        else:  # this gives the same bits, so a row without an adapter does not notice one beside it
            kernels.linear(normed, weight, None, live.rows, wide := self._wide[: len(hidden)])
            self._adapt(normed, name, live, wide)
            kernels.activate(wide, bias, Activation[model.activation.upper()], live.rows, activated)
        self._add_linear(activated, f"{layer}.down", live, hidden)

    def _add_linear(self, x: Tensor, name: str, live: Live, hidden: Tensor) -> None:
        """Each rank has some of its inputs."""
        self._linear(x, name, live, hidden, accumulate=self._leads)
        self._ranks.add_up(hidden, live.rows)

    def _linear(self, x: Tensor, name: str, live: Live, out: Tensor, accumulate: bool = False) -> None:
        self._kernels.linear(x, *self._matrix(name), live.rows, out, accumulate)
        self._adapt(x, name, live, out)

    def _adapt(self, x: Tensor, name: str, live: Live, out: Tensor) -> None:
        if adapters := live.adapters:
            (down, up), low = adapters.places[name], self._low_rank[: len(x)]
            self._kernels.adapted_linear(x, adapters.store, down, adapters.runs, low)
            self._kernels.adapted_linear(low, adapters.store, up, adapters.runs, out, accumulate=True)

    def _norm(self, hidden: Tensor, name: str, rows: Tensor) -> Tensor:
        (gain, bias), normed = self._matrix(name), self._normed[: len(hidden)]
        if bias is None:
            self._kernels.rms_norm(hidden, gain, self._model.norm_epsilon, rows, normed)
        else:
            self._kernels.layer_norm(hidden, gain, bias, self._model.norm_epsilon, rows, normed)
        return normed

    def _matrix(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[name], self._weights.get(f"{name}.bias")

    def _head_norms(self, layer: int) -> HeadNorms | None:
        if not self._model.head_norms:
            return None
        query_gain, key_gain = self._weights[f"{layer}.query_norm"], self._weights[f"{layer}.key_norm"]
        return HeadNorms(query_gain, key_gain, self._model.norm_epsilon)


def _by_distance(model: Architecture, buckets: Tensor, longest: int) -> Tensor:
    """[heads, 2 * longest], for keys from `longest` places before their query on."""
    reach = len(model.distance_buckets) // 2
    rows = np.array(model.distance_buckets)[np.arange(-longest, longest).clip(-reach, reach) + reach]
    return buckets[torch.from_numpy(rows).to(buckets.device)].T.contiguous()
