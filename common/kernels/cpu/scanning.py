"""Passes over a row of logits, for the kernels that choose and rank tokens. Nothing is sorted."""

import math

import numpy as np

from common.kernels.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    any_lane,
    as_floats,
    as_integers,
    bits_of,
    compiled,
    exp2,
    f32,
    first_lanes,
    from_bits,
    inlined,
    lane_max,
    lane_sum,
    load,
    load_first,
    maximum,
    present,
    splat,
    store,
    where,
)

_GROUPS = 256  # whose maxima give a first, low guess at the floor of top-k


def scratch_floats(vocabulary: int) -> int:
    return 3 * (vocabulary + _GROUPS)


@inlined
def split_scratch(scratch: Pointer, vocabulary: int) -> tuple[Pointer, Pointer, Pointer]:
    """Spare floats, values and their ids."""
    spare, room = as_floats(scratch), vocabulary + _GROUPS
    return spare, spare + room, as_integers(spare + 2 * room)


@inlined
def log(x: float) -> float:
    """Branch-free, so that loops over it are vectorised."""
    exponent = (bits_of(x) - 0x3F3504F3) >> 23
    mantissa = from_bits(bits_of(x) - (exponent << 23))  # in [sqrt(1/2), sqrt(2))
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    t = s * s
    series: float = s * (f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * f32(2 / 7))))
    return f32(np.int32(exponent)) * f32(0.6931471805599453) + series


@inlined
def _padded(values: Pointer, i: int, count: int) -> Pointer:
    return (
        load(values + i)
        if i + LANES <= count
        else where(first_lanes(count - i), load_first(values + i, count - i), -math.inf)
    )


@compiled
def highest_of(values: Pointer, count: int) -> float:
    highest = splat(-math.inf)
    for i in range(0, count, LANES):
        highest = maximum(_padded(values, i, count), highest)
    return f32(lane_max(highest))


@compiled
def first_at_least(values: Pointer, count: int, floor: float) -> int:
    for i in range(0, count, LANES):
        if any_lane(_padded(values, i, count) >= floor):
            for j in range(i, min(i + LANES, count)):
                if values[j] >= floor:
                    return j
    return 0


@compiled
def weigh(values: Pointer, count: int, top: float, scale: float, weights: Pointer) -> float:
    """weights = 2**((values - top) * scale). Returns their sum."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        weight = exp2((_padded(values, i, count) - top) * scale)
        store(weights + i, weight)
        total += weight
    return f32(lane_sum(total))


@compiled
def floor_reaching(values: Pointer, weights: Pointer, count: int, target: float) -> float:
    """The highest floor at which the values at or above it weigh `target`. Without weights, each weighs 1."""
    low, high = -0x7F7FFFFF, 0x7F800000  # floats in sign and magnitude, which keeps their order
    while high - low > 1:
        middle = (low + high) >> 1
        floor = from_bits(middle) if middle >= 0 else -from_bits(-middle)
        total = splat(0.0)
        for i in range(0, count, LANES):
            total += where(
                _padded(values, i, count) >= floor, load(weights + i) if present(weights) else splat(1.0), 0.0
            )
        if lane_sum(total) >= target:
            low = middle
        else:
            high = middle
    return f32(from_bits(low) if low >= 0 else -from_bits(-low))


@compiled
def keep(source: Pointer, source_ids: Pointer, count: int, floor: float, values: Pointer, ids: Pointer) -> int:
    """Moves the candidates at or above the floor to the front of values and ids. Without source_ids, they count up."""
    kept = 0
    for i in range(0, count, LANES):
        if any_lane(_padded(source, i, count) >= floor):
            for j in range(i, min(i + LANES, count)):
                value = source[j]
                values[kept], ids[kept] = value, source_ids[j] if present(source_ids) else j
                kept += value >= floor
    return kept


@compiled
def normalizer(logits: Pointer, vocabulary: int, spare: Pointer) -> tuple[float, float]:
    """A log-prob is logit - the first - the second. The second is NaN if the logits are not finite."""
    top = highest_of(logits, vocabulary)
    total = weigh(logits, vocabulary, top, f32(LOG2_E), spare)
    return top, log(total) if math.isfinite(total) else f32(math.nan)


@compiled
def keep_best(logits: Pointer, vocabulary: int, best: int, scratch: Pointer, nothing: Pointer) -> int:
    """Puts that many of the highest logits, and their ties, into the scratch's values and ids, in order of id."""
    spare, values, ids = split_scratch(scratch, vocabulary)
    if best <= _GROUPS <= vocabulary:
        for i in range(0, _GROUPS, LANES):
            store(spare + i, -math.inf)
        for i in range(0, vocabulary, LANES):
            store(spare + i % _GROUPS, maximum(_padded(logits, i, vocabulary), load(spare + i % _GROUPS)))
        floor = floor_reaching(spare, nothing, _GROUPS, f32(best))
    else:
        floor = floor_reaching(logits, nothing, vocabulary, f32(best))
    count = keep(logits, as_integers(nothing), vocabulary, floor, values, ids)
    return keep(values, ids, count, floor_reaching(values, nothing, count, f32(best)), values, ids)
