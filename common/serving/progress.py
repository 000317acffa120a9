"""Where a request's KV came from, and when things happened."""

import math
import time

from common.engine.messages import Admitted, Preempted
from common.kv.groups import CROSS_GROUP, Span, without
from common.logs import tag_call
from common.serving.metrics import Metrics
from common.serving.order import Order
from splitserve.v1 import RequestPerfMetrics


class Progress:
    def __init__(self, order: Order, page_size: int, metrics: Metrics) -> None:
        self._order, self._page_size, self._metrics = order, page_size, metrics
        self.perf = RequestPerfMetrics()
        self.step = self.pages_taken = 0  # as last heard from the engine
        self.missing: list[Span] = []  # the KV that is yet to be received
        self.can_go_on = True  # here, wherever a transfer breaks

    @property
    def now_ms(self) -> float:
        return (time.monotonic() - self._order.arrival) * 1000

    @property
    def tokens_held(self) -> int:
        return self.perf.prompt_tokens_reused + self.perf.prompt_tokens_transferred

    def note(self, update: Admitted | Preempted) -> None:
        if isinstance(update, Admitted):
            self.perf.first_scheduled_ms, self.perf.prompt_tokens_reused = self.now_ms, update.reused
            self.perf.first_iter = self.step = update.step
            self.missing, self.can_go_on = update.missing, update.can_go_on
            self._metrics.queue_time.observe(self.perf.first_scheduled_ms / 1000)
        else:
            self.perf.preemptions += 1
            self._metrics.preemptions.inc()

    @property
    def first_missing(self) -> int:
        """The decoder's KV is of no use without all of the encoder's."""
        if self._order.inputs.source and any(span.group == CROSS_GROUP for span in self.missing):
            return 0
        return min((span.start for span in self.missing), default=self._order.known_length)

    def note_received(self, span: Span, size: int) -> None:
        """Tokens that have left every window count as transferred, though nothing of them is."""
        self.missing = without(self.missing, span)
        self.perf.prompt_tokens_transferred = self.first_missing - self.perf.prompt_tokens_reused
        self.note_frame(size)

    def note_frame(self, size: int) -> None:
        """Sent or received."""
        if not self.perf.HasField("kv_cache_transfer_start_ms"):
            self.perf.kv_cache_transfer_start_ms = self.now_ms
        self.perf.kv_cache_transfer_end_ms = self.now_ms
        self.perf.kv_cache_size += size
        self._metrics.kv_bytes.inc(size)

    def note_recomputed(self, start: int) -> None:
        """The prompt is run here from `start` on, whatever KV there is."""
        self.perf.prompt_tokens_reused = reused = min(start, self.perf.prompt_tokens_reused)
        self.perf.prompt_tokens_transferred = min(start - reused, self.perf.prompt_tokens_transferred)

    def note_prompt_done(self) -> None:
        perf, metrics = self.perf, self._metrics
        perf.first_token_ms = self.now_ms
        perf.prompt_tokens_computed = self._order.known_length - self.tokens_held
        sources = {name: getattr(perf, f"prompt_tokens_{name}") for name in ("reused", "transferred", "computed")}
        for source, tokens in sources.items():
            metrics.prompt_tokens.labels(source).inc(tokens)
        metrics.first_token_time.observe(perf.first_token_ms / 1000)
        metrics.prefill_time.observe((perf.first_token_ms - perf.first_scheduled_ms) / 1000)
        if perf.kv_cache_size:
            metrics.transfer_time.observe((perf.kv_cache_transfer_end_ms - perf.kv_cache_transfer_start_ms) / 1000)
        tag_call(**sources, queue_ms=round(perf.first_scheduled_ms, 1), first_token_ms=round(perf.first_token_ms, 1))

    def report(self, perf: RequestPerfMetrics, last_step: int) -> None:
        """For a sequence that has ended."""
        perf.CopyFrom(self.perf)
        perf.last_token_ms, perf.arrival_time_ms = self.now_ms, time.time() * 1000 - self.now_ms
        perf.last_iter, perf.iter = last_step, self.step
        blocks = math.ceil(self._order.known_length / self._page_size)
        reused = perf.prompt_tokens_reused // self._page_size
        cache = perf.kv_cache_metrics
        cache.num_new_allocated_blocks, cache.num_total_allocated_blocks = self.pages_taken, self.pages_taken + reused
        cache.num_reused_blocks = reused
        cache.num_missed_blocks = blocks - reused
        cache.kv_cache_hit_rate = reused / blocks
