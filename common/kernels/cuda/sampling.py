"""Chooses tokens and checks for stops, by the method and with the noise of the CPU's sampling kernels."""

import triton.language as tl

from common.decoding import settings
from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit
from common.kernels.cuda.scanning import (
    BLOCK,
    LOWEST,
    floor_below_best,
    floor_reaching,
    keep_from,
    load_either,
    own_chunks,
    read_summary,
    sum_up,
    weight_from,
)

# For each chunk of a row: a summary of its logits, one of what is drawn from, and its winner's log-weight and id.
SURVEY_FIELDS, _DRAWN_FROM, _WINNING, _WINNER = map(tl.constexpr, (6, 2, 4, 5))
_LENGTH = tl.constexpr(int(settings.Finish.LENGTH))
_STOP_ROWS, _STOP_WIDTH = tl.constexpr(settings.STOP_ROWS), tl.constexpr(settings.STOP_WIDTH)
_STEERED, _NORMALIZED = tl.constexpr(settings.STEERED), tl.constexpr(settings.NORMALIZED)


@jit
def _mix(z: tl.tensor) -> tl.tensor:
    """The finalizer of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = (_mix(key + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15) >> 33).to(tl.int32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    small = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 2.0**-7, small, -tl.log(1 - uniform)))


@jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(tl.load(seed).to(tl.uint64, bitcast=True)) + tl.load(position).to(tl.uint64))


@jit
def _sharpness(filters: tl.tensor) -> tl.tensor:
    return 1 / tl.where(tl.load(filters) > 0, tl.load(filters), 1)


@jit
def _is_filtered(filters: tl.tensor) -> tl.tensor:
    return (tl.load(filters + 1) > 0) | (tl.load(filters + 2) < 1) | (tl.load(filters + 3) > 0)


@jit
def _low_floor(maxima: tl.tensor, top: tl.tensor, filters: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """The filters keep nothing below it. Tokens lighter than (1 - top_p) / VOCABULARY cannot add up to 1 - top_p."""
    if tl.load(filters + 1) > 0:
        floor = floor_below_best(tl.load(filters + 1), maxima, top)
    else:
        lightest = tl.maximum((1 - tl.load(filters + 2)) / VOCABULARY, tl.load(filters + 3))
        floor = tl.minimum(top, tl.maximum(top + tl.load(filters) * tl.log(lightest), LOWEST))
    return floor


@jit
def _filter_floor(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor, weight: tl.tensor, filters: tl.tensor
) -> tl.tensor:
    """`weight` is that of the whole row."""
    temperature, top_k = tl.load(filters), tl.load(filters + 1)
    top_p, min_p, sharpness = tl.load(filters + 2), tl.load(filters + 3), 1 / temperature
    if (top_k > 0) & (top_k < count):
        floor = floor_reaching(top_k, None, values, count, floor, top, sharpness * 0)
    if top_p < 1:
        if top_k > 0:
            weight = weight_from(values, count, floor, top, sharpness)
        floor = floor_reaching(tl.maximum(top_p * weight, 1), None, values, count, floor, top, sharpness)
    if min_p > 0:
        floor = tl.maximum(floor, tl.minimum(top, top + temperature * tl.log(min_p)))
    return floor


@jit
def _sample(
    values: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    key: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    best, best_id = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        value, candidate = tl.load(values + i, i < count, other=top), tl.load(ids + i, i < count, other=0)
        score = (value - top) * sharpness + _gumbel(key, candidate)
        better = (i < count) & (value >= floor) & (score > best)
        best, best_id = tl.where(better, score, best), tl.where(better, candidate, best_id)
    return tl.min(tl.where(best == tl.max(best), best_id, VOCABULARY - 1))


@jit
def survey(
    logits: tl.tensor,
    scores: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    flags: tl.tensor,
    sampling: tl.tensor,
    seeds: tl.tensor,
    sequence_lengths: tl.tensor,
    surveys: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Comes before `draw`. A row that is greedy or has no filter gets a winner in each chunk."""
    row, slot = tl.program_id(0).to(tl.int64), chain.slot_of_row(slots, rows)
    if slot >= 0:
        chunks, tokens = own_chunks()
        filters, target = sampling + 4 * slot, surveys + row * SURVEY_FIELDS * CHUNKS + chunks
        values = load_either(logits + row * STRIDE, None, False, tokens, VOCABULARY)
        sum_up(values, 1.0, target, CHUNKS)
        if (tl.load(flags + slot) & _STEERED) != 0:
            values = load_either(scores + row * VOCABULARY, None, False, tokens, VOCABULARY)
        relative = sum_up(values, _sharpness(filters), target + _DRAWN_FROM * CHUNKS, CHUNKS)
        if (tl.load(filters) > 0) & (_is_filtered(filters) == 0):
            relative += _gumbel(_noise_key(seeds + slot, sequence_lengths + slot), tokens)
        relative = tl.where(relative > float("-inf"), relative, float("-inf"))
        winning = tl.max(relative, 1)
        winners = tl.min(tl.where(relative == winning[:, None], tokens, VOCABULARY - 1), 1)
        tl.store(target + _WINNING * CHUNKS, winning)
        tl.store(target + _WINNER * CHUNKS, winners.to(tl.float32))


