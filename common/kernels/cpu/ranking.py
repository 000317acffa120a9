"""Ranks the likeliest tokens of a row, and makes a step of beam search from such ranks."""

import math

from common.decoding.settings import (
    BEAM_FIELDS,
    CANDIDATES,
    CUM_LOG_PROB,
    DIVERSITY,
    EARLY_STOPPING,
    FINISH,
    FIRST_ROW,
    LENGTH,
    LENGTH_PENALTY,
    LIVE,
    LOG_PROB,
    NEXT_WIDTH,
    OUTPUT_START,
    PARENT,
    RANK_FIELDS,
    RATES,
    RULES,
    SCORE,
    SEARCH_SLOTS,
    TOKEN,
    WIDTH,
)
from common.kernels.cpu.sampling import finish_reason
from common.kernels.cpu.scanning import first_at_least, highest_of, keep_best, normalizer, split_scratch
from common.kernels.cpu.vectors import Pointer, as_floats, as_integers, compiled, convert, f32, inlined


def scratch_floats(width: int) -> int:
    return width * (BEAM_FIELDS + 1)


@compiled
def rank(
    row: int,
    _: int,
    __: int,
    scratch: Pointer,
    logits: Pointer,
    logits_stride: int,
    vocabulary: int,
    scores: Pointer,
    scores_stride: int,
    wanted: Pointer,
    out: Pointer,
    out_stride: int,
    nothing: Pointer,
) -> None:
    best = wanted[2 * row + 1]
    if best < 0:
        return
    logits, out = logits + row * logits_stride, out + row * out_stride
    spare, values, ids = split_scratch(scratch, vocabulary)
    top, log_total = normalizer(logits, vocabulary, spare)
    out[LOG_PROB] = logits[wanted[2 * row]] - top - log_total
    count = keep_best(scores + row * scores_stride, vocabulary, best, scratch, nothing) if best else 0
    for place in range(1, best + 1):
        entry, score = out + place * RANK_FIELDS, highest_of(values, count)
        index = first_at_least(values, count, score)
        token = ids[index] if score > -math.inf else 0
        entry[TOKEN], entry[LOG_PROB], entry[SCORE] = token, logits[token] - top - log_total, score
        values[index] = f32(-math.inf)


@inlined
def _beam(beams: Pointer, slot: int) -> Pointer:
    return beams + 2 * slot * BEAM_FIELDS


@inlined
def _worst_finished(beams: Pointer, slots: Pointer, width: int) -> Pointer:
    worst = _beam(beams, slots[0]) + BEAM_FIELDS
    for i in range(1, width):
        entry = _beam(beams, slots[i]) + BEAM_FIELDS
        if entry[SCORE] < worst[SCORE]:
            worst = entry
    return worst


@inlined
def _best_parent(
    ranks: Pointer, stride: int, taken: Pointer, beams: Pointer, slots: Pointer, live: int, diversity: float
) -> int:
    """The beam whose next untaken candidate is the best, or -1. Each beam's candidates are in order already."""
    parent, best = -1, f32(-math.inf)
    for i in range(live):
        total = _beam(beams, slots[i])[SCORE] + ranks[i * stride + (1 + taken[i]) * RANK_FIELDS + SCORE]
        if total + diversity * f32(i) > best:
            parent, best = i, total + diversity * f32(i)
    return parent


@compiled
def select_beams(
    row: int,
    _: int,
    __: int,
    scratch: Pointer,
    searches: Pointer,
    search_stride: int,
    candidates: Pointer,
    stride: int,
    beams: Pointer,
    rules: Pointer,
    rates: Pointer,
    ids: Pointer,
    capacity: int,
    sequence_lengths: Pointer,
    cum_log_probs: Pointer,
    max_lengths: Pointer,
    stop_counts: Pointer,
    stops: Pointer,
) -> None:
    search = searches + row * search_stride
    slots, live, width, ranks = (
        search + SEARCH_SLOTS,
        search[LIVE],
        search[WIDTH],
        candidates + search[FIRST_ROW] * stride,
    )
    rules, rates, length = rules + slots[0] * RULES, rates + slots[0] * RATES, sequence_lengths[slots[0]]
    made = length + 1 - rules[OUTPUT_START]
    divisor = f32(math.pow(made, rates[LENGTH_PENALTY]))
    chosen = as_floats(scratch)  # the next beams; the present ones are read until all are known
    taken, broken = as_integers(chosen + width * BEAM_FIELDS), False
    for i in range(live):
        taken[i] = 0
        broken |= math.isnan(ranks[i * stride + LOG_PROB])

    count, best_live = 0, f32(-math.inf)
    for place in range(search[CANDIDATES]):
        parent = _best_parent(ranks, stride, taken, beams, slots, live, rates[DIVERSITY])
        if parent < 0 or count == search[NEXT_WIDTH]:
            break
        taken[parent] += 1
        slot, candidate = slots[parent], ranks + parent * stride + taken[parent] * RANK_FIELDS
        score, entry = _beam(beams, slot)[SCORE] + candidate[SCORE], chosen + count * BEAM_FIELDS
        reason = finish_reason(
            ids + slot * capacity, length, int(candidate[TOKEN]), slot, max_lengths, stop_counts, stops
        )
        if reason:
            score, entry = score / divisor, _worst_finished(beams, slots, width)
            if place >= search[NEXT_WIDTH] or score <= entry[SCORE]:
                continue
        else:
            count, best_live = count + 1, max(best_live, score)
        entry[TOKEN], entry[LOG_PROB], entry[SCORE], entry[PARENT] = (
            candidate[TOKEN],
            candidate[LOG_PROB],
            score,
            parent,
        )
        entry[CUM_LOG_PROB], entry[LENGTH], entry[FINISH] = cum_log_probs[slot] + candidate[LOG_PROB], made, reason

    worst = _worst_finished(beams, slots, width)[SCORE]
    if rules[EARLY_STOPPING] > 1:
        divisor = f32(math.pow(max_lengths[slots[0]] - rules[OUTPUT_START], rates[LENGTH_PENALTY]))
    over = best_live / divisor <= worst or (rules[EARLY_STOPPING] == 1 and worst > -math.inf)

    for position in range(rules[OUTPUT_START], length):
        for i in range(count):
            taken[i] = ids[slots[int(chosen[i * BEAM_FIELDS + PARENT])] * capacity + position]
        for i in range(count):
            ids[slots[i] * capacity + position] = taken[i]
    for i in range(width):
        slot, beam = slots[i], _beam(beams, slots[i])
        if i < count:
            convert(beam, chosen + i * BEAM_FIELDS, BEAM_FIELDS)
            ids[slot * capacity + length], cum_log_probs[slot] = int(beam[TOKEN]), beam[CUM_LOG_PROB]
        else:
            beam[SCORE] = f32(-math.inf)
        beam[FINISH], sequence_lengths[slot] = f32(math.nan) if broken else f32(1 if over else 0), length + 1
