"""What the leader of a tensor-parallel server tells its followers, so that they run the same steps."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from common.decoding.settings import PLAIN
from common.devices.interface import Marker
from common.engine.messages import AddAdapter, DropAdapter, Launch, Message
from common.engine.plan import Plan
from common.inputs.values import NO_INPUTS, Inputs, Source
from common.parallel.control import Control


class Join(Message):
    launch: Launch
    ring: str  # a path


class SetUp(Message):
    plan: Plan


class Forward(Message):
    plan: Plan
    inputs: dict[int, Inputs]  # by slot, where they have changed. The plan's rows have none


class MoveTokens(Message):
    kv_slots: list[list[int]]
    path: list[int]


class CopyFrame(Message):
    """Each rank then checks in, once its part is done."""

    group: int
    places: list[int]
    slot: int
    inward: bool


Instruction = AddAdapter | DropAdapter | SetUp | Forward | MoveTokens | CopyFrame


class _Both(NamedTuple):
    first: Marker
    second: Marker

    def query(self) -> bool:
        return self.first.query() and self.second.query()

    def synchronize(self) -> None:
        self.first.synchronize()
        self.second.synchronize()


class Followers:
    """They have the first `groups` cache groups. What nobody waits for travels with the next thing that is."""

    def __init__(self, control: Control, groups: int) -> None:
        self._control, self._groups = control, groups
        self._unsent: list[Instruction] = []
        self._input_keys: dict[int, tuple[int, bytes]] = {}  # by slot, of what they have been told

    def tell(self, instruction: Instruction) -> None:
        self._control.send([*self._unsent, instruction])
        self._unsent.clear()

    def set_up(self, plan: Plan) -> None:
        theirs = Plan(
            adapter_loads=plan.adapter_loads,
            seats=[seat._replace(tokens=[], features=PLAIN) for seat in plan.seats if seat.cross_pages],
            page_copies=[copy for copy in plan.page_copies if copy[0] < self._groups],
            new_pages=[pages for pages in plan.new_pages if pages[0] < self._groups],
        )
        if theirs.adapter_loads or theirs.seats or theirs.page_copies or theirs.new_pages:
            self._unsent.append(SetUp(theirs))

    def forward(self, plan: Plan) -> None:
        keys = {row.slot: (row.inputs.adapter, row.inputs.digest) for row in plan.rows}
        new = {row.slot: row.inputs for row in plan.rows if keys[row.slot] != self._input_keys.get(row.slot)}
        self._input_keys |= keys
        encodings = [one._replace(source=_unembedded(one.source), is_read=False) for one in plan.outputs.encodings]
        theirs = Plan(
            rows=[row._replace(inputs=NO_INPUTS) for row in plan.rows] if plan.has_inputs else plan.rows,
            has_inputs=plan.has_inputs,
            kv_slots=plan.kv_slots[: self._groups],
            outputs=dataclasses.replace(plan.outputs, encodings=encodings),
        )
        lean = {
            slot: Inputs(one.adapter, rotations=one.rotations, source=one.source and _unembedded(one.source))
            for slot, one in new.items()
        }
        self.tell(Forward(theirs, lean))

    def move_tokens(self, kv_slots: list[list[int]], path: list[int]) -> None:
        self._unsent.append(MoveTokens(kv_slots[: self._groups], path))

    def copy_frame(
        self, group: int, places: list[int], slot: int, inward: bool, own: Callable[[int, list[int], int, bool], Marker]
    ) -> Marker:
        """`own` launches the leader's part."""
        if group >= self._groups:
            return own(group, places, slot, inward)
        self.tell(CopyFrame(group, places, slot, inward))
        return _Both(own(group, places, slot, inward), self._control.check_in())


def _unembedded(source: Source) -> Source:
    return replace(source, ids=[], features=b"")
