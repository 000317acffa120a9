"""The command `bench`."""

import argparse
import functools
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from splitserve.bench import BenchError
from splitserve.cli import connecting

if TYPE_CHECKING:
    from splitserve.bench.load import Load
    from splitserve.bench.prompts import Prompt
    from splitserve.bench.summary import Summary
    from splitserve.bench.targets import Target

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _between(kind: type[float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return value

    return number


def add_command(commands: Any) -> None:
    summary = "Load a server and measure its speed."
    parser = commands.add_parser("bench", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=_run)
    tokens, rate, time = _between(int, 1, 1 << 22), _between(float, 0.001, 100_000), _between(float, 0.001, 1e9)

    def flag(group: Any, name: str, kind: Any, default: Any, value_name: str, text: str, **more: Any) -> None:
        text += "" if default in (None, "") else " Default: %(default)s."
        group.add_argument(name, type=kind, default=default, metavar=value_name, help=text, **more)

    server = parser.add_argument_group("server")
    connecting.add_flags(
        server, "ADDRESS", "HOST:PORT for gRPC (several with commas), or a URL for the OpenAI completions API."
    )
    flag(server, "--model", str, "", "NAME", "The model's name on the server, if the server wants one.")
    flag(server, "--api-key-file", Path, None, "FILE", "Holds a bearer token. Default for gRPC: $SPLITSERVE_TOKEN.")
    flag(server, "--timeout", time, 600, "SECONDS", "Of one request.")

    requests = parser.add_argument_group("requests")
    source = requests.add_mutually_exclusive_group()
    flag(source, "--input-tokens", tokens, [128], "N", "Prompt lengths, which take turns.", nargs="+")
    flag(source, "--prompts", Path, None, "FILE", 'JSON Lines with "prompt" (text or ids) and maybe "max_tokens".')
    flag(
        requests, "--tokenizer", str, None, "NAME", "A Hub name or folder, for --input-tokens. Default: ask the server."
    )
    flag(requests, "--output-tokens", tokens, 128, "N", "Tokens to generate for each prompt.")
    flag(requests, "--temperature", _between(float, 0, 100), 1.0, "X", "0 is greedy.")
    flag(requests, "--top-k", _between(int, 0, 1 << 24), 50, "N", "0 keeps all tokens.")
    requests.add_argument("--natural-end", action="store_true", help="Let the model's end token end an output.")

    load = parser.add_argument_group("load")
    loop = load.add_mutually_exclusive_group()
    flag(loop, "--streams", _between(int, 1, 10_000), [1], "N", "A closed loop for each number.", nargs="+")
    flag(loop, "--rate", rate, None, "X", "An open loop for each rate, in requests a second.", nargs="+")
    flag(
        loop, "--search", rate, None, "X", "Find the highest rate that passes, from this one or 1.", nargs="?", const=1
    )
    count = _between(int, 1, 1_000_000)
    flag(load, "--requests", count, None, "N", "In each run. Default: 100 at a rate; 4 for each stream, at least 8.")
    flag(load, "--seed", int, 0, "N", "Of the arrival times.")
    flag(load, "--min-rate", rate, 0.1, "X", "A search goes no lower.")
    flag(load, "--precision", _between(float, 0.01, 1), 0.07, "X", "A search ends this close to a rate that failed.")

    limits = parser.add_argument_group("limits")
    flag(limits, "--first-token-ms", time, 2000, "X", "A good request has its first token within this time.")
    flag(limits, "--gap-ms", time, 100, "X", "A good request never waits longer for its next token.")
    flag(limits, "--share", _between(float, 0.01, 1), 0.9, "X", "A run passes if this share of its requests is good.")

    output = parser.add_argument_group("output")
    flag(output, "--json", Path, None, "FILE", "Write all figures here.")
    flag(output, "--plot", Path, None, "FILE", f"Plot latency against load: {', '.join(_PLOT_FORMATS)}.")


def _run(arguments: argparse.Namespace) -> None:
    import uvloop

    try:
        _check_arguments(arguments)
        all_served = uvloop.run(_bench(arguments))
    except (BenchError, OSError, ValueError) as error:
        sys.exit(f"splitserve bench: {error}")
    if not all_served:
        sys.exit("splitserve bench: some requests failed")


def _check_arguments(arguments: argparse.Namespace) -> None:
    """Before the measurements, which may take an hour."""
    if arguments.requests and arguments.requests < max(arguments.streams):
        raise BenchError(f"--requests {arguments.requests} cannot keep {max(arguments.streams)} streams busy")
    for file in filter(None, (arguments.json, arguments.plot)):
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise BenchError(f"cannot write {file}")
        if arguments.prompts and file.resolve() == arguments.prompts.resolve():
            raise BenchError(f"{file} holds the prompts, and would be overwritten")
    if arguments.plot and arguments.plot.suffix.lower() not in _PLOT_FORMATS:
        raise BenchError(f"--plot {arguments.plot}: the name must end in one of {', '.join(_PLOT_FORMATS)}")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise BenchError('--plot needs matplotlib: pip install ".[plot]"')


async def _bench(arguments: argparse.Namespace) -> bool:
    # Imported here, so that the other commands start without aiohttp and NumPy.
    from splitserve.bench import report
    from splitserve.bench.load import Load
    from splitserve.bench.summary import Limits
    from splitserve.bench.targets import Settings, connect, is_url

    try:
        api_key = arguments.api_key_file.read_text("utf-8-sig").strip() if arguments.api_key_file else ""
    except UnicodeDecodeError:
        raise BenchError(f"{arguments.api_key_file} is not UTF-8 text") from None
    tls = connecting.tls(arguments)
    if not is_url(arguments.target):  # a URL may be someone else's server
        api_key = api_key or connecting.token() or ""
    elif tls:
        raise BenchError("the --tls flags are for gRPC; an https URL is checked against the system's CAs")
    sampling = arguments.temperature, arguments.top_k, not arguments.natural_end
    settings = Settings(arguments.model, *sampling, arguments.timeout, api_key, tls)
    limits = Limits(arguments.first_token_ms, arguments.gap_ms, arguments.share)
    runs: list[Summary] = []

    def note(run: "Summary") -> "Summary":
        runs.append(run)
        print(report.table_row(run), flush=True)
        return run

    async with connect(arguments.target, settings) as target:
        load = Load(target, await _prompts(arguments, target), limits, arguments.seed)
        await load.warm_up()
        print(report.TABLE_HEAD, flush=True)
        goodput = None
        try:
            goodput = await _run_loads(load, arguments, note)
        finally:  # an interrupted benchmark keeps the runs that it has finished
            if runs and arguments.json:
                figures = {"target": arguments.target, "limits": limits, "runs": runs, "goodput": goodput}
                arguments.json.write_bytes(msgspec.json.format(msgspec.json.encode(figures)) + b"\n")
            if runs and arguments.plot:
                report.plot({arguments.target: runs}, limits, arguments.plot)
    return bool(arguments.search) or not any(run.errors for run in runs)  # a search overloads on purpose


async def _prompts(arguments: argparse.Namespace, target: "Target") -> "Callable[[], Iterator[Prompt]]":
    from splitserve.bench.prompts import Prose, local_tokenizer, read_prompts

    if arguments.prompts:
        if arguments.tokenizer:
            raise BenchError("--tokenizer is for --input-tokens; the server tokenizes the text of --prompts")
        # A run goes on where the last one stopped, so that a long file is not answered from a cache.
        endless = itertools.cycle(read_prompts(arguments.prompts, arguments.output_tokens))
        return lambda: endless
    tokenize = local_tokenizer(arguments.tokenizer) if arguments.tokenizer else target.tokenize
    prose = await Prose.tokenized(tokenize, max(arguments.input_tokens))
    return functools.partial(prose.prompts, arguments.input_tokens, arguments.output_tokens)


async def _run_loads(load: "Load", arguments: argparse.Namespace, note: "Callable[[Summary], Summary]") -> float | None:
    """Returns the goodput, if it was searched for and found."""
    from splitserve.bench.load import search

    async def at_rate(rate: float) -> "Summary":
        return note(await load.open_loop(rate, arguments.requests or 100, give_up_early=bool(arguments.search)))

    if arguments.search:
        goodput = await search(at_rate, arguments.search, arguments.min_rate, arguments.precision)
        lowest = min(arguments.search, arguments.min_rate)
        print(f"goodput: {f'{goodput:.3g}' if goodput else f'under {lowest:.3g}'} requests/s")
        return goodput
    for rate in arguments.rate or ():
        await at_rate(rate)
    for streams in () if arguments.rate else arguments.streams:
        note(await load.closed_loop(streams, arguments.requests or max(8, 4 * streams)))
    return None
