"""The load generator, against the pair and against an OpenAI server that the test scripts."""

import asyncio
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from benchmarks.gpu_baselines import measure_transformers
from benchmarks.shapes import write_shape
from benchmarks.workloads import WORKLOADS, Costs, Machine
from common.models.source import find_model
from common.options import Options
from splitserve.bench import BenchError
from splitserve.bench.load import poisson_arrivals, search
from splitserve.bench.prompts import Prompt, read_prompts
from splitserve.bench.summary import Limits, summarize
from splitserve.bench.targets import Trace
from tests.support.checkpoints import REAL_MODEL
from tests.support.servers import splitserve


def bench(tmp_path, *words):
    status, out, errors = splitserve("bench", *map(str, words), "--json", str(tmp_path / "out.json"))
    assert "Traceback" not in errors, errors
    written = (tmp_path / "out.json").exists()
    return status, out + errors, json.loads((tmp_path / "out.json").read_text()) if written else None


def test_closed_loops_through_the_pair(generation, tmp_path):
    before = generation.metric("prompt_tokens_total", source="transferred")
    lengths = "--input-tokens", 300, 100, "--output-tokens", 5
    load = "--streams", 1, 3, "--requests", 6, "--plot", tmp_path / "plot.png"
    status, out, figures = bench(tmp_path, "--target", generation.address, *lengths, *load)
    assert status == 0 and "3 streams" in out
    assert [(run["streams"], run["prompt_tokens"], run["output_tokens"]) for run in figures["runs"]] == [
        (1, 1200, 30),
        (3, 1200, 30),
    ]
    assert generation.metric("prompt_tokens_total", source="transferred") - before > 2400
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_refused_requests_are_counted_and_named(generation, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "the dog", "max_tokens": 3}\n{"prompt": [99999]}\n')
    status, out, figures = bench(tmp_path, "--target", generation.address, "--prompts", file, "--rate", 200)
    [run] = figures["runs"]
    assert (status, run["requests"], run["output_tokens"], list(run["errors"].values())) == (1, 100, 150, [50])
    assert "input_token_ids[0] is 99999" in out and not run["passed"]


