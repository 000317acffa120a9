"""Text and conversations to token ids, and token ids to text."""

import functools
import re
from collections.abc import Sequence

import tokenizers
from jinja2 import TemplateError

from common.errors import RequestError, quoted
from common.models.card import ModelCard
from common.serving.chat_encoder import ChatEncoder
from common.serving.chat_template import ChatTemplate
from common.serving.encoding import encode_text
from splitserve.v1 import ChatMessage

# A byte-level vocabulary writes printable bytes as themselves, and the others as the letters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_LETTERS = [*_PRINTABLE, *range(256, 512 - len(_PRINTABLE))]
_BYTE_OF_LETTER = dict(zip(map(chr, _LETTERS), [*_PRINTABLE, *sorted({*range(256)} - {*_PRINTABLE})], strict=True))


class Tokenizer:
    """A model without a tokenizer takes token ids only, and its output has no text."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._tables = tokenizers.Tokenizer.from_file(card.tokenizer_file) if card.tokenizer_file else None
        self.has_text = self._tables is not None
        added = self._tables.get_added_tokens_decoder() if self._tables else {}
        self.special_texts = {token_id: token.content for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(self.special_texts)

    def encode_prompt(self, text: str, max_token_count: int | None = None) -> list[int]:
        """Adds the tokenizer's leading and trailing tokens, such as BOS, unless `text` already has them."""
        encoding = encode_text(self._get_backend("prompt"), text, max_token_count, add_special_tokens=True)
        token_ids, is_added = list(encoding.ids), encoding.special_tokens_mask  # 0 for special tokens within `text`
        if 0 not in is_added:
            return token_ids
        start, stop = is_added.index(0), len(is_added) - is_added[::-1].index(0)
        prefix, body, suffix = token_ids[:start], token_ids[start:stop], token_ids[stop:]
        if body[: len(prefix)] == prefix:
            prefix = []
        if body[-len(suffix) :] == suffix:
            suffix = []
        return prefix + body + suffix

    def encode_chat(self, messages: Sequence[ChatMessage], timestamp: int, max_token_count: int) -> list[int]:
        """`timestamp` is the Unix time that the chat template sees."""
        conversation = [
            {"role": message.role, "content": message.content} | ({"name": message.name} if message.name else {})
            for message in messages
        ]
        return self._chat_encoder.encode(conversation, timestamp, max_token_count)

    @functools.cached_property
    def _chat_encoder(self) -> ChatEncoder:
        if self._card.chat_template is None:
            raise RequestError("messages: the model has no chat template; send prompt or input_token_ids")
        try:
            template = ChatTemplate(self._card.chat_template, self._card.special_tokens)
        except TemplateError as error:
            raise RequestError(f"messages: the model's chat template is invalid: {quoted(str(error))}") from error
        return ChatEncoder(self._get_backend("messages"), template)

    def _get_backend(self, field: str) -> tokenizers.Tokenizer:
        if self._tables is None:
            raise RequestError(f"{field}: the model has no tokenizer; send input_token_ids")
        return self._tables

    def decode(self, ids: list[int], skips_special: bool = True) -> str:
        return str(self._tables.decode(ids, skips_special)) if self._tables else ""

    def bytes_of(self, token: int) -> bytes | None:
        """What it adds in the middle of a text. None if the tokenizer does not know it."""
        if not (self._tables and (name := self._tables.id_to_token(token))):
            return None
        # After another token, since a decoder may drop the space that a text begins with.
        text = self.decode([token, token], False)[len(alone := self.decode([token], False)) :]
        if "\ufffd" not in alone:
            return text.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF_LETTER.__getitem__, name)) if set(name) <= _BYTE_OF_LETTER.keys() else alone.encode()
