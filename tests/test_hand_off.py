"""Leases, and hand-offs that are stale, damaged or from another model."""

import math
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.v1 import ContextPhaseParams, DataTransceiverState
from tests.support.checkpoints import VOCABULARY, byte_level_tokenizer, make_checkpoint
from tests.support.servers import Server, answer, cold_request, in_two_calls, refused, sources
from tests.support.target import TRANSPORTS


@pytest.fixture(scope="module", params=TRANSPORTS)
def _shared_generation(request, _generation_over):
    return _generation_over(request.param)


def changed(params, change):
    copy, state = ContextPhaseParams(), DataTransceiverState.FromString(params.state)
    copy.CopyFrom(params)
    change(copy, state)
    copy.state = state.SerializeToString()
    return copy


def test_an_unclaimed_lease_ends_by_its_timer_and_the_hand_off_still_works(unsplit, context, generation):
    request = cold_request(100)
    hand_off = context.prefill(request).context_phase_params
    with refused("INVALID_ARGUMENT", "max_tokens"):
        generation.generate(cold_request(100, max_tokens=0, cache_salt=request.cache_salt), hand_off=hand_off)
    context.assert_idle()
    assert answer(generation.generate(request, hand_off=hand_off)) == answer(unsplit.generate(request))


def test_leases_through_release_eviction_and_a_restart(tiny, unsplit):
    requests = [cold_request(100) for _ in range(4)]
    expected = answer(unsplit.generate(requests[0]))
    settings = {"kv_cache_max_tokens": 512, "lease_seconds": 3600}
    with (
        Server("context", tiny, **settings) as context,
        Server("generation", tiny, context=context.address, local_prefill="never") as generation,
    ):

        def check(request, hand_off):
            result = generation.generate(request, hand_off=hand_off)
            assert (answer(result), sources(result)) == (expected, (0, 100, 0))

        hand_offs = [context.prefill(request).context_phase_params for request in requests[:3]]
        assert context.metric("kv_tokens_in_use") == 3 * 128
        context.release(hand_offs[0])
        context.release(hand_offs[0])
        check(requests[0], hand_offs[0])

        for _ in range(5):  # traffic that would have evicted a merely cached prompt
            generation.generate(cold_request(200))
        computed = context.metric("prompt_tokens_total", source="computed")
        check(requests[1], hand_offs[1])
        assert context.metric("prompt_tokens_total", source="computed") == computed

        generation.generate(cold_request(500))  # needs the leased pages too
        context.assert_idle()
        check(requests[2], hand_offs[2])

        before_restart = context.prefill(requests[3]).context_phase_params
        context.process.kill()
        with refused("UNAVAILABLE", "--local-prefill is never"):
            generation.generate(cold_request(5))
        with Server("context", tiny, port=context.port, **settings) as restarted:
            check(requests[3], before_restart)
            restarted.assert_idle()
        generation.assert_idle()


def test_fifty_copies_of_one_request_and_one_hand_off(unsplit, context, generation):
    request = cold_request(150)
    request.client_id = 7
    hand_off = context.prefill(request).context_phase_params
    ways = [
        lambda: generation.generate(request, hand_off=hand_off),
        lambda: generation.generate(request),
        lambda: in_two_calls(context, generation, request),
    ]
    with ThreadPoolExecutor(50) as threads:
        results = list(threads.map(lambda index: ways[index % 3](), range(50)))
    assert list(map(answer, results)) == [answer(unsplit.generate(request))] * 50
    assert {(result.client_id, sources(result)[2]) for result in results} == {(7, 0)}
    assert len({result.request_id for result in results}) == 50


@pytest.mark.parametrize(
    "difference", ["weights", *(pytest.param(one, marks=pytest.mark.slow) for one in ("dtype", "tokenizer", "config"))]
)
@pytest.mark.parametrize("_shared_generation", ["grpc"], indirect=True)  # no KV moves
def test_servers_of_different_models_never_mix(tiny, tmp_path, unsplit, generation, difference):
    other = str(shutil.copytree(tiny, tmp_path / "other"))
    if difference == "weights":
        make_checkpoint(other, seed=1, num_hidden_layers=4, head_dim=128)
    elif difference == "config":
        make_checkpoint(other, num_hidden_layers=4, head_dim=128, rms_norm_eps=0.01)
    elif difference == "tokenizer":
        byte_level_tokenizer("some other words entirely").save_pretrained(other)
    request = cold_request("the quick brown fox")
    local_prefill = "never" if difference == "dtype" else "auto"
    with (
        Server("context", other, dtype="float16" if difference == "dtype" else "auto") as stranger,
        Server("generation", tiny, context=stranger.address, local_prefill=local_prefill) as mismatched,
    ):
        with refused("FAILED_PRECONDITION", f"differ in {difference} ("):
            in_two_calls(stranger, generation, request)
        if local_prefill == "never":
            with refused("FAILED_PRECONDITION", f"differ in {difference} ("):
                mismatched.generate(request)
        else:
            result = mismatched.generate(request)
            assert (answer(result), sources(result)[1]) == (answer(unsplit.generate(request)), 0)
            assert mismatched.metric("local_prefill_fallbacks_total", reason="mismatch") == 1
        assert mismatched.metric("context_servers", state="mismatch") == 1
        assert stranger.metric("requests_total", method="Transfer") == 0
        assert f"differ in {difference}" in mismatched.log
        mismatched.assert_idle()


