"""Runs the four workloads on one system at a time, and prints the ratios: `make bench ARGS=--help`."""

import argparse
import contextlib
import functools
import shlex
import sys
from pathlib import Path

import msgspec
import uvloop

from benchmarks import cpu_limits
from benchmarks.servers import running
from benchmarks.workloads import WORKLOADS, Costs, Machine, Workload
from common.models.source import find_model
from common.options import Options
from splitserve.bench import BenchError, report
from splitserve.bench.load import Load, search
from splitserve.bench.prompts import Prose, local_tokenizer
from splitserve.bench.summary import Limits, Summary
from splitserve.bench.targets import Settings, connect

OURS = {"pair": "serve", "unsplit": "generation"}


class Measurement(msgspec.Struct):
    figure: float | None  # None: no rate passed
    runs: list[Summary]


class Results(msgspec.Struct):
    setting: tuple[str, float, Limits]  # model, length factor and limits: figures are comparable only if these agree
    machine: Machine
    systems: dict[str, dict[str, Measurement]] = {}


async def measure(
    address: str, model: str, workload: Workload, limit: float, arguments: argparse.Namespace
) -> Measurement:
    runs: list[Summary] = []

    def note(run: Summary) -> Summary:
        runs.append(run)
        print(report.table_row(run), flush=True)
        return run

    async def at_rate(rate: float) -> Summary:
        return note(await load.open_loop(rate, workload.requests, give_up_early=True))

    prose = await Prose.tokenized(local_tokenizer(arguments.model), max(workload.input_tokens))
    async with connect(address, Settings(model)) as target:
        prompts = functools.partial(prose.prompts, workload.input_tokens, workload.output_tokens)
        load = Load(target, prompts, Limits(arguments.first_token_ms, arguments.gap_ms))
        await load.closed_loop(2, 2)  # a peer may compile on its first requests
        if workload.streams is None:
            first = arguments.first_rate or limit / 2
            return Measurement(await search(at_rate, first, arguments.min_rate or limit / 16, 0.07), runs)
        run = note(await load.closed_loop(workload.streams, workload.requests))
    if run.output_tokens != workload.requests * workload.output_tokens:
        raise BenchError(f"{address} did not return every token that it was asked for")
    return Measurement(run.output_tokens_per_second, runs)


def comparison(results: Results, limits: dict[str, float]) -> str:
    def figure(system: str, workload: str) -> float:
        measurement = results.systems[system].get(workload)
        return (measurement and measurement.figure) or 0

    def shown(system: str, workload: str) -> str:
        if (measurement := results.systems[system].get(workload)) is None:
            return ""
        return f"{measurement.figure:.4g}" if measurement.figure else f"under {measurement.runs[-1].rate:.2g}"

    best = {one: max((figure(name, one) for name in results.systems if name not in OURS), default=0) for one in limits}
    rows = [["", *(f"`{workload}`" for workload in limits)], ["---"] * (len(limits) + 1)]
    rows += [[system, *(shown(system, workload) for workload in limits)] for system in results.systems]
    rows.append(["the hardware's limit", *(f"{limit:.4g}" for limit in limits.values())])
    for system in filter(OURS.__contains__, results.systems):
        for title, bases, form in ("the best peer", best, "{:.2f}x"), ("the limit", limits, "{:.0%}"):
            ratios = [figure(system, workload) / base if base else 0 for workload, base in bases.items()]
            if any(ratios):
                rows.append([f"{system} / {title}", *(form.format(ratio) if ratio else "" for ratio in ratios)])
    machine = results.machine
    rates = f"{machine.bytes_per_second / 1e9:.1f} GB/s, {machine.flops_per_second / 1e9:.0f} GFLOP/s"
    return "\n".join(
        [f"{results.setting[0]} on {machine.name}: {rates}\n", *(f"| {' | '.join(row)} |" for row in rows)]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--ours", nargs="*", choices=OURS, default=list(OURS), help="Which of our set-ups to start; maybe none.")
    add("--server-flags", default="", metavar="TEXT", help="More flags for our servers.")
    add("--peer", action="append", default=[], metavar="NAME=URL", help="A running server of the OpenAI API.")
    add("--peer-model", default="m", metavar="NAME", help="The model's name on the peers. Default: m.")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    add("--lengths", type=float, default=1, metavar="X", help="Multiply all token counts by this.")
    add("--first-token-ms", type=float, default=Limits.first_token_ms, metavar="X")
    add("--gap-ms", type=float, default=Limits.gap_ms, metavar="X")
    add("--first-rate", type=float, metavar="X", help="Where the goodput search starts. Default: half the limit.")
    add("--min-rate", type=float, metavar="X", help="Where it gives up. Default: a sixteenth of the limit.")
    add("--results", type=Path, metavar="FILE", help="Add to this JSON file, so that peers can be started one by one.")
    add("--plot", type=Path, metavar="FILE", help="Plot the goodput runs.")
    arguments = parser.parse_args()
    for peer in arguments.peer:
        if "=http" not in peer or peer.split("=")[0] in OURS:
            parser.error(f"--peer {peer!r} is not NAME=URL, with a name other than ours")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    setting = arguments.model, arguments.lengths, Limits(arguments.first_token_ms, arguments.gap_ms)
    if arguments.results and arguments.results.exists():
        results = msgspec.json.decode(arguments.results.read_bytes(), type=Results)
        if results.setting != setting:
            raise BenchError(f"{arguments.results} was measured with {results.setting}")
    else:
        results = Results(setting, cpu_limits.measure())
    costs = Costs(find_model(Options(model=arguments.model)).architecture)
    workloads = {name: workload.scaled(arguments.lengths) for name, workload in WORKLOADS.items()}
    limits = {name: costs.limit(workload, results.machine) for name, workload in workloads.items()}

    # Outputs are forced past their end, where they may loop and flatter a proposer.
    flags = ["--device", "cpu", "--no-speculation", *shlex.split(arguments.server_flags)]
    peers = dict(peer.split("=", 1) for peer in arguments.peer)
    for system in [*arguments.ours, *peers] if arguments.workloads else []:
        ours = system in OURS
        with running(OURS[system], arguments.model, *flags) if ours else contextlib.nullcontext() as server:
            address, model = (server.address, "") if server else (peers[system], arguments.peer_model)
            print(f"\n{system}\n{report.TABLE_HEAD}", flush=True)
            for name in arguments.workloads:
                measurement = uvloop.run(measure(address, model, workloads[name], limits[name], arguments))
                results.systems.setdefault(system, {})[name] = measurement
                if arguments.results:
                    arguments.results.write_bytes(msgspec.json.encode(results))
    print(f"\n{comparison(results, limits)}")
    if arguments.plot:
        lines = {system: done["goodput"].runs for system, done in results.systems.items() if "goodput" in done}
        report.plot(lines, setting[2], arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
