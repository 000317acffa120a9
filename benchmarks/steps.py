"""Times the engine's steps without any serving around them: `python -m benchmarks.steps --help`."""

import argparse
import statistics
import time

import torch

from common.decoding.settings import Sampling, Seat, Stopping
from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.engine.plan import Choice, Plan, Row
from common.engine.runner import Runner
from common.models.source import find_model
from common.options import Options


def seconds_per_step(runner: Runner, sequences: int, start: int, stop: int, repeats: int) -> float:
    """The median time of a step that runs tokens [start, stop) of each sequence."""
    plan, pages_each = Plan(), -(-stop // runner.page_size)
    for slot in range(sequences):
        tables = [list(range(slot * pages_each, (slot + 1) * pages_each))] * len(runner.kv.caches)
        tokens = [(slot + 7 * position) % 1000 for position in range(stop)]
        plan.seats.append(Seat(slot, tokens, 0.0, stop + repeats, Sampling(1.0, 50, seed=slot), Stopping(repeats)))
        plan.show_tables(slot, tables)
        plan.outputs.draws.append(Choice(plan.add_row(Row(slot, start, stop, 1), tables, runner.page_size), slot))
    for cache in runner.kv.caches:
        cache[: sequences * pages_each].fill_(0.25)
    runner.set_up(plan)
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        runner.step(plan).read()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    options = Options(model=arguments.model, threads=arguments.threads)
    card = find_model(options)
    runner = Runner(open_device(getattr(torch, card.dtype), options, Sharing()), card, options)
    for sequences, context in (1, 192), (4, 2048), (8, 512), (16, 512), (32, 192), (32, 512):
        seconds = seconds_per_step(runner, sequences, context - 1, context, 40)
        print(f"decode {sequences:3} at {context:4}: {seconds * 1e3:6.2f} ms {sequences / seconds:6.0f} tokens/s")
    for start, stop in (0, 128), (0, 256), (896, 1152), (1792, 2048):
        seconds = seconds_per_step(runner, 1, start, stop, 10)
        print(f"prefill {start:4}..{stop:4}: {seconds * 1e3:6.2f} ms {(stop - start) / seconds:6.0f} tokens/s")


if __name__ == "__main__":
    main()
