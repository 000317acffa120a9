"""Time-outs, Cancel, GetModelInfo and resuming."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve import AsyncClient
from splitserve.v1 import FinishReason
from tests.support.checkpoints import END_ID, VOCABULARY
from tests.support.servers import answer, cold_request, prompt_of, refused, wait_until
from tests.support.ways import with_fields

TIMED_OUT, CANCELLED = FinishReason.FINISH_REASON_TIMED_OUT, FinishReason.FINISH_REASON_CANCELLED
SLOW = {"max_tokens": 1000, "num_return_sequences": 60}  # seconds of work


def test_cancel_returns_the_tokens_made_so_far(unsplit, generation):
    request = with_fields(cold_request(9, **SLOW), request_key="mine")
    stream, other = generation.stream(request), generation.stream(cold_request(9, max_tokens=200))
    results = [next(stream)]
    next(other)
    assert (generation.cancel("not mine"), generation.cancel("mine")) == (0, 1)
    results += stream
    assert list(other)[-1].usage.completion_tokens == 200
    assert [one.beams[0].finish_reason for one in results if one.is_sequence_final] == [CANCELLED] * 60
    got = answer(*(one for one in results if one.sequence_index == 0))
    assert got == answer(unsplit.generate(cold_request(9, max_tokens=len(got["ids"])))) | {"finish_reason": CANCELLED}
    wait_until(lambda: generation.cancel("mine") == 0, "the key to be forgotten")
    with refused("INVALID_ARGUMENT", "request_key is empty"):
        generation.cancel("")


def test_a_cancelled_search_returns_its_live_beams(unsplit, generation):
    stream = generation.stream(with_fields(cold_request(9, max_tokens=900, beam_width=16), request_key="beams"))
    next(stream)
    generation.cancel("beams")
    last = list(stream)[-1]
    expected = unsplit.generate(cold_request(9, max_tokens=last.decoding_iter, beam_width=16))
    assert [beam.output_token_ids for beam in last.beams] == [beam.output_token_ids for beam in expected.beams]
    assert {beam.finish_reason for beam in last.beams} == {CANCELLED}


def test_the_allotted_time_ends_an_unstreamed_call_with_its_tokens(unsplit, generation):
    results = generation.generate_all(with_fields(cold_request(9, **SLOW), allotted_time_ms=300))
    assert {result.beams[0].finish_reason for result in results} == {TIMED_OUT}
    ids = answer(results[0])["ids"]
    assert ids == answer(unsplit.generate(cold_request(9, max_tokens=len(ids) + 1)))["ids"][:-1]


@pytest.mark.parametrize("settings", [{}, {"beam_width": 2}, {"regex": "a+", "prompt_log_probs": 1}], ids=str)
def test_one_clock_covers_a_context_phase_that_hangs(context, generation, settings):
    with context.frozen(), ThreadPoolExecutor(1) as threads:
        timed_out = generation.generate(with_fields(cold_request(9, **settings), allotted_time_ms=50))
        waiting = threads.submit(generation.generate, with_fields(cold_request(9, **settings), request_key="stuck"))
        wait_until(lambda: generation.cancel("stuck"), "the call to arrive")
        for result, reason in (timed_out, TIMED_OUT), (waiting.result(), CANCELLED):
            assert (result.is_final, answer(result)["ids"], answer(result)["finish_reason"]) == (True, [], reason)


def test_a_prefill_that_is_cut_short_still_hands_off(unsplit, context, generation):
    request = cold_request(1000, prompt_log_probs=0)
    timed_out = context.prefill(with_fields(request, allotted_time_ms=1))
    request.ClearField("allotted_time_ms")
    with ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(context.prefill, with_fields(request, request_key="key")) for _ in range(8)]
        wait_until(lambda: context.cancel_prefill("key") > 1, "the calls to arrive")
    cancelled = next(call.result() for call in calls if call.result().beams[0].finish_reason == CANCELLED)
    assert (timed_out.beams[0].finish_reason, timed_out.context_phase_params.first_gen_tokens) == (TIMED_OUT, [])
    for result in timed_out, cancelled:
        assert answer(generation.generate(request, hand_off=result.context_phase_params)) == answer(
            unsplit.generate(request)
        )


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_resumes_after_any_result(unsplit, context, generation, seed):
    settings = {
        "max_tokens": 20,
        "seed": seed,
        "temperature": 3,
        "frequency_penalty": 1,
        "top_p": 0.99,
        "top_p_decay": 0.98,
    }
    whole = answer(unsplit.generate(cold_request(60, **settings)))
    settings["stop"] = whole["text"][4:9] + "never"  # so that text is held back
    hand_off = context.prefill(request := cold_request(60, **settings)).context_phase_params
    for count in range(1, 20):
        # What a stream has sent by then: its output, but for what it holds back.
        cut = unsplit.generate(
            with_fields(cold_request(60, **settings), resume_token_ids=whole["ids"][:count], max_tokens=count)
        )
        sent = answer(unsplit.generate(cold_request(60, **settings | {"max_tokens": count})))["text"].removesuffix(
            cut.beams[0].text
        )
        request.resume_token_ids[:] = whole["ids"][:count]
        rest = answer(*generation.stream(request, hand_off=hand_off if count % 2 else None))
        assert rest == whole | {
            "ids": whole["ids"][count:],
            "log_probs": whole["log_probs"][count:],
            "text": whole["text"][len(sent) :],
        }


def test_resuming_an_output_that_has_ended(context, generation):
    whole = answer(generation.generate(cold_request(9)))
    for settings in {}, {"max_tokens": 50, "stop_words": [whole["ids"][-2:]]}:
        request = with_fields(cold_request(9, **settings), resume_token_ids=whole["ids"])
        for hand_off in None, context.prefill(request).context_phase_params:
            got = answer(generation.generate(request, hand_off=hand_off))
            assert (got["ids"], got["usage"]) == ([], (9, 12))
            assert FinishReason.Name(got["finish_reason"]).endswith("STOP_WORDS" if settings else "LENGTH")
    request = with_fields(cold_request(9), resume_token_ids=whole["ids"][:5])
    request.ClearField("output_config")
    assert answer(generation.generate(request))["ids"] == prompt_of(9) + whole["ids"]


def test_model_info(tiny, context, generation):
    async def ask():
        async with AsyncClient(generation.address) as client, AsyncClient(context.address) as first:
            return await client.model_info(), await client.cancel("nobody"), await first.cancel_prefill("nobody")

    info = generation.model_info()
    assert asyncio.run(ask()) == (info, 0, 0)
    assert (info.model, info.vocab_size, info.hidden_size, info.max_seq_len) == (tiny, VOCABULARY, 72, 1024)
    assert (info.end_ids, info.max_beam_width, info.fingerprint.dtype) == ([END_ID], 16, "float32")
    assert info.logits_post_processor_names == ["broken", "count_up", "dawdle", "no_odd_after_even", "spin"]
    assert info.has_tokenizer and info.has_chat_template and info.numerics_id in generation.log
