"""KV in the shape of Llama-3.1-8B's over each transport, beside a memory copy: `python -m benchmarks.transports`."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.servers import running
from benchmarks.shapes import write_shape
from splitserve import Client, make_request

_TOKEN_BYTES = 32 * 8 * 2 * 128 * 2
_TRANSPORTS = "grpc", "nixl"


def copy_rate(size: int) -> float:
    source, target = np.ones((2, size), np.uint8)
    began = time.perf_counter()
    target[:] = source
    return size / (time.perf_counter() - began)


def transfer_rate(client: Client, tokens: int) -> float:
    """From pool to pool, with the call and the first token. The context server has the prompt cached."""
    perf = client.generate(make_request(list(range(tokens)), max_tokens=1)).perf_metrics
    assert perf.prompt_tokens_transferred == tokens
    return 1000 * perf.kv_cache_size / (perf.first_token_ms - perf.first_scheduled_ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        # All but its KV is as small as can be.
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "head_dim": 128}
        model = write_shape("Llama-3.1-8B", Path(folder), vocab_size=1 << 15, **sizes)
        flags = "--random-weights", "--threads=1", f"--kv-cache-max-tokens={max(arguments.tokens) + 256}"
        context = servers.enter_context(running("context", model, "--kv-transport=nixl", *flags))
        flags_here = *flags, f"--context={context.address}", "--no-kv-cache-reuse"
        clients = [
            servers.enter_context(
                Client(
                    servers.enter_context(running("generation", model, f"--kv-transport={way}", *flags_here)).address
                )
            )
            for way in _TRANSPORTS
        ]
        print("| Tokens | gRPC | NIXL | NIXL / gRPC | Memory copy |")
        for tokens in arguments.tokens:
            rounds = [
                [*(transfer_rate(client, tokens) for client in clients), copy_rate(tokens * _TOKEN_BYTES)]
                for _ in range(1 + arguments.rounds)
            ]
            grpc, nixl, copy = (statistics.median(own[1:]) / 1e9 for own in zip(*rounds, strict=True))
            print(f"| {tokens} | {grpc:.2f} | {nixl:.2f} | {nixl / grpc:.1f}x | {copy:.1f} |")


if __name__ == "__main__":
    main()
