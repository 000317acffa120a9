"""Load from several client processes. One cannot keep up with a GPU's tokens."""

import functools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from typing import NamedTuple

import uvloop

from splitserve.bench import BenchError
from splitserve.bench.load import Load
from splitserve.bench.prompts import Prose
from splitserve.bench.summary import Limits, Summary
from splitserve.bench.targets import Settings, connect

_CORPUS_TOKENS = 1 << 16
_START_TIMEOUT = 120  # seconds


class ClosedLoop(NamedTuple):
    stream_count: int
    request_count: int
    input_tokens: int
    output_tokens: int


def run_client(address: str, vocab_size: int, loop: ClosedLoop, barrier: Barrier | None = None) -> Summary:
    """Prompts are random tokens, so neither the prefix cache nor lookup speculation helps."""
    prose = Prose(random.choices(range(vocab_size), k=_CORPUS_TOKENS))

    async def send_requests() -> Summary:
        async with connect(address, Settings()) as target:
            load = Load(target, functools.partial(prose.prompts, [loop.input_tokens], loop.output_tokens), Limits())
            await load.warm_up()
            if barrier:
                barrier.wait(_START_TIMEOUT)
            return await load.closed_loop(loop.stream_count, loop.request_count)

    summary = uvloop.run(send_requests())
    if summary.errors:
        raise BenchError(f"requests failed: {summary.errors}")
    return summary


def measure_throughput(address: str, vocab_size: int, loop: ClosedLoop, process_count: int) -> float:
    """Returns output tokens per second, prefill included. The processes start together, with equal shares."""
    share = loop._replace(
        stream_count=loop.stream_count // process_count, request_count=loop.request_count // process_count
    )
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(process_count, context) as processes:
        barrier = manager.Barrier(process_count)
        futures = [processes.submit(run_client, address, vocab_size, share, barrier) for _ in range(process_count)]
        summaries = [future.result() for future in futures]
    return sum(summary.output_tokens for summary in summaries) / max(summary.seconds for summary in summaries)
