"""Checks drafts, after the step's own tokens have been chosen.

Where a drawn token is in the draft, the logits after it are there already. A round moves them up, and chooses the
next token with the kernels and the state that the next step would have used. So the result cannot differ.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from common.decoding import settings
from common.decoding.settings import History
from common.decoding.state import DecoderState
from common.devices.interface import Device, StepShape
from common.engine.inputs import StepInputs
from common.engine.judging import Judge
from common.engine.plan import Check, Choice, Outputs, Verdict
from common.engine.reading import Reader
from common.engine.recordings import Recordings
from common.models.decoder import Decoder
from common.speculation.settings import MAX_DRAFT_TOKENS

Readings = Callable[[], list[bytes]]


def _nothing() -> None:
    pass


class Host(Protocol):
    """What requests with `needs_host` have done between logits and choices."""

    def histories(self, outputs: Outputs) -> list[History]: ...

    def steer(self, histories: list[History]) -> None: ...


class Verifier:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        state: DecoderState,
        inputs: StepInputs,
        reader: Reader,
        judge: Judge,
        shapes: list[StepShape],
    ) -> None:
        self._device, self._kernels, self._decoder, self._state = device, device.kernels, decoder, state
        self._live = inputs.count("checks")
        self._drafted = inputs.count("drafts")
        self._reader = reader
        self._judge = judge
        self._rounds = Recordings(device, shapes, lambda shape: self._round(shape.outputs))
        rows = len(decoder.logits)
        self._wanted = torch.tensor([[0, 1]] * rows, dtype=torch.int32, device=device.place)
        self._best = torch.zeros(rows, 2, settings.RANK_FIELDS, device=device.place)

    def verify(self, outputs: Outputs, host: Host | None) -> Callable[[], list[Verdict]]:
        """The function gives the verdicts, once the device has caught up. Only a step that needs the host waits."""
        checks, state, count, first = outputs.checks, self._state, len(outputs.checks), outputs.plain_rows
        starts = np.cumsum([0, *(len(check.draft) for check in checks)]).tolist()
        self._load(checks, [first + start for start in starts])
        best = self._rank(first, starts[-1]) if any(check.wants_best for check in checks) else None
        self._kernels.verify(count, self._live, state)
        readings, depth = list[Readings](), max(check.draft.depth for check in checks)
        if outputs.needs_host or outputs.has_readings:
            readings = self._rounds_on_host(outputs, depth, host)
        else:
            for _ in range(depth):
                self._rounds.run(StepShape(1, 1, count, False))
        fetched = [
            self._device.download(one[:count]) for one in (state.checks, state.accepted_paths, state.all_new_tokens)
        ]

        def verdicts() -> list[Verdict]:
            (tallies, paths, new_tokens), records = (one.numpy() for one in fetched), [read() for read in readings]
            # The logits after a wrong guess may be broken without harm.
            likeliest = (
                []
                if best is None
                else [int(token) if math.isfinite(log_prob) else 0 for token, log_prob, _ in best[:, 1].tolist()]
            )
            return [
                Verdict(
                    path=paths[row, : tally[settings.ACCEPTED]].tolist(),
                    new_tokens=new_tokens[row, 1 : tally[settings.DRAWN]].tolist(),
                    readings=[own[row] for own in records],
                    best=likeliest[starts[row] : starts[row + 1]],
                )
                for row, tally in enumerate(tallies.tolist())
            ]

        return verdicts

    def _load(self, checks: list[Check], first_logits: list[int]) -> None:
        state, count = self._state, len(checks)
        tokens, parents = np.zeros((2, count, MAX_DRAFT_TOKENS), np.int32)
        for row, check in enumerate(checks):
            tokens[row, : len(check.draft)], parents[row, : len(check.draft)] = check.draft.tokens, check.draft.parents
        table = [
            (one.slot, len(one.draft), first, one.draw, 0, 0) for one, first in zip(checks, first_logits, strict=False)
        ]
        self._device.upload(state.checks[:count], np.array(table, np.int32))
        self._device.upload(state.draft_tokens[:count], tokens)
        self._device.upload(state.draft_parents[:count], parents)

    def _rank(self, first: int, count: int) -> Tensor:
        logits = self._decoder.logits[first : first + count]
        self._kernels.rank(logits, logits, self._wanted, self._drafted, self._best)
        return self._device.download(self._best[:count])

    def _round(
        self, count: int, before_steering: Callable[[], None] = _nothing, after_drawing: Callable[[], None] = _nothing
    ) -> None:
        """Check i uses row i of the logits, whose own token has been chosen by now."""
        kernels, state, live = self._kernels, self._state, self._live
        logits, hidden, slots = self._decoder.logits[:count], self._decoder.final_hidden, state.going_slots[:count]
        kernels.copy_rows(self._decoder.logits, state.going_logits, live, logits)
        kernels.copy_rows(hidden, state.going_logits, live, hidden[:count])
        before_steering()
        kernels.steer(logits, slots, live, state)
        kernels.draw(logits, slots, live, state)
        after_drawing()
        kernels.commit(slots, live, state)
        kernels.verify(count, live, state)

    def _rounds_on_host(self, outputs: Outputs, depth: int, host: Host | None) -> list[Readings]:
        """Grammars and post-processors see only tokens that have been chosen, so they have nothing to take back."""
        checks, readings = outputs.checks, list[Readings]()
        for _ in range(depth):
            if not (going := self._going(outputs)):
                break
            histories = []
            if host and outputs.needs_host:
                before = {history.row: history for history in host.histories(outputs)}
                for row, node in going.items():
                    if history := before.get(checks[row].draw):
                        draft = checks[row].draft
                        tokens = history.tokens + [draft.tokens[earlier] for earlier in draft.path(node)]
                        histories.append(history._replace(row=row, tokens=tokens))
            drafts = {row: checks[row].draft.tokens_after(node) for row, node in going.items()}
            steer = partial(host.steer, histories) if host and histories else _nothing
            self._round(len(checks), steer, partial(self._judge.overrule, histories, drafts))
            if outputs.has_readings:
                draws = [outputs.draws[one.draw] if row in going else Choice(0, 0) for row, one in enumerate(checks)]
                readings.append(self._reader.read(Outputs(draws), self._live))
        return readings

    def _going(self, outputs: Outputs) -> dict[int, int]:
        """For each check that goes on, the node that has just been accepted."""
        rows, checks = map(self._device.download, (self._state.going_logits, self._state.checks[: len(outputs.checks)]))
        self._device.mark().synchronize()
        pairs = zip(rows.tolist(), checks.tolist(), strict=False)
        return {index: row - check[settings.FIRST_LOGITS] for index, (row, check) in enumerate(pairs) if row >= 0}
