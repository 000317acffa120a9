"""Turns logits into the scores that tokens are chosen from."""

import triton.language as tl

from common.decoding import settings
from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit
from common.kernels.cuda.scanning import BLOCK, below_if, load_either, read_summary

_STEERED = tl.constexpr(settings.STEERED)
_EDITED = tl.constexpr(settings.EDITED)
_MASKED = tl.constexpr(settings.MASKED)
_BIASED = tl.constexpr(settings.BIASED)
_SEARCHED = tl.constexpr(settings.SEARCHED)
_OUTPUT_START = tl.constexpr(settings.OUTPUT_START)
_MIN_TOKENS = tl.constexpr(settings.MIN_TOKENS)
_NGRAM_SIZE = tl.constexpr(settings.NGRAM_SIZE)
_BAD_WORD_COUNT = tl.constexpr(settings.BAD_WORD_COUNT)
_RESET_ID = tl.constexpr(settings.RESET_ID)
_RULES = tl.constexpr(settings.RULES)
_REPETITION = tl.constexpr(settings.REPETITION)
_PRESENCE = tl.constexpr(settings.PRESENCE)
_FREQUENCY = tl.constexpr(settings.FREQUENCY)
_FIRST_TOP_P = tl.constexpr(settings.FIRST_TOP_P)
_TOP_P_DECAY = tl.constexpr(settings.TOP_P_DECAY)
_TOP_P_MIN = tl.constexpr(settings.TOP_P_MIN)
_RATES = tl.constexpr(settings.RATES)
_MAX_BAD_WORDS = tl.constexpr(settings.MAX_BAD_WORDS)
_BAD_WORD_WIDTH = tl.constexpr(settings.BAD_WORD_WIDTH)
_MAX_END_IDS = tl.constexpr(settings.MAX_END_IDS)
_STOP_ROWS = tl.constexpr(settings.STOP_ROWS)
_STOP_WIDTH = tl.constexpr(settings.STOP_WIDTH)
_SCORE_LIMIT = tl.constexpr(settings.SCORE_LIMIT)
_END_ID = tl.constexpr(int(settings.Finish.END_ID))
_HISTORY_BLOCK = tl.constexpr(1024)


@jit
def _saturated(scores: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(scores, -_SCORE_LIMIT), _SCORE_LIMIT)


