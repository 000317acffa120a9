"""Scheduling policies, priorities and the runtime options, on real servers."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from splitserve.v1 import TransferResponse
from tests.support import processors
from tests.support.mock_context import MockContext
from tests.support.servers import Server, answer, cold_request, prompt_of, refused, sources, wait_until
from tests.support.target import DEVICE
from tests.support.ways import content, with_fields

ON_A_GPU = {"gpu_weights_fraction": 0.5, "cuda_graph_count": 2, "device_id": 0} if DEVICE == "cuda" else {}
MIX = [
    *(
        {"prompt": prompt_of(90) + prompt_of(10 * index, index), "max_tokens": 150, "cache_salt": "mix"}
        for index in range(8)
    ),
    {"prompt": 200, "max_tokens": 40, "num_return_sequences": 3},
    {"prompt": 70, "max_tokens": 30, "beam_width": 3, "temperature": None},
    {"prompt": 150, "prompt_log_probs": 1, "priority": 1},
]


@pytest.fixture(scope="module")
def expected(unsplit):
    return [served(unsplit, settings) for settings in MIX]


def served(server, settings):
    request = cold_request(**settings)
    return content(sorted(server.generate_all(request), key=lambda result: result.is_final), request)


@pytest.mark.parametrize(
    "options",
    [
        {"scheduler": "max-utilization", "chunking": "equal-progress", "kv_host_cache_mib": 3, "max_num_tokens": 50},
        {"scheduler": "guaranteed-no-evict", "chunking": "off", "max_num_tokens": 200, "transfer_buffer_mib": 1},
        {"scheduler": "static-batch", "kv_cache_reuse": False, **ON_A_GPU},
    ],
    ids=lambda options: options["scheduler"],
)
def test_every_policy_gives_the_same_output_from_a_small_pool(tiny, expected, options):
    with Server("serve", tiny, kv_cache_max_tokens=640, **options) as pair, ThreadPoolExecutor(len(MIX)) as threads:
        assert list(threads.map(lambda settings: served(pair, settings), MIX)) == expected
        assert bool(pair.metric("preemptions_total")) == (options["scheduler"] == "max-utilization")
        assert pair.metric("local_prefill_fallbacks_total") == 0
        if options["scheduler"] == "guaranteed-no-evict":
            with refused("INVALID_ARGUMENT", "201 tokens", "--chunking off"):
                pair.generate(cold_request(201))
            first, *_ = pair.generate_all(cold_request(64, num_return_sequences=4, max_tokens=500))
            assert first.usage.completion_tokens == 128 and "into the KV pool" in first.warnings[0]
        pair.assert_idle()
        pair.context.assert_idle()


def test_priority_is_a_head_start_in_the_queue(tiny, tmp_path):
    settings = {"max_batch_size": 1, "priority_seconds": 1000, "environment": processors.install(tmp_path)}
    with Server("generation", tiny, **settings) as server, ThreadPoolExecutor(4) as threads:
        blocker = server.stream(with_fields(cold_request(5, max_tokens=1000), logits_post_processor_name="dawdle"))
        next(blocker)
        calls = {}
        for priority in 0.1, None, 0.9, 0.5000001:  # the last is worth 0.1 ms, so it does not overtake the unset one
            calls[priority] = threads.submit(server.generate, cold_request(5, priority=priority))
            wait_until(lambda: server.metric("sequences_waiting") == len(calls), "the call to queue")
        blocker.close()
        assert sorted(calls, key=lambda one: calls[one].result().perf_metrics.first_iter) == [0.9, None, 0.5000001, 0.1]
        for bad in -0.1, 2, float("nan"):
            with refused("INVALID_ARGUMENT", "priority is", "at most 1"):
                server.generate(cold_request(5, priority=bad))


def test_a_short_request_overtakes_one_that_needs_every_slot(unsplit, generation):
    slot_count = generation.model_info().max_num_return_sequences
    with ThreadPoolExecutor(1) as threads:
        stream = generation.stream(with_fields(cold_request(5, max_tokens=1000), logits_post_processor_name="dawdle"))
        next(stream)
        large = threads.submit(generation.generate_all, cold_request(5, num_return_sequences=slot_count, max_tokens=1))
        wait_until(lambda: generation.metric("sequences_waiting") == 1, "the large request to queue")
        short = generation.generate(cold_request(5, max_tokens=4))
        assert not large.done()
        stream.close()
        assert len(large.result()) == slot_count
    assert answer(short) == answer(unsplit.generate(cold_request(5, max_tokens=4)))


def test_a_slot_that_gets_no_kv_is_reclaimed_once_another_request_waits(tiny, unsplit, context):
    def only_heartbeats(responses):
        yield responses[0]
        for _ in range(600):
            time.sleep(0.05)
            yield TransferResponse()

    with (
        MockContext(context.address) as mock,
        Server("generation", tiny, context=mock.address, max_batch_size=1, max_idle_seconds=0.2) as server,
        ThreadPoolExecutor(1) as threads,
    ):
        tampers = iter([only_heartbeats, lambda responses: responses])
        mock.tamper = lambda responses: next(tampers)(responses)
        idle = threads.submit(server.generate, cold_request(50))
        wait_until(lambda: mock.requests, "the transfer to begin")
        with pytest.raises(TimeoutError):
            idle.result(timeout=0.6)
        assert sources(server.generate(cold_request(50))) == (0, 50, 0)
        assert (answer(idle.result()), sources(idle.result())) == (
            answer(unsplit.generate(cold_request(50))),
            (0, 0, 50),
        )
        assert server.metric("local_prefill_fallbacks_total", reason="idle") == 1


def test_dumps_hold_the_latest_steps_tensors(tiny, oracle, tmp_path):
    names = ["token_ids", "positions", "logits"]
    with Server(
        "generation", tiny, debug_folder=tmp_path / "dumps", debug_tensor=names, debug_steps=3, overlap=False
    ) as server:
        tokens = prompt_of(20) + answer(server.generate(cold_request(20, max_tokens=6)))["ids"]
        server.assert_idle()
    files = sorted((tmp_path / "dumps").iterdir())
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3
    for position, dump in enumerate(map(load_file, files), 22):
        assert dump.keys() == set(names)
        assert (dump["token_ids"].tolist(), dump["positions"].tolist()) == ([tokens[position]], [position])
        torch.testing.assert_close(
            dump["logits"][0], oracle(torch.tensor([tokens])).logits[0, position], atol=3e-4, rtol=0
        )
