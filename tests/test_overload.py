"""Overload, slow clients, draining and hung engines, on real processes."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest

from splitserve.v1 import GenerationServiceStub
from tests.support import processors
from tests.support.http import fetch, openai_client
from tests.support.servers import (
    Server,
    answer,
    cold_request,
    free_port,
    health,
    is_running,
    refused,
    sources,
    wait_until,
)
from tests.support.ways import with_fields

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def outcome(server, request):
    try:
        return answer(server.generate(request))
    except grpc.RpcError as error:
        return error.code().name


def test_waves_beyond_the_limits_are_refused_and_the_admitted_finish(tiny, unsplit, context):
    expected = answer(unsplit.generate(cold_request(100)))
    limits = {"max_requests": 4, "max_prompt_tokens": 450, "transfer_timeout": 60}
    with Server("generation", tiny, context=context.address, **limits) as server, ThreadPoolExecutor(40) as threads:
        for _ in range(3):
            with context.frozen():  # so that no admitted call can end
                calls = [threads.submit(outcome, server, cold_request(100)) for _ in range(40)]
                wait_until(lambda calls=calls: sum(call.done() for call in calls) == 36, "the refusals")
                assert (server.metric("requests_open"), server.metric("prompt_tokens_open")) == (4, 400)
                assert health(server.address) == "SERVING" and server.model_info() and server.cancel("nobody") == 0
                with refused("RESOURCE_EXHAUSTED", "4 requests open", "--max-requests"):
                    server.generate(cold_request(1))
            outcomes = [call.result() for call in calls]
            assert (outcomes.count(expected), outcomes.count("RESOURCE_EXHAUSTED")) == (4, 36)
            wait_until(lambda: not server.metric("requests_open"), "the calls to be closed")

        with context.frozen():
            alone = threads.submit(server.generate, with_fields(cold_request(900), request_key="long"))
            wait_until(lambda: server.metric("prompt_tokens_open") == 900, "a prompt beyond the limit to be admitted")
            with refused("RESOURCE_EXHAUSTED", "has 1 tokens", 450, "--max-prompt-tokens"):
                server.generate(cold_request(1))
        assert alone.result().usage.completion_tokens == 12
        server.assert_idle()


def test_admitted_requests_wait_for_a_full_context_server_if_they_may_not_prefill(tiny, unsplit):
    with (
        Server("context", tiny, max_requests=1, max_num_tokens=16) as context,
        Server("generation", tiny, context=context.address, local_prefill="never") as generation,
        ThreadPoolExecutor(8) as threads,
    ):
        results = list(threads.map(generation.generate, [cold_request(500) for _ in range(8)]))
        assert generation.metric("transfer_failures_total", reason="full") > 0
    expected = answer(unsplit.generate(cold_request(500))), (0, 500, 0)
    assert [(answer(result), sources(result)) for result in results] == [expected] * 8


def logits_request(**settings):
    request = with_fields(cold_request(20, **{"max_tokens": 1000} | settings), streaming=True)
    request.output_config.return_generation_logits = True
    return request


def test_a_client_that_stops_reading_loses_only_its_own_call(tiny, unsplit):
    settings = {"gather_generation_logits": True, "write_timeout": 2, "max_requests": 2, "max_open_output_mib": 2}
    with Server("generation", tiny, **settings) as server, grpc.insecure_channel(server.address, SMALL_WINDOW) as slow:
        stalled = GenerationServiceStub(slow).Generate(logits_request())
        wait_until(lambda: server.metric("generated_tokens_total"), "the call to begin")
        with refused("RESOURCE_EXHAUSTED", "--max-open-output-mib"):
            server.generate(logits_request())
        assert answer(server.generate(cold_request(20))) == answer(unsplit.generate(cold_request(20)))
        server.assert_idle()
        assert server.metric("requests_total", status="UNAVAILABLE") == 1
        assert 0 < server.metric("output_bytes_open") < 1.1 * 2**20  # gRPC still has its last message
        with refused("UNAVAILABLE", "read nothing for 2 s"):
            list(stalled)
        wait_until(lambda: not server.metric("output_bytes_open"), "its allowance to come back")


def test_a_status_sent_to_a_dead_peer_logs_no_traceback(tiny):
    """The status is queued behind a write that has timed out, and fails when the connection closes."""
    client_code = f"""
