"""Each proposer against plain decoding, on real prompts with natural endings: `python -m benchmarks.speculation`."""

import argparse
import asyncio
import colorsys
import contextlib
import heapq
import inspect
import json
import secrets
import shlex
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import uvloop
from safetensors.torch import save_file

from benchmarks.servers import running
from common.models import head_formats
from common.models.parameters import EAGLE_OFFSETS, parameters
from common.models.source import find_model
from common.options import Options
from splitserve import AsyncClient, make_request
from splitserve.v1 import ExternalDraftTokensConfig, FinishReason, LookaheadConfig, Request, Result

_MAX_TOKENS, _STREAMS = 400, 32
_SUBJECTS = "tides", "sourdough", "inflation", "jazz", "volcanoes", "chess openings", "vaccines", "compost"
_MORE_SUBJECTS = "the Silk Road", "rainbows", "knots", "sleep", "glaciers", "bees", "mortgages", "the printing press"
_QUESTIONS = "What should a beginner know about {}? Be brief.", "Write a short poem about {}."
_PLAIN = Request(lookahead_config=LookaheadConfig(window_size=1, ngram_size=1, verification_set_size=0))


def copying_prompts() -> list[str]:
    """From Python's own source and manual."""
    edits = [
        (colorsys.rgb_to_hsv, "Rename maxc to highest"),
        (heapq._siftdown, "Rename heap to items"),  # type: ignore[attr-defined]
        (shlex.quote, "Add type hints"),
        (textwrap.shorten, "Rename w to wrapper"),
    ]
    prompts = [
        f"{task} in this function, and repeat all of it:\n```python\n{inspect.getsource(code)}```"
        for code, task in edits
    ]
    paragraphs = (" ".join(part.split()) for name in sorted(topics)[::6] for part in topics[name].split("\n\n")[:6])
    texts = [text for text in paragraphs if 350 < len(text) < 800 and "::=" not in text]
    tasks = "Fix the typos in this text and repeat it: {}", "Quote this text word for word: {}"
    return prompts + [
        tasks[index % 2].format(text.replace(" the ", " teh ", index % 2 == 0)) for index, text in enumerate(texts[:4])
    ]


@dataclass(frozen=True)
class Workload:
    prompts: list[str]
    temperature: float
    together: bool = False


def workloads() -> dict[str, Workload]:
    chats = [question.format(subject) for subject in _SUBJECTS + _MORE_SUBJECTS for question in _QUESTIONS]
    return {
        "edit": Workload(copying_prompts(), 0),
        "chat": Workload(chats[:8], 0),
        "sampled chat": Workload(chats[8:16], 0.7),
        "batch": Workload(chats[:_STREAMS], 0.7, together=True),
    }


Asking = Callable[[Result], Request]  # what to add to a request, given its plain answer


async def timed(
    client: AsyncClient, requests: list[Request], extras: list[Request]
) -> tuple[list[Result], float, float]:
    """The results with all their tokens, and the seconds from the start and from the first token to the last."""

    async def call(request: Request, extra: Request) -> tuple[Result, float]:
        whole = Request(cache_salt=secrets.token_hex(8))
        for part in request, extra:
            whole.MergeFrom(part)
        arrivals = [(result, time.perf_counter()) async for result in client.stream(whole)]
        last = arrivals[-1][0]
        last.beams[0].text = "".join(one.beams[0].text for one, _ in arrivals)
        last.beams[0].output_token_ids[:] = [token for one, _ in arrivals for token in one.beams[0].output_token_ids]
        return last, arrivals[0][1]

    began = time.perf_counter()
    results, firsts = zip(*await asyncio.gather(*map(call, requests, extras)), strict=True)
    return list(results), time.perf_counter() - began, time.perf_counter() - min(firsts)


