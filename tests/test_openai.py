"""The OpenAI API through the pair and the official client, against gRPC and transformers."""

import json
import secrets
from types import SimpleNamespace

import jsonschema
import openai
import pytest

from generation_server.openai_api.parameters import Chat, read_parameters
from generation_server.openai_api.translation import requests_of
from splitserve import make_request
from tests.support.checkpoints import END_ID, oracle_log_probs
from tests.support.http import fetch, openai_client
from tests.support.servers import prompt_of

PROMPT = "the quick café 日本語 dog"
TURNS = [{"role": "system", "content": "the fox"}, {"role": "user", "content": "the dog"}]
SETTINGS = {"max_tokens": 24, "temperature": 0.9, "seed": 11}
ENDLESS = {"ignore_eos": True}


@pytest.fixture
def client(generation):
    with openai_client(generation) as client:
        yield client


def beams(server, prompt, **settings):
    return [one.beams[0] for one in server.generate_all(make_request(prompt, **SETTINGS | settings))]


def joined(chunks):
    """A stream of completions as the choices of a whole answer."""
    choices = {}
    for piece in (choice.model_dump() for chunk in chunks for choice in chunk.choices):
        if (whole := choices.setdefault(piece["index"], piece)) is not piece:
            assert whole["finish_reason"] is None
            whole |= {"text": whole["text"] + piece["text"], "finish_reason": piece["finish_reason"]}
            for name, values in (piece["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def test_the_model_is_listed(client, tiny):
    assert [model.id for model in client.models.list()] == [tiny] == [client.models.retrieve(tiny).id]
    for call in lambda: client.models.retrieve("other"), lambda: client.completions.create(model="other", prompt="a"):
        with pytest.raises(openai.NotFoundError, match="model is 'other'"):
            call()


@pytest.mark.parametrize(
    ("given", "own"),
    [
        ({}, {}),
        ({"temperature": 0}, {"temperature": 0}),
        ({"temperature": None, "max_tokens": None}, {"temperature": 1, "max_tokens": 16}),
        ({"top_k": 5, "top_p": 0.8}, {"top_k": 5, "top_p": 0.8}),
        ({"top_k": -1, "min_p": 0.3, "seed": -1}, {"min_p": 0.3, "seed": 2**64 - 1}),
        ({"presence_penalty": -2, "frequency_penalty": 0.5}, {"presence_penalty": -2, "frequency_penalty": 0.5}),
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"logit_bias": {END_ID: 100}, "min_tokens": 7}, {"bias": {END_ID: 100}, "min_tokens": 7}),
        ({"logit_bias": {END_ID: 100}, "ignore_eos": True}, {"bias": {END_ID: 100}, "end_id": -1}),
        ({"best_of": 1, "suffix": None, "user": "x", "stop": [], "tools": [], "anything": None}, {}),
    ],
)
def test_a_completion_is_what_grpc_gives(client, unsplit, tiny, given, own):
    [beam] = beams(unsplit, PROMPT, **own)
    got = client.completions.create(model=tiny, prompt=PROMPT, extra_body=SETTINGS | given)
    [choice], count = got.choices, len(beam.output_token_ids)
    assert (choice.text, got.usage.completion_tokens, choice.logprobs) == (beam.text, count, None)
    assert choice.finish_reason == ("length" if count == (SETTINGS | own)["max_tokens"] else "stop")


@pytest.mark.parametrize("prompts", [[PROMPT, "the fox", "a"], [prompt_of(70), prompt_of(3), prompt_of(200)]])
def test_each_prompt_of_a_list_has_its_own_hand_off_and_choices(client, generation, unsplit, tiny, prompts):
    expected = [beam.text for prompt in prompts for beam in beams(unsplit, prompt, num_return_sequences=2, end_id=-1)]
    before = generation.metric("prompt_tokens_total", source="transferred")
    extra = ENDLESS | {"cache_salt": secrets.token_hex(8)}
    whole = client.completions.create(model=tiny, prompt=prompts, n=2, extra_body=extra, **SETTINGS)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert generation.metric("prompt_tokens_total", source="transferred") - before == whole.usage.prompt_tokens
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 6 * 24

    streaming = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": extra}
    *chunks, last = client.completions.create(model=tiny, prompt=prompts, n=2, **streaming, **SETTINGS)
    assert joined(chunks) == [choice.model_dump() for choice in whole.choices]
    assert (last.choices, last.usage, {chunk.usage for chunk in chunks}) == ([], whole.usage, {None})


