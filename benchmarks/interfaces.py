"""The same calls through gRPC, the Python client, HTTP and the command line: `python -m benchmarks.interfaces`."""

import argparse
import asyncio
import functools
import json
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import aiohttp
import grpc
import uvloop
from tokenizers import Tokenizer

from benchmarks.servers import Running, running
from common.models.source import find_model
from common.options import Options
from common.processes import python_module
from splitserve import Client, make_request
from splitserve.bench import BenchError
from splitserve.bench.prompts import Prose, local_tokenizer
from splitserve.v1 import GenerationServiceStub

Json = dict[str, Any]
_SCHEMA = {"type": "array", "minItems": 99, "items": {"type": "string", "maxLength": 20}}
_PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.3, "repetition_penalty": 1.2}


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int


class Feature(NamedTuple):
    keywords: Json  # of make_request
    body: Json  # of an HTTP call
    flags: list[str] | None  # None: the command line does not have it


_LOADS = [Load(1, 8, 100), Load(1, 8000, 20), Load(5, 1500, 50), Load(40, 90, 70), Load(256, 8, 30)]
_FEATURE_LOADS = [Load(1, 30, 60), Load(12, 200, 40)]
_PLAIN = Feature({}, {}, [])
_FEATURES = {
    "penalties": Feature(
        _PENALTIES, _PENALTIES, [f"--{key.replace('_', '-')}={one}" for key, one in _PENALTIES.items()]
    ),
    "stop strings": Feature({"stop": ["e~", " @@"]}, {"stop": ["e~", " @@"]}, ["--stop=e~", "--stop= @@"]),
    "JSON Schema": Feature(
        {"json_schema": _SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
        [f"--json-schema={json.dumps(_SCHEMA)}"],
    ),
    "4 sequences": Feature({"num_return_sequences": 4}, {"n": 4}, None),
    "top 20 log-probs": Feature({"log_probs": True, "top_log_probs": 20}, {"logprobs": 20}, None),
    "prompt log-probs": Feature(
        {"log_probs": True, "top_log_probs": 5, "prompt_log_probs": 5}, {"logprobs": 5, "echo": True}, None
    ),
}


def _settings(tokens: int) -> Json:
    """All interfaces have these under the same names."""
    return {"max_tokens": tokens, "min_tokens": tokens, "temperature": 1, "top_k": 50}


async def by_grpc(server: Running, prompts: list[str], tokens: int, feature: Feature) -> None:
    async def call(prompt: str) -> None:
        request = make_request(prompt, **_settings(tokens), **feature.keywords)
        request.streaming = True
        async for _ in stub.Generate(request):
            pass

    async with grpc.aio.insecure_channel(server.address) as channel:
        stub = GenerationServiceStub(channel)
        await asyncio.gather(*map(call, prompts))


async def by_client(server: Running, prompts: list[str], tokens: int, feature: Feature) -> None:
    """The blocking one, with a thread for each stream. `make bench` has the other."""
    with Client(server.address) as client, ThreadPoolExecutor(len(prompts)) as threads:
        requests = [make_request(prompt, **_settings(tokens), **feature.keywords) for prompt in prompts]
        list(threads.map(lambda request: list(client.stream(request)), requests))


async def by_http(server: Running, prompts: list[str], tokens: int, feature: Feature) -> None:
    async def call(prompt: str) -> None:
        body = {"prompt": prompt, "stream": True} | _settings(tokens) | feature.body
        async with session.post(f"{server.url}/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and "error" in json.loads(line[6:]):
                    raise BenchError(line.decode())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=1 << 24) as session:
        await asyncio.gather(*map(call, prompts))


async def by_command(server: Running, prompts: list[str], tokens: int, feature: Feature) -> None:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _settings(tokens).items()]
    words = python_module("splitserve", "generate", "-", "--target", server.address, *flags, *feature.flags or ())
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*words, stdin=pipe, stdout=pipe, stderr=pipe)
    _, complaint = await process.communicate(prompts[0].encode())
    if process.returncode:
        raise BenchError(complaint.decode())


Interface = Callable[[Running, list[str], int, Feature], Awaitable[None]]
_INTERFACES: dict[str, Interface] = {"gRPC": by_grpc, "Client": by_client, "HTTP": by_http, "Command": by_command}


async def row(server: Running, texts: Callable[[int], Iterator[str]], load: Load, feature: Feature, rounds: int) -> str:
    """The interfaces take turns, so that a machine's slow minute falls on all."""
    has_command = feature.flags is not None and load.streams == 1
    times = {name: list[float]() for name in _INTERFACES if name != "Command" or has_command}
    for _ in range(rounds):
        for name in times:
            source = texts(load.prompt_tokens)
            prompts, began = [next(source) for _ in range(load.streams)], time.perf_counter()
            await _INTERFACES[name](server, prompts, load.output_tokens, feature)
            times[name].append(time.perf_counter() - began)
    base, *others = times.values()
    shares = [statistics.median(ours / theirs for ours, theirs in zip(base, one, strict=True)) for one in others]
    cells = [f"{statistics.median(base):.2f} s", *(f"{share:.0%}" for share in shares), *[""] * (not has_command)]
    return f"{load.streams} | {load.prompt_tokens:,} / {load.output_tokens} | {' | '.join(cells)} |"


async def report(server: Running, model: str, wanted: list[str], rounds: int) -> None:
    def texts(tokenizer: Tokenizer, length: int) -> Iterator[str]:
        return (tokenizer.decode(list(map(int, prompt.content))) for prompt in prose.prompts([length], 1))

    prose = await Prose.tokenized(local_tokenizer(model), max(load.prompt_tokens for load in _LOADS))
    own = functools.partial(texts, Tokenizer.from_file(str(find_model(Options(model=model)).tokenizer_file)))
    cases = [("plain", _PLAIN, load) for load in _LOADS]
    cases += [(name, feature, load) for name, feature in _FEATURES.items() for load in _FEATURE_LOADS]
    print(f"| | Streams | Tokens in / out | {' | '.join(_INTERFACES)} |\n{'|---' * 7}|")
    for name, feature, load in cases:
        if not wanted or any(word in name for word in wanted):
            await by_grpc(server, ["It begins"], 2, feature)  # a grammar is compiled once
            print(f"| {name} | {await row(server, own, load, feature, rounds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--features", nargs="+", default=[], metavar="WORD", help="Only those with one in their names.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # A small pool is used again and again, so that no interface pays for touching new memory.
    with running("serve", arguments.model, "--no-speculation", "--kv-cache-max-tokens", "16384") as server:
        uvloop.run(report(server, arguments.model, arguments.features, arguments.rounds))


if __name__ == "__main__":
    main()
