"""Lets a draft overrule a draw, for the requests that ask for that. It waits for the device."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from torch import Tensor

from common.decoding.settings import History
from common.decoding.state import DecoderState
from common.devices.interface import Device
from common.speculation.acceptance import Distribution, by_rejection, by_typicality, softmax

_Rule = Callable[[Distribution], int | None]


def _rule(history: History, drafts: list[int]) -> _Rule | None:
    """A client's draft counts whether or not the step checks it, so that the output does not depend on that."""
    if (asked := history.features.speculation) is None:
        return None
    external, made = asked.external, len(history.tokens) - history.output_start
    if external and made < len(external.tokens) and history.tokens[history.output_start :] == external.tokens[:made]:
        rule = partial(by_rejection, external=external, index=made, seed=history.sampling.seed)
        return rule if external.logits else None
    if asked.tree and asked.tree.typical_threshold is not None and drafts:
        return partial(by_typicality, drafts=drafts, threshold=asked.tree.typical_threshold)
    return None


class Judge:
    def __init__(self, device: Device, logits: Tensor, state: DecoderState) -> None:
        self._device, self._logits, self._state = device, logits, state

    def overrule(self, histories: list[History], drafts: Mapping[int, list[int]]) -> None:
        """Between `draw` and `commit`. `drafts` has the tokens that are guessed to come of each row."""
        for history in histories:
            if rule := _rule(history, drafts.get(history.row, [])):
                self._replace(history, rule)

    def _replace(self, history: History, rule: _Rule) -> None:
        device, state, row = self._device, self._state, history.row
        chosen_from = state.scores[row] if history.features.is_steered else self._logits[row]
        wanted = self._logits[row], chosen_from, state.floors[row], state.new_tokens[row]
        fetched = list(map(device.download, wanted))
        device.mark().synchronize()
        logits, scores, floor, new = (tensor.float().numpy() for tensor in fetched)
        if not math.isfinite(new[1]):
            return
        target, drawn = softmax(scores, history.sampling.temperature, float(floor)), int(new[0])
        if (token := rule(target)) is not None and token != drawn:
            device.upload(
                state.new_tokens[row, :2], np.array([token, new[1] + logits[token] - logits[drawn]], np.float32)
            )
            device.upload(state.normalized_log_probs[row : row + 1], np.log([target[token]]).astype(np.float32))
