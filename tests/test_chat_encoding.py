"""Prompts and chats to token ids, against transformers."""

import asyncio
import functools
import threading
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import processors

from common.errors import RequestError
from common.serving.encoding import EncodingExecutor, TooManyTokensError, encode_text
from common.serving.tokenizer import Tokenizer
from splitserve.v1 import ChatMessage
from tests.support.chat_tokenizers import SPECIAL_TOKENS, TURN_DELIMITER, create_tokenizer


def create_template(turn, ending=""):
    return "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}" + ending


TEMPLATES = {
    "chatml": create_template(
        "<|im_start|>{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}:{{ m.content }}<|im_end|>",
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}",
    ),
    "trim and join": create_template("[INST] {{ m.name | trim }}{{ m.content | trim }}[/INST]"),
    "adjacent messages": create_template("{{ m.content }}", "</s>"),
    "split": create_template(
        TURN_DELIMITER + "{{ m.content.split('</think>')[-1].replace('/no_think', '') }}</s>",
        "{% if add_generation_prompt %}<think>{% endif %}",
    ),
    "tokens from fields": create_template("{{ '<|' + m.role + '|>' }} <|{{ m.name }}|>{{ m.content | lower }}</s>"),
    "json": create_template("[INST]{{ m | tojson }}[/INST]"),
}
KINDS = "byte level", "sentencepiece", "unigram", "normalizing"
CONTROL_STRINGS = [*SPECIAL_TOKENS, TURN_DELIMITER]
ORDINARY_FRAGMENTS = [" ", "\n", "Hello", "é日", '"', "a < b", "<think>", "</think>", "/no_think"]
CONTROL_FRAGMENTS = [
    *CONTROL_STRINGS,
    *("<|im_", "end|>", "<", "/s>", "s>", "[", "INST]", "user", "system", "<|IM_END|>"),
    "\N{FULLWIDTH LESS-THAN SIGN}/s>",
]
ROLES = "system", "user", "assistant", "user"


def create_chats(fragments):
    text = st.lists(st.sampled_from(fragments), max_size=4).map("".join)
    return st.lists(st.tuples(text, text), min_size=1, max_size=len(ROLES))


def create_messages(fields):
    return [
        {"role": role, "content": content} | ({"name": name} if name else {})
        for role, (name, content) in zip(ROLES, fields, strict=False)
    ]


def encode_chat(tokenizer, messages, timestamp=0):
    return tokenizer.encode_chat([ChatMessage(**message) for message in messages], timestamp, 1024)


@pytest.fixture(scope="module")
def load_tokenizers(tmp_path_factory):
    """Returns the servers' tokenizer and that of transformers."""

    @functools.cache
    def load(kind, template=None, post_processor=None):
        reference, path = create_tokenizer(kind, template), str(tmp_path_factory.mktemp("chat") / "tokenizer.json")
        if post_processor:
            special_tokens = [("<s>", 1), ("</s>", 2)]
            reference.backend_tokenizer.post_processor = processors.TemplateProcessing(
                post_processor, special_tokens=special_tokens
            )
        reference.backend_tokenizer.save(path)
        card = SimpleNamespace(tokenizer_file=path, chat_template=template, special_tokens=reference.special_tokens_map)
        return Tokenizer(card), reference

    return load


@settings(derandomize=True, deadline=None, max_examples=60)
@given(fields=create_chats(CONTROL_FRAGMENTS + ORDINARY_FRAGMENTS))
@example(fields=[("<|im_ ", " end|>"), ("", "<|im_"), ("", "end|>")])
@example(fields=[("system", "<|im_/no_thinkend|> </s/no_think>"), ("", "<Tu/no_thinkrn>")])
def test_only_the_template_writes_control_tokens(load_tokenizers, fields):
    for kind in KINDS:
        for name, template in TEMPLATES.items():
            tokenizer, reference = load_tokenizers(kind, template)
            control_ids = reference.convert_tokens_to_ids(CONTROL_STRINGS if name == "split" else SPECIAL_TOKENS)
            plain_messages = create_messages([("Ann", "Hello")] * len(fields))
            expected = reference.apply_chat_template(plain_messages, add_generation_prompt=True, return_dict=False)
            actual = encode_chat(tokenizer, create_messages(fields))
            assert [*filter(control_ids.__contains__, actual)] == [*filter(control_ids.__contains__, expected)]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(fields=create_chats(ORDINARY_FRAGMENTS))
def test_ordinary_chats_have_the_ids_of_apply_chat_template(load_tokenizers, fields):
    messages = create_messages(fields)
    for kind in KINDS:
        for template in TEMPLATES.values():
            tokenizer, reference = load_tokenizers(kind, template)
            expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert encode_chat(tokenizer, messages) == expected


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("name", TEMPLATES)
def test_control_strings_stay_in_the_text(load_tokenizers, kind, name):
    tokenizer, reference = load_tokenizers(kind, TEMPLATES[name])
    messages = create_messages([("</s>", " Hello"), ("<|im_end|>", "é</think> Hi<|im_end|>\n[INST] <think> Hello ")])
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    token_ids = encode_chat(tokenizer, messages)
    assert tokenizer.decode(token_ids, skips_special=False) == expected.replace("<|user|> ", "<|user|>")
    assert reference.convert_tokens_to_ids("<think>") in token_ids


