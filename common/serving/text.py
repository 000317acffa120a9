"""Turns an output into text one token at a time, and finds stop strings in it.

Streamed and unstreamed results both come from here, so the pieces of one always join to the other.
"""

import bisect
import copy
from collections.abc import Collection, Sequence

from common.serving.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # how the first bytes of a character decode
_CHARACTER_TOKENS = 4  # a character has at most four bytes
_MAX_WINDOW = 32


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a short window of the tokens before it.

    The tokenizers library's DecodeStream cannot give up what it holds back at the end of an output, nor the text
    that precedes half a character within one token, where a stop string may end.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # The prompt's end decides whether the first word keeps its leading space. Without one, SentencePiece drops it.
        tail = [token for token in prompt[-_MAX_WINDOW:] if token not in tokenizer.special_ids]
        endings = (tail[-count:] for count in range(1, _CHARACTER_TOKENS + 1))
        self._restart(next((ids for ids in endings if _UNFINISHED not in tokenizer.decode(ids)), []))

    def _restart(self, context: list[int]) -> None:
        self._window, self._context_tokens = context, len(context)
        self._given = len(self._tokenizer.decode(context))  # characters of the window's text

    def copy(self) -> "Detokenizer":
        twin = copy.copy(self)
        twin._window = list(self._window)
        return twin

    def add(self, token: int) -> str:
        if token in self._tokenizer.special_ids:
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        overlong = len(self._window) >= _MAX_WINDOW  # invalid bytes without end must not take quadratic time
        whole = text.removesuffix(_UNFINISHED) if overlong else text.rstrip(_UNFINISHED)
        piece = whole[self._given :]
        self._given += len(piece)
        if piece and whole == text:
            self._restart(self._window[self._context_tokens :])
        elif overlong:
            self._restart(self._window[-_CHARACTER_TOKENS:])
            self._given -= len(text) - len(whole)
        return piece

    def rest(self) -> str:
        return self._tokenizer.decode(self._window)[self._given :]


class StopStrings:
    """Holds back text that may be the beginning of a stop string.

    Output text omits special tokens, and every stop string is matched against it. One that contains a special token is
    also matched against the raw text, which includes them.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._raw_stops: set[str] = set()  # those that contain a special token that has occurred
        self._first_characters = {stop[0] for stop in stops}
        self._max_length = max(map(len, stops), default=0)
        self._held_text = self._held_raw_text = ""
        self._raw_offsets: list[int] = []  # of each character of _held_text in _held_raw_text
        self.matched: str | None = None

    def add(self, piece: str, special_text: str = "") -> str:
        """Appends `piece`, then the special token `special_text`.

        Returns the text that is safe to send. After a match, that is all the text before it.
        """
        if not self._stops:
            return piece
        if special_text:
            self._raw_stops.update(stop for stop in self._stops if special_text in stop)
        text, raw_text = self._held_text + piece, self._held_raw_text + piece + special_text
        offsets = [*self._raw_offsets, *range(len(self._held_raw_text), len(self._held_raw_text) + len(piece))]
        matches = [
            (offsets[start + len(stop) - 1] + 1, offsets[start], stop)
            for stop in self._stops
            if (start := text.find(stop)) >= 0
        ]
        matches += [(start + len(stop), start, stop) for stop in self._raw_stops if (start := raw_text.find(stop)) >= 0]
        if matches:  # the match that ends first wins, as it would if the text came a character at a time
            _, raw_start, self.matched = min(matches)
            self._held_text, self._held_raw_text, self._raw_offsets = "", "", []
            return text[: bisect.bisect_left(offsets, raw_start)]
        raw_start = [*offsets, len(raw_text)][self._find_partial_match(text, self._stops)]
        if self._raw_stops:
            raw_start = min(raw_start, self._find_partial_match(raw_text, self._raw_stops))
        start = bisect.bisect_left(offsets, raw_start)
        self._held_text, self._held_raw_text = text[start:], raw_text[raw_start:]
        self._raw_offsets = [offset - raw_start for offset in offsets[start:]]
        return text[:start]

    def _find_partial_match(self, text: str, stops: Collection[str]) -> int:
        """Returns the offset of the longest suffix of `text` that begins one of `stops`, or the length of `text`."""
        for start in range(max(0, len(text) - self._max_length), len(text)):
            if text[start] in self._first_characters and any(stop.startswith(text[start:]) for stop in stops):
                return start
        return len(text)

    def rest(self) -> str:
        return self._held_text
