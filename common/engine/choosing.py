"""The second half of a step: from logits to tokens, beams and readings. Only a request that needs the host
makes it wait for the device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from common.decoding import settings
from common.decoding.settings import Candidate, Hypothesis
from common.decoding.state import DecoderState
from common.devices.interface import Device, Marker, StepShape
from common.engine.inputs import StepInputs
from common.engine.judging import Judge
from common.engine.plan import Outcome, Outputs, Plan, SearchOutcome, SearchStep, Verdict
from common.engine.reading import Reader
from common.engine.recordings import Recordings
from common.engine.verifying import Host, Verifier
from common.models.decoder import Decoder
from common.speculation.draft import ROOT


@dataclass(frozen=True)
class Pending:
    """A step's results, on their way to the host."""

    done: Marker
    new_tokens: Tensor
    searches: Callable[[], list[SearchOutcome]]
    readings: Callable[[], list[bytes]]
    verdicts: Callable[[], list[Verdict]] = list
    encoder_outputs: Callable[[], list[bytes]] = list

    def read(self) -> Outcome:
        self.done.synchronize()
        return Outcome(
            self.new_tokens.tolist(), self.searches(), self.readings(), self.verdicts(), self.encoder_outputs()
        )


class Chooser:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        state: DecoderState,
        inputs: StepInputs,
        max_beam_width: int,
        shapes: list[StepShape],
    ) -> None:
        self._device, self._kernels, self._logits, self._state = device, device.kernels, decoder.logits, state
        self._inputs, self._reader = inputs, Reader(device, decoder, state)
        slots = len(state.ids)
        self._wanted = torch.zeros(slots, 2, dtype=torch.int32, device=device.place)
        self._searches = torch.zeros(
            slots, settings.SEARCH_SLOTS + max_beam_width, dtype=torch.int32, device=device.place
        )
        # Only the number of outputs matters here.
        shapes = [StepShape(1, 1, count, False) for count in sorted({min(shape.outputs, slots) for shape in shapes})]
        self._judge, self._draws = Judge(device, decoder.logits, state), Recordings(device, shapes, self._draw)
        self._verifier = Verifier(device, decoder, state, inputs, self._reader, self._judge, shapes)

    def _draw(self, shape: StepShape, before_commit: Callable[[], None] = lambda: None) -> None:
        """All that a plain step needs."""
        rows = shape.outputs
        slots, live = self._inputs.output_slots(rows), self._inputs.count("draws")
        self._kernels.draw(self._logits[:rows], slots, live, self._state)
        before_commit()
        self._kernels.commit(slots, live, self._state)

    def choose(self, outputs: Outputs, host: Host | None) -> Pending:
        state, draws, rows = self._state, len(outputs.draws), len(outputs.draws) + len(outputs.beams)
        live, shape, histories = self._inputs.count("choices"), StepShape(1, 1, draws, False), []
        if host and outputs.needs_host:
            host.steer(histories := host.histories(outputs))
        if outputs.is_steered and rows:
            self._kernels.steer(self._logits[:rows], self._inputs.output_slots(rows), live, state)
        if draws and histories and outputs.wants_drafts:
            drafts = {check.draw: check.draft.tokens_after(ROOT) for check in outputs.checks}
            self._draw(shape, lambda: self._judge.overrule(histories, drafts))
        elif draws:
            self._draws.run(shape)
        if outputs.searches:
            wanted = [(0, -1)] * draws + [(0, one.candidates) for one in outputs.searches for _ in range(one.live)]
            self._upload(self._wanted, wanted)
            self._kernels.rank(self._logits[:rows], state.scores, self._wanted, live, state.candidates)
        searches = self._select(outputs.searches, draws)
        readings = self._reader.read(outputs, self._inputs.count("outputs")) if outputs.has_readings else list
        new_tokens = self._device.download(state.new_tokens[:draws])
        verdicts = self._verifier.verify(outputs, host) if outputs.checks else list
        return Pending(self._device.mark(), new_tokens, searches, readings, verdicts)

    def adopt(self, plan: Plan) -> Pending:
        """What a context server has chosen meets the same stop checks and beam selection as what is chosen here."""
        state, given = self._state, plan.given
        self._inputs.load_given(given)
        if given.draws:
            self._upload(state.new_tokens, [(one.token, one.log_prob, 0, 0) for one in plan.given_tokens])
            self._kernels.commit(self._inputs.output_slots(len(given.draws)), self._inputs.count("draws"), state)
        for search, candidates in zip(given.searches, plan.given_candidates, strict=True):
            missing = [Candidate(0, 0, -math.inf)] * (search.candidates - len(candidates))
            self._upload(state.candidates[search.first], [Candidate(0, 0), *candidates, *missing])
        searches = self._select(given.searches, 0)
        new_tokens = self._device.download(state.new_tokens[: len(given.draws)])
        return Pending(self._device.mark(), new_tokens, searches, list)

    def _select(self, searches: list[SearchStep], first_row: int) -> Callable[[], list[SearchOutcome]]:
        if not searches:
            return list
        state, table = self._state, np.zeros((len(searches), self._searches.shape[1]), np.int32)
        for row, one in zip(table, searches, strict=True):
            values = first_row + one.first, one.live, one.next_width, len(one.slots), one.candidates, *one.slots
            row[: len(values)] = values
        self._upload(self._searches, table)
        self._kernels.select_beams(self._searches[: len(searches)], self._inputs.count("searches"), state)
        beams = self._device.download(state.beams)
        ranks = [
            self._device.download(state.candidates[first_row + one.first, 1 : 1 + one.candidates])
            if one.reports_candidates
            else None
            for one in searches
        ]
        return lambda: [
            _outcome(beams.numpy()[one.slots].tolist(), own) for one, own in zip(searches, ranks, strict=True)
        ]

    def _upload(self, target: Tensor, rows: ArrayLike) -> None:
        values = np.array(rows, np.int32 if target.dtype == torch.int32 else np.float32)
        self._device.upload(target[: len(values)], values)


def _outcome(slots: list[list[list[float]]], ranks: Tensor | None) -> SearchOutcome:
    state = slots[0][0][settings.FINISH]
    if math.isnan(state):
        return SearchOutcome([], [], [], is_over=True, is_broken=True)
    live, finished = (
        [
            Hypothesis(int(token), log_prob, score, int(parent), cumulative, int(length), int(finish) if kind else 0)
            for token, log_prob, score, parent, cumulative, length, finish in (slot[kind] for slot in slots)
            if score > -math.inf
        ]
        for kind in (0, 1)
    )
    entries = [] if ranks is None else ranks.tolist()
    candidates = [Candidate(int(token), log_prob, score) for token, log_prob, score in entries if score > -math.inf]
    return SearchOutcome(live, finished, candidates, is_over=bool(state), is_broken=False)
