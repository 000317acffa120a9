"""A request and its seed decide the output, bit for bit."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.shapes import write_shape
from tests.support.servers import Server, answer, cold_request, in_two_calls, prompt_of, sources, together
from tests.support.ways import with_fields

# Pages have 32, 64 and 128 tokens, chunks 48 and 256, frames 128, and the softmax's segments 256 or 512.
EDGES = [1, 2, *(edge + step for edge in (32, 48, 64, 128, 256, 512) for step in (-1, 0, 1))]


@pytest.mark.parametrize("length", EDGES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_one_call_and_two_equal_one_server(unsplit, context, generation, length, temperature):
    alone = unsplit.generate(cold_request(length, temperature=temperature))
    assert sources(alone) == (0, 0, length)
    one = generation.generate(cold_request(length, temperature=temperature))
    computed_before = context.metric("prompt_tokens_total", source="computed")
    two = in_two_calls(context, generation, cold_request(length, temperature=temperature))
    assert answer(one) == answer(two) == answer(alone)
    assert sources(one) == sources(two) == (0, length, 0)
    context.assert_idle()
    assert (
        context.metric("prompt_tokens_total", source="computed") == computed_before + length
    )  # not again for the transfer


def varied_requests(count, longest_prompt=300, longest_output=80):
    draw = random.Random(count)
    filters = [{"temperature": 0}, {}, {"top_k": 20}, {"top_p": 0.7, "temperature": 1.5}, {"min_p": 0.05}]
    return [
        cold_request(
            draw.randint(1, longest_prompt),
            max_tokens=draw.randint(1, longest_output),
            seed=seed,
            **draw.choice(filters),
        )
        for seed in range(count)
    ]


def all_at_once(serve, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(serve, requests))


def test_a_batch_equals_its_requests_alone(unsplit, context, generation):
    alone = [answer(unsplit.generate(request)) for request in varied_requests(40)]
    for serve in unsplit.generate, generation.generate, lambda request: in_two_calls(context, generation, request):
        assert [answer(result) for result in all_at_once(serve, varied_requests(40))] == alone


@pytest.mark.slow
def test_a_wide_bfloat16_model_is_exact_with_default_options(tmp_path):
    """On a GPU, only such a model reaches the tensor cores, the tuned tiles and the large query tiles."""
    sizes = {"hidden_size": 1536, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 3}
    model = write_shape("Llama-3.2-1B", tmp_path, num_hidden_layers=2, vocab_size=2048, **sizes)
    with together(
        lambda: Server("generation", model, random_weights=True),
        lambda: Server("serve", model, random_weights=True, max_num_tokens=700),
    ) as (unsplit, pair):
        expected = [answer(unsplit.generate(request)) for request in varied_requests(24, 1600, 40)]
        for server in unsplit, pair:
            assert list(map(answer, all_at_once(server.generate, varied_requests(24, 1600, 40)))) == expected
        [request] = varied_requests(1, 1600, 40)
        request.max_tokens = 40
        output = answer(pair.generate(request))
        resumed = answer(unsplit.generate(with_fields(request, resume_token_ids=output["ids"][:20])))
    assert (resumed["ids"], resumed["log_probs"]) == (output["ids"][20:], output["log_probs"][20:])


@pytest.mark.parametrize("chunk", [1, 7])
def test_any_chunk_size(tiny, unsplit, chunk):
    with Server("generation", tiny, max_num_tokens=chunk, threads=4) as chunked:
        results = all_at_once(chunked.generate, varied_requests(9))
    assert list(map(answer, results)) == [answer(unsplit.generate(request)) for request in varied_requests(9)]


@pytest.mark.parametrize("shared", [300, 290, 256, 100, 3])
def test_a_cached_prefix_is_reused_and_only_the_rest_is_sent(unsplit, generation, shared):
    first = cold_request(300)
    second = cold_request(prompt_of(300)[:shared] + [0] * (300 - shared), cache_salt=first.cache_salt)
    expected, reused = answer(unsplit.generate(cold_request(list(second.input_token_ids)))), min(shared, 299)
    for server, rest in (unsplit, (0, 300 - reused)), (generation, (300 - reused, 0)):
        cold = server.generate(first)
        warm = server.generate(second)
        assert answer(warm) == expected
        assert sources(warm) == (reused, *rest)
        assert answer(server.generate(first)) == answer(cold)  # the shared page was copied, not written to


def test_a_next_turn_reuses_the_generated_tokens(unsplit, generation):
    first = cold_request(100, max_tokens=60)
    history = [*first.input_token_ids, *answer(generation.generate(first))["ids"], 5, 6, 7]
    result = generation.generate(cold_request(history, cache_salt=first.cache_salt))
    assert answer(result) == answer(unsplit.generate(cold_request(history)))
    assert sources(result) == (159, 4, 0)


def test_another_salt_shares_no_kv(context, generation):
    generation.generate(cold_request(200))
    reused_before = context.metric("prompt_tokens_total", source="reused")
    assert sources(generation.generate(cold_request(200))) == (0, 200, 0)
    assert context.metric("prompt_tokens_total", source="reused") == reused_before


def test_outputs_far_beyond_the_pool_are_preempted_and_resume_exactly(tiny, unsplit):
    def requests():
        return [cold_request(20 + seed, max_tokens=400, seed=seed) for seed in range(12)]

    with Server("serve", tiny, kv_cache_max_tokens=1024, tokens_per_page=32) as pair:
        for length in range(200, 210):  # leases that nobody claims, of twice the pool
            pair.context.prefill(cold_request(length))
        results = all_at_once(pair.generate, requests())
        pair.assert_idle()
        assert pair.metric("preemptions_total") >= sum(result.perf_metrics.preemptions for result in results) > 0
    assert list(map(answer, results)) == [answer(unsplit.generate(request)) for request in requests()]
    assert all(sources(result)[2] == 0 for result in results)


def test_an_unset_seed_is_reported_and_repeats_the_output(context, generation):
    for serve in generation.generate, lambda request: in_two_calls(context, generation, request):
        first, second = serve(cold_request(9, seed=None)), serve(cold_request(9, seed=None))
        assert first.seed != second.seed
        assert answer(generation.generate(cold_request(9, seed=first.seed))) == answer(first) != answer(second)
