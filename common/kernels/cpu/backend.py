"""The kernel interface on CPUs: each method describes one call to the threads."""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from common.errors import StartupError
from common.kernels.cpu import (
    activations,
    attention,
    linear,
    paged_kv,
    ranking,
    rowwise,
    sampling,
    scanning,
    steering,
    target,
    verifying,
)
from common.kernels.cpu.panel import PANEL
from common.kernels.cpu.program import Argument, Program, source_digest
from common.kernels.cpu.vectors import LANES
from common.kernels.interface import (
    RUN_ROWS,
    USUAL_SCORING,
    Activation,
    Blocks,
    HeadNorms,
    Heads,
    Runs,
    Scoring,
    Slots,
    Tokens,
)

_ROWS_PER_TASK = 16  # of row-wise kernels: enough to outweigh taking a task
_INPUT_BYTES_PER_TASK = 400_000  # of linear layers: these rows stay in L2 while the weights stream past
_CACHE_LINE = 64
_NO_WINDOW = 1 << 40
_ONE_ROW = torch.ones(1, dtype=torch.int32)
_NO_INTS = torch.empty(0, dtype=torch.int32)


class Executor(Protocol):
    def run(self, program: Program) -> None: ...


class CpuKernels:
    gate_block = LANES

    def __init__(self, dtype: torch.dtype, executor: Executor) -> None:
        if dtype == torch.float16 and not target.HAS_FLOAT16:
            raise StartupError("this processor cannot convert float16 (no F16C): use --dtype bfloat16 or float32")
        self.dtype = dtype
        self.operand_dtype = dtype if dtype == torch.bfloat16 and target.HAS_BF16_DOT else torch.float32
        self.result_dtype = torch.float32
        self.numerics_id = f"cpu-{target.ARITHMETIC}-{str(dtype).removeprefix('torch.')}-{source_digest()}"
        self._executor = executor
        self._recording: Program | None = None
        self._recorded: list[Callable[[], None]] = []  # what comes before that

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that runs the kernels that `calls` asks for, without running them now."""
        parts = self._recorded = []
        self._recording = Program()
        try:
            calls()
            parts.append(functools.partial(self._executor.run, self._recording))
        finally:
            self._recording = None

        def replay() -> None:
            for part in parts:
                part()

        return replay

    def between(self, action: Callable[[], None]) -> None:
        if self._recording is None:
            return action()
        self._recorded += functools.partial(self._executor.run, self._recording), action
        self._recording = Program()

    def _call(
        self,
        kernel: Callable[..., None],
        rows: Tensor,
        *arguments: Argument,
        block_rows: int = _ROWS_PER_TASK,
        parts: int = 1,
        scratch: int = 0,
    ) -> None:
        program = self._recording or Program()
        program.add(kernel, rows, block_rows, parts, scratch, *arguments)
        if self._recording is None:
            self._executor.run(program)

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return linear.pack(weight, gated)

    def pack_flat(self, weight: Tensor, gated: bool = False) -> Tensor:
        return linear.pack(weight, gated, may_compress=False).flatten()

    def activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # An odd number of cache lines between rows spreads them over the cache's sets.
        per_line = _CACHE_LINE // dtype.itemsize
        return torch.empty(rows, (-(-width // per_line) | 1) * per_line, dtype=dtype)[:, :width]

    def cache_width(self, head_size: int) -> int:
        return -(-head_size // PANEL) * PANEL

    def block_tokens(self, heads: Heads) -> int:
        return max(1, attention.BLOCK_ROWS // heads.group)

    def embed(self, table: Tensor, ids: Tensor, indices: Tensor, rows: Tensor, out: Tensor) -> None:
        scratch = linear.scratch_floats(0, out.shape[1])
        self._call(linear.embed, rows, table, table.stride(0), ids, indices, *_matrix(out), scratch=scratch)

    def copy_rows(
        self,
        x: Tensor,
        sources: Tensor | None,
        rows: Tensor,
        out: Tensor,
        targets: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        self._call(rowwise.copy_rows, rows, x, x.stride(0), _ints(sources), _ints(targets), *_matrix(out), accumulate)

    def activate(
        self, x: Tensor, bias: Tensor | None, kind: Activation, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        is_gated = x.shape[1] > out.shape[1]
        self._call(activations.activate, rows, x, x.stride(0), bias, kind, is_gated, *_matrix(out), accumulate)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, rows: Tensor, out: Tensor) -> None:
        self._call(rowwise.layer_norm, rows, x, x.stride(0), gain, bias, epsilon, *_matrix(out), scratch=x.shape[1])

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, rows: Tensor, out: Tensor) -> None:
        self._call(rowwise.rms_norm, rows, x, x.stride(0), gain, epsilon, *_matrix(out))

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        self._multiply(linear.linear, PANEL, x, weight, bias, rows, out, accumulate)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, out: Tensor) -> None:
        self._multiply(linear.gated_linear, PANEL // 2, x, weight, bias, rows, out)

    def adapted_linear(
        self, x: Tensor, store: Tensor, places: Tensor, runs: Runs, out: Tensor, accumulate: bool = False
    ) -> None:
        arguments = x, x.stride(0), store, places, places.stride(0), runs.spans, out, out.stride(0), accumulate, None
        parts = -(-out.shape[1] // (PANEL * linear.PANELS_PER_RUN_TASK))
        self._call(linear.adapted_linear, runs.rows, *arguments, block_rows=1, parts=parts, scratch=RUN_ROWS * PANEL)

    def _multiply(
        self,
        kernel: Callable[..., None],
        outputs_per_panel: int,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        out: Tensor,
        *rest: Argument,
    ) -> None:
        block_rows = max(48, _INPUT_BYTES_PER_TASK // (x.stride(0) * x.itemsize))
        arguments = *_matrix(x), weight, weight.stride(0), bias, *_matrix(out), *rest
        panels, scratch = -(-out.shape[1] // outputs_per_panel), linear.scratch_floats(block_rows, x.shape[1])
        self._call(kernel, rows, *arguments, block_rows=block_rows, parts=panels, scratch=scratch)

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
        source = qkv, qkv.stride(0), heads.kv, heads.group, heads.size
        gains = (norms.query_gain, norms.key_gain, norms.epsilon) if norms else (None, None, 0.0)
        arguments: tuple[Argument, ...] = (
            *source,
            *gains,
            rotary,
            tokens.positions,
            tokens.kv_slots,
            *_pages(cache),
            queries,
            queries.stride(0),
        )
        self._call(paged_kv.rotate_and_store, tokens.rows, *arguments, parts=heads.kv, scratch=2 * heads.size)

    def schedule_attention(self, heads: Heads, blocks: Blocks, lengths: Tensor, row_count: int) -> Blocks:
        return blocks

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
        source = queries, queries.stride(0), heads.group, heads.size, *_pages(cache), page_table, page_table.stride(0)
        sight = blocks.spans, _ints(blocks.detours), blocks.rows, lengths, window or _NO_WINDOW, sinks
        bias = scoring.bias, 0 if scoring.bias is None else scoring.bias.stride(0), _ints(scoring.offsets)
        arguments = *source, *sight, scoring.skips_first, scoring.log2_scale(heads), *bias, out, out.stride(0)
        scratch = attention.scratch_floats(self.block_tokens(heads) * heads.group, *cache.shape[-2:])
        self._call(attention.attend, blocks.rows, *arguments, block_rows=1, parts=heads.kv, scratch=scratch)

    def steer(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        history = state.ids, state.ids.stride(0), state.sequence_lengths
        rules = state.flags, state.rules, state.rates, state.bias, state.bad_words, state.stop_counts, state.stops
        arguments = *_matrix(logits), state.scores, state.masks, slots, *history, *rules, state.sampling
        self._scan(steering.steer, rows, logits, *arguments)

    def draw(self, logits: Tensor, slots: Tensor, rows: Tensor, state: Slots) -> None:
        settings = state.flags, state.sampling, state.seeds, state.sequence_lengths
        results = state.new_tokens, state.normalized_log_probs, state.floors
        arguments = *_matrix(logits), state.scores, slots, *settings, *results, None
        self._scan(sampling.draw, rows, logits, *arguments)

    def rank(self, logits: Tensor, scores: Tensor, wanted: Tensor, rows: Tensor, out: Tensor) -> None:
        arguments = *_matrix(logits), scores, scores.stride(0), wanted, out, out.stride(0), None
        self._scan(ranking.rank, rows, logits, *arguments)

    def _scan(self, kernel: Callable[..., None], rows: Tensor, logits: Tensor, *arguments: Argument) -> None:
        self._call(kernel, rows, *arguments, block_rows=1, scratch=scanning.scratch_floats(logits.shape[1]))

    def select_beams(self, searches: Tensor, rows: Tensor, state: Slots) -> None:
        beams = state.candidates, state.candidates.stride(0), state.beams, state.rules, state.rates
        history = state.ids, state.ids.stride(0), state.sequence_lengths, state.cum_log_probs
        arguments = searches, searches.stride(0), *beams, *history, state.max_lengths, state.stop_counts, state.stops
        self._call(
            ranking.select_beams, rows, *arguments, block_rows=1, scratch=ranking.scratch_floats(searches.shape[1])
        )

    def commit(self, slots: Tensor, rows: Tensor, state: Slots) -> None:
        history = state.ids, state.log_probs, state.ids.stride(0), state.sequence_lengths, state.cum_log_probs
        ending = state.finish_reasons, state.max_lengths, state.stop_counts, state.stops
        self._call(sampling.commit, rows, slots, state.new_tokens, *history, *ending, block_rows=len(slots))

    def verify(self, count: int, rows: Tensor, state: Slots) -> None:
        given = state.checks, state.draft_tokens, state.draft_parents, state.new_tokens
        results = state.accepted_paths, state.all_new_tokens, state.going_slots, state.going_logits
        self._call(verifying.verify, rows, *given, *results, state.draft_tokens.shape[1], block_rows=count)

    def read_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        self._move_frame(cache, kv_slots, frame, writing=False)

    def write_kv(self, cache: Tensor, kv_slots: Tensor, frame: Tensor) -> None:
        self._move_frame(cache, kv_slots, frame, writing=True)

    def _move_frame(self, cache: Tensor, kv_slots: Tensor, frame: Tensor, writing: bool) -> None:
        kv_heads, layers, _, tokens, size = frame.shape
        arguments = *_pages(cache), kv_slots, frame, kv_heads, layers, tokens, size, writing
        self._call(paged_kv.move_frame, _ONE_ROW, *arguments, parts=layers * kv_heads)


def _ints(tensor: Tensor | None) -> Tensor:
    """An empty tensor has a null pointer, as None would; but it has the type."""
    return _NO_INTS if tensor is None else tensor


def _matrix(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.stride(0), tensor.shape[1]


def _pages(cache: Tensor) -> tuple[Tensor, int, int, int]:
    return cache, cache.stride(0), cache.shape[-2], cache.shape[-1]