@jit
def draw(
    logits: tl.tensor,
    scores: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    flags: tl.tensor,
    sampling: tl.tensor,
    seeds: tl.tensor,
    sequence_lengths: tl.tensor,
    surveys: tl.tensor,
    new_tokens: tl.tensor,
    normalized_log_probs: tl.tensor,
    floors: tl.tensor,
    kept_values: tl.tensor,
    kept_ids: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0).to(tl.int64), chain.slot_of_row(slots, rows)
    if slot >= 0:
        own, own_scores = logits + row * STRIDE, scores + row * VOCABULARY
        filters, surveyed = sampling + 4 * slot, surveys + row * SURVEY_FIELDS * CHUNKS
        steered, sharpness = (tl.load(flags + slot) & _STEERED) != 0, _sharpness(filters)
        _, top, total = read_summary(surveyed, 1.0, CHUNKS)
        maxima, best, weight = read_summary(surveyed + _DRAWN_FROM * CHUNKS, sharpness, CHUNKS)
        can_choose = tl.abs(best) < float("inf")
        samples = (tl.load(filters) > 0) & (total >= 0) & can_choose
        is_normalized = samples & ((tl.load(flags + slot) & _NORMALIZED) != 0)

        if samples & _is_filtered(filters):
            values, ids = kept_values + row * VOCABULARY, kept_ids + row * (VOCABULARY + CHUNKS)
            floor = _low_floor(maxima, best, filters, VOCABULARY)
            count = keep_from(floor, own, own_scores, steered, maxima, values, ids, VOCABULARY, CHUNKS)
            floor = _filter_floor(values, count, floor, best, weight, filters)
            key = _noise_key(seeds + slot, sequence_lengths + slot)
            token = _sample(values, ids, count, floor, best, sharpness, key, VOCABULARY)
            if is_normalized:
                weight = weight_from(values, count, floor, best, sharpness)
        else:
            floor = tl.full((), LOWEST, tl.float32)
            winning = (maxima - best) * sharpness + tl.load(surveyed + _WINNING * CHUNKS + tl.arange(0, CHUNKS))
            winners = tl.load(surveyed + _WINNER * CHUNKS + tl.arange(0, CHUNKS)).to(tl.int32)
            token = tl.min(tl.where(winning == tl.max(winning), winners, VOCABULARY - 1))
        normalized = (load_either(own, own_scores, steered, token, VOCABULARY) - best) * sharpness - tl.log(weight)
        log_prob = tl.where(can_choose, tl.load(own + token).to(tl.float32) - top, float("-inf")) - tl.log(total)
        tl.store(normalized_log_probs + row, tl.where(is_normalized, normalized, 0))
        tl.store(floors + row, floor)
        tl.store(new_tokens + 4 * row, token.to(tl.float32))
        tl.store(new_tokens + 4 * row + 1, log_prob)


@jit
def finish_reason(
    ids: tl.tensor,
    length: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    max_lengths: tl.tensor,
    stop_counts: tl.tensor,
    stops: tl.tensor,
) -> tl.tensor:
    """Of a sequence of `length` ids, if `token` is appended to it."""
    back = tl.arange(0, _STOP_WIDTH)  # how far before the new token
    recent = tl.where(back == 0, token, tl.load(ids + length - back, (back > 0) & (back <= length), other=-1))
    reason = tl.full((), 0, tl.int32)
    for index in range(tl.load(stop_counts + slot)):
        word = stops + (slot * _STOP_ROWS + index) * _STOP_WIDTH
        size = tl.load(word + 1)
        differs = (back < size) & (tl.load(word + 1 + size - back, back < size, other=0) != recent)
        reason = tl.where((reason == 0) & (tl.sum(differs.to(tl.int32)) == 0), tl.load(word), reason)
    return tl.where((reason == 0) & (length + 1 >= tl.load(max_lengths + slot)), _LENGTH, reason)


@jit
def commit(
    slots: tl.tensor,
    rows: tl.tensor,
    new_tokens: tl.tensor,
    ids: tl.tensor,
    log_probs: tl.tensor,
    sequence_lengths: tl.tensor,
    cum_log_probs: tl.tensor,
    finish_reasons: tl.tensor,
    max_lengths: tl.tensor,
    stop_counts: tl.tensor,
    stops: tl.tensor,
    CAPACITY: tl.constexpr,
) -> None:
    new, slot = new_tokens + 4 * tl.program_id(0), chain.slot_of_row(slots, rows)
    if slot >= 0:
        token, log_prob = tl.load(new).to(tl.int32), tl.load(new + 1)
        length, reason = tl.load(sequence_lengths + slot), tl.load(finish_reasons + slot)
        cumulative = tl.load(cum_log_probs + slot) + log_prob
        if reason == 0:
            reason = finish_reason(ids + slot * CAPACITY, length, token, slot, max_lengths, stop_counts, stops)

        tl.debug_barrier()  # every thread has read the old state
        tl.store(ids + slot * CAPACITY + length, token)
        tl.store(log_probs + slot * CAPACITY + length, log_prob)
        tl.store(sequence_lengths + slot, length + 1)
        tl.store(cum_log_probs + slot, cumulative)
        tl.store(finish_reasons + slot, reason)
        tl.store(new + 2, cumulative)
        tl.store(new + 3, reason.to(tl.float32))
