"""Reuse, retention, the host tier and attention windows, on real servers."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from splitserve.v1 import KvCacheRetentionConfig
from tests.support import processors
from tests.support.mock_context import MockContext
from tests.support.servers import (
    Server,
    answer,
    cold_request,
    failed_start,
    in_two_calls,
    prompt_of,
    refused,
    sources,
    together,
    wait_until,
)
from tests.support.ways import serve_every_way, with_fields

TOKEN_BYTES = 8192  # of the tiny model's four layers


def retained(request, priority, **fields):
    entry = {"priority": priority, **fields}
    return with_fields(request, kv_cache_retention_config={"token_range_retention_configs": [entry]})


def test_retention_decides_what_is_dropped_offloaded_or_kept(tiny, unsplit):
    """The pool has eight pages and the host four; a prompt with its first token takes two."""
    with Server("generation", tiny, kv_cache_max_tokens=512, kv_host_cache_mib=2) as server:

        def reused(request):
            before, result = server.metric("kv_onboarded_tokens_total"), server.generate(request)
            assert answer(result) == answer(unsplit.generate(request))
            return sources(result)[0], server.metric("kv_onboarded_tokens_total") - before

        def flood(prompts):
            for _ in range(prompts):
                server.generate(cold_request(127, max_tokens=1))

        usual, low, high, brief = (cold_request(127, max_tokens=1) for _ in range(4))
        for request in retained(high, 90), retained(brief, 90, duration_ms=1), usual, retained(low, 10):
            server.generate(request)
        flood(3)
        assert server.metric("kv_offloaded_tokens_total") == 4 * 64
        assert [reused(request) for request in (high, usual, low)] == [(126, 0), (126, 64), (0, 0)]
        flood(12)
        assert [reused(request) for request in (high, brief, usual)] == [(126, 0), (0, 0), (0, 0)]
        server.assert_idle()


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"decode_retention_priority": 101}, "decode_retention_priority is 101"),
        ({"token_range_retention_configs": [{"priority": -1}]}, "[0].priority is -1"),
        ({"token_range_retention_configs": [{"token_start": -1}]}, "[0].token_start is -1"),
        ({"token_range_retention_configs": [{"token_start": 4, "token_end": 4}]}, "[0].token_end is 4"),
        ({"token_range_retention_configs": [{"token_start": 9}, {"token_start": 2}]}, "[0].token_start is 9"),
        ({"token_range_retention_configs": [{}] * 257}, "257 ranges"),
    ],
)
def test_bad_retention_is_refused(unsplit, config, complaint):
    with refused("INVALID_ARGUMENT", "kv_cache_retention_config", complaint):
        unsplit.generate(with_fields(cold_request(5), kv_cache_retention_config=KvCacheRetentionConfig(**config)))


def test_priority_and_retention_reach_the_context_server_and_reuse_can_be_turned_off(tiny, unsplit):
    with (
        Server("context", tiny, kv_cache_reuse=False) as context,
        MockContext(context.address) as mock,
        Server("generation", tiny, context=mock.address, kv_cache_partial_reuse=False) as generation,
    ):
        request = retained(cold_request(100, priority=0.75), 80)
        results = [
            generation.generate(request),
            generation.generate(request),
            in_two_calls(context, generation, request),
        ]
        assert list(map(sources, results)) == [(0, 100, 0), (64, 36, 0), (64, 36, 0)]
        assert list(map(answer, results)) == [answer(unsplit.generate(request))] * 3
        counts = [context.metric("prompt_tokens_total", source=source) for source in ("computed", "reused")]
        assert counts == [300, 100], "only a lease's own transfer finds its KV"
        for asked in (transfer.request for transfer in mock.requests):
            assert (asked.priority, asked.kv_cache_retention_config) == (0.75, request.kv_cache_retention_config)
        context.assert_idle()


def test_a_short_turn_after_a_long_answer_is_run_where_the_answer_is(unsplit, context, generation):
    first = cold_request(100, max_tokens=200)
    history = [*first.input_token_ids, *answer(generation.generate(first))["ids"]]
    for added, is_local in (20, True), (700, False):
        turn = cold_request(history + prompt_of(added), cache_salt=first.cache_salt, max_tokens=3)
        result = generation.generate(turn)
        assert answer(result) == answer(unsplit.generate(turn))
        reused, transferred, computed = sources(result)
        assert reused >= 299 and (bool(transferred), bool(computed)) == (not is_local, is_local)


WINDOWS = {"attention_window": [48, 1024, 48, 100], "sink_tokens": 4}


@pytest.fixture(scope="module")
def windowed(tiny):
    """The three differ in page and chunk size."""
    with (
        together(
            lambda: Server("generation", tiny, **WINDOWS),
            lambda: Server("context", tiny, tokens_per_page=128, max_num_tokens=40, **WINDOWS),
        ) as (unsplit, context),
        MockContext(context.address) as mock,
    ):
        with Server("generation", tiny, tokens_per_page=32, context=mock.address, **WINDOWS) as generation:
            yield unsplit, context, generation, mock
            generation.assert_idle()
        context.assert_idle()


def masked_oracle(oracle, tokens):
    """transformers, with each layer's mask swapped for that of its window and the sinks."""
    position = torch.arange(len(tokens))
    distance = position[:, None] - position

    def swap_mask(window, _, arguments, settings):
        visible = (distance >= 0) & ((distance < window) | (position < WINDOWS["sink_tokens"]))
        return arguments, settings | {"attention_mask": visible[None, None]}

    hooks = [
        layer.self_attn.register_forward_pre_hook(functools.partial(swap_mask, window), with_kwargs=True)
        for layer, window in zip(oracle.model.layers, WINDOWS["attention_window"], strict=True)
    ]
    try:
        return oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    finally:
        for hook in hooks:
            hook.remove()


