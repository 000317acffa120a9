"""A search's output: the steps' tokens and parent ids, from which whole beams are gathered."""

from dataclasses import dataclass

from common.decoding.settings import Finish, Hypothesis
from common.engine.messages import NewBeams
from common.serving.order import Order
from common.serving.text import Detokenizer
from common.serving.tokenizer import Tokenizer
from common.serving.transcript import Excerpt, matched_stop_word


@dataclass(slots=True)
class _Node:
    parent: "_Node | None"
    beam: Hypothesis
    reading: bytes
    # Worked out when a beam through this node is first sent.
    piece: str = ""
    detokenizer: Detokenizer | None = None


class BeamTree:
    """It is to a search what a Transcript is to a sequence."""

    def __init__(self, order: Order, tokenizer: Tokenizer) -> None:
        self._order, self._detokenizer = order, Detokenizer(tokenizer, order.detokenizer_context)
        self._levels: list[list[_Node]] = []  # the live beams after each step
        self._readings: list[list[bytes]] = []  # of each step's parents
        self._live: list[_Node] = []
        self._finished: list[_Node] = []
        self._sent_steps = 0
        self.steps = self.length = 0
        self.finish: int = Finish.NOT_FINISHED
        self.is_sent = False

    @property
    def has_news(self) -> bool:
        return not self.is_sent and (
            bool(self.finish) or (self._order.request.streaming and self.steps > self._sent_steps)
        )

    def add(self, new: NewBeams) -> None:
        del self._levels[new.made - 1 :], self._readings[new.made - 1 :]  # after a preemption
        self._readings.append(new.readings)
        self._levels.append([self._node(beam) for beam in new.live])
        if new.made > self.steps or new.is_over:
            self.steps, self._finished = new.made, [self._node(beam) for beam in new.finished]
            self._live = [] if new.is_over else self._levels[-1]
        if new.is_over:
            self.finish = Finish.LENGTH  # each beam has a reason of its own

    def end(self, reason: int) -> None:
        self.finish = reason

    def _node(self, beam: Hypothesis) -> _Node:
        parent = self._levels[beam.length - 2][beam.parent] if beam.length > 1 else None
        return _Node(parent, beam, self._readings[beam.length - 1][beam.parent])

    def take(self) -> list[Excerpt]:
        """The live beams; or at the end the finished ones, which the live ones join if the search was cut short."""
        nodes = sorted(self._live + self._finished * bool(self.finish), key=self._score, reverse=True)
        excerpts = [self._gather(node) for node in nodes[: self._order.config.num_return_sequences]]
        self._sent_steps, self.is_sent = self.steps, bool(self.finish)
        self.length = sum(len(excerpt.tokens) for excerpt in excerpts)
        return excerpts or [Excerpt([], [], [], "", 0.0, 0, self.finish)]

    def _score(self, node: _Node) -> float:
        beam = node.beam
        return beam.score if beam.finish else beam.score / float(beam.length**self._order.config.length_penalty)

    def _gather(self, last: _Node) -> Excerpt:
        path, finish = [], last.beam.finish or self.finish
        node = last.parent if finish == Finish.END_ID else last
        while node:
            path.append(node)
            node = node.parent
        path.reverse()
        detokenizer = self._detokenizer
        for node in path:
            if node.detokenizer is None:
                node.detokenizer = detokenizer.copy()
                node.piece = node.detokenizer.add(node.beam.token)
            detokenizer = node.detokenizer
        tokens = [node.beam.token for node in path]
        return Excerpt(
            tokens,
            [node.beam.log_prob for node in path],
            [node.reading for node in path],
            "".join(node.piece for node in path) + (detokenizer.rest() if finish else ""),
            last.beam.cum_log_prob,
            len(tokens) if finish else 0,
            finish,
            stop_word=matched_stop_word(self._order, tokens) if finish == Finish.STOP_WORDS else None,
            score=self._score(last),
        )
