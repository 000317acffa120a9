"""Logits post-processors: functions that installed packages register, and that requests choose by name."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

import torch
from torch import Tensor

from common.decoding.settings import History
from common.engine.messages import Failed
from common.errors import StartupError, quoted

log = logging.getLogger(__name__)
_IS_BATCHED = {"splitserve.logits_processors": False, "splitserve.batched_logits_processors": True}


@dataclass(frozen=True)
class SequenceView:
    """What a processor is told of the sequence or beam whose logits it gets."""

    request_id: int  # on this server
    client_id: int | None
    sequence_index: int
    prompt_length: int
    token_ids: list[int]  # prompt and output


class Processors:
    def __init__(self, logits: Tensor, scores: Tensor, fail: Callable[[Failed], None]) -> None:
        self._logits, self._scores, self._fail = logits, scores, fail
        self._functions: dict[str, tuple[Callable[..., object], bool]] = {}
        installed = entry_points()
        for group, is_batched in _IS_BATCHED.items():
            for entry in installed.select(group=group):
                if entry.name in self._functions:
                    raise StartupError(f"two logits post-processors are named {entry.name!r}")
                try:
                    self._functions[entry.name] = entry.load(), is_batched
                except Exception as error:  # whatever importing someone else's package raises
                    raise StartupError(f"cannot load the logits post-processor {entry.name!r}: {error!r}") from error

    @property
    def names(self) -> list[str]:
        return sorted(self._functions)

    def apply(self, histories: list[History]) -> None:
        """Leaves the edited logits in the rows of DecoderState.scores. The logits themselves stay the model's."""
        users = defaultdict(list)
        for history in histories:
            if history.features.processor:
                users[history.features.processor].append(history)
                self._scores[history.row].copy_(self._logits[history.row])
        for name, rows in users.items():
            is_batched = self._functions[name][1]
            for batch in [rows] if is_batched else ([row] for row in rows):
                try:
                    self._call(name, batch)
                except (Exception, SystemExit) as error:  # someone else's code, which must not end the engine
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    message = f"the logits post-processor {name!r} raised {type(error).__name__}"
                    log.error("%s at %s:%s", message, place.filename, place.lineno)
                    log.debug("it said: %s", quoted(str(error)))  # which may repeat the prompt
                    for history in batch:
                        self._fail(Failed(history.job_id, history.sequence_index, "INTERNAL", message))

    def _call(self, name: str, batch: list[History]) -> None:
        function, is_batched = self._functions[name]
        views, rows = [_view(history) for history in batch], [self._scores[history.row] for history in batch]
        logits = torch.stack(rows) if is_batched else rows[0]
        if isinstance(returned := function(logits, views if is_batched else views[0]), Tensor):
            logits.copy_(returned)
        if is_batched:
            for row, edited in zip(rows, logits, strict=True):
                row.copy_(edited)


def _view(history: History) -> SequenceView:
    return SequenceView(
        request_id=history.job_id,
        client_id=history.features.client_id,
        sequence_index=history.features.first_sequence_index + history.sequence_index,
        prompt_length=history.output_start,
        token_ids=list(history.tokens),
    )