@jit
def _count(
    ids: tl.tensor, output_start: tl.tensor, length: tl.tensor, counts: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """-1 for a token that does not occur; otherwise how often it is in the output."""
    for start in range(0, VOCABULARY, BLOCK):
        tl.store(counts + start + tl.arange(0, BLOCK), -1, start + tl.arange(0, BLOCK) < VOCABULARY)
    tl.debug_barrier()
    for start in range(0, length, _HISTORY_BLOCK):
        i = start + tl.arange(0, _HISTORY_BLOCK)
        token = tl.load(ids + i, i < length, other=-1)
        tl.store(counts + token, 0, token >= 0)
    tl.debug_barrier()
    for start in range(output_start, length, _HISTORY_BLOCK):
        i = start + tl.arange(0, _HISTORY_BLOCK)
        tl.atomic_add(counts + tl.load(ids + i, i < length, other=0), 1, i < length)
    tl.debug_barrier()


@jit
def _ban_ngrams(scores: tl.tensor, ids: tl.tensor, length: tl.tensor, size: tl.tensor) -> None:
    for start in range(size - 1, length, _HISTORY_BLOCK):
        last = start + tl.arange(0, _HISTORY_BLOCK)
        matches = last < length
        for back in range(1, size):
            earlier = tl.load(ids + last - back, matches, other=-1)
            matches &= (earlier == tl.load(ids + length - back)) & (earlier >= 0)
        token = tl.load(ids + last, matches, other=-1)
        tl.store(scores + token, float("-inf"), token >= 0)


@jit
def _ban_words(scores: tl.tensor, ids: tl.tensor, length: tl.tensor, words: tl.tensor, count: tl.tensor) -> None:
    index = tl.arange(0, _MAX_BAD_WORDS)
    word = words + index * _BAD_WORD_WIDTH
    size = tl.load(word, index < count, other=0)
    matches = (index < count) & (size <= length + 1)
    for back in range(1, tl.minimum(tl.max(size), length + 1)):
        matches &= (back >= size) | (tl.load(word + 1 + back, matches, other=-1) == tl.load(ids + length - back))
    tl.store(scores + tl.load(word + 1, matches, other=0), float("-inf"), matches)


@jit
def _decayed_top_p(ids: tl.tensor, length: tl.tensor, rules: tl.tensor, rates: tl.tensor) -> tl.tensor:
    output_start = tl.load(rules + _OUTPUT_START)
    since = output_start
    for start in range(output_start, length, _HISTORY_BLOCK):
        i = start + tl.arange(0, _HISTORY_BLOCK)
        resets = tl.load(ids + i, i < length, other=-2) == tl.load(rules + _RESET_ID)
        since = tl.maximum(since, tl.max(tl.where(resets, i + 1, 0)))
    decay = tl.maximum(tl.load(rates + _TOP_P_DECAY), 1e-37)  # a GPU takes a denormal for 0
    decayed = tl.load(rates + _FIRST_TOP_P) * tl.exp((length - since).to(tl.float32) * tl.log(decay))
    return tl.where(since < length, tl.maximum(decayed, tl.load(rates + _TOP_P_MIN)), decayed)


@jit
def steer(
    logits: tl.tensor,
    scores: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    all_ids: tl.tensor,
    sequence_lengths: tl.tensor,
    all_flags: tl.tensor,
    all_rules: tl.tensor,
    all_rates: tl.tensor,
    bias: tl.tensor,
    bad_words: tl.tensor,
    stop_counts: tl.tensor,
    stops: tl.tensor,
    sampling: tl.tensor,
    summaries: tl.tensor,
    all_counts: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CAPACITY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0).to(tl.int64), chain.slot_of_row(slots, rows).to(tl.int64)
    flags = tl.load(all_flags + slot, slot >= 0, other=0)
    if (flags & _STEERED) != 0:
        own, out, counts = logits + row * STRIDE, scores + row * VOCABULARY, all_counts + row * VOCABULARY
        ids, length = all_ids + slot * CAPACITY, tl.load(sequence_lengths + slot)
        rules, rates = all_rules + slot * _RULES, all_rates + slot * _RATES
        mask = masks + row * ((VOCABULARY + 31) // 32)
        repetition, presence = tl.load(rates + _REPETITION), tl.load(rates + _PRESENCE)
        frequency, output_start = tl.load(rates + _FREQUENCY), tl.load(rules + _OUTPUT_START)
        penalized = (repetition != 1) | (presence != 0) | (frequency != 0)
        if penalized:
            _count(ids, output_start, length, counts, VOCABULARY)
        top, total = tl.full((), 0, tl.float32), tl.full((), 0, tl.float32)
        if (flags & _SEARCHED) != 0:
            _, top, total = read_summary(summaries + row * 2 * CHUNKS, 1.0, CHUNKS)
            total = tl.log(total)

        for start in range(0, VOCABULARY, BLOCK):
            token = start + tl.arange(0, BLOCK)
            score = load_either(own, out, (flags & _EDITED) != 0, token, VOCABULARY) - top - total
            bits = tl.load(mask + token // 32, below_if((flags & _MASKED) != 0, token, VOCABULARY), other=-1)
            allowed = (score > float("-inf")) & (((bits >> (token % 32)) & 1) != 0)
            biased = below_if((flags & _BIASED) != 0, token, VOCABULARY)
            score = _saturated(score + tl.load(bias + slot * VOCABULARY + token, biased, other=0))
            # The atomics that wrote the counts skip L1, so this load must too.
            count = tl.load(counts + token, below_if(penalized, token, VOCABULARY), other=-1, cache_modifier=".cg")
            score = tl.where(count >= 0, _saturated(tl.where(score < 0, score * repetition, score / repetition)), score)
            lowered = _saturated(_saturated(score - presence) - frequency * count.to(tl.float32))
            score = tl.where(count > 0, lowered, score)
            tl.store(out + token, tl.where(allowed, score, float("-inf")), token < VOCABULARY)
        tl.debug_barrier()  # the bans come from other threads than the scores that they replace

        if tl.load(rules + _NGRAM_SIZE) > 0:
            _ban_ngrams(out, ids, length, tl.load(rules + _NGRAM_SIZE))
        words = bad_words + slot * _MAX_BAD_WORDS * _BAD_WORD_WIDTH
        _ban_words(out, ids, length, words, tl.load(rules + _BAD_WORD_COUNT))
        if length - output_start < tl.load(rules + _MIN_TOKENS):
            index = tl.arange(0, _MAX_END_IDS)
            word = stops + (slot * _STOP_ROWS + index) * _STOP_WIDTH
            ends = tl.load(word, index < tl.load(stop_counts + slot), other=0) == _END_ID
            tl.store(out + tl.load(word + 2, ends, other=0), float("-inf"), ends)
        if tl.load(rates + _TOP_P_DECAY) < 1:
            tl.store(sampling + 4 * slot + 2, _decayed_top_p(ids, length, rules, rates))
