"""Brings log-probs, logits and hidden states to the host, for the rows of a step that ask for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.decoding import settings
from common.decoding.readings import record_type
from common.decoding.settings import Reading
from common.decoding.state import DecoderState
from common.devices.interface import Device
from common.engine.plan import Outputs
from common.models.decoder import Decoder


class _Run(NamedTuple):
    """Neighbouring rows of one request."""

    rows: slice
    reading: Reading
    is_prompt: bool
    logits: Tensor | None
    hidden: Tensor | None


class Reader:
    def __init__(self, device: Device, decoder: Decoder, state: DecoderState) -> None:
        self._device, self._decoder, self._state = device, decoder, state
        rows = len(decoder.logits)
        self._wanted = torch.zeros(rows, 2, dtype=torch.int32, device=device.place)
        self._ranks = torch.zeros(rows, 1 + settings.MAX_TOP_LOG_PROBS, settings.RANK_FIELDS, device=device.place)

    def read(self, outputs: Outputs, live_rows: Tensor) -> Callable[[], list[bytes]]:
        """The function gives the records of each draw, beam and probe, once the device has caught up."""
        runs: list[_Run | None] = []
        wanted: list[tuple[int, int]] = []
        for choice in *outputs.draws, *outputs.beams:
            runs.append(self._download(len(wanted), 1, choice.reading, is_prompt=False) if choice.reading else None)
            wanted.append((0, choice.reading.top if choice.reading and choice.reading.top else -1))
        for probe in outputs.probes:
            runs.append(self._download(len(wanted), len(probe.targets), probe.reading, is_prompt=True))
            wanted += ((target, probe.reading.top) for target in probe.targets)
        if not wanted:
            return list
        device, logits, most = self._device, self._decoder.logits[: len(wanted)], max(top for _, top in wanted)
        if most >= 0:
            unread = [(0, -1)] * sum(len(check.draft) for check in outputs.checks)  # these rows are live too
            device.upload(self._wanted[: len(wanted + unread)], np.array(wanted + unread, np.int32))
            device.kernels.rank(logits, logits, self._wanted, live_rows, self._ranks)
        ranks = device.download(self._ranks[: len(wanted), : 1 + most])
        normalized = device.download(self._state.normalized_log_probs[: len(outputs.draws)])
        return lambda: [_records(run, ranks, normalized) if run else b"" for run in runs]

    def _download(self, first: int, count: int, reading: Reading, is_prompt: bool) -> _Run:
        rows = slice(first, first + count)
        logits = self._device.download(self._decoder.logits[rows]) if reading.logits else None
        hidden = self._device.download(self._decoder.final_hidden[rows]) if reading.hidden else None
        return _Run(rows, reading, is_prompt, logits, hidden)


def _records(run: _Run, all_ranks: Tensor, normalized: Tensor) -> bytes:
    ranks, top = all_ranks.numpy()[run.rows], slice(1, 1 + run.reading.top)
    records = np.zeros(len(ranks), record_type(run.reading))
    if run.is_prompt:
        records["log_prob"] = ranks[:, 0, settings.LOG_PROB]
    elif run.reading.normalized:
        records["log_prob"] = normalized.numpy()[run.rows]
    records["top_ids"], records["top_log_probs"] = ranks[:, top, settings.TOKEN], ranks[:, top, settings.LOG_PROB]
    for name, values in ("logits", run.logits), ("hidden", run.hidden):
        if values is not None:
            records[name] = values.float().numpy()
    return records.tobytes()
