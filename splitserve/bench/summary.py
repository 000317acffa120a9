"""The figures of one run."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitserve.bench.targets import Trace


@dataclass(frozen=True)
class Limits:
    """A request is good if it meets both times, and a run passes if `share` of its requests are good."""

    first_token_ms: float = 2000
    gap_ms: float = 100
    share: float = 0.9

    def are_met_by(self, trace: Trace) -> bool:
        if trace.error is not None:
            return False
        return first_token_ms(trace) <= self.first_token_ms and max(gaps_ms(trace), default=0) <= self.gap_ms


def first_token_ms(trace: Trace) -> float:
    return (trace.arrivals[0] - trace.due) * 1000


def gaps_ms(trace: Trace) -> list[float]:
    return [(later - earlier) * 1000 for earlier, later in itertools.pairwise(trace.arrivals)]


@dataclass(frozen=True)
class Spread:
    p50: float
    p90: float
    p99: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread | None":
        return Spread(*np.percentile(values, [50, 90, 99]).tolist()) if values else None


@dataclass(frozen=True)
class Summary:
    streams: int | None  # of a closed loop
    rate: float | None  # of an open loop, in requests a second
    requests: int
    errors: dict[str, int]
    cut_short: bool  # stopped as soon as it could no longer pass
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    first_token_ms: Spread | None
    gap_ms: Spread | None  # over all gaps
    worst_gap_ms: Spread | None  # over each request's longest
    good_share: float
    passed: bool


def summarize(
    traces: list[Trace], seconds: float, limits: Limits, streams: int | None, rate: float | None, cut_short: bool
) -> Summary:
    served = [trace for trace in traces if trace.error is None]
    gaps = [gaps_ms(trace) for trace in served]
    output_tokens = sum(trace.output_tokens for trace in served)
    good_share = sum(map(limits.are_met_by, traces)) / len(traces)
    return Summary(
        streams=streams,
        rate=rate,
        requests=len(traces),
        errors=dict(Counter(trace.error for trace in traces if trace.error is not None)),
        cut_short=cut_short,
        seconds=seconds,
        prompt_tokens=sum(trace.prompt_tokens for trace in served),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        first_token_ms=Spread.of([first_token_ms(trace) for trace in served]),
        gap_ms=Spread.of(list(itertools.chain.from_iterable(gaps))),
        worst_gap_ms=Spread.of([max(own) for own in gaps if own]),
        good_share=good_share,
        passed=good_share >= limits.share and not cut_short,
    )
