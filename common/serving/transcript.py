"""One sequence's output, as it grows and as it is sent."""

from typing import NamedTuple

import numpy as np

from common.decoding.readings import record_bytes
from common.decoding.settings import Finish
from common.engine.messages import NewToken
from common.serving.order import Order
from common.serving.text import Detokenizer, StopStrings
from common.serving.tokenizer import Tokenizer

# Of readings in one streamed result, unless a single token has more. gRPC clients take 4 MiB by default.
_MERGED_BYTES = 1 << 20


class Excerpt(NamedTuple):
    """What one Beam of a Result is made from."""

    tokens: list[int]
    log_probs: list[float]
    readings: list[bytes]
    text: str
    cum_log_prob: float
    new_tokens: int  # how many of the tokens have not been sent before
    finish: int
    stop_text: str | None = None
    stop_word: int | None = None
    score: float | None = None


def matched_stop_word(order: Order, output: list[int]) -> int | None:
    whole, words = order.prompt + output, order.stopping.stop_words
    return next((index for index, word in enumerate(words) if whole[-len(word) :] == word), None)


class Transcript:
    def __init__(self, order: Order, tokenizer: Tokenizer) -> None:
        self._order, self._streams = order, order.request.streaming
        self._detokenizer = Detokenizer(tokenizer, order.detokenizer_context)
        self._special_texts = tokenizer.special_texts
        self._stops = StopStrings(order.request.stop)
        self._most_merged = max(1, _MERGED_BYTES // (record_bytes(order.features.token_reading) or 1))
        self._repeats = order.request.return_all_generated_tokens
        # An entry for each token of this call.
        self._tokens: list[int] = []
        self._log_probs: list[float] = []
        self._cum_log_probs: list[float] = []
        self._readings: list[bytes] = []
        self._pieces: list[str] = []
        self._last_piece = ""
        self._sent = 0
        self.resumed_log_prob = 0.0
        self.steps = self.made = len(order.resumed)  # the latter with an end token
        self._step_goes_on = False
        self.finish: int = Finish.NOT_FINISHED
        self.is_sent = False
        if order.resumed:
            self._replay(order.resumed)

    @property
    def has_news(self) -> bool:
        return not self.is_sent and (bool(self.finish) or (self._streams and len(self._tokens) > self._sent))

    @property
    def length(self) -> int:
        return len(self._order.resumed) + len(self._tokens)

    def _replay(self, tokens: list[int]) -> None:
        """The client has their text, but for what was held back."""
        for token in tokens:
            self._decode_token(token)
            if self._stops.matched is not None:
                break
        if self._stops.matched is not None or matched_stop_word(self._order, tokens) is not None:
            self.end(Finish.STOP_WORDS)
        elif self._order.stopping.max_tokens == 0:
            self.end(Finish.LENGTH)

    def _decode_token(self, token: int) -> str:
        """Returns the text that `token` makes safe to send."""
        return self._stops.add(self._detokenizer.add(token), self._special_texts.get(token, ""))

    def add(self, new: NewToken) -> None:
        self.steps, self.made = self.steps + (not self._step_goes_on), self.made + 1
        self._step_goes_on = new.is_accepted
        if new.finish != Finish.END_ID:
            cumulative = new.cum_log_prob
            if self._order.resumed:  # the engine's sum lacks those; this one rounds as it would have
                cumulative = float(np.float32(self._sum(len(self._tokens))) + np.float32(new.log_prob))
            self._tokens.append(new.token)
            self._log_probs.append(new.log_prob)
            self._cum_log_probs.append(cumulative)
            self._readings.append(new.reading)
            self._pieces.append(self._decode_token(new.token))
        if new.finish or self._stops.matched is not None:
            self.end(new.finish)

    def end(self, reason: int) -> None:
        if self._stops.matched is None:
            self._last_piece = self._stops.add(self._detokenizer.rest()) + self._stops.rest()
        self.finish = reason if self._stops.matched is None else Finish.STOP_WORDS

    def _sum(self, tokens: int) -> float:
        return self._cum_log_probs[tokens - 1] if tokens else self.resumed_log_prob

    def take(self) -> list[Excerpt]:
        sent, stop = self._sent, len(self._tokens)
        if self._streams:
            stop = min(stop, sent + self._most_merged)
        self._sent, self.is_sent = stop, bool(self.finish) and stop == len(self._tokens)
        part = slice(0 if self._repeats else sent, stop)
        content = self._tokens[part], self._log_probs[part], self._readings[part]
        text = "".join(self._pieces[part])
        if not self.is_sent:
            return [Excerpt(*content, text, self._sum(stop), stop - sent, Finish.NOT_FINISHED)]
        stop_text, word = self._stops.matched, None
        if self.finish == Finish.STOP_WORDS and stop_text is None:
            word = matched_stop_word(self._order, self._order.resumed + self._tokens)
        return [Excerpt(*content, text + self._last_piece, self._sum(stop), stop - sent, self.finish, stop_text, word)]
