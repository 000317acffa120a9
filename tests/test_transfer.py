"""Transfers that go wrong. A prompt of 300 tokens comes from the mock as an identity, frames and a hand-off."""

import math
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from splitserve.v1 import (
    ConfirmReadRequest,
    DataTransceiverState,
    GenerationServiceStub,
    KvTransferServiceStub,
    Range,
    TransferRequest,
    TransferResponse,
    WantedKv,
)
from tests.support.mock_context import MockContext
from tests.support.servers import Server, answer, cold_request, refused, sources, wait_until
from tests.support.target import TRANSPORTS

SENDERS = []  # the process in whose memory exposed frames lie


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def rig(tiny, _shared_context, transport):
    settings = {
        "kv_cache_max_tokens": 384,
        "transfer_timeout": 2,
        "kv_transport": transport,
    }  # room for one such prompt
    SENDERS[:] = [_shared_context.process.pid]
    with (
        MockContext(_shared_context.address) as mock,
        Server("generation", tiny, context=mock.address, **settings) as server,
    ):
        yield mock, server
        assert server.metric("kv_nixl_bytes_total") == server.metric("kv_transfer_bytes_total") * (transport == "nixl")


@pytest.fixture
def mock(rig):
    return rig[0]


@pytest.fixture
def receiver(rig, context):
    yield rig[1]
    rig[0].tamper = lambda responses: responses
    assert sources(rig[1].generate(cold_request(300))) == (0, 300, 0)
    rig[1].assert_idle()


def editing(index, change):
    def tamper(responses):
        change(responses[index])
        return responses

    return tamper


def frame_of(response):
    return response.exposed.frames[0].frame if response.HasField("exposed") else response.frame


def resized(size):
    def change(response):
        if response.HasField("exposed"):
            response.exposed.frames[0].size = size(response.exposed.frames[0].size)
        else:
            response.frame.data = bytes(size(len(response.frame.data)))

    return change


def with_value(value):
    def change(response):
        if response.HasField("exposed"):
            with open(f"/proc/{SENDERS[0]}/mem", "r+b", buffering=0) as memory:
                memory.seek(response.exposed.frames[0].address)
                memory.write(struct.pack("f", value))
        else:
            response.frame.data = response.frame.data[:-4] + struct.pack("f", value)

    return change


