"""Which waiting requests may overtake the first one while that does not fit, so that it neither blocks nor starves.

Any may, while the sequences that did not overtake it leave it no room by themselves. After that, a request may only if
earlier overtakers with at least twice its output left would block the first one anyway. So once the first could have
started, overtaking delays it by no more than the output that those have left.
"""

import math
from collections.abc import Iterator

from common.engine.messages import Goal
from common.engine.seating import Seating
from common.engine.sequence import Phase, Sequence
from common.kv.pool import HOLE

_MAX_CANDIDATES = 256  # of the queue, so that a step's cost does not grow with its length


def select_overtakers(seating: Seating) -> Iterator[Sequence]:
    """Call it when the first waiting sequence has been refused. Yields in order of rank, and only what may fit."""
    blocked = seating.waiting.first
    # After a preemption pages are short, and a newcomer would be preempted in turn.
    if blocked.family.was_admitted or len(seating.waiting) == 1 or not seating.free_slot_count:
        return
    max_steps = _get_max_overtaker_steps(seating, blocked)
    for sequence in seating.waiting.list_first(_MAX_CANDIDATES)[1:] if max_steps else ():
        if _get_remaining_steps(sequence) <= max_steps and _may_fit(seating, sequence):
            yield sequence
        if sequence.phase is Phase.WAITING and sequence.family.was_admitted:
            return


def _get_remaining_steps(sequence: Sequence) -> int:
    return sequence.max_length - sequence.length if sequence.job.goal is Goal.WHOLE_OUTPUT else 1


def _count_pages_to_start(seating: Seating, sequence: Sequence) -> list[int]:
    return [shape.most_pages(sequence.length, 0) for shape in seating.cache.shapes]


def _may_fit(seating: Seating, sequence: Sequence) -> bool:
    """A quick check, since admission first matches the whole prompt against the prefix cache."""
    if sequence.job.features.slots > seating.free_slot_count:
        return False
    page_counts = _count_pages_to_start(seating, sequence)
    return all(count <= pool.available for count, pool in zip(page_counts, seating.cache.pools, strict=True))


def _get_max_overtaker_steps(seating: Seating, blocked: Sequence) -> float:
    """Takes away what running sequences hold, overtakers last and longest first, until `blocked` would not fit."""

    def get_step_limit(sequence: Sequence) -> float:
        is_overtaker = sequence.family.has_overtaken and sequence.rank > blocked.rank
        return _get_remaining_steps(sequence) // 2 if is_overtaker else math.inf

    spare_slots = seating.slot_count - blocked.job.features.slots
    needed_pages = map(max, _count_pages_to_start(seating, blocked), seating.get_claim(blocked.family))
    spare_pages = [shape.pages - count for shape, count in zip(seating.cache.shapes, needed_pages, strict=True)]
    adapter_sizes = {blocked.family.inputs.adapter: blocked.family.inputs.adapter_size}
    for sequence in sorted(seating.seated.values(), key=get_step_limit, reverse=True):
        family = sequence.family
        spare_slots -= len(sequence.slots)
        for group, table in enumerate(sequence.tables):
            claimed_pages = family.claim[group] / len(family.members) if family.claim else 0
            spare_pages[group] -= math.ceil(max(len(table) - table.count(HOLE), claimed_pages))
        spare_pages[0] -= len(sequence.cross_pages)
        adapter_sizes[family.inputs.adapter] = family.inputs.adapter_size
        if min(spare_slots, *spare_pages) < 0 or sum(adapter_sizes.values()) > seating.adapter_capacity:
            return get_step_limit(sequence)
    return 0
