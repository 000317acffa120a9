"""The Python clients, when streams break and servers die."""

import asyncio
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from splitserve import AsyncClient, Client, from_tensor
from splitserve.v1 import FinishReason
from tests.support import processors
from tests.support.balancer import Balancer
from tests.support.flaky_front import FlakyFront
from tests.support.servers import Server, answer, cold_request, free_port, refused, wait_until
from tests.support.ways import content, with_fields


@pytest.fixture
def front(generation):
    with FlakyFront(generation.address) as front:
        yield front


def asking_for_all(request):
    config = request.output_config
    config.top_log_probs, config.prompt_log_probs = 2, 1
    config.return_context_logits = config.return_generation_logits = True
    config.additional_model_outputs.add(name="hidden_states", gather_context=True)
    return request


REQUESTS = {
    "sampled": lambda: cold_request(20, seed=None, max_tokens=30),
    "every output": lambda: asking_for_all(cold_request(20, seed=None)),
    "penalties": lambda: cold_request(20, repetition_penalty=1.5, frequency_penalty=1, min_tokens=5, end_id=None),
    "held-back text": lambda: cold_request(20, regex="(abc)+abd(é日本)+", stop=["abcabd", "é日本é日"], max_tokens=40),
    "several": lambda: asking_for_all(cold_request(20, seed=None, num_return_sequences=3, max_tokens=6)),
    "last seed": lambda: cold_request(20, seed=2**64 - 1, num_return_sequences=2, max_tokens=4),
    "repeated": lambda: with_fields(cold_request(20, top_log_probs=1), return_all_generated_tokens=True, pad_id=0),
    "beams": lambda: cold_request(20, beam_width=3, temperature=None, seed=None),
    "resumed already": lambda: with_fields(cold_request(20), resume_token_ids=[5, 6, 7]),
}


async def stream_async(target, request, hand_off):
    async with AsyncClient(target) as client:
        return [result async for result in client.stream(request, hand_off=hand_off)]


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_stream_is_the_same_wherever_it_breaks(unsplit, context, front, kind):
    for turn, cuts in enumerate([[0, 1], [2, 0, 3], [5], [1] * 60, [4, 4, 4]]):
        request = with_fields(REQUESTS[kind](), logits_post_processor_name="dawdle")
        front.cuts = iter(cuts[:3] if kind == "beams" else cuts)
        hand_off = context.prefill(request).context_phase_params if turn in (1, 2) else None
        if turn % 2:
            results = asyncio.run(stream_async(front.address, request, hand_off))
        else:
            with Client(front.address) as client:
                results = list(client.stream(request, hand_off=hand_off))
        request.sampling_config.seed = next(one.seed for one in results if one.sequence_index == 0)
        request.ClearField("logits_post_processor_name")
        assert content(results, request) == content(list(unsplit.stream(request)), request)
        if kind == "beams":
            assert all(one.decoding_iter < after.decoding_iter for one, after in itertools.pairwise(results[:-1]))
        if kind == "repeated":
            assert from_tensor(results[-1].padded_token_ids).tolist() == [list(results[-1].beams[0].output_token_ids)]
    assert len(front.requests) >= 8


def test_unstreamed_sequences_share_one_seed_across_attempts(unsplit, front):
    request, front.cuts = cold_request(20, seed=None, num_return_sequences=3), iter([1, 2])
    with Client(front.address) as client:
        results = client.generate_all(request)
    request.sampling_config.seed = results[0].seed
    assert list(map(answer, results)) == list(map(answer, unsplit.generate_all(request)))


def test_a_post_processor_sees_a_resumed_sequences_own_index(front):
    request = cold_request(20, max_tokens=4, num_return_sequences=3)
    front.cuts = iter([1])
    with Client(front.address) as client:
        results = list(client.stream(with_fields(request, logits_post_processor_name="count_up")))
    outputs = [answer(*(result for result in results if result.sequence_index == index))["ids"] for index in range(3)]
    assert outputs == [[1, 2, 3, 4], [4, 5, 6, 7], [7, 8, 9, 10]]


def test_no_other_model_continues_an_output(tiny, unsplit, front):
    request, front.cuts = with_fields(cold_request(5), logits_post_processor_name="dawdle"), iter([1])
    with (
        Server("generation", tiny, dtype="float16") as other,
        Balancer(front.address, other.address, other.address, front.address) as balancer,
        Client(balancer.address) as client,
    ):
        stream = client.stream(request)
        first = next(stream)
        assert answer(first, *stream) == answer(unsplit.generate(request))
        assert other.metric("requests_total", status="FAILED_PRECONDITION") == 2
        wait_until(lambda: balancer.connections == 1, "the attempts' own connections to close")