def test_a_search_stops_at_a_refusal_and_keeps_its_runs(generation, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": [99999]}')
    status, out, figures = bench(tmp_path, "--target", generation.address, "--prompts", file, "--search", 200)
    assert (status, len(figures["runs"])) == (1, 1)
    assert "no lower rate would change" in out


@pytest.fixture
def openai():
    """It sends two tokens in each event, and goes wrong as the model's name says."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            trial, fault = len(server.seen) == 1, body.get("model")
            self.send_response(503 if fault == "busy" and not trial else 200)
            self.end_headers()
            events = [{"choices": [{"text": "ab"}]}] * (body["max_tokens"] // 2 - 1)
            events.append({"choices": [{"text": "ab", "finish_reason": "length"}]})
            events.append({"usage": {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}})
            for event in events[:1] if fault == "cut" and not trial else events:
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
                time.sleep(0.03 if fault == "slow" else 0)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_the_openai_api(openai, tiny, tmp_path):
    (key := tmp_path / "key").write_text("secret\r\n")
    words = "--target", openai.url, "--tokenizer", tiny, "--api-key-file", key, "--output-tokens", 6
    status, out, figures = bench(tmp_path, *words)
    [run] = figures["runs"]
    assert (status, run["prompt_tokens"], run["output_tokens"]) == (0, 8 * 128, 8 * 6)
    path, authorization, body = openai.seen[-1]
    assert (path, authorization) == ("/v1/completions", "Bearer secret")
    assert (body["temperature"], body["top_k"], body["ignore_eos"]) == (1, 50, True)
    assert len({tuple(body["prompt"]) for *_, body in openai.seen}) == 9
    assert "secret" not in out + json.dumps(figures)


@pytest.mark.parametrize(("fault", "complaint"), [("busy", "HTTP 503"), ("cut", "without a finish reason")])
def test_a_broken_stream_is_a_failure(openai, tiny, tmp_path, fault, complaint):
    status, out, figures = bench(tmp_path, "--target", openai.url, "--tokenizer", tiny, "--model", fault)
    assert (status, figures["runs"][0]["output_tokens"]) == (1, 0)
    assert complaint in out


def test_a_search_gives_up_on_a_server_that_never_passes(openai, tiny, tmp_path):
    server = "--target", openai.url, "--tokenizer", tiny, "--model", "slow", "--output-tokens", 8
    status, out, figures = bench(tmp_path, *server, "--search", 30, "--min-rate", 20, "--gap-ms", 0.001)
    assert (status, figures["goodput"]) == (0, None)
    assert [(run["rate"], run["cut_short"]) for run in figures["runs"]] == [(30, True), (20, True)]
    assert "goodput: under 20 requests/s" in out


@pytest.mark.parametrize("capacity", [0.3, 1, 7.7, 120])
def test_a_search_brackets_the_capacity(capacity):
    async def run(rate):
        return SimpleNamespace(passed=rate <= capacity, errors={})

    assert capacity / 1.05 <= asyncio.run(search(run, 1, 0.1, 0.05)) <= capacity


def test_arrivals_are_poisson():
    arrivals = poisson_arrivals(5000, 10, seed=1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    assert arrivals[-1] == pytest.approx(500, rel=0.01)
    assert sum(gap > 0.1 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)


def test_a_good_request_meets_both_limits():
    traces = [
        Trace(0, [1.9, 1.99], output_tokens=2),
        Trace(0, [2.1, 2.11], output_tokens=2),
        Trace(0, [0.1, 0.11, 0.22], output_tokens=3),
        Trace(0, [0.1], error="broken"),
    ]
    run = summarize(traces, 3.5, Limits(), 1, None, cut_short=False)
    assert (run.good_share, run.output_tokens_per_second, run.errors) == (0.25, 2, {"broken": 1})
    assert run.first_token_ms.p50 == pytest.approx(1900)


@pytest.mark.parametrize("text", ["{}\n{}\n", "\ufeff{}\r\n\r\n  \r\n{}", "{}\r{}\r"])
def test_a_prompt_file_as_people_save_it(tmp_path, text):
    lines = '{"prompt": "é\u2028", "id": 4}', '{"prompt": [1, 2], "max_tokens": 3}'
    (file := tmp_path / "prompts").write_bytes(text.format(*lines).encode())
    assert read_prompts(file, 9) == [Prompt("é\u2028", 9), Prompt([1, 2], 3)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\n\n", "has no prompts"),
        (b'\n{"text": "a"}', "line 2: .* `prompt`"),
        (b'{"prompt": [-1]}', "line 1: .*>= 0"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b"\xff\xfe{", "not UTF-8"),
    ],
)
def test_a_bad_prompt_file(tmp_path, content, complaint):
    (file := tmp_path / "prompts").write_bytes(content)
    with pytest.raises(BenchError, match=complaint):
        read_prompts(file, 9)


def test_the_limits_of_a_known_machine():
    model = find_model(Options(model=REAL_MODEL)).architecture
    limits = [Costs(model).limit(workload, Machine("", 39e9, 980e9)) for workload in WORKLOADS.values()]
    assert limits == pytest.approx([6.8, 1800, 138, 44], rel=0.1)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_small_shape(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 300}
    folder = write_shape("Llama-3.2-1B", tmp_path, **small, num_attention_heads=2, num_key_value_heads=1)
    benchmark = gpu.Benchmark(folder, Machine("", 1e9, 1e9), "cpu")
    with benchmark.start("pair") as pair:
        results = dict(benchmark.measure(pair))
    assert list(results) == ["start", "one stream", "prefill of 2048", "second token after 2048", "256 streams"]
    assert measure_transformers(folder, "cpu", 16, 64) > 0
