"""How much may go into one step."""

import math
from dataclasses import dataclass

from common.engine.plan import Row
from common.models.card import Architecture

_LEAST_PROMPT_TOKENS = 24  # so that prompts advance even where decodes alone use up the time
_DECODE_KEY_FACTOR = 2  # a decode reads its keys from memory for one token; a chunk, for many


@dataclass(frozen=True)
class WorkModel:
    """Estimates arithmetic, in units of one token's way through the linear layers."""

    per_key: float = 0
    per_output: float = 0

    @staticmethod
    def of(model: Architecture) -> "WorkModel":
        return WorkModel(model.key_products / model.layer_weights, model.head_weights / model.layer_weights)

    def of_row(self, row: Row) -> float:
        tokens = row.stop - row.start
        keys = tokens * (row.start + row.stop) / 2 * (_DECODE_KEY_FACTOR if tokens == 1 else 1)
        return tokens + keys * self.per_key + row.outputs * self.per_output


class Budget:
    """At most `tokens`. Once some row's token is being waited for, prompts fill the step only up to `work`."""

    def __init__(self, tokens: int, work: float = math.inf, model: WorkModel = WorkModel()) -> None:
        self.tokens, self._work, self._model = tokens, work, model
        self.spent = 0.0
        self.prompt_tokens = self.draft_tokens = 0
        self._is_awaited = False

    def chunk(self, start: int) -> int:
        """How many tokens of a prompt fit, from this position on."""
        if not self._is_awaited or self._work == math.inf:
            return self.tokens
        fitting = int((self._work - self.spent) / (1 + start * self._model.per_key))
        return min(self.tokens, max(0, fitting, _LEAST_PROMPT_TOKENS - self.prompt_tokens))

    def spend(self, row: Row) -> None:
        tokens = row.stop - row.start
        self.tokens -= tokens
        self.spent += self._model.of_row(row)
        self.prompt_tokens += tokens if tokens > 1 else 0
        self._is_awaited |= row.outputs > 0

    def spend_on_encoder(self, tokens: int) -> None:
        """It runs whole, whatever is left. It has buffers of its own, so its tokens count only where time does not."""
        if self._work == math.inf or not self._is_awaited:
            self.tokens = max(0, self.tokens - tokens)
        self.prompt_tokens += tokens
        self.spent += tokens * (1 + tokens * self._model.per_key)

    @property
    def drafts_in_time(self) -> int:
        return int(max(0, min(self.tokens, (self._work - self.spent) / (1 + self._model.per_output))))

    def spend_on_drafts(self, tokens: int) -> None:
        self.tokens, self.draft_tokens = self.tokens - tokens, self.draft_tokens + tokens
        self.spent += tokens * (1 + self._model.per_output)