def test_an_output_resumes_beyond_the_limit_of_the_context_server(tiny, unsplit):
    request = cold_request(120, max_tokens=40)
    expected = answer(unsplit.generate(request))["ids"]
    with (
        Server("context", tiny, max_seq_len=128) as context,
        Server("generation", tiny, context=context.address, local_prefill="never") as server,
    ):
        assert answer(server.generate(with_fields(request, resume_token_ids=expected[:13])))["ids"] == expected[13:]


def test_refusals_are_not_retried_and_attempts_end(front):
    with Client([f"127.0.0.1:{free_port()}", front.address], retry_seconds=0.2) as client:
        with refused("INVALID_ARGUMENT", "top_p"):
            client.generate(cold_request(5, top_p=2))
        assert len(front.requests) == 1
        front.cuts = itertools.repeat(0)
        with refused("UNAVAILABLE"):
            client.generate(cold_request(5))
    with Client(front.address, retry_seconds=3600) as client, pytest.raises(Exception, match=r"UNAVAILABLE|DEADLINE"):
        client.generate(cold_request(5), timeout=0.5)


def test_time_limits_and_cancels_carry_over(front):
    with Client(front.address) as client:
        front.cuts = iter([1])
        stream = client.stream(with_fields(cold_request(5, max_tokens=900), allotted_time_ms=1000))
        next(stream)
        time.sleep(1)
        assert list(stream)[-1].beams[0].finish_reason == FinishReason.FINISH_REASON_TIMED_OUT
        assert front.requests[-1].allotted_time_ms == 1

        front.cuts = iter([1])
        stream = client.stream(with_fields(cold_request(5, max_tokens=900), request_key="mine"))
        next(stream)
        with refused("UNIMPLEMENTED"):  # as if the Cancel were lost with the server
            client.cancel("mine")
        with refused("UNAVAILABLE"):
            list(stream)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT])
def test_streams_outlive_their_generation_server(tiny, tmp_path, unsplit, context, generation, blow):
    request = cold_request(100, max_tokens=300)
    expected = answer(unsplit.generate(request))
    with (
        Server("generation", tiny, context=context.address, environment=processors.install(tmp_path)) as victim,
        Client([victim.address, generation.address], silence_seconds=2) as client,
    ):
        slow = with_fields(cold_request(100, max_tokens=300), logits_post_processor_name="dawdle")
        streams = [client.stream(slow) for _ in range(2)]
        firsts = list(map(next, streams))
        os.kill(victim.family()[1], signal.SIGSTOP)  # the engine, or the streams might end first
        assert victim.metric("requests_open")
        victim.process.send_signal(blow)
        try:
            assert [answer(first, *stream) for first, stream in zip(firsts, streams, strict=True)] == [expected] * 2
            assert [answer(client.generate(request)) for _ in range(2)] == [expected] * 2
        finally:
            victim.kill()


def test_a_full_server_passes_the_call_on_and_cancel_finds_it(tiny, context, unsplit):
    with (
        Server("generation", tiny, context=context.address, max_requests=1, transfer_timeout=60) as small,
        Client([small.address, unsplit.address]) as both,
        Client(small.address) as one,
        ThreadPoolExecutor(1) as threads,
        context.frozen(),
    ):
        call = threads.submit(one.generate, with_fields(cold_request(5), request_key="first"))
        wait_until(lambda: small.metric("requests_open"), "the call to arrive")
        assert len({str(answer(both.generate(cold_request(5)))) for _ in range(2)}) == 1
        with refused("RESOURCE_EXHAUSTED"):
            one.generate(cold_request(5))
        wait_until(lambda: small.metric("requests_total", status="RESOURCE_EXHAUSTED") == 2, "both to be counted")
        assert both.cancel("first") == 1
        assert call.result().beams[0].finish_reason == FinishReason.FINISH_REASON_CANCELLED


def test_an_aged_connection_is_replaced_and_its_calls_go_on(tiny, context, unsplit):
    with (
        Server("generation", tiny, context=context.address, max_connection_age=0.3, transfer_timeout=60) as server,
        ThreadPoolExecutor(1) as threads,
    ):

        def connections():
            known = psutil.Process(server.process.pid).net_connections()
            return {one.raddr for one in known if one.laddr.port == server.port and one.raddr}

        with context.frozen():
            call = threads.submit(server.generate, cold_request(5))
            wait_until(lambda: server.model_info() and len(connections()) > 1, "a second connection")
        assert answer(call.result()) == answer(unsplit.generate(cold_request(5)))
