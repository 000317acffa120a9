"""A tree of guessed tokens. Its root is the sequence's last token, which is not part of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

ROOT = -1


@dataclass(slots=True)
class Draft:
    """A node comes after its parent, and its chance of being accepted is no higher."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @staticmethod
    def chain(tokens: Sequence[int], odds: float = 1) -> "Draft":
        depths = range(1, len(tokens) + 1)
        return Draft(list(tokens), [depth - 2 for depth in depths], [odds**depth for depth in depths])

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, odds: float = 1) -> int:
        """`odds` is its chance once its parent has been accepted."""
        self.chances.append(odds * self.chance(parent))
        self.tokens.append(token)
        self.parents.append(parent)
        return len(self) - 1

    def chance(self, node: int) -> float:
        return 1 if node == ROOT else self.chances[node]

    def children(self, parent: int) -> list[int]:
        return [node for node, own in enumerate(self.parents) if own == parent]

    def tokens_after(self, parent: int) -> list[int]:
        return [self.tokens[node] for node in self.children(parent)]

    def path(self, node: int) -> list[int]:
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    @property
    def depth(self) -> int:
        return max((len(self.path(run[-1])) for run in self.runs()), default=0)

    def runs(self) -> Iterator[range]:
        """Of nodes that each follow the one before. A run attends as one block."""
        starts = [node for node, parent in enumerate(self.parents) if not node or parent != node - 1]
        return map(range, starts, [*starts[1:], len(self)])

    def first(self, count: int) -> "Draft":
        return Draft(self.tokens[:count], self.parents[:count], self.chances[:count])

    def likeliest(self, count: int) -> "Draft":
        """Depth first, the likeliest child first: so runs are long, and accepted KV seldom has to move."""
        children = defaultdict(list)
        for node in sorted(range(len(self)), key=lambda node: -self.chances[node])[:count]:
            children[self.parents[node]].append(node)
        kept, pending = Draft(), [(node, ROOT) for node in reversed(children[ROOT])]
        while pending:
            node, parent = pending.pop()
            pending += ((child, len(kept)) for child in reversed(children[node]))
            kept.tokens.append(self.tokens[node])
            kept.parents.append(parent)
            kept.chances.append(self.chances[node])
        return kept


class Odds:
    """How often one sequence's guesses of each kind have come true. Sequences share nothing, so nothing leaks."""

    _MEMORY = 100  # in guesses

    def __init__(self, priors: Iterable[float], trust: int) -> None:
        """A prior counts as `trust` guesses."""
        self.of = list(priors)
        self._weights = [trust] * len(self.of)

    def note(self, kind: int, came_true: bool) -> None:
        self._weights[kind] = min(self._weights[kind] + 1, self._MEMORY)
        self.of[kind] += (came_true - self.of[kind]) / self._weights[kind]
