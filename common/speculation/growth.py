"""Grows a draft from a drafter's likeliest tokens, one depth at a time."""

import math
from collections import defaultdict

from common.speculation.draft import ROOT, Draft, Odds
from common.speculation.settings import Tree

_KINDS = 10  # of guesses, by the drafter's own confidence
HOPED_ODDS = 0.75  # of a guess that has not been made yet


class Growth:
    def __init__(self, tree: Tree, depth: int, room: int, bar: float, odds: Odds) -> None:
        """A node gets children only if they can be expected to beat the bar. At most `room` nodes do."""
        self._tree, self._room, self._bar, self._odds = tree, room, bar, odds
        self._depth_left = min(room, max(map(len, tree.choices), default=depth))
        self._ranks: dict[int, tuple[int, ...]] = {ROOT: ()}
        self._chosen: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *parent, rank in sorted(tree.choices):
            self._chosen[tuple(parent)].append(rank)
        self.draft, self.kinds = Draft(), list[int]()
        self.frontier = [ROOT]  # the nodes to run the drafter on next
        self.places: dict[int, int] = {}  # of the nodes that it runs on, behind the root

    @property
    def is_chain(self) -> bool:
        return self._tree.width == 1 and not self._tree.choices

    def _children(self, node: int) -> list[int]:
        return self._chosen[self._ranks[node]] if self._tree.choices else list(range(self._tree.width))

    def wanted(self, node: int) -> int:
        """How many of the likeliest tokens after it."""
        return self._children(node)[-1] + 1

    def grow(self, ranked: list[list[tuple[int, float]]]) -> None:
        """Takes those tokens and their log-probs, for each node of the frontier."""
        draft, first = self.draft, len(self.draft)
        for parent, guesses in zip(self.frontier, ranked, strict=True):
            for rank in self._children(parent):
                token, log_prob = guesses[rank]
                if math.isfinite(log_prob):
                    kind = min(int(_KINDS * math.exp(log_prob)), _KINDS - 1)
                    self.kinds.append(kind)
                    self._ranks[draft.add(parent, token, self._odds.of[kind])] = (*self._ranks[parent], rank)
        self._depth_left -= 1
        nodes = sorted(range(first, len(draft)) if self._depth_left else (), key=lambda node: -draft.chances[node])
        nodes = [node for node in nodes if self._children(node) and draft.chances[node] * HOPED_ODDS >= self._bar]
        most = self._room - len(self.places)
        self.frontier = nodes[: most if self._tree.choices else min(most, self._tree.width)]
        self.places |= {node: place for place, node in enumerate(self.frontier, len(self.places))}


class Record:
    """Turns a drafter's confidence into odds for one sequence, by holding its drafts against what came."""

    def __init__(self) -> None:
        self.odds = Odds(((kind + 0.5) / _KINDS for kind in range(_KINDS)), trust=5)
        self._open: list[tuple[int, Growth]] = []

    def remember(self, position: int, growth: Growth) -> None:
        self._open.append((position, growth))

    def learn(self, tokens: list[int]) -> None:
        while self._open and self._open[0][0] < len(tokens):
            position, growth = self._open.pop(0)
            nodes = [ROOT]
            for token in tokens[position:]:
                children = [child for node in nodes for child in growth.draft.children(node)]
                nodes = [child for child in children if growth.draft.tokens[child] == token]
                for child in children:
                    self.odds.note(growth.kinds[child], child in nodes)
