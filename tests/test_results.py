"""What results hold, and how outputs end."""

import asyncio

import pytest
import transformers

from splitserve import AsyncClient
from splitserve.v1 import DataTransceiverState, FinishReason, RequestType
from tests.support.servers import answer, cold_request, prompt_of, refused, wait_until

END_ID, STOP_WORDS, LENGTH = (
    FinishReason.Value(f"FINISH_REASON_{name}") for name in ("END_ID", "STOP_WORDS", "LENGTH")
)


@pytest.fixture
def free_run(unsplit):
    """The output of cold_request(10) when nothing stops it."""
    return answer(unsplit.generate(cold_request(10, max_tokens=60)))


@pytest.fixture
def every_way(every_way):
    return lambda **settings: every_way(cold_request(10, **{"max_tokens": 60} | settings))[0]


@pytest.mark.parametrize("count", [1, 2, 7])
def test_max_tokens(every_way, free_run, count):
    result = every_way(max_tokens=count)
    got = answer(result)
    assert (got["ids"], got["log_probs"]) == (free_run["ids"][:count], free_run["log_probs"][:count])
    assert got["cum_log_prob"] == pytest.approx(sum(got["log_probs"]), rel=1e-6)
    assert (got["finish_reason"], got["usage"], result.decoding_iter) == (LENGTH, (10, count), count)


@pytest.mark.parametrize("index", [0, 1, 4])
def test_the_end_token_is_left_out_and_wins_over_other_reasons(every_way, free_run, index):
    token = free_run["ids"][index]
    got = answer(every_way(end_id=token, stop_words=[[token]], max_tokens=index + 1))
    assert (got["ids"], got["log_probs"]) == (free_run["ids"][:index], free_run["log_probs"][:index])
    assert got["cum_log_prob"] == pytest.approx(sum(got["log_probs"]), rel=1e-6)
    assert (got["finish_reason"], got["usage"]) == (END_ID, (10, index))


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_stop_word_stays_in_and_may_begin_in_the_prompt(every_way, free_run, count):
    word = (prompt_of(10) + free_run["ids"][:count])[-3:]
    result = every_way(stop_words=[[1, 1, 1], word], max_tokens=count)
    assert answer(result)["ids"] == free_run["ids"][:count]
    assert (result.beams[0].finish_reason, result.beams[0].stop_word_index) == (STOP_WORDS, 1)


@pytest.mark.parametrize("start", [0, 3, 11, 20])
@pytest.mark.parametrize("size", [1, 4])
def test_a_stop_string_is_cut_with_all_that_follows(tiny, every_way, free_run, start, size):
    text = free_run["text"]
    stop = text[start : start + size]
    result = every_way(stop=[stop, text[:2] + "never"])
    got = answer(result)
    assert (got["text"], got["finish_reason"], result.beams[0].stop_text) == (
        text[: text.index(stop)],
        STOP_WORDS,
        stop,
    )
    count = len(got["ids"])
    assert (got["ids"], got["log_probs"]) == (free_run["ids"][:count], free_run["log_probs"][:count])
    decode = transformers.AutoTokenizer.from_pretrained(tiny).decode
    assert stop in decode(got["ids"])
    assert stop not in decode(got["ids"][:-1]).rstrip("\ufffd")


def test_text_held_back_for_a_stop_string_comes_at_the_end(every_way, free_run):
    assert answer(every_way(stop=free_run["text"][-5:] + "never")) == free_run


@pytest.mark.parametrize("seed", range(6))
def test_text_is_the_decoded_output_wherever_characters_break(tiny, every_way, seed):
    got = answer(every_way(temperature=5, seed=seed, max_tokens=150 + seed))
    assert got["text"] == transformers.AutoTokenizer.from_pretrained(tiny).decode(got["ids"], skip_special_tokens=True)


def test_the_prompt_leads_an_unstreamed_output_by_default(context, generation, free_run):
    request = cold_request(10, max_tokens=3)
    request.ClearField("output_config")
    request.client_id = 0
    result = generation.generate(request)
    assert answer(result)["ids"] == prompt_of(10) + free_run["ids"][:3]
    assert result.HasField("client_id")
    assert not result.beams[0].log_probs and not result.HasField("perf_metrics")
    assert answer(*generation.stream(request))["ids"] == free_run["ids"][:3]
    assert answer(context.prefill(request))["ids"] == prompt_of(10) + free_run["ids"][:1]


def test_max_tokens_is_lowered_to_the_sequence_limit(generation):
    lowered, unset = (generation.generate(cold_request(1020, max_tokens=count)) for count in (2**31 - 1, None))
    assert answer(lowered) == answer(unset)
    assert (answer(unset)["usage"], answer(unset)["finish_reason"], unset.warnings) == ((1020, 4), LENGTH, [])
    assert "from 2147483647 to 4" in lowered.warnings[0]


def test_prefill_returns_the_first_token_and_a_whole_hand_off(context, generation, free_run):
    request = cold_request(10)
    request.type = RequestType.REQUEST_TYPE_CONTEXT_ONLY
    result = context.prefill(request)
    params = result.context_phase_params
    assert result.is_final and not result.beams[0].finish_reason
    assert params.first_gen_tokens == answer(result)["ids"] == free_run["ids"][:1]
    assert (params.req_id, params.disagg_info_endpoint) == (result.request_id, context.address)
    assert params.HasField("ctx_dp_rank")
    assert DataTransceiverState.FromString(params.state).lease_duration_ms == 1000

    request.type = RequestType.REQUEST_TYPE_GENERATION_ONLY
    perf = generation.generate(request, hand_off=params).perf_metrics
    assert (perf.disagg_id, perf.kv_cache_size) == (params.disagg_id, 10 * 4 * 2 * 2 * 128 * 4)
    times = [
        perf.first_scheduled_ms,
        perf.kv_cache_transfer_start_ms,
        perf.kv_cache_transfer_end_ms,
        perf.first_token_ms,
        perf.last_token_ms,
    ]
    assert times[0] > 0 and times == sorted(times)


def test_a_deadline_ends_the_call(generation):
    with refused("DEADLINE_EXCEEDED"):
        generation.generate(cold_request(500, max_tokens=500), timeout=0.005)


def test_cancelling_at_any_stage_frees_everything(generation):
    async def cancel_many():
        async with AsyncClient(generation.address) as client:
            calls = [asyncio.create_task(client.generate(cold_request(300, max_tokens=700))) for _ in range(300)]
            for call in calls:
                await asyncio.sleep(0.002)
                call.cancel()
            await asyncio.wait(calls)

    before = generation.metric("requests_total", status="CANCELLED")
    asyncio.run(cancel_many())
    wait_until(lambda: generation.metric("requests_total", status="CANCELLED") > before, "cancelled calls")


def test_the_async_client(context, generation, free_run):
    async def use():
        async with AsyncClient(context.address) as first, AsyncClient(generation.address) as second:
            request = cold_request(10, max_tokens=60)
            hand_off = (await first.prefill(request)).context_phase_params
            await first.release(hand_off)
            return [one async for one in second.stream(request, hand_off=hand_off)], await second.generate(request)

    streamed, whole = asyncio.run(use())
    assert answer(*streamed) == answer(whole) == free_run
