"""Drafts from the client, from repeats and from lookahead change nothing but the number of steps."""

import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from common.devices.host import HostDevice
from common.devices.sharing import Sharing
from common.engine.inputs import StepInputs
from common.engine.plan import Plan, Row
from common.models.decoder import Sizes
from common.options import Options
from splitserve import to_tensor
from splitserve.v1 import FinishReason
from tests.support.checkpoints import VOCABULARY, oracle_log_probs
from tests.support.combinations import without_beams
from tests.support.servers import answer, cold_request, failed_start, in_two_calls, prompt_of, refused
from tests.support.ways import NO_DRAFTS, content, figures, fresh, with_fields

FEW_TOKENS = {"bias": {20: 30, 21: 30, 22: 30}}


def guessed(request, tokens, **more):
    return with_fields(fresh(request), external_draft_tokens_config={"tokens": tokens, **more})


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("right", "steps"), [(0, 12), (1, 11), (4, 9), (9, 4)])
def test_a_clients_draft_is_accepted_as_far_as_it_is_right(unsplit, every_way, temperature, right, steps):
    plain = unsplit.generate(request := cold_request(60, temperature=temperature))
    draft = [token if index != right else token ^ 1 for index, token in enumerate(answer(plain)["ids"][:9])]
    [result] = every_way(guessed(request, draft))
    assert answer(result) == answer(plain)
    assert figures(result) == (9 if right else 1, right)
    assert result.perf_metrics.speculative_decoding.acceptance_rate == pytest.approx(right / 9)
    assert result.decoding_iter == steps + (right == 1)
    assert result.avg_decoded_tokens_per_iter == pytest.approx(12 / result.decoding_iter)


def test_a_long_draft_takes_several_steps_and_is_cut_at_the_limit(unsplit, generation):
    whole = answer(unsplit.generate(cold_request(30, max_tokens=300)))["ids"]
    before = generation.metric("draft_tokens_total"), generation.metric("accepted_draft_tokens_total")
    result = generation.generate(cold_request(30, max_tokens=200, draft_tokens=whole))
    assert (answer(result)["ids"], result.decoding_iter) == (whole[:200], 1 + math.ceil(199 / 65))
    assert answer(result)["finish_reason"] == FinishReason.FINISH_REASON_LENGTH
    assert "cut from 300 to 200" in result.warnings[0]
    after = generation.metric("draft_tokens_total"), generation.metric("accepted_draft_tokens_total")
    assert tuple(np.subtract(after, before)) == figures(result) == (196, 196)


def test_a_stop_inside_a_draft_ends_the_output_there(unsplit, every_way, tiny_tokenizer):
    ids = answer(unsplit.generate(cold_request(30, max_tokens=30)))["ids"]
    place = next(at for at in range(8, 30) if ids[at] not in ids[:at] and tiny_tokenizer.decode(ids[at]).isascii())
    for stop in (
        {"end_id": ids[place]},
        {"stop_words": [ids[place - 1 : place + 1]]},
        {"stop": tiny_tokenizer.decode(ids[place])},
    ):
        plain = unsplit.generate(request := cold_request(30, max_tokens=30, **stop))
        [result] = every_way(guessed(request, ids))
        assert answer(result) == answer(plain) and len(answer(plain)["ids"]) <= place + 1
        assert result.decoding_iter == 2


@pytest.mark.parametrize("batch", range(3))
def test_all_features_in_one_batch_with_plain_requests(unsplit, generation, batch):
    draw, cases = random.Random(batch), []
    for request in without_beams(range(30 * batch, 30 * batch + 30)):
        expected = unsplit.generate_all(request)
        draft = [*request.resume_token_ids, *expected[0].beams[0].output_token_ids, 1]
        draft[draw.randrange(len(draft))] ^= draw.random() < 0.5
        shape = {"window_size": draw.randint(1, 5), "ngram_size": draw.randint(2, 4)}
        variants = fresh(request), guessed(request, [token % VOCABULARY for token in draft])
        cases += ((one, expected) for one in (*variants, with_fields(fresh(request), lookahead_config=shape)))
    with ThreadPoolExecutor(6) as threads:
        served = list(threads.map(generation.generate_all, [request for request, _ in cases]))
    for (request, expected), results in zip(cases, served, strict=True):
        assert content(results, request) == content(expected, request)
    assert sum(figures(results[0])[1] for results in served) > 100


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, FEW_TOKENS, FEW_TOKENS | {"regex": "[4-6]+", "top_log_probs": 2}]
)
def test_lookahead_finds_n_grams(unsplit, every_way, settings):
    plain = unsplit.generate(request := cold_request([20, 21, 22], max_tokens=300, **settings))
    [result] = every_way(with_fields(fresh(request), lookahead_config={"window_size": 5, "verification_set_size": 6}))
    assert (result.beams, figures(plain)) == (plain.beams, (0, 0))
    assert result.decoding_iter == 300 - figures(result)[1] < 295


