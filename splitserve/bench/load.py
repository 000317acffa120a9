"""Closed and open loops, and the search for the highest rate that passes."""

import asyncio
import itertools
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from tqdm import tqdm

from splitserve.bench import BenchError
from splitserve.bench.prompts import Prompt
from splitserve.bench.summary import Limits, Summary, summarize
from splitserve.bench.targets import Target, Trace

_BRACKET_FACTOR = 1.5
_MAX_SEARCH_RUNS = 24
_REFUSAL = re.compile(r"INVALID_ARGUMENT|FAILED_PRECONDITION|NOT_FOUND|HTTP 4(?!08|29)")


class _CannotPass(Exception):
    pass


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the start. A seed gives the same pattern at every rate, and the mean rate is exactly `rate`."""
    draw = random.Random(seed)
    return [0.0, *sorted(draw.uniform(0, count / rate) for _ in range(count - 1))]


@dataclass
class Load:
    target: Target
    prompts: Callable[[], Iterator[Prompt]]  # endless; called once for each run
    limits: Limits
    seed: int = 0

    async def warm_up(self) -> None:
        """One short request. It opens the connection, and stops a benchmark whose every request would fail."""
        await self.target.send(Prompt([1, 2, 3], 2), trace := Trace(time.perf_counter()))
        if trace.error is not None:
            raise BenchError(f"a trial request failed: {trace.error!r}")

    async def closed_loop(self, streams: int, requests: int) -> Summary:
        """Each stream sends its next request when its last has ended."""
        prompts, traces, start = itertools.islice(self.prompts(), requests), [], time.perf_counter()

        async def stream() -> None:
            for prompt in prompts:
                await self.target.send(prompt, trace := Trace(time.perf_counter()))
                traces.append(trace)
                progress.update()

        with _progress(f"{streams} streams", requests) as progress:
            await asyncio.gather(*(stream() for _ in range(streams)))
        return summarize(traces, time.perf_counter() - start, self.limits, streams, None, cut_short=False)

    async def open_loop(self, rate: float, requests: int, give_up_early: bool = False) -> Summary:
        """Requests are sent when they are due, whatever has become of the others."""
        traces: list[Trace] = []
        start, misses, cut_short = time.perf_counter(), 0, False

        async def send(prompt: Prompt, trace: Trace) -> None:
            nonlocal misses
            await self.target.send(prompt, trace)
            traces.append(trace)
            progress.update()
            misses += not self.limits.are_met_by(trace)
            if give_up_early and len(traces) < requests and (requests - misses) / requests < self.limits.share:
                raise _CannotPass

        with _progress(f"{rate:.3g} requests/s", requests) as progress:
            try:
                async with asyncio.TaskGroup() as running:
                    for offset, prompt in zip(
                        poisson_arrivals(requests, rate, self.seed), self.prompts(), strict=False
                    ):
                        await asyncio.sleep(start + offset - time.perf_counter())
                        running.create_task(send(prompt, Trace(min(start + offset, time.perf_counter()))))
            except* _CannotPass:
                cut_short = True
        seconds = time.perf_counter() - start
        if cut_short:  # the next run must not queue behind what the server has yet to drop
            await self.warm_up()
        return summarize(traces, seconds, self.limits, None, rate, cut_short)


def _progress(name: str, total: int) -> "tqdm[NoReturn]":
    return tqdm(desc=name, total=total, unit="request", leave=False, disable=None, mininterval=1)  # on a terminal only


async def search(
    run: Callable[[float], Awaitable[Summary]], rate: float, min_rate: float, precision: float
) -> float | None:
    """The highest rate that passed, within `precision` of one that failed. None if `min_rate` failed."""
    passed, failed = 0.0, math.inf
    for _ in range(_MAX_SEARCH_RUNS):
        summary = await run(rate)
        if refusal := next(filter(_REFUSAL.match, summary.errors), None):
            raise BenchError(f"the server refuses a request, which no lower rate would change: {refusal!r}")
        if summary.passed:
            passed = rate
        else:
            failed = rate
        if failed <= min_rate or failed <= passed * (1 + precision):
            return passed or None
        if passed and failed < math.inf:
            rate = math.sqrt(passed * failed)
        else:
            rate = rate * _BRACKET_FACTOR if passed else max(min_rate, rate / _BRACKET_FACTOR)
    raise BenchError(f"the search has not settled after {_MAX_SEARCH_RUNS} runs; send more --requests in each")
