"""What adapters cost, and T5 and Whisper beside transformers: `python -m benchmarks.inputs`."""

import argparse
import asyncio
import random
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
import uvloop

from benchmarks.servers import running
from examples import transcribe
from splitserve import AsyncClient, from_tensor, make_request
from splitserve.v1 import Request

_ADAPTERS, _STREAMS, _OUTPUT = 8, 32, 32
_SOURCE_TOKENS = 128


def seconds_for(address: str, requests: list[Request]) -> float:
    async def run() -> float:
        async with AsyncClient(address) as client:
            await client.model_info()
            for request in requests:
                request.cache_salt = secrets.token_hex(8)
            began = time.perf_counter()
            await asyncio.gather(*map(client.generate, requests))
            return time.perf_counter() - began

    return uvloop.run(run())


def _flags(tokens: int) -> list[str]:
    """The pool holds one round, so that its memory has been touched, as in a server that has run for a while."""
    return ["--no-speculation", f"--kv-cache-max-tokens={tokens}"]


def in_turns(rounds: int, *timings: Callable[[], float]) -> list[float]:
    """The median of each, after a round that warms up."""
    figures = [[timing() for timing in timings] for _ in range(1 + rounds)]
    return [statistics.median(own[1:]) for own in zip(*figures, strict=True)]


def adapters(model: str, rank: int, rounds: int) -> None:
    base, draw = transformers.AutoModelForCausalLM.from_pretrained(model), random.Random(0)
    prompts = [draw.choices(range(100, 10000), k=128) for _ in range(_STREAMS)]
    plain, adapted = (
        [
            make_request(
                prompt, max_tokens=128, end_id=-1, temperature=1, top_k=50, lora=str(index % count) if count else None
            )
            for index, prompt in enumerate(prompts)
        ]
        for count in (0, _ADAPTERS)
    )
    with tempfile.TemporaryDirectory() as folder:
        for index in range(_ADAPTERS):
            config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
            (tuned := peft.get_peft_model(base, config)).save_pretrained(f"{folder}/{index}")
            tuned.unload()
        flags = [f"--lora={path.name}={path}" for path in Path(folder).iterdir()]
        with running("serve", model, *flags, *_flags(_STREAMS * 320)) as pair:
            without, with_them = in_turns(
                rounds, lambda: seconds_for(pair.address, plain), lambda: seconds_for(pair.address, adapted)
            )
    speeds = " | ".join(f"{_STREAMS * 128 / seconds:.0f}" for seconds in (without, with_them))
    print(f"| {_ADAPTERS} adapters of rank {rank} | {_STREAMS} | {speeds} | {without / with_them:.0%} |", flush=True)


def beside_transformers(model: str, dtype: str, batch: int, address: str, rounds: int) -> None:
    """Outputs have a fixed length, so that transformers loses nothing to padding."""
    if "whisper" in model:
        requests = [
            transcribe.speech_request(model, transcribe.read_sound("examples/speech.wav")) for _ in range(batch)
        ]
        features = torch.tensor(from_tensor(requests[0].encoder_input_features).T).expand(batch, -1, -1)
        kind: Any = transformers.AutoModelForSpeechSeq2Seq
        inputs: dict[str, Any] = {"input_features": features.contiguous().to(getattr(torch, dtype)), "language": "en"}
    else:
        text = transformers.AutoTokenizer.from_pretrained(model).encode(topics["specialnames"][:20000], verbose=False)
        sources = torch.tensor(text[: batch * _SOURCE_TOKENS]).view(batch, -1)
        requests = [make_request([], encoder_tokens=source) for source in sources.tolist()]
        kind, inputs = transformers.AutoModelForSeq2SeqLM, {"input_ids": sources}
    for request in requests:
        request.max_tokens = request.sampling_config.min_tokens = _OUTPUT
    peer = kind.from_pretrained(model, dtype=dtype)
    peer.generation_config.max_length = None

    def theirs() -> float:
        began = time.perf_counter()
        with torch.inference_mode():
            peer.generate(**inputs, min_new_tokens=_OUTPUT, max_new_tokens=_OUTPUT)
        return time.perf_counter() - began

    other, ours = in_turns(rounds, theirs, lambda: seconds_for(address, requests))
    print(
        f"| {model}, {dtype} | {batch} | {other * 1000:.0f} ms | {ours * 1000:.0f} ms | {other / ours:.2f}x |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="For the adapters.")
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 16])
    parser.add_argument("--encoders", nargs="*", default=["google/flan-t5-small", "openai/whisper-tiny"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for rank in arguments.ranks:
        adapters(arguments.model, rank, arguments.rounds)
    for model in arguments.encoders:
        for dtype in arguments.dtypes:
            with running("serve", model, "--dtype", dtype, *_flags(16 * (1600 if "whisper" in model else 256))) as pair:
                for batch in 1, 16:
                    beside_transformers(model, dtype, batch, pair.address, arguments.rounds)


if __name__ == "__main__":
    main()