def test_repeats_are_looked_up_from_the_hand_off_on(unsplit, context, generation):
    """Bans leave the model nothing but to count from 20 to 24, again and again."""
    cycle = [20, 21, 22, 23, 24]
    bans = [[before, after] for before in cycle for after in cycle if (after - before) % 5 != 1]
    request = cold_request(cycle * 9, max_tokens=100, bias=dict.fromkeys(cycle, 99), bad_words=bans)
    plain, params = unsplit.generate(request), context.prefill(request).context_phase_params
    assert list(params.draft_tokens) == answer(plain)["ids"][1 : 1 + len(params.draft_tokens)] != []
    for result in generation.generate(request, hand_off=params), generation.generate(fresh(request)):
        assert answer(result) == answer(plain)
        assert result.decoding_iter < 35 and figures(result) == (100 - result.decoding_iter,) * 2
    result = generation.generate(without := with_fields(fresh(request), lookahead_config=NO_DRAFTS))
    assert not context.prefill(without).context_phase_params.draft_tokens
    assert (answer(result), figures(result), result.decoding_iter) == (answer(plain), (0, 0), 100)


def test_a_hand_offs_drafts_are_checked(unsplit, context, generation):
    plain = answer(unsplit.generate(request := cold_request(9)))
    params = context.prefill(request).context_phase_params
    for drafts, accepted in (plain["ids"][1:3], 2), ([plain["ids"][1] ^ 1], 0):
        params.draft_tokens[:] = drafts
        result = generation.generate(request, hand_off=params)
        assert (answer(result), figures(result)) == (plain, (len(drafts), accepted))


def test_lookup_falls_silent_where_it_does_not_pay(generation):
    drafted, _ = figures(generation.generate(cold_request(600, max_tokens=400, temperature=5)))
    assert drafted < 40


def _drawn_from(logits, seed):
    return [random.Random(f"{seed} {row}").choices(range(VOCABULARY), np.exp(own))[0] for row, own in enumerate(logits)]


def test_rejection_sampling_keeps_the_models_distribution(generation, oracle):
    prompt, count, settings = prompt_of(5), 900, {"max_tokens": 2, "temperature": 0.8, "top_k": 3}

    def filtered(output):
        best = oracle_log_probs(oracle, prompt, [*output, 0])[-1].topk(3)
        return dict(zip(best.indices.tolist(), (best.values / 0.8).softmax(0).tolist(), strict=True))

    expected = {(one, two): p * q for one, p in filtered([]).items() for two, q in filtered([one]).items()}
    logits = np.full((2, VOCABULARY), -math.inf)
    for position in 0, 1:  # unlike the model's, and with a token that it never draws
        tokens = [*sorted({pair[position] for pair in expected})[:4], 1]
        logits[position, tokens] = np.linspace(1, -1, len(tokens))

    def serve(seed):
        request = cold_request(prompt, seed=seed, **settings)
        return generation.generate(guessed(request, _drawn_from(logits, seed), logits=to_tensor(logits)))

    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(serve, range(count)))
    seen = Counter(tuple(answer(result)["ids"]) for result in results)
    assert seen.keys() <= expected.keys()
    assert sum((seen[pair] - count * p) ** 2 / (count * p) for pair, p in expected.items()) < 26  # chi-square at 0.1%
    first = torch.tensor(logits[0]).softmax(0)
    overlap = sum(min(p, float(first[token])) for token, p in filtered([]).items())
    assert sum(figures(result)[1] > 0 for result in results) / count == pytest.approx(overlap, abs=0.05)


