"""A low-rank adapter, whichever form it came in."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from common.kernels.sizes import flat_size
from common.models.card import Architecture
from common.models.parameters import parameters


class Target(NamedTuple):
    """Outputs [start, stop) of one of the model's matrices."""

    matrix: str
    start: int
    stop: int
    inputs: int


class Update(NamedTuple):
    """Adds up @ down to its target. Both are float32, and `up` has been scaled."""

    target: Target
    rank: int
    down: bytes  # [rank, inputs]
    up: bytes  # [outputs, rank]


class Targets:
    """All that an adapter may change: the linear layers within a model's layers."""

    def __init__(self, model: Architecture) -> None:
        self.by_module: dict[str, Target] = {}
        self.matrices = {
            one.name: one for one in parameters(model) if one.kind in ("matrix", "gated") and one.is_in_layer
        }
        for name, matrix in self.matrices.items():
            start = 0
            for source, (outputs, inputs) in matrix.sources.items():
                self.by_module[source.removesuffix(".weight")] = Target(name, start, start + outputs, inputs)
                start += outputs

    def size_of(self, updates: Iterable[Update]) -> int:
        """In values on the device."""
        shapes = [(self.matrices[name].shape, sum(one.rank for one in own)) for name, own in by_matrix(updates).items()]
        return sum(flat_size(rank, inputs) + flat_size(outputs, rank) for (outputs, inputs), rank in shapes)


def by_matrix(updates: Iterable[Update]) -> dict[str, list[Update]]:
    """A matrix's updates run as one, whose rank is their sum."""
    groups: dict[str, list[Update]] = defaultdict(list)
    for update in sorted(updates, key=lambda one: one.target):
        groups[update.target.matrix].append(update)
    return groups


def digest_of(updates: Iterable[Update]) -> bytes:
    running = hashlib.sha256()
    for target, rank, down, up in sorted(updates, key=lambda one: one.target):
        for part in msgspec.msgpack.encode((target, rank)), down, up:
            running.update(part)
    return running.digest()