import sys, grpc
channel = grpc.insecure_channel(sys.argv[1], {SMALL_WINDOW})
call = channel.unary_stream("/splitserve.v1.GenerationService/Generate")({logits_request().SerializeToString()})
sys.stdin.read()
"""
    with Server("generation", tiny, gather_generation_logits=True, write_timeout=0.2) as server:
        with subprocess.Popen([sys.executable, "-c", client_code, server.address], stdin=subprocess.PIPE) as client:
            wait_until(lambda: server.metric("requests_total", status="UNAVAILABLE"), "the write to time out")
            client.kill()
        wait_until(lambda: not server.metric("output_bytes_open"), "gRPC to end the call")
        assert "ExecuteBatchError" not in server.log


def test_thousands_of_cancels_leave_nothing_behind(unsplit, context, generation):
    chance = random.Random(0)

    async def cancel_some(stub):
        for _ in range(25):
            request = logits_request()
            request.input_token_ids.extend([7] * chance.choice([0, 0, 0, 100]))
            request.max_tokens = 800
            call = stub.Generate(request)
            if chance.random() < 0.2:
                await call.read()  # and then no more, so that a write blocks
            await asyncio.sleep(chance.choice([0, 0.001, 0.004, 0.01, 0.05]))
            call.cancel()

    async def wave():
        async with grpc.aio.insecure_channel(generation.address, SMALL_WINDOW) as channel:
            await asyncio.gather(*(cancel_some(GenerationServiceStub(channel)) for _ in range(20)))

    def front_end_memory_after_waves(count):
        for _ in range(count):
            asyncio.run(wave())
        context.assert_idle()
        generation.assert_idle()
        return sum(psutil.Process(server.process.pid).memory_info().rss for server in (context, generation))

    made = generation.metric("generated_tokens_total")
    before = front_end_memory_after_waves(1)
    assert front_end_memory_after_waves(3) - before < 48 << 20  # a call that leaked would keep up to 1 MB
    assert generation.metric("output_bytes_open") == 0
    assert generation.metric("generated_tokens_total") - made < 2000 * 80
    assert answer(generation.generate(cold_request(50))) == answer(unsplit.generate(cold_request(50)))


def test_outputs_of_three_pools_and_unclaimed_leases_all_finish(tiny, unsplit):
    requests = [cold_request(40 + index, max_tokens=250) for index in range(12)]
    with Server("serve", tiny, kv_cache_max_tokens=1024, lease_seconds=600) as pair, ThreadPoolExecutor(12) as threads:
        calls = [threads.submit(pair.generate, request) for request in requests]
        leases = [pair.context.prefill(cold_request(200)).context_phase_params for _ in range(20)]
        assert [answer(call.result()) for call in calls] == list(map(answer, threads.map(unsplit.generate, requests)))
        assert pair.metric("preemptions_total") > 0 == pair.metric("local_prefill_fallbacks_total")
        for lease in leases:
            pair.context.release(lease)
        pair.assert_idle()
        pair.context.assert_idle()


def test_health_answers_during_huge_prompts_and_pings_do_not_end_a_waiting_call(tiny, unsplit, context):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with (
        Server("generation", tiny, context=context.address, transfer_timeout=60) as server,
        grpc.insecure_channel(server.address, pings) as channel,
        ThreadPoolExecutor(16) as threads,
    ):
        with context.frozen():
            waiting = GenerationServiceStub(channel).Generate(cold_request(50))
            wait_until(lambda: server.metric("requests_open"), "the call to arrive")
            time.sleep(2)
        assert answer(*waiting) == answer(unsplit.generate(cold_request(50)))
        huge = [cold_request(1000), cold_request("the dog " * 4000), cold_request([1] * 2_000_000)]
        calls = [threads.submit(outcome, server, request) for request in huge * 5]
        while not all(call.done() for call in calls):
            assert health(server.address) == health(context.address) == "SERVING"
        assert [call.result() for call in calls].count("INVALID_ARGUMENT") == 10


@pytest.mark.parametrize("side", ["generation", "context", "serve"])
def test_sigterm_lets_open_calls_end(tiny, unsplit, side):
    request, probes = cold_request(200, max_tokens=100), f"127.0.0.1:{(port := free_port())}"
    with Server("serve", tiny, transfer_timeout=60, health_port=port) as pair, ThreadPoolExecutor(1) as threads:
        parent, context, engine, generation, _ = pair.family()
        stopping = pair.context if side == "context" else pair
        os.kill(engine, signal.SIGSTOP)
        try:
            call = threads.submit(pair.generate, request)
            wait_until(lambda: pair.context.metric("requests_open") == 1, "the transfer to begin")
            os.kill(pair.family()[-1], signal.SIGTERM)  # an engine leaves that to its front end
            os.kill({"generation": generation, "context": context, "serve": parent}[side], signal.SIGTERM)
            wait_until(lambda: health(stopping.address) == "UNAVAILABLE", "the port to close")
            assert health(probes) == ("SERVING" if side == "context" else "NOT_SERVING")
            assert health(probes, "liveness") == "SERVING"
            with refused("UNAVAILABLE"):
                (pair.context.prefill if side == "context" else pair.generate)(cold_request(5))
            with pytest.raises(TimeoutError):
                call.result(timeout=2.5)  # longer than calls get without a drain
        finally:
            os.kill(engine, signal.SIGCONT)
        assert (answer(call.result()), sources(call.result())) == (answer(unsplit.generate(request)), (0, 200, 0))
        wait_until(lambda: not is_running(context if side == "context" else generation), "the server to end")
        assert side != "serve" or pair.process.wait(30) == 0


@pytest.mark.parametrize(
    ("drain_seconds", "signals"), [(0.2, [signal.SIGTERM]), (600, [signal.SIGTERM, signal.SIGINT])]
)
def test_a_drain_ends_on_time_or_on_sigint(tiny, context, drain_seconds, signals):
    settings = {"context": context.address, "drain_seconds": drain_seconds, "transfer_timeout": 600}
    with Server("generation", tiny, **settings) as server, ThreadPoolExecutor(3) as threads, context.frozen():
        call = threads.submit(outcome, server, cold_request(5))
        url = f"{server.url}/v1/completions"
        http_calls = [threads.submit(fetch, url, {"prompt": "the dog", "stream": stream}) for stream in (False, True)]
        wait_until(lambda: server.metric("requests_open") == 3, "the calls to arrive")
        for number in signals:
            server.process.send_signal(number)
        assert (server.process.wait(30), call.result()) == (0, "UNAVAILABLE")
        for http_call in http_calls:
            status, text = http_call.result()
            assert (status, json.loads(text)["error"]["code"]) == (503, "UNAVAILABLE")


@pytest.mark.slow
def test_an_http_stream_that_outlasts_the_drain_ends_with_an_error_event(tiny):
    settings = {"model": "", "prompt": "the dog", "max_tokens": 900, "n": 8, "extra_body": {"ignore_eos": True}}
    with Server("generation", tiny, drain_seconds=0) as server, openai_client(server) as client:
        stream = client.completions.create(stream=True, **settings)
        next(stream)
        os.kill(server.family()[-1], signal.SIGSTOP)  # the engine, so that the stream cannot complete
        server.process.terminate()
        with pytest.raises(openai.APIError, match="the server shut down before the call completed"):
            list(stream)
        assert server.process.wait(30) == 0


def test_a_hung_engine_is_left_at_once_and_then_ends_its_server(tiny, unsplit):
    with (
        Server("context", tiny, engine_timeout=24) as context,
        Server("generation", tiny, context=context.address, engine_timeout=3, transfer_timeout=1) as generation,
    ):
        family = context.family()
        os.kill(family[-1], signal.SIGSTOP)
        result = generation.generate(cold_request(50))
        assert (answer(result), sources(result)) == (answer(unsplit.generate(cold_request(50))), (0, 0, 50))
        assert generation.metric("local_prefill_fallbacks_total", reason="timeout") == 1
        assert (health(context.address), health(context.address, "liveness")) == ("NOT_SERVING", "SERVING")
        wait_until(lambda: generation.metric("context_servers", state="down"), "the context server to be left")
        with refused("UNAVAILABLE", "stuck"):
            context.prefill(cold_request(5))
        assert context.process.wait(30) != 0
        assert "not run for 6 s" in context.log and not any(map(is_running, family))
        assert health(generation.address) == "SERVING", "an engine that waits for KV is not hung"


def test_an_engine_that_spins_is_given_up(tiny, tmp_path):
    with Server("generation", tiny, engine_timeout=1, environment=processors.install(tmp_path)) as server:
        with refused("UNAVAILABLE"):
            server.generate(with_fields(cold_request(5), logits_post_processor_name="spin"))
        assert server.process.wait(30) != 0
        assert "error the engine has made no progress for 1 s" in server.log
