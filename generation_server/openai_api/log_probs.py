"""Log-probs in the two forms of the API, which give tokens as text."""

import codecs
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from common.serving.tokenizer import Tokenizer
from splitserve.v1 import TopLogProbs

Json = dict[str, Any]


class Scored(NamedTuple):
    token: int
    log_prob: float | None  # None for a prompt's first token
    likeliest: list[tuple[int, float]]


def scored(tokens: Sequence[int], log_probs: Sequence[float], tops: Sequence[TopLogProbs]) -> Iterator[Scored]:
    for place, (token, log_prob) in enumerate(zip(tokens, log_probs, strict=True)):
        yield Scored(
            token, log_prob, list(zip(tops[place].token_ids, tops[place].log_probs, strict=True)) if tops else []
        )


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.of = functools.cache(self._spell)  # no larger than the vocabulary

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A token that is not whole characters is shown by its bytes, or two such would look the same."""
        if (data := self._tokenizer.bytes_of(token)) is None:
            return f"token_id:{token}", b""
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data

    def for_chat(self, tokens: Iterator[Scored]) -> Json:
        def entry(token: int, log_prob: float | None) -> Json:
            text, data = self.of(token)
            return {"token": text, "logprob": log_prob, "bytes": list(data)}

        content = [entry(*one[:2]) | {"top_logprobs": [entry(*other) for other in one.likeliest]} for one in tokens]
        return {"content": content, "refusal": None}

    def for_completion(self, tokens: list[Scored], offsets: list[int]) -> Json:
        def likeliest(one: Scored) -> Json | None:
            """With the token itself. Of two that are spelled alike, the likelier stays."""
            if one.log_prob is None:
                return None
            found: Json = {}
            for token, log_prob in *one.likeliest, one[:2]:
                found.setdefault(self.of(token)[0], log_prob)
            return found

        return {
            "tokens": [self.of(one.token)[0] for one in tokens],
            "token_logprobs": [one.log_prob for one in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": offsets,
        }


class Offsets:
    """Where each of a choice's tokens begins in its text."""

    def __init__(self, spelling: Spelling, special_ids: frozenset[int]) -> None:
        self._spelling, self._special_ids = spelling, special_ids
        self._characters, self._next = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def in_prompt(self, tokens: Sequence[int], text: str) -> list[int]:
        """The tokenizer may have added a special token or a leading space, which the text lacks."""
        offsets = []
        for token in tokens:
            offsets.append(min(self._next, len(text)))
            piece = self._characters.decode(self._spelling.of(token)[1])
            if text.startswith(piece, self._next):
                self._next += len(piece)
            elif token not in self._special_ids:
                self._next += len(piece.removeprefix(" "))
        self._next = len(text)
        return offsets

    def in_output(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._next)
            if token not in self._special_ids:
                self._next += len(self._characters.decode(self._spelling.of(token)[1]))
        return offsets
