"""Penalties, bans, bias, positions, several sequences and post-processors, through the pair."""

import math
from collections import Counter

import pytest
import torch

from splitserve import to_tensor
from splitserve.v1 import FinishReason
from tests.support.checkpoints import VOCABULARY, oracle_log_probs
from tests.support.servers import answer, cold_request, prompt_of, refused, sources
from tests.support.ways import with_fields

PROMPT = prompt_of(20) * 2  # so that there is something to repeat


def greedy(**settings):
    return cold_request(PROMPT, **{"temperature": 0, "max_tokens": 40} | settings)


def generated(oracle, prompt=PROMPT, **settings):
    ids, settings = torch.tensor([prompt]), {"max_new_tokens": 40, "eos_token_id": None, "do_sample": False} | settings
    return oracle.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def free_run(oracle):
    return generated(oracle)


def ids_of(results):
    [result] = results
    return answer(result)["ids"]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_penalties_match_transformers(every_way, oracle, settings):
    bias = {PROMPT[0]: 3.0, PROMPT[1]: 3.0}  # without it, a random model hardly repeats itself
    reference = {"sequence_bias": [[[token], value] for token, value in bias.items()]}
    [result] = every_way(greedy(bias=bias, **settings))
    got = answer(result)
    assert got["ids"] == generated(oracle, **reference, **settings) != generated(oracle, **reference)
    own = oracle_log_probs(oracle, PROMPT, got["ids"])[range(40), got["ids"]]
    assert got["log_probs"] == pytest.approx(own.tolist(), abs=1e-3)


def test_presence_and_frequency_count_only_the_output(every_way, oracle):
    def penalize(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCABULARY)
        return scores + 3.0 * (counts > 0) - 0.8 * counts

    got = ids_of(every_way(greedy(presence_penalty=-3, frequency_penalty=0.8)))
    assert got == generated(oracle, logits_processor=[penalize])
    assert max(Counter(got).values()) > 2


def test_bad_words_may_begin_in_the_prompt(every_way, oracle, free_run):
    words = [[*PROMPT[-2:], free_run[0]], [1, 2, 3]]
    for _ in range(3):
        output = generated(oracle, bad_words_ids=words)
        words += [output[4:7], output[9:10]]
    assert ids_of(every_way(greedy(bad_words=words))) == generated(oracle, bad_words_ids=words) != free_run


def test_min_tokens_holds_back_the_end_token_but_not_a_stop_word(every_way, oracle, free_run):
    end, bias = 7, {7: 100.0}
    [result] = every_way(greedy(end_id=end, bias=bias, min_tokens=5))
    expected = generated(oracle, eos_token_id=end, min_new_tokens=5, sequence_bias=[[[end], 100.0]])
    assert [*answer(result)["ids"], end] == expected == [*free_run[:5], end]
    assert ids_of(every_way(greedy(min_tokens=5, stop_words=[free_run[1:2]]))) == free_run[:2]


def test_dense_and_sparse_bias_add_up(every_way, oracle):
    dense = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0)) * 2
    total = dense.index_add(0, torch.tensor([5]), torch.tensor([4.0]))
    request = with_fields(greedy(bias={5: 4.0}), embedding_bias=to_tensor(dense))
    assert ids_of(every_way(request)) == generated(oracle, logits_processor=[lambda _, scores: scores + total])


def test_extreme_values_saturate(generation):
    huge = {
        "bias": {3: 3e38, 4: -3e38},
        "repetition_penalty": 1e-40,
        "frequency_penalty": -3e38,
        "presence_penalty": 3e38,
    }
    got = answer(generation.generate(cold_request(PROMPT, top_p=0.5, **huge)))
    assert got["ids"][0] in (3, *PROMPT) and all(map(math.isfinite, got["log_probs"]))


def test_banning_everything_is_an_error(context, generation):
    all_but_three = [[token] for token in range(3, VOCABULARY)]
    for settings in {}, {"beam_width": 2}, {"num_return_sequences": 2}:
        with refused("INVALID_ARGUMENT", "no token can come next"):
            generation.generate_all(cold_request(5, bad_words=all_but_three, no_repeat_ngram_size=1, **settings))
    for serve in generation.generate, context.prefill:
        with refused("INVALID_ARGUMENT", "no token can come next"):
            serve(cold_request(5, bad_words=[[0], [1], [2], *all_but_three]))


