"""Log-probs, logits, hidden states and perf metrics through the pair, against transformers."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common.decoding.readings import record_bytes
from common.decoding.settings import Features, Finish, Reading, Sampling, Stopping
from common.engine.messages import NewToken
from common.inputs.values import NO_INPUTS
from common.kv.retention import Retention
from common.serving.order import Order
from common.serving.tokenizer import Tokenizer
from common.serving.transcript import Transcript
from splitserve import from_tensor
from splitserve.v1 import Request, SamplingConfig, TransferResponse
from tests.support.checkpoints import VOCABULARY
from tests.support.mock_context import MockContext
from tests.support.servers import Server, answer, cold_request, prompt_of, refused, sources
from tests.support.ways import content, with_fields

EVERYTHING = {
    "top_log_probs": 5,
    "prompt_log_probs": 3,
    "return_context_logits": True,
    "return_generation_logits": True,
    "additional_model_outputs": [{"name": "hidden_states", "gather_context": True}],
}


def asking_everything(prompt, **settings):
    return with_fields(cold_request(prompt, **settings), output_config=EVERYTHING)


def assert_near(got, wanted):
    np.testing.assert_allclose(np.array(got), wanted.detach().numpy(), atol=2e-3)


def assert_top(entries, log_probs, count):
    best = log_probs.topk(count)
    assert [list(entry.token_ids) for entry in entries] == best.indices.tolist()
    assert_near(np.reshape([entry.log_probs for entry in entries], (-1, count)), best.values)


@pytest.mark.parametrize(("length", "settings"), [(1, {}), (150, {"repetition_penalty": 2}), (64, {"beam_width": 3})])
def test_every_output_matches_transformers(every_way, oracle, length, settings):
    [result] = every_way(asking_everything(length, **settings))
    assert [output.name for output in result.additional_outputs] == [
        "context_hidden_states",
        "generation_hidden_states",
    ]
    context_hidden, generation_hidden = (from_tensor(output.output) for output in result.additional_outputs)
    prompt = prompt_of(length)
    for index, beam in enumerate(result.beams):
        reference = oracle(torch.tensor([[*prompt, *beam.output_token_ids[:-1]]]), output_hidden_states=True)
        logits, hidden = reference.logits[0], reference.hidden_states[-1][0]
        assert_near(from_tensor(result.generation_logits)[index], logits[length - 1 :])
        assert_near(generation_hidden[index], hidden[length - 1 :])
        assert_top(beam.top_log_probs, logits[length - 1 :].log_softmax(1), 5)
    assert_near(from_tensor(result.context_logits), logits[:length])
    assert_near(context_hidden, hidden[:length])
    assert_near(result.prompt_log_probs, logits.log_softmax(1)[range(length - 1), prompt[1:]])
    assert_top(result.prompt_top_log_probs, logits[: length - 1].log_softmax(1), 3)


def test_only_what_was_asked_for_is_returned(every_way):
    [result] = every_way(cold_request(9, log_probs=False, prompt_log_probs=0))
    assert len(result.prompt_log_probs) == 8
    extras = {"prompt_top_log_probs", "context_logits", "generation_logits", "additional_outputs", "padded_token_ids"}
    assert not extras & {field.name for field, _ in result.ListFields()}
    assert {field.name for field, _ in result.beams[0].ListFields()} == {"output_token_ids", "text", "finish_reason"}


def test_the_prompt_is_read_once_on_the_context_server(unsplit, context, generation):
    request = asking_everything(200, num_return_sequences=2)
    expected = unsplit.generate_all(request)

    def computed():
        return [server.metric("prompt_tokens_total", source="computed") for server in (context, generation)]

    before, first = computed(), context.prefill(request)
    assert first.context_logits == expected[0].context_logits
    assert (
        generation.generate_all(request, hand_off=first.context_phase_params)[0].context_logits == first.context_logits
    )
    assert computed() == [before[0] + 200, before[1]]
    # With the lease gone, and the KV cached on both sides.
    again = generation.generate_all(request, hand_off=first.context_phase_params)
    assert (again[0].context_logits, again[0].beams, sources(again[0])) == (
        first.context_logits,
        expected[0].beams,
        (199, 1, 0),
    )


def test_a_lease_does_not_answer_for_other_outputs(unsplit, context, generation):
    hand_off = context.prefill(request := cold_request(30, prompt_log_probs=1)).context_phase_params
    request.output_config.prompt_log_probs = 4
    assert (
        generation.generate(request, hand_off=hand_off).prompt_top_log_probs
        == unsplit.generate(request).prompt_top_log_probs
    )


def test_broken_transfers_are_made_up_for_locally(tiny, unsplit, context):
    tamperings = [
        lambda parts: parts[:2],
        lambda parts: parts[:-1],
        lambda parts: [part for part in parts if not part.HasField("readings")],
        lambda parts: [*parts[:-1], TransferResponse(readings=b"more"), parts[-1]],
    ]
    with (
        MockContext(context.address) as mock,
        Server("generation", tiny, context=mock.address, gather_generation_logits=True) as server,
    ):
        for mock.tamper in tamperings:
            for settings in {"num_return_sequences": 2}, {"beam_width": 2}:
                request = asking_everything(200, **settings)
                results = server.generate_all(request)
                assert content(results, request) == content(unsplit.generate_all(request), request)
                assert sources(results[0]) == (0, 0, 200)
        mock.tamper = lambda parts: parts[:2]
        for settings in {"num_return_sequences": 3}, {"beam_width": 3}:  # the hand-off's tokens, on local KV
            hand_off = context.prefill(request := cold_request(200, **settings)).context_phase_params
            assert content(server.generate_all(request, hand_off=hand_off), request) == content(
                unsplit.generate_all(request), request
            )
        server.assert_idle()


def test_normalized_log_probs_are_those_of_the_draw(every_way, oracle):
    def normalized(**settings):
        [result] = every_way(with_fields(cold_request(20, **settings), output_config={"normalize_log_probs": True}))
        return answer(result)

    got = normalized(temperature=0.7, top_k=4)
    logits = oracle(torch.tensor([prompt_of(20) + got["ids"][:-1]])).logits[0, 19:].detach()
    kept = (logits / 0.7).masked_fill(logits < logits.topk(4).values[:, -1:], -torch.inf)
    assert_near(got["log_probs"], kept.log_softmax(1)[range(12), got["ids"]])
    assert got["cum_log_prob"] == pytest.approx(float(logits.log_softmax(1)[range(12), got["ids"]].sum()), abs=1e-2)
    assert normalized(temperature=0)["log_probs"] == [0] * 12


def test_the_servers_options_for_outputs(tiny, context):
    with Server(
        "generation", tiny, context=context.address, normalize_log_probs=True, max_output_mib=1, max_beam_width=2
    ) as server:
        request = cold_request(9, temperature=0)
        assert answer(server.generate(request))["log_probs"] == [0] * 12
        assert (
            max(
                answer(server.generate(with_fields(request, output_config={"normalize_log_probs": False})))["log_probs"]
            )
            < 0
        )
        with refused("INVALID_ARGUMENT", "return_generation_logits", "--gather-generation-logits"):
            server.generate(asking_everything(9))
        with refused("INVALID_ARGUMENT", f"{800 * 4 * (1 + VOCABULARY)} for 800 prompt", 1 << 20, "--max-output-mib"):
            server.generate(with_fields(cold_request(800), output_config={"return_context_logits": True}))
        with refused("INVALID_ARGUMENT", "beam_width is 3", "at most 2", "--max-beam-width"):
            server.generate(cold_request(9, beam_width=3))


def test_all_generated_tokens_come_with_each_result_but_logits_only_once(every_way, generation):
    request = with_fields(asking_everything(9, max_tokens=50), return_all_generated_tokens=True)
    [whole] = every_way(request)
    results = list(generation.stream(request))
    for result in results:
        beam, count = result.beams[0], result.decoding_iter
        assert (beam.output_token_ids, beam.log_probs) == (
            answer(whole)["ids"][:count],
            answer(whole)["log_probs"][:count],
        )
        assert whole.beams[0].text.startswith(beam.text)
    assert np.concatenate([from_tensor(one.generation_logits) for one in results]).shape == (50, 1, VOCABULARY)


def test_perf_metrics(context, generation):
    request, began = cold_request(300, max_tokens=100), time.time() * 1000
    cold, warm = (generation.generate(request).perf_metrics for _ in range(2))
    assert began - 1 < cold.arrival_time_ms < warm.arrival_time_ms < time.time() * 1000
    assert cold.last_iter == cold.iter >= cold.first_iter + 98
    assert warm.first_iter > cold.last_iter and cold.HasField("speculative_decoding")
    blocks = [[value for _, value in perf.kv_cache_metrics.ListFields()] for perf in (cold, warm)]
    assert blocks == [[4, 4, 3], [4, 2, 2, 1, pytest.approx(2 / 3)]]  # total, new, (reused), missed, (rate)


def test_a_client_that_has_fallen_behind_gets_logits_in_pieces():
    reading = Reading(logits=100_000)
    request, features = Request(streaming=True), Features(token_reading=reading)
    order = Order(
        request,
        [1],
        [1],
        NO_INPUTS,
        None,
        [],
        SamplingConfig(),
        Sampling(),
        Stopping(5),
        features,
        [],
        0,
        0,
        "",
        Retention(),
        0,
    )
    transcript = Transcript(order, Tokenizer(SimpleNamespace(tokenizer_file=None)))
    for token in range(5):
        transcript.add(NewToken(1, token, 0, 0, Finish.LENGTH * (token == 4), 0, bytes(record_bytes(reading)), 0, 0))
    pieces = [excerpt for _ in range(3) for excerpt in transcript.take()]
    assert [(piece.tokens, piece.finish) for piece in pieces] == [([0, 1], 0), ([2, 3], 0), ([4], Finish.LENGTH)]
    assert not transcript.has_news
