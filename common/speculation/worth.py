"""Which guesses are worth checking: those with which a step's sequences wait least for a token, on average.

Making the most tokens instead would let one sequence that repeats itself slow down all the others.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from common.speculation.draft import Draft


class Costs(NamedTuple):
    """Of a device, in units of the time that one more token adds to a long step."""

    step: float  # for reading the weights
    checking: float  # for having any drafts in a step
    busy: int  # a step with more tokens is not looked at: the search alone would cost more than it could gain
    short_steps: tuple[float, ...] = ()  # whole, of 1, 2... tokens, where other kernels run

    def time(self, tokens: int) -> float:
        return self.short_steps[tokens - 1] if tokens <= len(self.short_steps) else self.step + tokens

    def bar(self, load: int) -> float:
        """A guess with a lower chance does not pay in a step of `load` tokens."""
        return load / (load + self.step)


def worthwhile(drafts: list[Draft], load: int, room: int, costs: Costs, is_checking: bool = False) -> list[Draft]:
    """Of each draft, the part to check. `is_checking` says that the step has other drafts in any case."""
    ranked = sorted(((saved, owner) for owner, draft in enumerate(drafts) for saved in _savings(draft)), reverse=True)
    steps = itertools.accumulate((-saved for saved, _ in ranked[:room]), initial=load)
    waits = [
        needed * (costs.time(load + count) + costs.checking * bool(count or is_checking))
        for count, needed in enumerate(steps)
    ]
    counts = Counter(owner for _, owner in ranked[: waits.index(min(waits))])
    return [draft.likeliest(counts[owner]) for owner, draft in enumerate(drafts)]


def _savings(draft: Draft) -> Iterator[float]:
    """By how much each further guess lowers the steps that its sequence needs for a token."""
    made = itertools.accumulate(sorted(draft.chances, reverse=True), initial=1.0)
    return (1 / before - 1 / after for before, after in itertools.pairwise(made))