async def compare(plain: AsyncClient, other: AsyncClient, asking: Asking, workload: Workload, rounds: int) -> str:
    """The two take turns, so that a machine's slow minute falls on both. Only answers that end by themselves count."""
    requests = [
        make_request(
            [{"role": "user", "content": prompt}], max_tokens=_MAX_TOKENS, temperature=workload.temperature, seed=seed
        )
        for seed, prompt in enumerate(workload.prompts)
    ]
    totals, answers = torch.zeros(2, 2), list[Result]()
    for group in ([requests] if workload.together else [[request] for request in requests]) * rounds:
        expected, *without = await timed(plain, group, [_PLAIN] * len(group))
        if workload.together or expected[0].beams[0].finish_reason != FinishReason.FINISH_REASON_LENGTH:
            results, *seconds = await timed(other, group, list(map(asking, expected)))
            assert [result.beams for result in results] == [result.beams for result in expected]
            totals, answers = totals + torch.tensor([without, seconds]), answers + results
    figures = [result.perf_metrics.speculative_decoding for result in answers]
    drafted = sum(one.total_draft_tokens for one in figures)
    accepted = sum(one.total_accepted_draft_tokens for one in figures)
    tokens, (whole, decoding) = sum(result.usage.completion_tokens for result in answers), totals[0] / totals[1]
    speeds = f"{tokens / totals[0, 1]:.0f} | {decoding:.2f}x | {whole:.2f}x"
    return f"{len(answers) // rounds} | {speeds} | {accepted / tokens:.0%} | {accepted / max(1, drafted):.0%}"


def untrained_head(kind: str, model: str, folder: Path) -> str:
    """In the proportions of published ones. Nothing that it guesses comes true, so it shows the cost alone."""
    own = find_model(Options(model=model)).architecture
    settings: dict[str, object] = {"vocab_size": own.vocab_size, "hidden_size": own.hidden_size}
    if kind == "redrafter":
        settings |= {
            "model_type": "recurrent_drafting_drafter",
            "rnn": True,
            "exit_dim": own.hidden_size,
            "num_draft_layers": 2,
        }
    else:
        settings |= {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": own.mlp_size}
        settings |= {"num_attention_heads": own.num_heads, "num_key_value_heads": own.num_kv_heads}
        settings |= {"draft_vocab_size": own.vocab_size // 4}
    _, architecture, head = head_formats.read(settings)
    tensors = {
        name: torch.randn(shape) / 50 for one in parameters(architecture, head) for name, shape in one.sources.items()
    }
    offsets = {EAGLE_OFFSETS: torch.zeros(head.vocab_size, dtype=torch.int64)} if kind == "eagle3" else {}
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors | offsets, folder / "model.safetensors")
    return str(folder)


async def report(address: str, other: str, name: str, asking: Asking, arguments: argparse.Namespace) -> None:
    async with AsyncClient(address) as plain, AsyncClient(other) as speculating:
        for client in plain, speculating:
            await client.generate(make_request("Hello", max_tokens=20))
        for title, workload in workloads().items():
            if title in arguments.workloads:
                print(
                    f"| {name} | {title} | {await compare(plain, speculating, asking, workload, arguments.rounds)} |",
                    flush=True,
                )


def main() -> None:
    askings: dict[str, Asking] = {
        "lookup": lambda _: Request(),
        "lookahead": lambda _: Request(lookahead_config=LookaheadConfig()),
        "external": lambda plain: Request(
            external_draft_tokens_config=ExternalDraftTokensConfig(tokens=plain.beams[0].output_token_ids or [0])
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--proposers",
        nargs="+",
        default=[*askings, "HuggingFaceTB/SmolLM2-135M-Instruct", "eagle3", "redrafter"],
        help="Any of lookup, lookahead, external (the right answer), eagle3 and redrafter (untrained), or a drafter.",
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    print("| Proposer | Workload | Answers | Plain tokens/s | Decoding | Whole call | Of the output | Of the drafts |")
    with running("serve", arguments.model) as pair:
        for name in arguments.proposers:
            with contextlib.ExitStack() as cleanup:
                other, drafter = pair, name
                if name in ("eagle3", "redrafter"):
                    drafter = untrained_head(
                        name, arguments.model, Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                    )
                if name not in askings:
                    other = cleanup.enter_context(running("serve", arguments.model, "--drafter", drafter))
                uvloop.run(report(pair.address, other.address, name, askings.get(name, askings["lookup"]), arguments))


if __name__ == "__main__":
    main()
