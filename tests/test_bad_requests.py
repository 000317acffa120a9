"""Each bad request is sent amid eight good streams, which must not change."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve import to_tensor
from splitserve.v1 import ChatMessage, Request, RequestType, SamplingConfig, Tensor, Tokens
from tests.support.checkpoints import VOCABULARY
from tests.support.servers import Server, answer, cold_request, refused, sources


@pytest.fixture(scope="module", autouse=True)
def good_streams(unsplit, _shared_generation):
    done = threading.Event()

    def stream(seed):
        expected, rounds = answer(unsplit.generate(cold_request(30, max_tokens=200, seed=seed))), 0
        while rounds < 1000 and not (rounds and done.is_set()):
            assert answer(*_shared_generation.stream(cold_request(30, max_tokens=200, seed=seed))) == expected
            rounds += 1

    with ThreadPoolExecutor(8) as threads:
        streams = [threads.submit(stream, seed) for seed in range(8)]
        yield
        done.set()
    for one in streams:
        one.result()
    _shared_generation.assert_idle()


def with_ids(**fields):
    return Request(input_token_ids=[1, 2], **fields)


def sampling(**fields):
    return with_ids(sampling_config=fields)


def guided(**guide):
    return with_ids(guided_decoding_params=guide)


def output(**fields):
    return with_ids(output_config=fields)


BEAMS = {"sampling_config": {"beam_width": 2}}
OUT_OF_RANGE = [
    ("beam_width", 0, "at least 1"),
    ("beam_width", 17, "at most 16"),
    ("num_return_sequences", 0, "at least 1"),
    ("num_return_sequences", 2**31 - 1, "--max-batch-size"),
    ("min_tokens", -1, "at least 0"),
    ("repetition_penalty", 0, "above 0"),
    ("no_repeat_ngram_size", 65, "at most 64"),
    ("length_penalty", -1, "at least 0"),
    ("early_stopping", -1, "at least 0"),
    ("beam_search_diversity_rate", -1, "at least 0"),
    ("top_p_decay", 0, "above 0"),
    ("top_p_min", 2, "at most 1"),
    ("top_p_reset_ids", -1, VOCABULARY),
    ("top_p_reset_ids", VOCABULARY, "vocabulary"),
]
BAD = {
    **{
        f"{field} {value}": (sampling(**{field: value}), [f"sampling_config.{field} is {value}", limit])
        for field, value, limit in OUT_OF_RANGE
    },
    "many widths": (sampling(beam_width_array=[2] * 9), ["beam_width_array has 9", 8]),
    "width 0": (sampling(beam_width_array=[2, 0]), ["beam_width_array[1] is 0"]),
    "more returned than beams": (
        sampling(beam_width=2, num_return_sequences=3),
        ["num_return_sequences is 3", "at most 2"],
    ),
    "min above max": (with_ids(max_tokens=2, sampling_config={"min_tokens": 3}), ["min_tokens is 3", "at most 2"]),
    "guided beams": (with_ids(guided_decoding_params={"json": True}, **BEAMS), ["beam_width is 2", "guided_decoding"]),
    "resumed beams": (with_ids(resume_token_ids=[1], **BEAMS), ["beam_width is 2", "resume_token_ids"]),
    "beams with text stops": (with_ids(stop=["x"], **BEAMS), ["beam_width is 2", "stop"]),
    "normalized beams": (with_ids(output_config={"normalize_log_probs": True}, **BEAMS), ["normalize_log_probs"]),
    "resumed sequences": (with_ids(resume_token_ids=[1], sampling_config={"num_return_sequences": 2}), ["must be 1"]),
    "resumed without seed": (with_ids(resume_token_ids=[1], sampling_config={"top_k": 2}), ["seed is unset"]),
    "resumed too far": (with_ids(resume_token_ids=[1] * 3, max_tokens=2), ["resume_token_ids has 3", "limit is 2"]),
    "resumed id V": (with_ids(resume_token_ids=[VOCABULARY]), [f"resume_token_ids[0] is {VOCABULARY}"]),
    "resumed end": (with_ids(resume_token_ids=[1, 0]), ["resume_token_ids[1] is 0", "end token"]),
    "bad id -1": (with_ids(bad_words=[Tokens(ids=[1, -1])]), ["bad_words[0].ids[1] is -1", VOCABULARY]),
    "long bad word": (with_ids(bad_words=[Tokens(ids=[1] * 32)]), ["32 tokens", 31]),
    "many bad words": (with_ids(bad_words=[Tokens(ids=[1])] * 1025), ["bad_words has 1025", 1024]),
    "pad id V": (with_ids(pad_id=VOCABULARY), [f"pad_id is {VOCABULARY}"]),
    "few positions": (with_ids(position_ids=[1]), ["position_ids has 1", "must have 2"]),
    "position -1": (with_ids(position_ids=[1, -1]), ["position_ids[1] is -1"]),
    "late position": (with_ids(position_ids=[1023, 1]), ["position_ids[0] is 1023", 1022]),
    "bias shape": (with_ids(embedding_bias=to_tensor([[1, 2]])), ["embedding_bias.shape is [1, 2]", [VOCABULARY]]),
    "bias type": (with_ids(embedding_bias=Tensor()), ["embedding_bias.dtype is DATA_TYPE_UNSPECIFIED"]),
    "bias bytes": (with_ids(embedding_bias=Tensor(dtype=1, shape=[VOCABULARY])), ["has 0 bytes", 4 * VOCABULARY]),
    "bias nan": (with_ids(embedding_bias=to_tensor([math.nan] * VOCABULARY)), ["embedding_bias[0] is nan", "finite"]),
    "sparse id": (with_ids(sparse_embedding_bias={-1: 1}), ["sparse_embedding_bias is -1", VOCABULARY]),
    "sparse inf": (with_ids(sparse_embedding_bias={1: 2, 4: -math.inf, 9: 1}), ["sparse_embedding_bias[4] is -inf"]),
    "no such processor": (with_ids(logits_post_processor_name="x\n"), ["is 'x\\n'", "'count_up'"]),
    "no time": (with_ids(allotted_time_ms=0), ["allotted_time_ms is 0", "at least 1"]),
    "long key": (with_ids(request_key="k" * 1025), ["request_key has 1025", 1024]),
    "top 65": (output(top_log_probs=65), ["top_log_probs is 65", 64]),
    "prompt top -1": (output(prompt_log_probs=-1), ["prompt_log_probs is -1"]),
    "no such output": (output(additional_model_outputs=[{"name": "x"}]), ["name is 'x'", "hidden_states"]),
    "streamed beams' logits": (
        with_ids(streaming=True, output_config={"return_generation_logits": True}, **BEAMS),
        ["streaming is true"],
    ),
    "no guide": (guided(), ["guided_decoding_params is empty"]),
    "json false": (guided(json=False), ["json is false"]),
    "not json": (guided(json_schema="{"), ["json_schema", "truncated"]),
    "deep schema": (guided(json_schema='{"items":' * 20_000), ["json_schema", "nested too deeply"]),
    "unsupported schema": (
        guided(json_schema='{"type": "array", "uniqueItems": true}'),
        ["json_schema", "uniqueItems"],
    ),
    "remote schema": (guided(json_schema='{"$ref": "other.json"}'), ["json_schema", "other.json"]),
    "bad regex": (guided(regex="(a\x1b"), ["regex", "unclosed group"]),
    "bad grammar": (guided(ebnf_grammar="root ::= missing"), ["ebnf_grammar", "missing"]),
    "bad tag": (guided(structural_tag='{"triggers": []}'), ["structural_tag", "structures"]),
    "huge grammar": (guided(regex="a" * 300_000), ["regex has 300000", 256 << 10]),
    "nothing": (Request(), ["prompt is empty"]),
    "empty text": (Request(prompt=""), ["prompt is empty"]),
    "two prompts": (with_ids(prompt="a"), ["input_token_ids and prompt"]),
    "id -1": (Request(input_token_ids=[1, -1]), ["input_token_ids[1] is -1", VOCABULARY]),
    "id V": (Request(input_token_ids=[VOCABULARY]), [f"input_token_ids[0] is {VOCABULARY}", f"[0, {VOCABULARY})"]),
    "end id -2": (with_ids(end_id=-2), ["end_id is -2", VOCABULARY]),
    "end id V": (with_ids(end_id=VOCABULARY), [f"end_id is {VOCABULARY}"]),
    "stop id -1": (with_ids(stop_words=[Tokens(ids=[-1])]), ["stop_words[0].ids[0] is -1", VOCABULARY]),
    "stop id V": (with_ids(stop_words=[Tokens(ids=[1]), Tokens(ids=[VOCABULARY])]), ["stop_words[1].ids[0]"]),
    "empty stop word": (with_ids(stop_words=[Tokens()]), ["stop_words[0].ids is empty"]),
    "long stop word": (with_ids(stop_words=[Tokens(ids=[1] * 63)]), ["63 tokens", 62]),
    "many stop words": (with_ids(stop_words=[Tokens(ids=[1])] * 100_000), ["stop_words has 100000", 64]),
    "empty stop": (with_ids(stop=[""]), ["stop[0] is empty"]),
    "long stop": (with_ids(stop=["x" * 1025]), ["stop[0] has 1025", 1024]),
    "many stops": (with_ids(stop=["x"] * 65), ["stop has 65", 64]),
    "max tokens 0": (with_ids(max_tokens=0), ["max_tokens is 0", "at least 1"]),
    "temperature -1": (sampling(temperature=-1), ["sampling_config.temperature is -1", "at least 0"]),
    "top-k -1": (sampling(top_k=-1), ["top_k is -1"]),
    "top-p 0": (sampling(top_p=0), ["top_p is 0", "above 0"]),
    "top-p 1.5": (sampling(top_p=1.5), ["top_p is 1.5", "at most 1"]),
    "min-p 2": (sampling(min_p=2), ["min_p is 2", "at most 1"]),
    **{
        f"{field} {value}": (sampling(**{field: value}), [f"{field} is {value}"])
        for field in (one.name for one in SamplingConfig.DESCRIPTOR.fields if one.type == one.TYPE_FLOAT)
        for value in (math.nan, math.inf, -math.inf)
    },
    "long prompt": (Request(input_token_ids=[1] * 1024), ["1024 tokens", 1023]),
    "long text": (Request(prompt="z" * 5000), ["prompt has 5000 tokens", 1023]),
    "huge text": (Request(prompt="z" * 10_000_000), ["10000000 characters", 32768]),
    "many messages": (Request(messages=[ChatMessage()] * 5000), ["messages has 5000", 4096]),
    "refused by the template": (Request(messages=[ChatMessage(role="robot")]), ["messages", "no robots"]),
    "unknown role": (Request(messages=[ChatMessage(role="usr", content="a")]), ["messages[0].role is 'usr'", "'user'"]),
    "no role": (Request(messages=[ChatMessage(role="user"), ChatMessage(content="a")]), ["messages[1].role is ''"]),
    "long name": (Request(messages=[ChatMessage(role="user", name="z" * 40_000)]), ["40004 characters", 32768]),
    "long chat": (
        Request(messages=[ChatMessage(role="user", content="z" * 30_000)]),
        ["messages has more than 1024 tokens", "30004 characters"],
    ),
    "negative template time": (with_ids(template_time=-1), ["template_time is -1", "at least 0"]),
    "long salt": (with_ids(cache_salt="s" * 2000), ["cache_salt has 2000", 1024]),
    "wrong type": (with_ids(type=RequestType.REQUEST_TYPE_GENERATION_ONLY), ["type is REQUEST_TYPE_GENERATION_ONLY"]),
    "unknown type": (with_ids(type=9), ["type is 9"]),
    "unknown field": (Request.FromString(with_ids().SerializeToString() + b"\xf8\x07\x01"), ["field number 127"]),
}


@pytest.mark.parametrize("name", BAD)
def test_a_refusal_names_field_value_and_limit(_shared_context, _shared_generation, name):
    request, words = BAD[name]
    for serve in lambda one: list(_shared_generation.stream(one)), _shared_context.prefill:
        with refused("INVALID_ARGUMENT", *words):
            serve(request)


def test_another_model_and_an_oversized_message(tiny, _shared_generation):
    with refused("NOT_FOUND", "model is 'other\\n"):
        _shared_generation.generate(with_ids(model="other\n" * 100_000))
    assert _shared_generation.generate(with_ids(model=tiny, max_tokens=1)).is_final
    with refused("RESOURCE_EXHAUSTED", 64 << 20):
        _shared_generation.generate(Request(prompt="z" * (65 << 20)))


def test_extreme_but_valid_values(_shared_generation):
    def ids(**settings):
        return answer(_shared_generation.generate(cold_request(9, **settings)))["ids"]

    greedy = ids(temperature=None)
    assert (
        ids(temperature=1e-40)
        == ids(temperature=0, top_k=50)
        == ids(top_k=1)
        == ids(top_p=1e-40)
        == ids(min_p=1)
        == greedy
    )
    assert ids(seed=0) == ids(seed=0, top_k=2**31 - 1) == ids(seed=0, temperature=None, top_p=1) != greedy
    assert ids(seed=2**64 - 1, temperature=3e38, top_p=0.9, min_p=1e-40) != ids(seed=0, temperature=3e38)


@pytest.mark.parametrize("small_side", ["context", "generation"])
@pytest.mark.slow
def test_a_prompt_beyond_either_pool_is_refused_for_good(tiny, small_side):
    pools = {"context": 2048, "generation": 2048, small_side: 128}
    with (
        Server("context", tiny, kv_cache_max_tokens=pools["context"]) as context,
        Server("generation", tiny, kv_cache_max_tokens=pools["generation"], context=context.address) as generation,
    ):
        with refused("INVALID_ARGUMENT", "128 tokens", "KV pool"):
            generation.generate(cold_request(128))
        assert sources(generation.generate(cold_request(127))) == (0, 127, 0)
        context.assert_idle()
        generation.assert_idle()