def test_junk_and_every_cut_of_a_state_are_refused(context, generation):
    request = cold_request(20)
    hand_off = context.prefill(request).context_phase_params
    whole = hand_off.state
    for state in b"\xff" * 40, b"junk", b"\x08\x01" * 100_000, *(whole[:size] for size in range(len(whole))):
        hand_off.state = state
        with refused("INVALID_ARGUMENT", "context_phase_params.state"):
            generation.generate(request, hand_off=hand_off)


TAMPERINGS = {
    "format version 2": ("FAILED_PRECONDITION", lambda _, state: setattr(state, "format_version", 2)),
    "first_gen_tokens[0] is -1": ("INVALID_ARGUMENT", lambda params, _: params.first_gen_tokens.__setitem__(0, -1)),
    "first_gen_tokens[0] is 333": (
        "INVALID_ARGUMENT",
        lambda params, _: params.first_gen_tokens.__setitem__(0, VOCABULARY),
    ),
    "first_gen_tokens has 2": ("INVALID_ARGUMENT", lambda params, _: params.first_gen_tokens.append(1)),
    "first_gen_tokens is empty": ("INVALID_ARGUMENT", lambda params, _: params.ClearField("first_gen_tokens")),
    "draft_tokens[0] is 333": ("INVALID_ARGUMENT", lambda params, _: params.draft_tokens.append(VOCABULARY)),
    "ctx_dp_rank is 3": ("INVALID_ARGUMENT", lambda params, _: setattr(params, "ctx_dp_rank", 3)),
    "temperature is nan": (
        "INVALID_ARGUMENT",
        lambda _, state: setattr(state.sampling_config, "temperature", math.nan),
    ),
    "not a whole": ("INVALID_ARGUMENT", lambda _, state: state.first_gen_log_probs.__setitem__(0, math.inf)),
}


@pytest.mark.parametrize("complaint", TAMPERINGS)
def test_a_hand_off_is_checked_like_any_input(context, generation, complaint):
    request, (status, change) = cold_request(20), TAMPERINGS[complaint]
    hand_off = context.prefill(request).context_phase_params
    with refused(status, complaint):
        generation.generate(request, hand_off=changed(hand_off, change))
    context.release(hand_off)


@pytest.mark.parametrize(
    "other",
    [
        {"prompt": 21},
        {"seed": 6},
        {"top_k": 3},
        {"temperature": None},
        {"cache_salt": "x"},
        {"bias": {1: 1}},
        {"bad_words": [[1]]},
        {"regex": "a"},
        {"beam_width": 2},
    ],
)
def test_a_hand_off_of_another_request_is_refused(context, generation, other):
    hand_off = context.prefill(cold_request(20, cache_salt="")).context_phase_params
    with refused("FAILED_PRECONDITION", "another request"):
        generation.generate(cold_request(**{"prompt": 20, "cache_salt": ""} | other), hand_off=hand_off)
    with refused("INVALID_ARGUMENT", "send it to Generate"):
        request = cold_request(20)
        request.context_phase_params.CopyFrom(hand_off)
        context.prefill(request)
    context.release(hand_off)


def test_an_address_in_a_hand_off_is_never_dialled(unsplit, context, generation):
    def redirect(params, state):
        params.disagg_info_endpoint = state.context.address = f"127.0.0.1:{listener.getsockname()[1]}"
        state.context.boot_id = b"another server"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        expected, request = answer(unsplit.generate(cold_request(40))), cold_request(40)
        hand_off = changed(context.prefill(request).context_phase_params, redirect)
        for server, expected_sources in (generation, (0, 40, 0)), (unsplit, (0, 0, 40)):
            result = server.generate(request, hand_off=hand_off)
            assert (answer(result), sources(result)) == (expected, expected_sources)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
