"""Guesses that a sequence goes on as it did where its last tokens occurred before."""

import sys
from collections.abc import Iterable

from common.speculation.draft import Draft, Odds

_REACH = 1 << 15  # tokens that are searched
_LONGEST_SEARCH, _MOST_SEARCHES = 16, 4  # these bound the time that repetitive text can take
_PRIORS = 0, 0.12, 0.42, 0.7, 0.92, 0.97, 0.98  # by the number of bits in a match's length


def _spell(tokens: Iterable[int]) -> str:
    """With a character for each token, Python's own search takes microseconds and needs no index.

    A virtual token cannot be guessed, and passes for token 0.
    """
    return "".join([chr(max(0, token) % sys.maxunicode) for token in tokens])


def _kind(matched: int) -> int:
    return min(matched.bit_length(), len(_PRIORS) - 1)


class Lookup:
    """It learns from every guess, checked or not. So it falls silent on open-ended text, and notices a copy begin."""

    def __init__(self) -> None:
        self._text, self._seen, self._odds = "", 0, Odds(_PRIORS, trust=20)
        self._source = self._matched = 0  # the text before `source` ends like the whole text, in so many tokens

    def propose(self, tokens: list[int], unseen: int, room: int, bar: float) -> Draft:
        """The draft follows `unseen` further tokens, which are guessed too."""
        self._follow(tokens)
        self._search()
        draft, text, source, odds = Draft(), self._text, self._source, 1.0
        for ahead in range(unseen + room if self._matched else 0):
            odds *= self._odds.of[_kind(self._matched + ahead)]
            if ahead >= unseen:
                if odds * draft.chance(len(draft) - 1) <= bar:
                    break
                draft.add(len(draft) - 1, ord(text[source + ahead % (len(text) - source)]), odds)
                odds = 1
        return draft

    def _follow(self, tokens: list[int]) -> None:
        new = _spell(tokens[max(self._seen, len(tokens) - _REACH) :])
        self._text, self._seen = self._text + new, len(tokens)
        for character in new:
            if not self._matched:
                break
            came_true = character == self._text[self._source]
            self._odds.note(_kind(self._matched), came_true)
            self._source += 1
            self._matched = self._matched + 1 if came_true else 0
        if (excess := len(self._text) - _REACH) > _REACH // 4:
            self._text, self._source = self._text[excess:], self._source - excess
            self._matched = max(0, min(self._matched, self._source))

    def _search(self) -> None:
        """For the latest of the longest matches."""
        text = self._text
        for _ in range(_MOST_SEARCHES):
            if (size := self._matched + 1) > _LONGEST_SEARCH or (start := text.rfind(text[-size:], 0, -1)) < 0:
                return
            self._source = start + size
            while size < min(self._source, _LONGEST_SEARCH) and text[self._source - size - 1] == text[-size - 1]:
                size += 1
            self._matched = size
