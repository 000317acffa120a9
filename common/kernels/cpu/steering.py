"""Turns logits into the scores that tokens are chosen from."""

import math

from common.decoding.settings import (
    BAD_WORD_COUNT,
    BAD_WORD_WIDTH,
    BIASED,
    EDITED,
    FIRST_TOP_P,
    FREQUENCY,
    MASKED,
    MAX_BAD_WORDS,
    MIN_TOKENS,
    NGRAM_SIZE,
    OUTPUT_START,
    PRESENCE,
    RATES,
    REPETITION,
    RESET_ID,
    RULES,
    SCORE_LIMIT,
    SEARCHED,
    STEERED,
    STOP_ROWS,
    STOP_WIDTH,
    TOP_P_DECAY,
    TOP_P_MIN,
    Finish,
)
from common.kernels.cpu.scanning import normalizer
from common.kernels.cpu.vectors import (
    LANES,
    Pointer,
    as_floats,
    as_integers,
    compiled,
    f32,
    inlined,
    lanes_of_bits,
    load_first,
    maximum,
    store_first,
    where,
)

_END_ID = int(Finish.END_ID)


@inlined
def _saturated(score: float) -> float:
    return min(max(score, f32(-SCORE_LIMIT)), f32(SCORE_LIMIT))


@inlined
def _penalize(scores: Pointer, ids: Pointer, output_start: int, length: int, rates: Pointer, counts: Pointer) -> None:
    """It touches only the counts of tokens that occur, so its time does not depend on the vocabulary."""
    for i in range(length):
        counts[max(0, ids[i])] = 0
    for i in range(output_start, length):
        counts[ids[i]] += 1
    for i in range(length):
        token = max(0, ids[i])
        score, count = scores[token], counts[token]
        if ids[i] >= 0 and count >= 0 and score > -math.inf:
            score = _saturated(score * rates[REPETITION] if score < 0 else score / rates[REPETITION])
            if count:
                score = _saturated(_saturated(score - rates[PRESENCE]) - rates[FREQUENCY] * f32(count))
            scores[token], counts[token] = score, -1


@inlined
def _ban_ngrams(scores: Pointer, ids: Pointer, length: int, size: int) -> None:
    for last in range(size - 1, length):
        back = 1
        while back < size and ids[last - back] == ids[length - back] >= 0:
            back += 1
        if back == size and ids[last] >= 0:
            scores[ids[last]] = f32(-math.inf)


@inlined
def _ban_words(scores: Pointer, ids: Pointer, length: int, words: Pointer, count: int) -> None:
    for index in range(count):
        word, back = words + index * BAD_WORD_WIDTH, 1
        while back < word[0] and back <= length and word[1 + back] == ids[length - back]:
            back += 1
        if back == word[0]:
            scores[word[1]] = f32(-math.inf)


@inlined
def _decayed_top_p(ids: Pointer, length: int, rules: Pointer, rates: Pointer) -> float:
    start = length
    while start > rules[OUTPUT_START] and ids[start - 1] != rules[RESET_ID]:
        start -= 1
    decayed = rates[FIRST_TOP_P] * f32(math.exp((length - start) * math.log(rates[TOP_P_DECAY])))
    return f32(max(decayed, rates[TOP_P_MIN]) if start < length else decayed)


@compiled
def steer(
    row: int,
    _: int,
    __: int,
    scratch: Pointer,
    logits: Pointer,
    logits_stride: int,
    vocabulary: int,
    scores: Pointer,
    masks: Pointer,
    slots: Pointer,
    ids: Pointer,
    capacity: int,
    sequence_lengths: Pointer,
    all_flags: Pointer,
    rules: Pointer,
    rates: Pointer,
    bias: Pointer,
    bad_words: Pointer,
    stop_counts: Pointer,
    stops: Pointer,
    sampling: Pointer,
) -> None:
    slot = slots[row]
    flags = all_flags[slot] if slot >= 0 else 0
    if not flags & STEERED:
        return
    logits, scores, mask = logits + row * logits_stride, scores + row * vocabulary, masks + row * -(-vocabulary // 32)
    top, log_total = normalizer(logits, vocabulary, as_floats(scratch)) if flags & SEARCHED else (f32(0), f32(0))
    source = scores if flags & EDITED else logits
    for i in range(0, vocabulary, LANES):
        score = load_first(source + i, vocabulary - i) - top - log_total
        allowed = score > -math.inf  # not so for NaN
        if flags & BIASED:
            score += load_first(bias + slot * vocabulary + i, vocabulary - i)
        score = where(allowed, where(score > SCORE_LIMIT, SCORE_LIMIT, maximum(score, -SCORE_LIMIT)), -math.inf)
        if flags & MASKED:
            score = where(lanes_of_bits(mask[i // 32] >> i % 32), score, -math.inf)
        store_first(scores + i, score, vocabulary - i)

    ids, length, rules, rates = (
        ids + slot * capacity,
        sequence_lengths[slot],
        rules + slot * RULES,
        rates + slot * RATES,
    )
    if rates[REPETITION] != 1 or rates[PRESENCE] != 0 or rates[FREQUENCY] != 0:
        _penalize(scores, ids, rules[OUTPUT_START], length, rates, as_integers(scratch))
    if rules[NGRAM_SIZE]:
        _ban_ngrams(scores, ids, length, rules[NGRAM_SIZE])
    _ban_words(scores, ids, length, bad_words + slot * MAX_BAD_WORDS * BAD_WORD_WIDTH, rules[BAD_WORD_COUNT])
    if length - rules[OUTPUT_START] < rules[MIN_TOKENS]:
        for index in range(stop_counts[slot]):
            word = stops + (slot * STOP_ROWS + index) * STOP_WIDTH
            if word[0] == _END_ID:
                scores[word[2]] = f32(-math.inf)
    if rates[TOP_P_DECAY] < 1:
        sampling[4 * slot + 2] = _decayed_top_p(ids, length, rules, rates)
