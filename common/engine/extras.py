"""Brings a step the adapters, embeddings and rotations of its rows. A step that has none pays for none."""

import bisect
import dataclasses
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.devices.interface import Device, StepShape
from common.engine.adapter_store import AdapterRuns, AdapterStore
from common.engine.arrays import Arrays
from common.engine.plan import Plan, Row
from common.inputs.values import Rows
from common.models.batch import Batch, Embedded, Sizes
from common.models.card import Architecture


class Extras:
    def __init__(
        self,
        device: Device,
        model: Architecture,
        most: Sizes,
        rotary: Tensor,
        adapters: AdapterStore,
        slots: int,
        offloads: bool,
    ) -> None:
        self._device, self._most, self._rotary, self._offloads = device, most, rotary, offloads
        self._runs = [AdapterRuns(device, adapters, rows, 3 * slots) for rows in (most.tokens, most.outputs)]
        self._embedded = Arrays(device, {"count": 1, "tokens": most.tokens})
        self._embeddings = torch.empty(most.tokens, model.hidden_size, device=device.place)
        self._tables: dict[int, Tensor] = {}  # by the id of their Rows, while a job has those
        self._has_embedded = False

    def load(self, plan: Plan, positions: list[int]) -> bool:
        """It redirects the positions of tokens that have a rotation. Returns whether any row has an adapter."""
        if not (plan.has_inputs or self._has_embedded):
            return False
        embedded, first = list[int](), 0
        for row in plan.rows:
            if row.inputs.embeddings and (own := _within(row.inputs.embeddings, row, first)):
                self._embed(row.inputs.embeddings, list(own.values()), len(embedded))
                embedded += own
            if row.inputs.rotations and (own := _within(row.inputs.rotations, row, first)):
                spare = self._most.length + first
                values = _table(row.inputs.rotations, self._rotary)[list(own.values())]
                self._device.upload(self._rotary[spare : spare + len(own)], values)
                for place, token in enumerate(own, spare):
                    positions[token] = place
            first += row.stop - row.start
        if embedded or self._has_embedded:
            self._embedded.upload(count=[len(embedded)], tokens=embedded)
        self._has_embedded = bool(embedded)
        if not any(row.inputs.adapter for row in plan.rows):
            return False
        self._runs[0].load((row.inputs.adapter, row.stop - row.start) for row in plan.rows)
        of_token = [row.inputs.adapter for row in plan.rows for _ in range(row.start, row.stop)]
        self._runs[1].load((of_token[token], 1) for token, _ in plan.outputs.tokens())
        return True

    def _embed(self, own: Rows, rows: list[int], first: int) -> None:
        device, target = self._device, self._embeddings[first : first + len(rows)]
        if self._offloads:
            device.upload(target, _table(own, target)[rows])
            return
        if id(own) not in self._tables:
            self._tables[id(own)] = target.new_empty((values := _table(own, target)).shape)
            device.upload(self._tables[id(own)], values.copy())
            weakref.finalize(own, self._tables.pop, id(own))
        device.upload(
            indices := target.new_empty(4 + len(rows), dtype=torch.int32), np.array([len(rows)] * 4 + rows, np.int32)
        )
        device.kernels.copy_rows(self._tables[id(own)], indices[4:], indices[:1], target)

    def added_to(self, batch: Batch, shape: StepShape) -> Batch:
        arrays, size = self._embedded, shape.tokens
        batch = dataclasses.replace(
            batch, embedded=Embedded(arrays.view("count"), self._embeddings[:size], arrays.view("tokens", size))
        )
        if not shape.has_adapters:
            return batch
        return dataclasses.replace(
            batch,
            all=batch.all._replace(adapters=self._runs[0].of(shape.tokens)),
            outputs=batch.outputs._replace(adapters=self._runs[1].of(shape.outputs)),
        )


def _table(own: Rows, like: Tensor) -> NDArray[np.float32]:
    return np.frombuffer(own.table, np.float32).reshape(-1, like.shape[1])


def _within(own: Rows, row: Row, first: int) -> dict[int, int]:
    """For those of a row's tokens that have one, the table's row by the token's place in the step."""
    part = slice(bisect.bisect_left(own.tokens, row.start), bisect.bisect_left(own.tokens, row.stop))
    return {token - row.start + first: at for token, at in zip(own.tokens[part], own.rows[part], strict=True)}
