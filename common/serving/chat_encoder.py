"""Encodes a chat so that only the template writes control tokens, and message text stays text.

A control token is a special token, or another added token with which the template delimits turns. The remaining added
tokens, such as Qwen's `</think>`, appear in output text that clients send back, so they are ordinary vocabulary.

Each chat is rendered twice: unchanged, and with every character that occurs in a control token masked in its messages.
A control token in the masked text can only come from the template, however that trims, splits or joins the messages.
If the unchanged text encodes to the same control tokens, its ids are those of `apply_chat_template`. Otherwise it is
encoded by a tokenizer that knows the control tokens only by random aliases, which replace the template's.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import cast

import tokenizers

from common.serving.chat_template import ChatTemplate, Message
from common.serving.encoding import encode_text

# Masks are surrogate code points, which a protobuf string cannot contain.
_MASK_CODE_POINTS = range(0xD800, 0xE000)
_JSON_ESCAPED_CHARACTERS = '"\\'
_UNASSIGNED_CHARACTER = "\U0010fffd"


class ChatEncoder:
    def __init__(self, backend: tokenizers.Tokenizer, template: ChatTemplate) -> None:
        self._backend, self._template = backend, template
        added_tokens, delimiter_text = backend.get_added_tokens_decoder(), template.render_delimiter_probe()
        self._control_ids = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.content.strip() and (token.special or _is_delimiter(token.content, delimiter_text))
        }
        self._control_id_set = frozenset(self._control_ids.values())
        self._control_pattern = _compile_alternatives(self._control_ids)
        self._aliased = _AliasedTokenizer(backend, self._control_id_set)

        # Whitespace and quotes stay unmasked, so that `trim` and `tojson` treat both renderings alike.
        alphabet = {character for character in "".join(self._control_ids) if not character.isspace()}
        code_points = sorted(map(ord, alphabet.difference(_JSON_ESCAPED_CHARACTERS)))
        self._mask_table = dict(zip(code_points, _MASK_CODE_POINTS, strict=False))
        self._unmask_table = {mask: code_point for code_point, mask in self._mask_table.items()}
        # So do the strings that the template may search a message for, unless they overlap with a control token.
        control_text = "\0".join(self._control_ids)
        self._keyword_pattern = _compile_alternatives(
            constant
            for constant in template.string_constants
            if constant.strip() and constant not in control_text and not self._control_pattern.search(constant)
        )

    def encode(self, messages: Sequence[Message], timestamp: int, max_token_count: int) -> list[int]:
        messages = self._template.resolve_roles(messages)
        text = self._template.render(messages, timestamp)
        token_ids = encode_text(self._backend, text, max_token_count).ids
        masked_text = self._template.render([self._mask_message(message) for message in messages], timestamp)
        matches = list(self._control_pattern.finditer(masked_text))
        expected_ids = [self._control_ids[match[0]] for match in matches]
        actual_ids = [token_id for token_id in token_ids if token_id in self._control_id_set]
        if actual_ids == expected_ids:
            return list(token_ids)
        # A token with `normalized` or `single_word` set does not match everywhere that the template writes it.
        fields = (value for message in messages for value in message.values())
        if len(actual_ids) < len(expected_ids) and not any(map(self._control_pattern.search, fields)):
            return list(token_ids)

        if len(text) != len(masked_text):  # the template has branched on masked text, so offsets do not carry over
            text = masked_text.translate(self._unmask_table)
        parts, offset = list[str](), 0
        for match, token_id in zip(matches, expected_ids, strict=True):
            parts += text[offset : match.start()], self._aliased.aliases[token_id]
            offset = match.end()
        return self._aliased.encode("".join(parts) + text[offset:])

    def _mask_message(self, message: Message) -> Message:
        """The role stays unmasked: it has been validated, and a template may build a control token from it."""
        return {key: value if key == "role" else self._mask_text(value) for key, value in message.items()}

    def _mask_text(self, text: str) -> str:
        parts = self._keyword_pattern.split(text)  # keywords are at the odd indices
        parts[::2] = [part.translate(self._mask_table) for part in parts[::2]]
        return "".join(parts)


class _AliasedTokenizer:
    """Shares the model of `backend`, and emits a control token only for its alias."""

    def __init__(self, backend: tokenizers.Tokenizer, control_ids: frozenset[int]) -> None:
        model, secret = backend.model, secrets.token_hex(16)
        self._backend = tokenizers.Tokenizer(model)
        self._backend.normalizer, self._backend.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        self.aliases = {token_id: f"\0{secret}{token_id}\0" for token_id in control_ids}
        added_tokens = backend.get_added_tokens_decoder()
        for token_id, alias in self.aliases.items():
            token = added_tokens[token_id]
            added_tokens[token_id] = tokenizers.AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        self._backend.add_tokens(list(added_tokens.values()))

        # The model's own vocabulary may contain a control token too. From there it is spelled character by character,
        # except for the unknown token, which stands for characters that have no spelling.
        special_ids = control_ids.difference(self._tokenize_character(_UNASSIGNED_CHARACTER))
        self._replacements = {
            token_id: [
                character_id
                for character in model.id_to_token(token_id) or ""
                for character_id in self._tokenize_character(character)
                if character_id not in special_ids
            ]
            for token_id in special_ids
        }
        for token_id, token in added_tokens.items():
            self._replacements[cast(int, self._backend.token_to_id(token.content))] = [token_id]

    def _tokenize_character(self, character: str) -> list[int]:
        try:
            return [token.id for token in self._backend.model.tokenize(character)]
        except Exception:  # the library raises this class if the model lacks both `character` and an unknown token
            return []

    def encode(self, text: str) -> list[int]:
        token_ids = encode_text(self._backend, text).ids
        return [result for token_id in token_ids for result in self._replacements.get(token_id, (token_id,))]


def _is_delimiter(content: str, delimiter_text: str) -> bool:
    return content in delimiter_text and not content.strip().isalnum()


def _compile_alternatives(strings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern with one group, which matches the longest of `strings` at the leftmost offset."""
    alternatives = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")