def test_top_p_decays_to_its_minimum_and_is_reset(every_way, oracle):
    """A normalized log-prob shows the mass that top-p has kept."""
    settings = {"top_p": 0.9, "top_p_decay": 0.7, "top_p_min": 0.3, "top_p_reset_ids": 9, "bias": {9: 7.0}}
    request = with_fields(cold_request(PROMPT, max_tokens=60, **settings), output_config={"normalize_log_probs": True})
    [result] = every_way(request)
    got, top_p = answer(result), 0.9
    rows = oracle_log_probs(oracle, PROMPT, got["ids"]).index_add(1, torch.tensor([9]), torch.full((60, 1), 7.0))
    for row, token, log_prob in zip(rows.softmax(1), got["ids"], got["log_probs"], strict=True):
        running = row.sort(descending=True).values.cumsum(0)
        assert log_prob == pytest.approx(math.log(row[token] / running[running >= top_p][0]), abs=2e-3)
        top_p = 0.9 if token == 9 else max(0.3, top_p * 0.7)
    assert 1 < got["ids"].count(9) < 50


def test_sampled_frequencies_fit_the_steered_distribution(generation, oracle):
    settings = {"temperature": 1.5, "top_k": 12, "repetition_penalty": 2, "bias": {PROMPT[0]: 9, 8: 5}, "max_tokens": 1}
    scores = oracle(torch.tensor([PROMPT])).logits[0, -1].detach()
    scores[[PROMPT[0], 8]] += torch.tensor([9.0, 5.0])
    scores[PROMPT] = torch.where(scores < 0, scores * 2, scores / 2)[PROMPT]
    request = cold_request(PROMPT, bad_words=[[banned := int(scores.argmax())]], num_return_sequences=50, **settings)
    scores[banned], tokens = -math.inf, []
    for request.sampling_config.seed in range(0, 3000, 50):
        tokens += (result.beams[0].output_token_ids[0] for result in generation.generate_all(request))
    expected = (scores.where(scores >= scores.topk(12).values[-1], -math.inf) / 1.5).softmax(0) * len(tokens)
    assert ((torch.bincount(torch.tensor(tokens), minlength=VOCABULARY) - expected).abs() <= 4 * expected.sqrt()).all()


def test_position_ids_match_transformers_and_share_no_kv(every_way, unsplit, oracle, free_run):
    positions = [*range(0, 60, 3), *range(30, 50)]
    got = ids_of(every_way(request := with_fields(greedy(), position_ids=positions)))
    assert got == generated(oracle, position_ids=torch.tensor([positions])) != free_run
    request.ClearField("position_ids")
    assert sources(result := unsplit.generate(request))[0] == 0
    assert answer(result)["ids"] == free_run
    late = unsplit.generate(with_fields(greedy(), position_ids=range(980, 1020)))
    assert late.usage.completion_tokens == 4 and "lowered" in late.warnings[0]


@pytest.mark.parametrize("length", [1, 128, 150])
def test_sequences_share_one_prefill_and_one_transfer(every_way, unsplit, context, generation, length):
    settings = {"max_tokens": 30, "stop": ["e", "o"], "seed": 2**64 - 2}
    results = every_way(cold_request(length, num_return_sequences=5, **settings))
    for index, result in enumerate(results):
        alone = unsplit.generate(cold_request(length, **settings | {"seed": (2**64 - 2 + index) % 2**64}))
        assert (result.sequence_index, result.seed, answer(result)) == (index, alone.seed, answer(alone))

    counters = (context, "prompt_tokens_total"), (generation, "kv_transfer_bytes_total")
    before = [server.metric(name) for server, name in counters]
    generation.generate_all(cold_request(length, num_return_sequences=5))
    assert [server.metric(name) for server, name in counters] == [before[0] + length, before[1] + length * 8192]
    hand_off = context.prefill(cold_request(length, num_return_sequences=5, **settings)).context_phase_params
    assert hand_off.first_gen_tokens == [answer(result)["ids"][0] for result in results]


def test_a_processor_sees_its_sequence_and_leaves_log_probs_alone(every_way, oracle):
    request = cold_request(PROMPT, max_tokens=3, num_return_sequences=2)
    results = every_way(with_fields(request, logits_post_processor_name="count_up", client_id=4))
    assert [answer(result)["ids"] for result in results] == [[41, 42, 43], [44, 45, 46]]
    own = oracle_log_probs(oracle, PROMPT, [41, 42, 43])[range(3), [41, 42, 43]]
    assert answer(results[0])["log_probs"] == pytest.approx(own.tolist(), abs=1e-3)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_batched_processor_matches_transformers(every_way, oracle, beams):
    def ban(ids, scores):
        return scores.masked_fill((ids[:, -1:] % 2 == 0) & (torch.arange(VOCABULARY) % 2 == 1), -math.inf)

    request = with_fields(greedy(beam_width=beams), logits_post_processor_name="no_odd_after_even")
    assert ids_of(every_way(request)) == generated(oracle, logits_processor=[ban], num_beams=beams)


def test_a_processor_that_raises_fails_only_its_request(generation):
    other = generation.stream(cold_request(9, max_tokens=300))
    next(other)
    with refused("INTERNAL", "'broken' raised SystemExit"):
        generation.generate(with_fields(cold_request(9), logits_post_processor_name="broken"))
    assert list(other)[-1].beams[0].finish_reason == FinishReason.FINISH_REASON_LENGTH
