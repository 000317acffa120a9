"""How much a request wants its pages to stay cached."""

import bisect
import math
from typing import NamedTuple

import msgspec


class Keep(NamedTuple):
    priority: int = 35  # lower ones are evicted first
    seconds: float = math.inf  # of lying idle, after which the priority is the usual one again

    def raised_by(self, other: "Keep") -> "Keep":
        """At no time lower than either."""
        if min(self.priority, other.priority) > USUAL.priority:
            return Keep(max(self.priority, other.priority), max(self.seconds, other.seconds))
        return max(self, other)


USUAL = Keep()


class Retention(msgspec.Struct, frozen=True):
    """Each entry of `keeps` holds from its start to the next."""

    starts: list[int] = []
    keeps: list[Keep] = []

    def at(self, position: int) -> Keep:
        entry = bisect.bisect_right(self.starts, position)
        return self.keeps[entry - 1] if entry else USUAL