def test_a_stop_ends_the_text_before_it(client, unsplit, tiny):
    [beam] = beams(unsplit, PROMPT, end_id=-1)
    stop = next(letter for letter in beam.text[5:] if letter.isalnum())
    for given in stop, ["never", stop]:
        [choice] = client.completions.create(
            model=tiny, prompt=PROMPT, stop=given, extra_body=ENDLESS, **SETTINGS
        ).choices
        assert (choice.text, choice.finish_reason) == (beam.text.partition(stop)[0], "stop")


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_echo_scores_the_prompt_as_transformers_does(client, oracle, tiny, tiny_tokenizer, max_tokens):
    settings = SETTINGS | {"model": tiny, "max_tokens": max_tokens, "echo": True, "logprobs": 3, "n": 2}
    text, ids = f"{PROMPT}<end>ü", tiny_tokenizer.encode(f"{PROMPT}<end>ü")
    truth = oracle_log_probs(oracle, ids[:1], ids[1:])
    whole = client.completions.create(prompt=text, extra_body=ENDLESS, **settings)
    assert whole.usage.completion_tokens == 2 * max_tokens
    for choice in whole.choices:
        scores = choice.logprobs
        assert choice.text.startswith(text) and len(scores.tokens) == len(ids) + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1 : len(ids)] == pytest.approx(
            truth[range(len(truth)), ids[1:]].tolist(), abs=3e-4
        )
        for place, (token, top) in enumerate(zip(scores.tokens[1 : len(ids)], scores.top_logprobs[1:], strict=False)):
            assert sorted(top.values())[-3:] == pytest.approx(truth[place].sort().values[-3:].tolist(), abs=3e-4)
            assert token in top
        assert scores.text_offset[: len(ids)] == [
            start for start, _ in tiny_tokenizer(text, return_offsets_mapping=True).offset_mapping
        ]
    for prompt in text, ids:
        chunks = client.completions.create(prompt=prompt, stream=True, extra_body=ENDLESS, **settings)
        assert joined(chunks) == [choice.model_dump() for choice in whole.choices]


def test_a_chat_is_what_grpc_gives(client, unsplit, tiny):
    expected = beams(unsplit, TURNS, num_return_sequences=2, log_probs=True, top_log_probs=2, end_id=-1)
    settings = SETTINGS | {"model": tiny, "n": 2, "logprobs": True, "top_logprobs": 2, "extra_body": ENDLESS}
    whole = client.chat.completions.create(messages=TURNS, **settings)
    parts = [
        {"role": "developer", "content": "the fox"},
        {"role": "user", "content": [{"type": "text", "text": "the dog"}]},
    ]
    chunks = list(client.chat.completions.create(messages=parts, stream=True, **settings))
    for choice, beam in zip(whole.choices, expected, strict=True):
        tokens = choice.logprobs.content
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", beam.text, "length")
        assert [one.logprob for one in tokens] == list(beam.log_probs)
        assert [[top.logprob for top in one.top_logprobs] for one in tokens] == [
            list(top.log_probs) for top in beam.top_log_probs
        ]
        assert (
            b"".join(bytes(one.bytes) for one in tokens if one.token != "<end>").decode(errors="replace") == beam.text
        )
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert "".join(piece.delta.content for piece in pieces) == beam.text
        assert [one for piece in pieces[1:] for one in piece.logprobs.content] == tokens

    with client.chat.completions.stream(messages=TURNS, **settings) as stream:
        assert [one.logprobs for one in stream.until_done().current_completion_snapshot.choices] == [
            one.logprobs for one in whole.choices
        ]

    again = [*TURNS, whole.choices[0].message.model_dump() | {"parsed": {"a": 1}}, TURNS[1]]
    reply = client.chat.completions.create(model=tiny, messages=again, max_completion_tokens=3, extra_body=ENDLESS)
    assert reply.usage.completion_tokens == 3


def test_response_format_is_followed(client, tiny):
    fields = {"yes": {"type": "boolean"}, "nothing": {"const": None}, "size": {"enum": [1, 20]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    def ask(form):
        got = client.chat.completions.create(model=tiny, messages=TURNS, response_format=form, max_tokens=99, seed=1)
        return got.choices[0].message.content

    jsonschema.validate(
        json.loads(ask({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})), schema
    )
    assert ask({"type": "json_object"}).startswith("{") and not ask({"type": "text"}).startswith("{")


def test_a_lowered_max_tokens_is_reported(client, tiny):
    got = client.completions.create(model=tiny, prompt=prompt_of(1020), max_tokens=99, extra_body=ENDLESS)
    assert got.usage.completion_tokens == 4 and "lowered from 99 to 4" in got.warnings[0]


def user(**fields):
    return {"messages": [{"role": "user", "content": "a"} | fields]}


def with_schema(schema, **fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema} | fields}}


def test_parameters_that_cannot_change_the_response_are_accepted(client, tiny):
    expected = client.chat.completions.create(model=tiny, messages=TURNS, **SETTINGS)
    part = {"type": "text", "text": "the dog", "prompt_cache_breakpoint": {"mode": "explicit"}}
    vllm_defaults = {"add_generation_prompt": True, "add_special_tokens": False, "stop_token_ids": [], "priority": 0}
    actual = client.chat.completions.create(
        model=tiny,
        messages=[TURNS[0], {"role": "user", "content": [part], "name": "ada"}],
        metadata={"team": "search"},
        store=True,
        prompt_cache_key="key",
        prompt_cache_retention="24h",
        safety_identifier="user-1",
        service_tier="flex",
        prediction={"type": "content", "content": "the fox"},
        stream_options={"include_obfuscation": True},
        extra_body=vllm_defaults,
        **SETTINGS,
    )
    assert actual.choices == expected.choices