FAULTS = {
    "no identity": lambda responses: responses[1:],
    "false layout": editing(0, lambda response: setattr(response.identity.cache_layout[0], "head_size", 64)),
    "false layers": editing(1, lambda response: setattr(frame_of(response).layers, "stop", 2**31)),
    "false heads": editing(2, lambda response: setattr(frame_of(response).heads, "start", 1)),
    "false group": editing(1, lambda response: setattr(frame_of(response), "cache_group", 1)),
    "too many tokens": editing(2, lambda response: setattr(frame_of(response).tokens, "stop", 2**32 - 1)),
    "short data": editing(2, resized(lambda size: size - 4)),
    "huge data": editing(2, resized(lambda _: 20 << 20)),
    "NaN": editing(2, with_value(math.nan)),
    "infinity": editing(1, with_value(-math.inf)),
    "a frame twice": lambda responses: responses[:2] + responses[1:],
    "a frame missing": lambda responses: responses[:2] + responses[3:],
    "too few frames": lambda responses: responses[:-2] + responses[-1:],
    "cut short": lambda responses: responses[:3],
    "no hand-off": lambda responses: responses[:-1],
    "false token": editing(-1, lambda response: response.context_phase_params.first_gen_tokens.__setitem__(0, 10**6)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_transfer_is_dropped_and_the_rest_is_computed(unsplit, mock, receiver, fault):
    mock.tamper, request = FAULTS[fault], cold_request(300)
    failures, fallbacks = receiver.metric("transfer_failures_total"), receiver.metric("local_prefill_fallbacks_total")
    expected = answer(unsplit.generate(request))
    result = receiver.generate(request)
    assert (answer(result), sum(sources(result))) == (expected, 300)
    assert receiver.metric("transfer_failures_total") == failures + 1
    assert receiver.metric("local_prefill_fallbacks_total") == fallbacks + 1
    mock.tamper = lambda responses: responses
    assert answer(receiver.generate(request)) == expected  # nothing bad was cached


def stalling(after, reached, go_on):
    def tamper(responses):
        yield from responses[:after]
        reached.set()
        go_on.wait(30)
        yield from responses[after:]

    return tamper


def test_a_stalled_transfer_is_given_up(unsplit, mock, receiver):
    go_on = threading.Event()
    mock.tamper = stalling(2, threading.Event(), go_on)
    result = receiver.generate(cold_request(300))
    go_on.set()
    assert answer(result) == answer(unsplit.generate(cold_request(300)))
    assert sources(result)[1] > 0 < sources(result)[2]
    assert receiver.metric("transfer_failures_total", reason="timeout") == 1


def test_late_frames_of_a_cancelled_request_never_reach_the_next_owner_of_its_pages(unsplit, mock, receiver):
    reached, go_on = threading.Event(), threading.Event()
    mock.tamper = stalling(2, reached, go_on)
    with grpc.insecure_channel(receiver.address) as channel:
        slow = GenerationServiceStub(channel).Generate(cold_request(300))
        assert reached.wait(30)
        mock.tamper = lambda responses: responses
        slow.cancel()
        stream = receiver.stream(cold_request(299, max_tokens=80))
        first = next(stream)
        go_on.set()
        assert answer(first, *stream) == answer(unsplit.generate(cold_request(299, max_tokens=80)))


def to_nowhere(mock, responses):
    responses[1].exposed.frames[0].address = 64


def given_up_and_overwritten(mock, responses):
    mock.confirm(ConfirmReadRequest(tickets=[responses[1].exposed.frames[0].ticket]))
    with_value(7.0)(responses[1])


@pytest.mark.skipif("nixl" not in TRANSPORTS, reason="NIXL is not installed")
@pytest.mark.parametrize("fault", [to_nowhere, given_up_and_overwritten])
def test_grpc_takes_over_where_nixl_fails(tiny, unsplit, context, fault):
    def tamper(responses):
        if responses[1].HasField("exposed"):
            fault(mock, responses)
        return responses

    SENDERS[:] = [context.process.pid]
    with (
        MockContext(context.address) as mock,
        Server("generation", tiny, context=mock.address, kv_transport="nixl", local_prefill="never") as server,
    ):
        mock.tamper = tamper
        results = [server.generate(cold_request(300)) for _ in range(2)]
        assert (server.metric("transfer_failures_total", reason="nixl"), server.metric("kv_nixl_bytes_total")) == (1, 0)
    assert list(map(answer, results)) == [answer(unsplit.generate(cold_request(300)))] * 2


def test_a_context_server_that_drains_finishes_its_transfer(tiny, transport):
    with (
        Server(
            "context", tiny, max_num_tokens=1, threads=1, kv_transport=transport, token="t", client={"token": "t"}
        ) as context,
        Server(
            "generation", tiny, context=context.address, kv_transport=transport, token="t", client={"token": "t"}
        ) as generation,
        ThreadPoolExecutor(1) as threads,
    ):
        call = threads.submit(generation.generate, cold_request(1000))
        wait_until(lambda: generation.metric("kv_transfer_bytes_total"), "the first frame")
        context.process.terminate()
        assert (sources(call.result()), context.process.wait(30)) == ((0, 1000, 0), 0)
        assert not generation.metric("transfer_failures_total")


def test_kv_of_other_numerics_is_used_but_cached_apart(mock, receiver):
    request = cold_request(300)
    receiver.generate(request)
    mock.tamper = editing(0, lambda response: setattr(response.identity, "numerics_id", "another GPU"))
    mock.numerics_id = "another GPU"
    receiver.generate(cold_request(1))  # by now it has learnt of the change
    assert sources(receiver.generate(request)) == (0, 300, 0)
    assert sources(receiver.generate(request)) == (299, 1, 0)
    assert mock.requests[-1].wanted[0].tokens.start == 299
    mock.numerics_id = None


def test_the_next_context_server_continues_where_the_stream_broke(tiny, unsplit, mock, receiver, context, transport):
    with MockContext(context.address) as other:
        tampers = iter([FAULTS["cut short"], lambda responses: responses])
        mock.tamper = other.tamper = lambda responses: next(tampers)(responses)
        with Server(
            "generation", tiny, context=[mock.address, other.address], local_prefill="never", kv_transport=transport
        ) as generation:
            result = generation.generate(cold_request(300))
            assert generation.metric("transfer_failures_total") == len(other.requests) == 1
            assert generation.metric("kv_transfer_bytes_total") == 300 * 8192
    assert (answer(result), sources(result)) == (answer(unsplit.generate(cold_request(300))), (0, 300, 0))


def transfer_request(context, length, *ranges, **fields):
    wanted = [WantedKv(tokens=Range(start=start, stop=stop)) for start, stop in ranges or [(0, length)]]
    hand_off = context.prefill(cold_request(1)).context_phase_params
    context.release(hand_off)
    fingerprint = DataTransceiverState.FromString(hand_off.state).context.fingerprint
    return TransferRequest(request=cold_request(length), fingerprint=fingerprint, wanted=wanted, **fields)


def test_a_sender_checks_what_it_is_asked(context):
    with grpc.insecure_channel(context.address) as channel:
        transfer = KvTransferServiceStub(channel).Transfer
        with refused("INVALID_ARGUMENT", "wanted[0].tokens.stop is 11", 10):
            list(transfer(transfer_request(context, 10, (0, 11))))
        with refused("INVALID_ARGUMENT", "wanted[1].tokens overlap"):
            list(transfer(transfer_request(context, 10, (0, 5), (4, 10))))
        responses = transfer(transfer_request(context, 100, (30, 100), want_first_token=True))
        parts = [
            (response.WhichOneof("part"), response.frame.tokens.start, response.frame.tokens.stop)
            for response in responses
        ]
    assert parts == [
        ("identity", 0, 0),
        ("frame", 30, 48),
        ("frame", 48, 96),
        ("frame", 96, 100),
        ("context_phase_params", 0, 0),
    ]


def test_a_receiver_that_stops_reading_loses_its_pages_while_others_get_heartbeats(tiny, transport):
    small_window = [("grpc.http2.bdp_probe", 0)]
    with (
        Server(
            "context", tiny, kv_cache_max_tokens=1024, max_num_tokens=8, transfer_timeout=1, kv_transport=transport
        ) as context,
        grpc.insecure_channel(context.address, small_window) as channel,
    ):
        transfer = KvTransferServiceStub(channel).Transfer
        waiting_request = transfer_request(context, 900, heartbeat_ms=50)
        stuck = transfer(transfer_request(context, 1000, accepts_nixl=True))
        wait_until(lambda: context.metric("kv_tokens_in_use") == 1024, "the first transfer to start")
        responses = list(transfer(waiting_request))
        assert TransferResponse() in responses
        assert responses[-1].frame.tokens.stop == 900
        context.assert_idle()
        with pytest.raises(grpc.RpcError):
            list(stuck)