def test_windows_and_sinks_match_transformers_and_only_they_are_sent(windowed, oracle):
    result = windowed[2].generate(cold_request(700, temperature=0, max_tokens=150))
    got = answer(result)
    expected = masked_oracle(oracle, prompt_of(700) + got["ids"][:-1])[699:]
    assert got["ids"] == expected.argmax(-1).tolist()
    assert got["log_probs"] == pytest.approx(expected.max(-1).values.tolist(), abs=3e-4)
    assert sources(result) == (0, 700, 0)
    assert result.perf_metrics.kv_cache_size == (2 * (32 + 60) + 700 + (32 + 124)) * TOKEN_BYTES // 4


@pytest.mark.parametrize(
    "settings",
    [
        *({"prompt": length} for length in (1, 48, 49, 128, 257, 600)),
        {"prompt": 300, "num_return_sequences": 3, "max_tokens": 70},
        {"prompt": 300, "beam_width": 3, "temperature": None, "max_tokens": 70},
        {"prompt": 400, "prompt_log_probs": 1},
    ],
)
def test_windows_give_the_same_output_every_way(windowed, settings):
    assert serve_every_way(*windowed[:3], cold_request(**settings))


@pytest.mark.parametrize("frames", [0, 2, 9, -3])
def test_a_transfer_that_breaks_before_the_windows_is_made_up_for(windowed, frames):
    unsplit, _, generation, mock = windowed
    mock.tamper, request = lambda responses: responses[: frames + 1], cold_request(600)
    result = generation.generate(request)
    mock.tamper = lambda responses: responses
    assert answer(result) == answer(generation.generate(request)) == answer(unsplit.generate(request))
    assert sources(result) == (0, 0, 600)


def test_a_windowed_conversation_is_reused_from_its_end(windowed):
    unsplit, _, generation, _ = windowed
    first = cold_request(500, max_tokens=100)
    history = [*first.input_token_ids, *answer(generation.generate(first))["ids"]]
    turn = cold_request(history + prompt_of(400), cache_salt=first.cache_salt)
    result = generation.generate(turn)
    assert answer(result) == answer(unsplit.generate(turn))
    assert sources(result)[0] >= 599


def test_under_a_window_a_sequence_may_be_longer_than_the_pool(tiny, tmp_path):
    settings = {"attention_window": 20, "max_num_tokens": 32, "tokens_per_page": 32}
    requests = [cold_request(length, max_tokens=1000 - length) for length in (900, 10, 500, 700)]
    with (
        together(
            lambda: Server("generation", tiny, environment=processors.install(tmp_path), **settings),
            lambda: Server("serve", tiny, kv_cache_max_tokens=384, **settings),
        ) as (roomy, tight),
        ThreadPoolExecutor(4) as threads,
    ):
        assert list(map(answer, threads.map(tight.generate, requests))) == [
            answer(roomy.generate(one)) for one in requests
        ]
        slow = with_fields(cold_request(10, max_tokens=300), logits_post_processor_name="dawdle")
        in_use = [roomy.metric("kv_tokens_in_use") for _ in roomy.stream(slow)]
        assert 0 < max(in_use) <= 64
        wait_until(lambda: not tight.context.metric("kv_tokens_in_use"), "the context server to hold nothing")


def test_servers_with_other_windows_do_not_mix(tiny, windowed, generation):
    with refused("FAILED_PRECONDITION", "differ in config"):
        generation.generate(
            request := cold_request(5), hand_off=(given := windowed[1].prefill(request).context_phase_params)
        )
    windowed[1].release(given)
    assert "--sink-tokens needs a layer with a window" in failed_start("context", tiny, sink_tokens=4)
