"""The kernel interface on CUDA: each method launches Triton kernels."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from torch import Tensor

from common.kernels.cuda import (
    activations,
    adapters,
    paged_kv,
    ranking,
    rowwise,
    sampling,
    scanning,
    steering,
    verifying,
)
from common.kernels.cuda.attention_launcher import AttentionLauncher
from common.kernels.cuda.autotuner import Autotuner
from common.kernels.cuda.gpu import Gpu, round_up_to_power_of_2
from common.kernels.cuda.matmul_launcher import Product
from common.kernels.interface import USUAL_SCORING, Activation, Blocks, HeadNorms, Heads, Runs, Scoring, Slots, Tokens

_ROW_BLOCK = 2048


def _chunks(logits: Tensor) -> int:
    return round_up_to_power_of_2(logits.shape[1], scanning.BLOCK.value) // int(scanning.CHUNK.value)


def _block_grid(logits: Tensor) -> tuple[int, int]:
    return len(logits), _chunks(logits) // scanning.CHUNKS_IN_BLOCK.value


def _interleaved(weight: Tensor, gated: bool) -> Tensor:
    """Each gate beside its value, so that one program has both."""
    return torch.stack(weight.chunk(2), 1).flatten(0, 1) if gated else weight


class TritonKernels:
    gate_block = 1
    result_dtype = torch.float32  # the residual stream of T5 exceeds the range of float16

    def __init__(self, dtype: torch.dtype, gpu: Gpu, deterministic: bool, tuning_directory: Path | None = None) -> None:
        """Without `tuning_directory`, matrix products use default tiles and nothing is timed."""
        self.dtype = self.operand_dtype = dtype
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        build = hashlib.sha256(triton.__version__.encode() + sources).hexdigest()[:12]
        products = "fixed-order" if deterministic else "any-order"
        self.numerics_id = f"cuda-{gpu.name.replace(' ', '-')}-{products}-{str(dtype).removeprefix('torch.')}-{build}"
        self._gpu = gpu
        # The partitions of one GPU model differ in size.
        cache_directory = tuning_directory and tuning_directory / f"{self.numerics_id}-{gpu.multiprocessor_count}"
        self._autotuner = Autotuner(gpu, deterministic, cache_directory)
        self._attention = AttentionLauncher(dtype, gpu)

    def between(self, action: Callable[[], None]) -> None:
        action()

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return self.activations(len(weight), weight.shape[1], weight.dtype).copy_(_interleaved(weight, gated))

    def pack_flat(self, weight: Tensor, gated: bool = False) -> Tensor:
        return torch.nn.functional.pad(_interleaved(weight, gated), (0, -weight.shape[1] % 16)).flatten()

    def activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, width + -width % 16, dtype=dtype, device=self._gpu.device)[:, :width]

    def cache_width(self, head_size: int) -> int:
        return head_size

    def block_tokens(self, heads: Heads) -> int:
        return self._attention.get_block_tokens(heads)

    def embed(self, table: Tensor, ids: Tensor, indices: Tensor, rows: Tensor, out: Tensor) -> None:
        self._copy_rows(table, ids, indices, None, rows, out, False)

    def copy_rows(
        self,
        x: Tensor,
        sources: Tensor | None,
        rows: Tensor,
        out: Tensor,
        targets: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        self._copy_rows(x, None, sources, targets, rows, out, accumulate)

    def _copy_rows(
        self,
        x: Tensor,
        ids: Tensor | None,
        sources: Tensor | None,
        targets: Tensor | None,
        rows: Tensor,
        out: Tensor,
        accumulate: bool,
    ) -> None:
        grid = len(out if targets is None else x), math.ceil(out.shape[1] / _ROW_BLOCK)
        shape = x.stride(0), out.stride(0), out.shape[1], accumulate, _ROW_BLOCK
        self._gpu.launch(rowwise.copy_rows, grid, x, ids, sources, targets, rows, out, *shape)

    def activate(
        self, x: Tensor, bias: Tensor | None, kind: Activation, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        activations.launch_activate(self._gpu, x, bias, kind, rows, out, accumulate)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, rows: Tensor, out: Tensor
    ) -> None:
        shape = x.stride(0), out.stride(0), x.shape[1], round_up_to_power_of_2(x.shape[1])
        self._gpu.launch(rowwise.norm, (len(x),), x, gain, bias, epsilon, rows, out, *shape, num_warps=8)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, rows: Tensor, out: Tensor) -> None:
        self.layer_norm(x, gain, None, epsilon, rows, out)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        self._autotuner.multiply(Product(x, weight, bias, rows, out, accumulate=accumulate))

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor) -> None:
        self._autotuner.multiply(Product(x, weight, bias, rows, out, is_gated=True))

    def adapted_linear(
        self, x: Tensor, store: Tensor, places: Tensor, runs: Runs, out: Tensor, accumulate: bool = False
    ) -> None:
        columns, depth = (256, 32) if accumulate else (16, 1024 // x.itemsize)  # from a low rank, or down to one
        shape = x.stride(0), out.stride(0), places.stride(0), accumulate, columns, depth
        grid = len(runs.spans), math.ceil(out.shape[1] / columns)
        self._gpu.launch(
            adapters.adapted_linear, grid, x, store, places, runs.spans, runs.rows, out, *shape, num_stages=3
        )

    def rotate_and_store(
        self,
        qkv: Tensor,
        heads: Heads,
        norms: HeadNorms | None,
        rotary: Tensor,
        tokens: Tokens,
        cache: Tensor,
        queries: Tensor,
    ) -> None:
        gains = (norms.query_gain, norms.key_gain, norms.epsilon) if norms else (None, None, 0.0)
        tensors = qkv, *gains, rotary, tokens.positions, tokens.kv_slots, tokens.rows, cache, queries
        strides = qkv.stride(0), queries.stride(0), cache.stride(0), cache.shape[-2]
        shape = (
            heads.kv,
            heads.group,
            heads.size,
            round_up_to_power_of_2(heads.group),
            round_up_to_power_of_2(heads.size // 2),
        )
        self._gpu.launch(paged_kv.rotate_and_store, (len(qkv), heads.kv), *tensors, *strides, *shape, num_warps=2)

    def schedule_attention(self, heads: Heads, blocks: Blocks, lengths: Tensor, row_count: int) -> Blocks:
        return self._attention.schedule(heads, blocks, lengths, row_count)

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
        scoring: Scoring = USUAL_SCORING,
    ) -> None:
        self._attention.attend(queries, heads, cache, page_table, blocks, lengths, window, sinks, out, scoring)

    def steer(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        summaries, counts = self._summarize(logits, rows), self._scratch(*logits.shape, dtype=torch.int32)
        rules = state.flags, state.rules, state.rates, state.bias, state.bad_words, state.stop_counts, state.stops
        tensors = logits, state.scores, state.masks, slots, rows, state.ids, state.sequence_lengths, *rules
        shape = logits.stride(0), logits.shape[1], state.ids.stride(0), _chunks(logits)
        self._gpu.launch(
            steering.steer, (len(logits),), *tensors, state.sampling, summaries, counts, *shape, num_warps=16
        )

    def draw(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        surveys = self._scratch(len(logits), sampling.SURVEY_FIELDS.value, _chunks(logits))
        given = logits, state.scores, slots, rows, state.flags, state.sampling, state.seeds, state.sequence_lengths
        results = state.new_tokens, state.normalized_log_probs, state.floors, *self._kept(logits)
        shape = logits.stride(0), logits.shape[1], _chunks(logits)
        self._gpu.launch(sampling.survey, _block_grid(logits), *given, surveys, *shape, num_warps=8)
        self._gpu.launch(sampling.draw, (len(logits),), *given, surveys, *results, *shape, num_warps=16)

    def rank(self, logits: Tensor, scores: Tensor, wanted: Tensor, rows: Tensor, out: Tensor) -> None:
        summaries = self._summarize(logits, rows)
        of_scores = summaries if scores is logits else self._summarize(scores[: len(logits)], rows)
        tensors = logits, scores, wanted, rows, out, summaries, of_scores, *self._kept(logits)
        shape = logits.stride(0), scores.stride(0), out.stride(0), logits.shape[1], _chunks(logits)
        self._gpu.launch(ranking.rank, (len(logits),), *tensors, *shape, num_warps=16)

    def _summarize(self, logits: Tensor, rows: Tensor) -> Tensor:
        summaries = self._scratch(len(logits), 2, _chunks(logits))
        shape = logits.stride(0), logits.shape[1], _chunks(logits)
        self._gpu.launch(scanning.summarize, _block_grid(logits), logits, rows, summaries, *shape, num_warps=8)
        return summaries

    def _kept(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows, vocabulary = logits.shape
        return self._scratch(rows, vocabulary), self._scratch(rows, vocabulary + _chunks(logits), dtype=torch.int32)

    def _scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._gpu.device)

    def select_beams(self, searches: Tensor, rows: Tensor, state: Slots) -> None:
        beams = state.candidates, state.beams, state.rules, state.rates
        history = state.ids, state.sequence_lengths, state.cum_log_probs
        tensors = searches, rows, *beams, *history, state.max_lengths, state.stop_counts, state.stops
        strides = searches.stride(0), state.candidates.stride(0), state.ids.stride(0)
        self._gpu.launch(
            ranking.select_beams,
            (len(searches),),
            *tensors,
            *strides,
            round_up_to_power_of_2(searches.shape[1]),
            num_warps=4,
        )

    def commit(self, slots: Tensor, rows: Tensor, state: Slots) -> None:
        history = state.ids, state.log_probs, state.sequence_lengths, state.cum_log_probs
        ending = state.finish_reasons, state.max_lengths, state.stop_counts, state.stops
        tensors = slots, rows, state.new_tokens, *history, *ending
        self._gpu.launch(sampling.commit, (len(slots),), *tensors, state.ids.stride(0), num_warps=1)

    def verify(self, count: int, rows: Tensor, state: Slots) -> None:
        most = state.draft_tokens.shape[1]
        given = state.checks, state.draft_tokens, state.draft_parents, state.new_tokens
        results = state.accepted_paths, state.all_new_tokens, state.going_slots, state.going_logits
        self._gpu.launch(
            verifying.verify, (count,), rows, *given, *results, most, round_up_to_power_of_2(most), num_warps=1
        )

    def read_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        self._move_frame(cache, kv_slots, frame, writing=False)

    def write_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        self._move_frame(cache, kv_slots, frame, writing=True)

    def _move_frame(self, cache: Tensor, kv_slots: Tensor, frame: Tensor, writing: bool) -> None:
        kv_heads, layers, _, tokens, size = frame.shape
        shape = cache.stride(0), cache.shape[-2], size, round_up_to_power_of_2(size), writing
        self._gpu.launch(paged_kv.move_frame, (tokens, layers, kv_heads), cache, kv_slots, frame, *shape, num_warps=1)
