"""Lookahead decoding (Fu et al., 2024): Jacobi iteration in a window makes n-grams, which later steps check."""

from collections import defaultdict

from common.speculation.draft import ROOT, Draft
from common.speculation.settings import Lookahead

_REACH = 4096  # prompt tokens whose n-grams are taken


class Jacobi:
    """The window has ngram - 1 levels. Level 0 is a chain from the root, and column c hangs from its c-th token."""

    def __init__(self, shape: Lookahead, tokens: list[int]) -> None:
        self._shape, self._seen = shape, max(0, len(tokens) - _REACH)
        self._pool: dict[int, dict[tuple[int, ...], None]] = defaultdict(dict)  # by first token, the latest last
        self._levels = [
            [tokens[(level + column) % len(tokens)] for column in range(shape.window)]
            for level in range(shape.ngram - 1)
        ]
        self._tips: list[int] = []  # of the last draft's columns

    def propose(self, tokens: list[int], unseen: int) -> Draft:
        if not self._levels:
            return Draft()
        for stop in range(max(self._seen + 1, self._shape.ngram), len(tokens) + 1):
            self._remember(*tokens[stop - self._shape.ngram : stop])
        self._seen, self._levels[0][0] = len(tokens), tokens[-1]
        draft, nodes = Draft(), dict[tuple[int, int], int]()

        def extend(node: int, path: tuple[int, ...] | list[int]) -> int:
            for token in (max(0, one) for one in path):  # a virtual token cannot be guessed
                if (node, token) not in nodes:
                    nodes[node, token] = draft.add(node, token)
                node = nodes[node, token]
            return node

        for rest in () if unseen else reversed(self._pool.get(tokens[-1], {})):
            extend(ROOT, rest)
        spine = self._levels[0][1:]
        self._tips = [
            extend(ROOT, spine[:column] + [level[column] for level in self._levels[1:]])
            for column in range(self._shape.window)
        ]
        return draft

    def iterate(self, first_token: int, best: list[int]) -> None:
        """`best` is the likeliest token after each node of the last draft, unless that was cut short."""
        if max(self._tips) < len(best):
            newest = [first_token if tip == ROOT else best[tip] for tip in self._tips]
            for ngram in zip(*self._levels, newest, strict=True):
                self._remember(*ngram)
            self._levels = [*self._levels[1:], newest]

    def _remember(self, first: int, *rest: int) -> None:
        known = self._pool[first]
        known.pop(rest, None)
        known[rest] = None
        if len(known) > self._shape.candidates:
            del known[next(iter(known))]
