"""Random weights in real shapes through gRPC, against the card's own limits and transformers: `--help`."""

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_baselines import measure_card, measure_transformers
from benchmarks.gpu_clients import ClosedLoop, measure_throughput, run_client
from benchmarks.servers import Running, running
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.workloads import Costs, Machine
from common.models.source import find_model
from common.options import Options
from common.resources import usable_cores

Results = Iterator[tuple[str, str]]  # a case, and its figures

_SINGLE_STREAM = ClosedLoop(stream_count=1, request_count=3, input_tokens=128, output_tokens=128)
_PREFILL = ClosedLoop(stream_count=1, request_count=8, input_tokens=2048, output_tokens=1)
_HAND_OFF = ClosedLoop(stream_count=1, request_count=5, input_tokens=2048, output_tokens=2)
_SATURATED = ClosedLoop(stream_count=256, request_count=1024, input_tokens=128, output_tokens=128)
_MIN_SYSTEM_SECONDS = 60  # an estimate for a start and all cases
_SYSTEMS = {
    "server": ("generation",),
    "no-deterministic": ("generation", "--no-deterministic"),
    "pair": ("serve", "--local-prefill=never"),
    "pair-nixl": ("serve", "--local-prefill=never", "--kv-transport=nixl"),
}


@contextlib.contextmanager
def _sample_utilization(device: str) -> Iterator[list[int]]:
    """Fills the list with percentages when the block ends."""
    samples: list[int] = []
    if device != "cuda":
        yield samples
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(query, stdout=subprocess.PIPE) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += [int(word) for word in sampler.communicate()[0].split() if word.isdigit()]


@dataclass(frozen=True)
class Benchmark:
    model_directory: str
    machine: Machine
    device: str = "cuda"

    def start(self, system: str) -> contextlib.AbstractContextManager[Running]:
        command, *flags = _SYSTEMS[system]
        flags += "--random-weights", f"--device={self.device}"
        return running(command, self.model_directory, *flags)

    def measure(self, server: Running) -> Results:
        model = find_model(Options(model=self.model_directory, random_weights=True)).architecture
        costs, address = Costs(model), server.address
        yield "start", f"{server.start_seconds:.1f} s"

        summary = run_client(address, model.vocab_size, _SINGLE_STREAM)
        assert summary.first_token_ms
        decode_seconds = summary.seconds / summary.requests - summary.first_token_ms.p50 / 1000
        rate = (_SINGLE_STREAM.output_tokens - 1) / decode_seconds
        step_bytes = costs.decode_bytes(1, _SINGLE_STREAM.input_tokens + _SINGLE_STREAM.output_tokens / 2)
        bandwidth_fraction = rate * step_bytes / self.machine.bytes_per_second
        yield "one stream", f"{rate:.0f} tokens/s, {bandwidth_fraction:.0%} of the copy bandwidth"

        ttft = run_client(address, model.vocab_size, _PREFILL).first_token_ms
        assert ttft
        flops_fraction = costs.prefill_flops(_PREFILL.input_tokens) / (ttft.p50 / 1000) / self.machine.flops_per_second
        yield f"prefill of {_PREFILL.input_tokens}", f"{ttft.p50:.1f} ms, {flops_fraction:.0%} of the matmul rate"

        summary = run_client(address, model.vocab_size, _HAND_OFF)
        yield f"second token after {_HAND_OFF.input_tokens}", f"{1000 * summary.seconds / summary.requests:.1f} ms"

        with _sample_utilization(self.device) as samples:
            rate = measure_throughput(address, model.vocab_size, _SATURATED, 8 if usable_cores() >= 12 else 2)
        # Before the first nonzero sample, the clients are still starting.
        samples = samples[next((index for index, sample in enumerate(samples) if sample), 0) :]
        utilization = f", GPU busy {statistics.median(samples):.0f}%" if samples else ""
        yield f"{_SATURATED.stream_count} streams", f"{rate:.0f} tokens/s{utilization}"


def _call_in_process[Result](
    function: Callable[..., Result], *arguments: object, timeout: float | None = None
) -> Result:
    """The process ends afterwards, and so frees its GPU memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout)


def _measure_system(benchmark: Benchmark, system: str, deadline: float | None) -> Results:
    timeout = deadline and deadline - time.monotonic()
    if timeout is not None and timeout < _MIN_SYSTEM_SECONDS:
        yield "all", "not run: out of time"
    elif system == "pair-nixl" and not importlib.util.find_spec("nixl"):
        yield "all", "not run: NIXL is not installed"
    elif system == "transformers":
        lengths = _SINGLE_STREAM.input_tokens, _SINGLE_STREAM.output_tokens
        try:
            rate = _call_in_process(measure_transformers, benchmark.model_directory, "cuda", *lengths, timeout=timeout)
            yield "one stream", f"{rate:.0f} tokens/s"
        except multiprocessing.TimeoutError:
            yield "one stream", "not finished: out of time"
    else:
        with benchmark.start(system) as server:
            yield from benchmark.measure(server)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    systems = ["server", "pair", "no-deterministic", "transformers", "pair-nixl"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--seconds", type=float, help="Skip the systems that would not finish within this time.")
    arguments = parser.parse_args()
    deadline = arguments.seconds and time.monotonic() + arguments.seconds
    machine = _call_in_process(measure_card)
    limits = f"{machine.bytes_per_second / 1e12:.2f} TB/s, {machine.flops_per_second / 1e12:.0f} TFLOP/s"
    _print_row(machine.name, "copy, matmul", limits)

    # One server for each shape comes first, then the other systems on the first shape, which has most targets.
    cases = sorted(itertools.product(arguments.shapes, arguments.systems), key=lambda case: case[1] != "server")
    has_failed = False
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SPLITSERVE_CACHE_DIR"] = directory  # tiles are timed now, while nothing else uses the GPU
        benchmarks = {shape: Benchmark(write_shape(shape, Path(directory, shape)), machine) for shape in SHAPES}
        for shape, system in cases:
            benchmark = benchmarks[shape]
            try:
                for case, figures in _measure_system(benchmark, system, deadline):
                    _print_row(f"{shape}, {system}", case, figures)
            except Exception:
                traceback.print_exc()
                _print_row(f"{shape}, {system}", "all", "FAILED")
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
