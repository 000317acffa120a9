"""stream_options.continuous_usage_stats, with the semantics that vLLM gives it."""

from collections import Counter

from tests.support.http import openai_client
from tests.support.servers import prompt_of

CONTINUOUS_USAGE = {"include_usage": True, "continuous_usage_stats": True}
SETTINGS = {"model": "", "max_tokens": 5, "n": 2, "stream": True, "extra_body": {"ignore_eos": True}}
MESSAGES = [{"role": "user", "content": "the dog"}]


def test_a_chat_chunk_counts_the_tokens_of_its_choice(generation):
    with openai_client(generation) as client:
        *chunks, last_chunk = client.chat.completions.create(
            messages=MESSAGES, logprobs=True, stream_options=CONTINUOUS_USAGE, **SETTINGS
        )
    token_counts = Counter()
    for chunk in chunks:
        [choice] = chunk.choices
        token_counts[choice.index] += 0 if choice.delta.role else len(choice.logprobs.content)
        assert chunk.usage.completion_tokens == token_counts[choice.index]
        assert chunk.usage.total_tokens == last_chunk.usage.prompt_tokens + token_counts[choice.index]
    assert (token_counts, last_chunk.usage.completion_tokens) == ({0: 5, 1: 5}, 10)


def test_a_completion_chunk_counts_only_its_own_prompt(generation):
    with openai_client(generation) as client:
        *chunks, last_chunk = client.completions.create(
            prompt=[prompt_of(3), prompt_of(7)], stream_options=CONTINUOUS_USAGE, **SETTINGS
        )
    usages = {chunk.choices[0].index: (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks}
    assert usages == {0: (3, 5), 1: (3, 5), 2: (7, 5), 3: (7, 5)}
    assert (last_chunk.usage.prompt_tokens, last_chunk.usage.completion_tokens) == (10, 20)


def test_continuous_usage_requires_include_usage(generation):
    with openai_client(generation) as client:
        options = {"continuous_usage_stats": True}
        chunks = list(client.chat.completions.create(messages=MESSAGES, stream_options=options, **SETTINGS))
    assert {chunk.usage for chunk in chunks} == {None}
