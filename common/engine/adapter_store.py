"""Adapters in the form that kernels read: all on the host, and those of the shelf on the device."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.devices.interface import Device
from common.engine.arrays import Arrays
from common.engine.shelf import Shelved
from common.inputs.adapter import Targets, Update, by_matrix
from common.kernels.interface import PLACE_FIELDS, RUN_FIELDS, RUN_ROWS, Runs
from common.kernels.sizes import flat_size
from common.models.batch import Adapters
from common.models.card import Architecture
from common.models.sharding import Cut, Shard, cuts


class _Packed(NamedTuple):
    values: Tensor  # as bytes
    places: NDArray[np.int64]  # [matrices, down and up, PLACE_FIELDS], from its own beginning


class AdapterStore:
    def __init__(self, device: Device, model: Architecture, size_mib: int, slots: int, shard: Shard) -> None:
        self._device, names = device, Targets(model).matrices
        self._matrices = {cut.whole.name: cut for cut in cuts(model, None, shard) if cut.whole.name in names}
        self.size = (size_mib << 20) // device.kernels.dtype.itemsize
        self.values = device.allocate_pool((max(1, self.size),))
        # One field more keeps each view at a multiple of 16 bytes.
        self._places = torch.zeros(
            slots, len(self._matrices), 2, PLACE_FIELDS + 1, dtype=torch.int64, device=device.place
        )
        self._packed: dict[int, _Packed] = {}
        self.slot_of: dict[int, int] = {}  # by adapter, for those that are in use

    def add(self, adapter: int, updates: list[Update]) -> None:
        kernels, groups, parts, size = self._device.kernels, by_matrix(updates), list[Tensor](), 0
        places = np.zeros(self._places.shape[1:], np.int64)
        for index, (name, cut) in enumerate(self._matrices.items()):
            for side, weight in enumerate(_joined(groups[name], cut) if name in groups else ()):
                is_gated = side == 1 and cut.whole.kind == "gated"
                flat = kernels.pack_flat(torch.from_numpy(weight).to(kernels.dtype), is_gated)
                room = flat_size(*weight.shape)
                outputs = len(weight) + (-len(weight) % (2 * kernels.gate_block) if is_gated else 0)
                places[index, side, :PLACE_FIELDS] = size, outputs, weight.shape[1]
                parts += flat, flat.new_zeros(room - len(flat))
                size += room
        self._packed[adapter] = _Packed(torch.cat(parts).view(torch.uint8), places)

    def drop(self, adapter: int) -> None:
        del self._packed[adapter]
        self.slot_of.pop(adapter, None)

    def load(self, loads: list[Shelved]) -> None:
        for adapter, slot, start, _ in loads:
            values, places = self._packed[adapter]
            self._device.upload(self.values[start:].view(torch.uint8)[: len(values)], values.numpy())
            self._device.upload(self._places[slot], places + np.array([start, 0, 0, 0]))
            self.slot_of[adapter] = slot

    def places(self, prefix: str) -> dict[str, tuple[Tensor, Tensor]]:
        return {
            name.removeprefix(prefix): (self._places[:, index, 0], self._places[:, index, 1])
            for index, name in enumerate(self._matrices)
            if name.startswith(prefix)
        }


def _joined(updates: list[Update], cut: Cut) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    outputs, inputs = cut.whole.shape
    down = np.concatenate([np.frombuffer(one.down, np.float32).reshape(-1, inputs) for one in updates])
    up, first = np.zeros((outputs, len(down)), np.float32), 0
    for target, rank, _, own in updates:
        up[target.start : target.stop, first : first + rank] = np.frombuffer(own, np.float32).reshape(-1, rank)
        first += rank
    return down[:, cut.columns], np.concatenate([up[start:][rows] for _, start, rows in cut.rows()])


class AdapterRuns:
    """Which of a step's rows have which adapter."""

    def __init__(
        self, device: Device, store: AdapterStore, most_rows: int, most_sequences: int, prefix: str = ""
    ) -> None:
        self._store, self._places, self._most_sequences = store, store.places(prefix), most_sequences
        self._arrays = Arrays(device, {"count": 1, "spans": RUN_FIELDS * most_rows})

    def load(self, parts: Iterable[tuple[int, int]]) -> None:
        """Each is an adapter or 0, and how many rows have it."""
        spans, first = list[int](), 0
        for adapter, own in itertools.groupby(parts, lambda part: part[0]):
            stop = first + sum(count for _, count in own)
            for row in range(first, stop, RUN_ROWS) if adapter else ():
                spans += row, min(RUN_ROWS, stop - row), self._store.slot_of[adapter]
            first = stop
        self._arrays.upload(count=[len(spans) // RUN_FIELDS], spans=spans)

    def of(self, rows: int) -> Adapters:
        most = min(rows, rows // RUN_ROWS + self._most_sequences)
        spans = self._arrays.view("spans", RUN_FIELDS * most).view(-1, RUN_FIELDS)
        return Adapters(self._store.values, self._places, Runs(self._arrays.view("count"), spans))
