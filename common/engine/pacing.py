"""Trades the pace of running streams against the wait of new prompts, where both need the same cores.

Prompts get all the time that leaves each stream a token every `gap` seconds. Within one server, that sets the size
of their chunks. Between two, the one that decodes rests after each step, and the other uses its cores meanwhile.
"""

import math
import time

from common.devices.sharing import Cores
from common.engine.budget import Budget, WorkModel

# A step that is too long costs every stream its gap, and one that is too short hardly anything.
_LEARNING_RATE_DOWN, _LEARNING_RATE_UP = 0.7, 0.1
_TELLING_DRAFTS = 12  # a step with fewer waits for memory, which says little of a longer one
_UNPACED = Cores(token_gap=0, slowdown=1, busy=None, neighbour=None)


class Pacer:
    def __init__(self, max_tokens: int, model: WorkModel, cores: Cores | None) -> None:
        """Without `cores`, as on a GPU, steps are limited by their tokens alone."""
        self._max_tokens, self._model = max_tokens, model
        self._gap, self._slowdown, self._busy, self.neighbour = cores or _UNPACED
        self.rest: float | None = None  # seconds, if the last budget was an empty one for the neighbour's sake
        self._work_per_second = math.inf
        self._next_step = 0.0
        self._began, self._may_borrow = 0.0, False

    def budget(self) -> Budget:
        self._began, self._may_borrow = time.monotonic(), not self.neighbour
        self.rest = self._next_step - self._began if self.neighbour and self._began < self._next_step else None
        work = self._gap * self._work_per_second if self._gap else math.inf
        return Budget(0 if self.rest else self._max_tokens, work, self._model)

    def set_busy(self, busy: bool) -> None:
        if self._busy is not None:
            self._busy.set(busy)

    def note_step(self, budget: Budget, streams_run: bool) -> None:
        """The step that was planned within the last budget has completed."""
        now = time.monotonic()
        seconds = now - self._began
        rate, before = budget.spent / seconds, self._work_per_second
        # A short step is mostly overhead, so it can show that we are faster than we thought, but not slower.
        is_telling = budget.prompt_tokens or budget.draft_tokens >= _TELLING_DRAFTS
        if is_telling and (seconds > self._gap / 4 or rate > before):
            share = _LEARNING_RATE_UP if rate > before else _LEARNING_RATE_DOWN
            self._work_per_second = rate if before == math.inf else before + share * (rate - before)
        if self._gap and streams_run and not budget.prompt_tokens:
            self._next_step = now + self._gap - seconds * (self._slowdown if self._may_borrow else 1)
