"""Start-up, memory, idle CPU, the cost of a hand-off, and scaling: `python -m benchmarks.footprint --help`."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Iterator

import psutil
import uvloop

from benchmarks import cpu_limits
from benchmarks.servers import Running, running
from benchmarks.workloads import Costs, Workload
from common.models.source import find_model
from common.options import Options
from splitserve.bench.load import Load
from splitserve.bench.prompts import Prose, local_tokenizer
from splitserve.bench.summary import Limits, Summary
from splitserve.bench.targets import Settings, connect

Figures = Iterator[tuple[str, str]]
_IDLE_SECONDS, _LONG_PROMPT, _TURNS = 10, 2048, 7


def _run(server: Running, model: str, workload: Workload) -> Summary:
    async def run() -> Summary:
        prose = await Prose.tokenized(local_tokenizer(model), max(workload.input_tokens))
        async with connect(server.address, Settings()) as target:
            prompts = functools.partial(prose.prompts, workload.input_tokens, workload.output_tokens)
            load = Load(target, prompts, Limits())
            await load.warm_up()
            return await load.closed_loop(workload.streams or 1, workload.requests)

    summary = uvloop.run(run())
    assert not summary.errors, summary.errors
    return summary


def start(model: str) -> Figures:
    find_model(Options(model=model))  # the download is not ours to time
    with tempfile.TemporaryDirectory() as cache:
        for name in "first start", "later start":
            with running("serve", model, "--device", "cpu", "--cache-dir", cache) as pair:
                yield name, f"{pair.start_seconds:.1f} s"


def rest(model: str) -> Figures:
    """Memory is the proportional set size, which counts what processes share only once."""
    with running("serve", model, "--device", "cpu") as pair:
        _run(pair, model, Workload((8,), 8, 1, 1))
        family = [parent := psutil.Process(pair.process.pid), *parent.children(recursive=True)]
        yield "memory of all processes", f"{sum(one.memory_full_info().pss for one in family) / 1e6:.0f} MB"
        time.sleep(1)
        before = sum(sum(one.cpu_times()[:2]) for one in family)
        time.sleep(_IDLE_SECONDS)
        used = sum(sum(one.cpu_times()[:2]) for one in family) - before
        yield "idle CPU", f"{used / _IDLE_SECONDS:.1%} of a core"


def hand_off(model: str) -> Figures:
    """The two set-ups take turns, so that a machine's slow minute falls on both."""
    with running("serve", model, "--device", "cpu") as pair, running("generation", model, "--device", "cpu") as alone:
        two_tokens = Workload((_LONG_PROMPT,), 2, 1, 1)
        turns = [[_run(server, model, two_tokens).seconds for server in (pair, alone)] for _ in range(_TURNS)]
    split, whole = map(statistics.median, zip(*turns, strict=True))
    yield f"second token after {_LONG_PROMPT}", f"{split:.2f} s against {whole:.2f} s unsplit: {split / whole - 1:+.1%}"


def scaling(model: str) -> Figures:
    costs, machine = Costs(find_model(Options(model=model)).architecture), cpu_limits.measure()
    with running("serve", model, "--device", "cpu", "--no-speculation") as pair:
        for streams, tokens in (6, 128), (60, 128), (6, 1280):
            workload = Workload((128,), tokens, streams, streams)
            rate = _run(pair, model, workload).output_tokens_per_second
            share = rate / costs.limit(workload, machine)
            yield f"{streams} streams of {tokens} tokens", f"{rate:.0f} tokens/s, {share:.0%} of the hardware's limit"


def main() -> None:
    parts = {part.__name__: part for part in (start, rest, hand_off, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        for case, figure in parts[part](arguments.model):
            print(f"| {case} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
