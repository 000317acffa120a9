"""Runs the tokenizer so that long text delays neither the event loop nor shorter text."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tokenizers

from common.resources import usable_cores

_MAX_INLINE_CHARACTERS = 2000  # about a millisecond on the event loop
_CHUNK_CHARACTERS = 8192
_MAX_EXTRA_TOKENS_PER_CHUNK = 64  # that cutting a word at a chunk boundary can add
_TYPICAL_MAX_CHARACTERS_PER_TOKEN = 6


class TooManyTokensError(Exception):
    """A prefix of the text already exceeds `max_token_count`."""


def encode_text(
    backend: tokenizers.Tokenizer, text: str, max_token_count: int | None = None, add_special_tokens: bool = False
) -> tokenizers.Encoding:
    """Text that is unlikely to fit `max_token_count` is first counted in chunks, so that rejecting it costs little."""
    if max_token_count and len(text) > max(_CHUNK_CHARACTERS, _TYPICAL_MAX_CHARACTERS_PER_TOKEN * max_token_count):
        min_token_count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            min_token_count += len(encode_text(backend, chunk)) - _MAX_EXTRA_TOKENS_PER_CHUNK
            if min_token_count > max_token_count:
                raise TooManyTokensError
    # Only the batch methods release the GIL.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding


class EncodingExecutor:
    """Has a thread pool for each size class, so text queues only behind text of at most four times its length.

    The pools are separate from asyncio's default executor, which name resolution and large responses need.
    """

    def __init__(self) -> None:
        thread_count = max(1, usable_cores() // 2)
        self._pools = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(thread_count, "tokenizer"))

    async def run(self, encode: Callable[[], list[int]], character_count: int) -> list[int]:
        if character_count <= _MAX_INLINE_CHARACTERS:
            return encode()
        size_class = character_count.bit_length() // 2
        return await asyncio.get_running_loop().run_in_executor(self._pools[size_class], encode)