def test_a_draft_from_the_models_own_logits_is_taken_whole_and_the_same_every_way(unsplit, every_way, oracle):
    request = with_fields(
        cold_request(20, seed=1, repetition_penalty=1.01), output_config={"normalize_log_probs": True}
    )
    draft = answer(unsplit.generate(cold_request(20, seed=2)))["ids"][:8]
    log_probs = oracle_log_probs(oracle, prompt_of(20), draft)
    [result] = every_way(guessed(request, draft, logits=to_tensor(log_probs), acceptance_threshold=0.5))
    assert (answer(result)["ids"][:8], figures(result)) == (draft, (8, 8))
    assert answer(result)["log_probs"][:8] == pytest.approx(log_probs[range(8), draft].tolist(), abs=0.1)
    whole = oracle_log_probs(oracle, prompt_of(20), ids := answer(result)["ids"])[range(12), ids]
    assert answer(result)["cum_log_prob"] == pytest.approx(float(whole.sum()), abs=1e-3)

    certain = to_tensor(np.where(np.eye(VOCABULARY)[draft], 0, -math.inf))
    assert figures(every_way(guessed(request, draft, logits=certain, acceptance_threshold=0.9))[0]) == (1, 0)
    resumed = with_fields(
        guessed(request, draft, logits=to_tensor(log_probs), acceptance_threshold=0.5), resume_token_ids=draft[:3]
    )
    assert answer(every_way(resumed)[0])["ids"] == ids[3:]


def test_a_hand_off_belongs_to_its_draft_logits(context, generation):
    request = guessed(cold_request(5), [3], logits=to_tensor(np.zeros((1, VOCABULARY))))
    assert in_two_calls(context, generation, request).is_final
    params = context.prefill(request).context_phase_params
    request.external_draft_tokens_config.tokens[0] = 4
    with refused("FAILED_PRECONDITION", "another request"):
        generation.generate(request, hand_off=params)


def _external(tokens=(1,), **more):
    return {"external_draft_tokens_config": {"tokens": tokens, **more}}


ROW = np.zeros((1, VOCABULARY))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (_external([]), ["tokens is empty"]),
        (_external([1] * 1025), [1025, 1024]),
        (_external([1, VOCABULARY]), ["tokens[1]", VOCABULARY]),
        (_external(acceptance_threshold=0.5), ["needs logits"]),
        (_external(logits=to_tensor(ROW), acceptance_threshold=0), ["acceptance_threshold", "above 0"]),
        (_external([1, 2], logits=to_tensor(ROW)), ["logits.shape", [2, VOCABULARY]]),
        (_external(logits=to_tensor(ROW + math.nan)), ["logits[0]", "finite"]),
        (_external(logits=to_tensor(ROW - math.inf)), ["-inf for token 1"]),
        (_external() | {"sampling_config": {"beam_width": 2}}, ["external_draft_tokens_config", "beam_width"]),
        (
            _external(logits=to_tensor(ROW)) | {"sampling_config": {"num_return_sequences": 2, "temperature": 1}},
            ["alike"],
        ),
        ({"lookahead_config": {"window_size": 0}}, ["window_size is 0"]),
        ({"lookahead_config": {"ngram_size": 1}}, ["ngram_size is 1"]),
        ({"lookahead_config": {"window_size": 2**31 - 1}}, ["--max-draft-tokens", 64]),
        ({"lookahead_config": {}, "eagle_config": {}}, ["both set"]),
        ({"eagle_config": {}}, ["no --drafter"]),
    ],
)
def test_refusals(generation, fields, words):
    with refused("INVALID_ARGUMENT", *words):
        generation.generate_all(with_fields(cold_request(5, temperature=None, seed=None), **fields))


def test_a_servers_config_is_checked_at_the_start(tiny):
    assert "--lookahead-config must be like" in failed_start("generation", tiny, lookahead_config='{"window": 3}')


def test_a_step_has_room_for_a_block_for_every_slot_and_every_branch():
    device, slots, outputs = HostDevice(None, Options(), Sharing()), 8, 12
    inputs = StepInputs(device, Sizes(64, outputs, 99), 32, 32, torch.zeros(slots, 99), [torch.zeros(slots, 4)], False)
    plan = Plan()
    for row in range(slots + outputs):
        plan.add_row(Row(row % slots, 0, 1, 0), [[0]], 32)
    assert inputs.largest.fits(inputs.load(plan))