def test_a_message_name_is_copied_to_the_request():
    parameters = read_parameters(json.dumps(user(name="ada")).encode(), Chat, max_seq_len=1024)
    card = SimpleNamespace(defaults=SimpleNamespace(do_sample=True), architecture=SimpleNamespace(encoder=None))
    [request] = requests_of(parameters, SimpleNamespace(card=card, options=SimpleNamespace(model="model")))
    assert request.messages[0].name == "ada"


@pytest.mark.parametrize("number", ["1234567890123456789", "123456789012345678901234567890", "0.12345678901234567891"])
def test_a_number_in_response_format_is_not_rounded(generation, number):
    body = json.dumps(user() | with_schema({"enum": ["NUMBER"]})).replace('"NUMBER"', number)
    status, text = fetch(f"{generation.url}/v1/chat/completions", body.encode())
    assert (status, json.loads(text)["choices"][0]["message"]["content"]) == (200, number)


REFUSED = [
    ({"suffix": "x"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"prompt": None}, "prompt"),
    *(({"prompt": prompt}, "prompt") for prompt in ("", [], [[]], ["a", 1], [1, 999], [[1], [1] * 2000], ["a"] * 1025)),
    ({"prompt": [2**40]}, "prompt[0]"),
    *(({name: -2}, name) for name in ("temperature", "top_p", "top_k", "min_p", "min_tokens", "logprobs", "n")),
    *(({name: "x"}, name) for name in ("temperature", "stream", "seed", "logit_bias", "stream_options")),
    ({"temperature": 1e300}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2**31}, "max_tokens"),
    ({"n": 999}, "n"),
    ({"logit_bias": {999: 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stream_options": {"other": True}}, "stream_options.other"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (with_schema({"type": "nonsense"}), "response_format"),
    (with_schema({"title": "x" * 300_000}), "response_format"),
    ({"messages": []}, "messages"),
    (user(role="usr"), "messages"),
    (user(name=5), "messages[0].name"),
    (user() | {"add_generation_prompt": False}, "add_generation_prompt"),
    (user() | {"add_special_tokens": True}, "add_special_tokens"),
    (user() | {"reasoning_effort": "high"}, "reasoning_effort"),
    (with_schema({"type": "array", "uniqueItems": True}, strict=True), "response_format"),
    (user(content=None), "messages[0].content"),
    (user(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type"),
    (user() | {"tools": [{"type": "function"}]}, "tools"),
    (user() | {"top_logprobs": 2}, "top_logprobs"),
    (user() | {"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
    (user() | {"max_completion_tokens": 0}, "max_completion_tokens"),
    (user() | {"max_completion_tokens": 2, "max_tokens": 3}, "max_tokens"),
    (user() | {"echo": True}, "echo"),
    ({"prompt": ["a"] * 1000, "logit_bias": dict.fromkeys(range(999), 1)}, "logit_bias"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_the_parameter(generation, stream):
    for body, parameter in REFUSED:
        path, base = ("chat/completions", {}) if "messages" in body else ("completions", {"prompt": "a"})
        status, text = fetch(f"{generation.url}/v1/{path}", base | {"stream": stream} | body)
        error = json.loads(text).get("error", {})
        assert (status, error.get("param")) == (400, parameter), text
        assert parameter in error["message"] and "sampling_config" not in text


def test_what_is_no_call_is_refused(generation, context):
    url = f"{generation.url}/v1/completions"
    for body in b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a": ' + b"[" * 100_000:
        status, text = fetch(url, body)
        assert status == 400 and "not a JSON object" in text
    assert "opening brackets" in fetch(url, {"prompt": [[1]] * 200_000})[1]
    assert "commas" in fetch(url, {"prompt": [1] * 2_000_000})[1]
    assert "at index 1 of the list: prompt[0] is 999" in fetch(url, {"prompt": [[1], [999]]})[1]
    assert "Content-Encoding" in fetch(url, {"prompt": "a"}, {"Content-Encoding": "gzip"})[1]
    assert "Content-Type" in fetch(url, {"prompt": "a"}, {"Content-Type": "text/plain"})[1]
    others = url, f"{generation.url}/v1/embeddings", f"{context.url}/v1/models", f"{generation.url}/health"
    assert [fetch(other)[0] for other in others] == [405, 404, 404, 200]


def test_a_non_strict_schema_is_served_with_one_warning(client, tiny):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True}
    expected = ['JSON Schema: "uniqueItems" is not enforced']
    settings = {"model": tiny, "messages": TURNS, "n": 2}
    assert client.chat.completions.create(**settings, **with_schema(schema)).warnings == expected
    chunks = client.chat.completions.create(**settings, **with_schema(schema, strict=False), stream=True)
    assert [warning for chunk in chunks for warning in getattr(chunk, "warnings", [])] == expected
