"""SmolLM2-135M-Instruct from the Hub."""

import json
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from splitserve import make_request
from splitserve.v1 import FinishReason
from tests.support.checkpoints import REAL_MODEL, oracle_log_probs
from tests.support.servers import Server, answer, cold_request, in_two_calls, sources


@pytest.fixture(scope="module")
def pair():
    with Server("serve", REAL_MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def test_it_answers_a_question(pair, tokenizer):
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    result = pair.generate(make_request(turns))
    assert "Paris" in result.beams[0].text
    assert result.beams[0].text == tokenizer.decode(list(result.beams[0].output_token_ids))
    assert result.beams[0].finish_reason == FinishReason.FINISH_REASON_END_ID
    assert result.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    )


def test_log_probs_are_no_further_from_float32_than_those_of_transformers(pair, tokenizer):
    prompt = tokenizer.encode(topics["exceptions"])[:150]
    got = answer(pair.generate(cold_request(prompt, max_tokens=200)))
    picked = range(200), got["ids"]
    truth, theirs = (
        oracle_log_probs(REAL_MODEL, prompt, got["ids"], dtype)[picked] for dtype in (torch.float32, torch.bfloat16)
    )
    assert (torch.tensor(got["log_probs"]) - truth).abs().mean() <= (theirs - truth).abs().mean()


@pytest.mark.slow
def test_the_pair_equals_one_server_with_other_settings(pair, tokenizer):
    prompt = tokenizer.encode(topics["specialnames"][:5000])[:700]
    with Server("generation", REAL_MODEL, threads=1, max_num_tokens=37, tokens_per_page=256) as alone:
        expected = answer(alone.generate(cold_request(prompt, top_k=50)))
    for result in (
        pair.generate(cold_request(prompt, top_k=50)),
        in_two_calls(pair.context, pair, cold_request(prompt, top_k=50)),
    ):
        assert answer(result) == expected
        assert sources(result) == (0, 700, 0)


@pytest.fixture(scope="module")
def exact_pair():
    with Server("serve", REAL_MODEL, dtype="float32") as server:
        yield server


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [({"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}, None), ({"beam_width": 4}, {"num_beams": 4})],
)
@pytest.mark.slow
def test_penalties_and_beams_match_transformers_in_float32(exact_pair, tokenizer, settings, theirs):
    turns = [{"role": "user", "content": "Name one river."}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=20, **theirs or settings)[0, inputs.input_ids.shape[1] :]
    result = exact_pair.generate(make_request(turns, max_tokens=20, **settings))
    assert result.beams[0].text == tokenizer.decode(expected, skip_special_tokens=True)


def test_it_fills_in_a_schema(pair):
    schema = {"type": "object", "properties": {"capital": {"enum": ["Rome", "Paris", "Oslo"]}}, "required": ["capital"]}
    turns = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    result = pair.generate(make_request(turns, json_schema=schema | {"additionalProperties": False}))
    assert json.loads(result.beams[0].text) == {"capital": "Paris"}
