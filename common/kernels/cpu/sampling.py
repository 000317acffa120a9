"""Chooses tokens and checks for stops.

Top-k, top-p and min-p each come down to a floor on the logit, so nothing is sorted. The draw is the highest of
logit / temperature + Gumbel noise, where the noise is a hash of seed, position and token id.
"""

import math

import numpy as np

from common.decoding.settings import NORMALIZED, STEERED, STOP_ROWS, STOP_WIDTH, Finish
from common.kernels.cpu.scanning import (
    first_at_least,
    floor_reaching,
    highest_of,
    keep,
    keep_best,
    log,
    normalizer,
    split_scratch,
    weigh,
)
from common.kernels.cpu.vectors import LOG2_E, LOWEST, Pointer, as_floats, as_integers, compiled, f32, inlined

_LENGTH = int(Finish.LENGTH)
_u64 = np.uint64


@inlined
def _mix(z: np.uint64) -> np.uint64:
    """The finalizer of SplitMix64."""
    z = (z ^ (z >> _u64(30))) * _u64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> _u64(27))) * _u64(0x94D049BB133111EB)
    return z ^ (z >> _u64(31))


@inlined
def _gumbel(key: np.uint64, token: int) -> float:
    bits = np.int32(_mix(key + _u64(token) * _u64(0x9E3779B97F4A7C15)) >> _u64(33))
    uniform = min((f32(bits) + f32(0.5)) * f32(2.0**-31), f32(1 - 2.0**-24))
    # The winning draws are those near 0, where 1 - uniform would round away their differences.
    small = uniform * (f32(1) + uniform * (f32(1 / 2) + uniform * f32(1 / 3)))
    return -log(small if uniform < f32(2.0**-7) else -log(f32(1) - uniform))


@compiled
def _sample(
    logits: Pointer,
    vocabulary: int,
    top: float,
    settings: Pointer,
    key: np.uint64,
    normalized: bool,
    scratch: Pointer,
    nothing: Pointer,
) -> tuple[int, float, float]:
    """A token; if asked for, its log-prob among those that the filters have left; and the lowest logit of those."""
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    spare, values, ids = split_scratch(scratch, vocabulary)
    scale = f32(LOG2_E) / temperature
    min_p_floor = top + temperature * f32(math.log(min_p)) if min_p > 0 else f32(LOWEST)

    count, mass, filtered = vocabulary, f32(0), True
    if 0 < top_k < vocabulary:
        count = keep_best(logits, vocabulary, int(top_k), scratch, nothing)
    elif top_p < 1:
        mass = weigh(logits, vocabulary, top, scale, spare)
        # Tokens below this cannot reach 1 - top_p of the mass even all together.
        floor = min(top, top + temperature * log((f32(1) - top_p) * mass / f32(2 * vocabulary)))
        count = keep(logits, as_integers(nothing), vocabulary, floor, values, ids)
    elif min_p > 0:
        count = keep(logits, as_integers(nothing), vocabulary, min_p_floor, values, ids)
    else:
        values, filtered = logits, False
        for i in range(count):
            ids[i] = i
    if filtered:
        floor = min_p_floor
        if top_p < 1:
            mass = max(mass, weigh(values, count, top, scale, spare))
            floor = max(floor, min(top, floor_reaching(values, spare, count, top_p * mass)))
        count = keep(values, ids, count, floor, values, ids)

    sharpness = f32(1) / temperature
    for i in range(count):
        spare[i] = (values[i] - top) * sharpness + _gumbel(key, ids[i])
    chosen = first_at_least(spare, count, highest_of(spare, count))
    lowest = top if filtered else f32(LOWEST)
    for i in range(count if filtered else 0):
        lowest = min(lowest, values[i])
    if not normalized:
        return int(ids[chosen]), f32(0), lowest
    return int(ids[chosen]), (values[chosen] - top) * sharpness - log(weigh(values, count, top, scale, spare)), lowest


@compiled
def draw(
    row: int,
    _: int,
    __: int,
    scratch: Pointer,
    logits: Pointer,
    logits_stride: int,
    vocabulary: int,
    scores: Pointer,
    slots: Pointer,
    flags: Pointer,
    sampling: Pointer,
    seeds: Pointer,
    sequence_lengths: Pointer,
    new_tokens: Pointer,
    normalized_log_probs: Pointer,
    floors: Pointer,
    nothing: Pointer,
) -> None:
    slot, logits = slots[row], logits + row * logits_stride
    if slot < 0:
        return
    top, log_total = normalizer(logits, vocabulary, as_floats(scratch))
    scores, best = scores + row * vocabulary, top
    if flags[slot] & STEERED:
        best = highest_of(scores, vocabulary)
    else:
        scores = logits
    if sampling[4 * slot] > 0 and math.isfinite(log_total) and math.isfinite(best):
        key = _mix(_mix(_u64(seeds[slot])) + _u64(sequence_lengths[slot]))
        normalized = flags[slot] & NORMALIZED != 0
        token, log_prob, floor = _sample(
            scores, vocabulary, best, sampling + 4 * slot, key, normalized, scratch, nothing
        )
    else:
        token, log_prob, floor = first_at_least(scores, vocabulary, best), f32(0), best
    normalized_log_probs[row], floors[row] = log_prob, floor
    new_tokens[4 * row] = token
    new_tokens[4 * row + 1] = (logits[token] - top if math.isfinite(best) else f32(-math.inf)) - log_total


@compiled
def finish_reason(
    ids: Pointer, length: int, token: int, slot: int, max_lengths: Pointer, stop_counts: Pointer, stops: Pointer
) -> int:
    """Of a sequence of `length` ids, if `token` is appended to it."""
    for index in range(stop_counts[slot]):
        word = stops + (slot * STOP_ROWS + index) * STOP_WIDTH
        size, matched = word[1], 0
        while matched < size <= length + 1 and word[1 + size - matched] == (
            ids[length - matched] if matched else token
        ):
            matched += 1
        if matched == size:
            return int(word[0])
    return _LENGTH if length + 1 >= max_lengths[slot] else 0


@compiled
def commit(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    slots: Pointer,
    new_tokens: Pointer,
    ids: Pointer,
    log_probs: Pointer,
    capacity: int,
    sequence_lengths: Pointer,
    cum_log_probs: Pointer,
    finish_reasons: Pointer,
    max_lengths: Pointer,
    stop_counts: Pointer,
    stops: Pointer,
) -> None:
    for row in range(start, stop):
        slot, new = slots[row], new_tokens + 4 * row
        if slot < 0:
            continue
        own, length, token = ids + slot * capacity, sequence_lengths[slot], int(new[0])
        if finish_reasons[slot] == 0:
            finish_reasons[slot] = finish_reason(own, length, token, slot, max_lengths, stop_counts, stops)
        own[length], log_probs[slot * capacity + length] = token, new[1]
        sequence_lengths[slot] = length + 1
        cum_log_probs[slot] += new[1]
        new[2], new[3] = cum_log_probs[slot], finish_reasons[slot]
