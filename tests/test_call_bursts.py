"""Calls that arrive while many streams are active must reach admission control."""

import asyncio
from collections import Counter

import aiohttp
import grpc
import pytest

from common.serving.engine_client import Inbox, Interrupted
from common.serving.wakeup_queue import WakeupQueue
from splitserve.v1 import ContextServiceStub, GenerationServiceStub
from tests.support.servers import Server, cold_request

CALL_COUNT = 4000
MAX_REQUESTS = 128
OUTPUT_TOKEN_COUNT = 100


def test_one_stream_resumes_per_event_loop_iteration():
    async def record_resumptions():
        wakeups, resumed_indices, counts = WakeupQueue(), [], []
        inboxes = [Inbox(wakeups=wakeups) for _ in range(20)]

        async def consume_updates(index):
            await inboxes[index].take()
            resumed_indices.append(index)

        for inbox in inboxes[:10]:  # streams that lag have updates before they wait
            inbox.put(Interrupted(0))
        tasks = [asyncio.create_task(consume_updates(index)) for index in range(20)]
        await asyncio.sleep(0)
        for inbox in inboxes[10:]:
            inbox.put(Interrupted(0))
        tasks[15].cancel()
        for _ in range(25):
            previous_count = len(resumed_indices)
            await asyncio.sleep(0)
            counts.append(len(resumed_indices) - previous_count)
        return resumed_indices, max(counts)

    assert asyncio.run(record_resumptions()) == ([index for index in range(20) if index != 15], 1)


def test_arriving_calls_pause_the_streams_but_cannot_starve_them():
    async def count_resumed_per_millisecond():
        loop, resumed_counts = asyncio.get_running_loop(), []
        wakeups, waiters = WakeupQueue(), [loop.create_future() for _ in range(10)]
        for waiter in waiters:
            wakeups.add(waiter)
        for millisecond in range(70):
            loop.time = lambda millisecond=millisecond: millisecond / 1000
            wakeups.record_arrival()
            await asyncio.sleep(0)
            resumed_counts.append(sum(waiter.done() for waiter in waiters))
        return resumed_counts

    resumed_counts = asyncio.run(count_resumed_per_millisecond())
    assert (resumed_counts[45], resumed_counts[-1]) == (1, 10)


async def send_grpc_burst(server, stub_class, send_call):
    async def get_status(stub):
        try:
            await send_call(stub)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    async with grpc.aio.insecure_channel(server.address) as channel:
        stub = stub_class(channel)
        return Counter(await asyncio.gather(*(get_status(stub) for _ in range(CALL_COUNT))))


def assert_all_served_or_refused(server, status_counts):
    assert status_counts.keys() == {"OK", "RESOURCE_EXHAUSTED"}
    # Starved admission accepts calls about as fast as they complete, and so refuses few.
    assert status_counts["RESOURCE_EXHAUSTED"] > CALL_COUNT / 2
    server.assert_idle()
    assert {status: server.metric("requests_total", status=status) for status in status_counts} == status_counts
    assert server.metric("requests_total") == CALL_COUNT


@pytest.mark.slow
def test_a_burst_of_grpc_streams_is_served_or_refused(tiny):
    request = cold_request(8, max_tokens=OUTPUT_TOKEN_COUNT)
    request.streaming = True

    async def read_stream(stub):
        results = [result async for result in stub.Generate(request)]
        assert results[-1].usage.completion_tokens == OUTPUT_TOKEN_COUNT

    with Server("generation", tiny, log_level="warning", max_requests=MAX_REQUESTS) as server:
        assert_all_served_or_refused(server, asyncio.run(send_grpc_burst(server, GenerationServiceStub, read_stream)))


@pytest.mark.slow
def test_a_burst_of_prefills_is_served_or_refused(tiny):
    request = cold_request(800)
    with Server("context", tiny, log_level="warning", max_requests=32, kv_cache_reuse=False, lease_seconds=1) as server:
        burst = send_grpc_burst(server, ContextServiceStub, lambda stub: stub.Prefill(request))
        assert_all_served_or_refused(server, asyncio.run(burst))


@pytest.mark.slow
def test_a_burst_of_http_streams_is_served_or_refused(tiny):
    body = {"prompt": "the dog", "max_tokens": OUTPUT_TOKEN_COUNT, "ignore_eos": True, "stream": True}

    async def get_status(session):
        async with session.post("/v1/completions", json=body) as response:
            assert (await response.read()).endswith(b"[DONE]\n\n") == (response.status == 200)
            return {200: "OK", 429: "RESOURCE_EXHAUSTED"}[response.status]

    async def send_burst(server):
        # The connection limit stays below the usual limit of 1,024 file descriptors.
        connector = aiohttp.TCPConnector(limit=3 * MAX_REQUESTS, force_close=True)
        async with aiohttp.ClientSession(server.url, connector=connector) as session:
            return Counter(await asyncio.gather(*(get_status(session) for _ in range(CALL_COUNT))))

    with Server("generation", tiny, log_level="warning", max_requests=MAX_REQUESTS) as server:
        assert_all_served_or_refused(server, asyncio.run(send_burst(server)))
