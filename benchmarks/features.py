"""What each decoding feature costs, through the pair over gRPC: `python -m benchmarks.features --help`."""

import argparse
import asyncio
import json
import os
import random
import secrets
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.servers import running
from splitserve import AsyncClient, make_request, to_tensor
from splitserve.v1 import Request

_BATCHES = 1, 32
_OUTPUT_TOKENS, _READ_PROMPT_TOKENS = 40, 96
_PROMPT = "Here is a list of the people in our village, with a few words on each of them:\n"
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string", "maxLength": 200}}
_SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}
_GBNF = """
root ::= (call "\\n"){40}
call ::= name "(" (value (", " value)*)? ")"
value ::= call | text | [0-9]{1,6}
name ::= [a-z_]{1,20}
text ::= "'" [A-Za-z ]* "'"
"""
# An "s" may or may not end a word here, so the parser has to take each letter, and not the much faster lexer.
_SLOW_GBNF = 'root ::= (word (" " | "s, ")){80}\nword ::= [A-Za-z]+ | "(" word ")"'
_TAG = {"triggers": ["<f="], "structures": [{"begin": "<f=add>", "schema": _SCHEMA, "end": "</f>"}]}
_PROCESSORS = """
def one(logits, sequence): logits[sequence.token_ids[-1]] -= 1
def many(logits, sequences): logits[:, 0] -= 1
"""
_ENTRY_POINTS = """
[splitserve.logits_processors]
one = timed_processors:one
[splitserve.batched_logits_processors]
many = timed_processors:many
"""


@dataclass(frozen=True)
class Case:
    fields: dict[str, Any]
    rows: int = 1  # that one request has in a step; it is held against as many plain requests
    reads_prompt: bool = False  # then the prompt is timed, and not a step


def cases(vocab_size: int) -> dict[str, Case]:
    draw = random.Random(0)
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.3}
    words = [{"ids": draw.sample(range(vocab_size), 2)} for _ in range(200)]
    bans = {"no_repeat_ngram_size": 3, "min_tokens": _OUTPUT_TOKENS}
    hidden = {"name": "hidden_states"}
    return {
        "penalties": Case({"sampling_config": penalties}),
        "bans": Case({"sampling_config": bans, "bad_words": words}),
        "dense bias": Case({"embedding_bias": to_tensor([draw.random() for _ in range(vocab_size)])}),
        "top-p decay": Case({"sampling_config": {"top_p": 0.95, "top_p_decay": 0.99}}),
        "JSON Schema": Case({"guided_decoding_params": {"json_schema": json.dumps(_SCHEMA)}}),
        "regex": Case({"guided_decoding_params": {"regex": r"([A-Za-z ,]{10,80}\. ){40}"}}),
        "EBNF": Case({"guided_decoding_params": {"ebnf_grammar": _GBNF}}),
        "EBNF, letter by letter": Case({"guided_decoding_params": {"ebnf_grammar": _SLOW_GBNF}}),
        "structural tag": Case({"guided_decoding_params": {"structural_tag": json.dumps(_TAG)}}),
        "post-processor": Case({"logits_post_processor_name": "one"}),
        "batched post-processor": Case({"logits_post_processor_name": "many"}),
        "4 sequences": Case({"sampling_config": {"num_return_sequences": 4}}, rows=4),
        "4 beams": Case({"sampling_config": {"beam_width": 4}}, rows=4),
        "diverse beams of changing width": Case(
            {"sampling_config": {"beam_width_array": [2, 4], "beam_search_diversity_rate": 0.5}}, rows=4
        ),
        "resumed": Case({"resume_token_ids": range(100, 108), "output_config": {"return_log_probs": True}}),
        "top 20 log-probs": Case({"output_config": {"top_log_probs": 20}}),
        "normalized log-probs": Case({"output_config": {"return_log_probs": True, "normalize_log_probs": True}}),
        "generation logits": Case({"output_config": {"return_generation_logits": True}}),
        "hidden states": Case({"output_config": {"additional_model_outputs": [hidden]}}),
        "all tokens, padded, timed": Case(
            {"return_all_generated_tokens": True, "pad_id": 0, "allotted_time_ms": 10**6}
        ),
        "prompt log-probs": Case({"output_config": {"prompt_log_probs": 5}}, reads_prompt=True),
        "context logits": Case({"output_config": {"return_context_logits": True}}, reads_prompt=True),
        "position ids": Case({"position_ids": range(5, 5 + _READ_PROMPT_TOKENS)}, reads_prompt=True),
    }


async def seconds(client: AsyncClient, case: Case, requests: int, seed: int) -> float:
    """Of a step, from when all streams have begun until the first ends; or of all the prompts."""

    async def arrivals(index: int) -> dict[int, float]:
        request = make_request(
            _PROMPT, max_tokens=_OUTPUT_TOKENS, temperature=1, top_k=50, end_id=-1, seed=seed + index
        )
        if case.reads_prompt:
            request = make_request(range(100, 100 + _READ_PROMPT_TOKENS), max_tokens=1, cache_salt=secrets.token_hex())
        request.MergeFrom(Request(**case.fields))
        stream = client.stream(request)
        return {result.decoding_iter: time.perf_counter() async for result in stream if result.sequence_index == 0}

    began = time.perf_counter()
    streams = await asyncio.gather(*map(arrivals, range(requests)))
    if case.reads_prompt:
        return time.perf_counter() - began
    start, stop = max(min(one.values()) for one in streams), min(max(one.values()) for one in streams)
    inside = [(step, at) for step, at in streams[0].items() if start <= at <= stop]
    return (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0])


async def report(address: str, wanted: list[str] | None, rounds: int) -> None:
    """A feature and plain requests take turns, so that a machine's slow minute falls on both."""
    async with AsyncClient(address) as client:
        print("| Feature |", " | ".join(f"Batch {batch}" for batch in _BATCHES), "|\n|---|---|---|")
        for name, case in cases((await client.model_info()).vocab_size).items():
            if wanted and not any(word in name for word in wanted):
                continue
            await seconds(client, case, 1, 0)
            cells, plain = [], Case({}, reads_prompt=case.reads_prompt)
            for batch in _BATCHES:
                count = max(1, batch // case.rows)
                turns = [
                    (await seconds(client, case, count, seed), await seconds(client, plain, count * case.rows, seed))
                    for seed in range(0, 100 * rounds * (3 if batch == 1 else 1), 100)
                ]
                ratio = statistics.median(featured / without for featured, without in turns)
                cells.append(f"{ratio:.2f}x of {statistics.median(without for _, without in turns) * 1000:.1f} ms")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--features", nargs="+", metavar="WORD", help="Only those with one of these in their names.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "timed_processors.py").write_text(_PROCESSORS)
        (about := Path(folder, "timed_processors-1.dist-info")).mkdir()
        (about / "entry_points.txt").write_text(_ENTRY_POINTS)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        with running("serve", arguments.model, "--gather-generation-logits", "--no-speculation") as pair:
            uvloop.run(report(pair.address, arguments.features, arguments.rounds))


if __name__ == "__main__":
    main()