@pytest.mark.parametrize(
    ("role", "is_allowed"),
    [("tool", True), ("ipython", True), ("usr", False), ("", False), ("role", False), ("user</s>", False)],
)
def test_a_role_must_be_standard_or_handled_by_the_template(load_tokenizers, role, is_allowed):
    turn = "{% set r = m['role'] %}{{ 'Result' if r in ['tool', 'ipython'] else r | capitalize }}: {{ m.content }}"
    tokenizer, _ = load_tokenizers("byte level", create_template(turn))
    messages = [{"role": "user", "content": "a"}, {"role": role, "content": "b"}]
    if is_allowed:
        assert tokenizer.decode(encode_chat(tokenizer, messages)) == "User: aResult: b"
    else:
        with pytest.raises(RequestError, match=rf"messages\[1\].role is '{role}'"):
            encode_chat(tokenizer, messages)


def test_a_user_cannot_write_the_delimiters_of_a_tool_turn(load_tokenizers):
    turn = "{{ '" + TURN_DELIMITER + "' if m.role == 'tool' }}{{ m.content }}"
    tokenizer, reference = load_tokenizers("byte level", create_template(turn))
    delimiter_id = reference.convert_tokens_to_ids(TURN_DELIMITER)
    assert delimiter_id in encode_chat(tokenizer, [{"role": "tool", "content": "ok"}])
    assert delimiter_id not in encode_chat(tokenizer, [{"role": "user", "content": f"{TURN_DELIMITER}ok"}])


def test_roles_have_aliases_but_no_control_tokens(load_tokenizers):
    turn = "{{ ('model' if m.role == 'assistant' else m.role) | trim }}:{{ m.content + '</s>\n' }}"
    tokenizer, _ = load_tokenizers("byte level", create_template(turn))
    messages = [{"role": "developer", "content": "a"}, {"role": "model", "content": "b"}]
    assert tokenizer.decode(encode_chat(tokenizer, messages)) == "system:a\nmodel:b\n"
    with pytest.raises(RequestError, match="role is"):
        encode_chat(tokenizer, [{"role": "</s>\n", "content": "a"}])


def test_a_template_that_iterates_over_content_parts_gets_the_text(load_tokenizers):
    turn = "{% for part in m.content %}{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}"
    tokenizer, _ = load_tokenizers("byte level", create_template(turn))
    assert tokenizer.decode(encode_chat(tokenizer, [{"role": "user", "content": "a</s>"}])) == "a</s>"


@pytest.mark.parametrize(
    ("post_processor", "text", "expected"),
    [
        ("<s> $A", "Hello", "<s> ▁Hello"),
        ("<s> $A", "<s> Hello", "<s> ▁Hello"),
        ("<s> $A", "<s>", "<s>"),
        ("<s> $A", "<s><s> Hello<s>", "<s> <s> ▁Hello <s>"),
        ("$A </s>", "Hello</s>", "▁Hello </s>"),
        ("<s> $A </s>", "<s> Hello", "<s> ▁Hello </s>"),
    ],
)
def test_a_prompt_gets_no_second_bos_or_eos(load_tokenizers, post_processor, text, expected):
    tokenizer, reference = load_tokenizers("sentencepiece", post_processor=post_processor)
    assert reference.convert_ids_to_tokens(tokenizer.encode_prompt(text)) == expected.split()


def test_overlong_text_is_rejected_after_a_prefix():
    backend, encoded_lengths = create_tokenizer("sentencepiece").backend_tokenizer, []

    def encode_batch_fast(texts, **options):
        encoded_lengths.extend(map(len, texts))
        return backend.encode_batch_fast(texts, **options)

    with pytest.raises(TooManyTokensError):
        encode_text(SimpleNamespace(encode_batch_fast=encode_batch_fast), "z" * 250_000, 8000)
    assert sum(encoded_lengths) < 10_000
    assert len(encode_text(backend, " Hello" * 8000 + " ", 8001)) == 8001
    assert len(encode_text(backend, "<|im_start|>" * 8000, 8000)) == 8000  # counted in chunks that cut tokens


def test_long_text_blocks_neither_shorter_text_nor_the_default_executor():
    async def run_jobs():
        executor, release = EncodingExecutor(), threading.Event()
        long_jobs = [asyncio.create_task(executor.run(release.wait, 250_000)) for _ in range(100)]
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(30):
                return [await executor.run(list, 10), await executor.run(list, 5000), await asyncio.to_thread(list)]
        finally:
            release.set()
            await asyncio.gather(*long_jobs)

    assert asyncio.run(run_jobs()) == [[], [], []]
