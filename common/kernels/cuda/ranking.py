"""Ranks the likeliest tokens of a row, and makes a step of beam search from such ranks."""

import triton.language as tl

from common.decoding import settings
from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit
from common.kernels.cuda.sampling import finish_reason
from common.kernels.cuda.scanning import BLOCK, floor_below_best, keep_from, read_summary

_TOKEN = tl.constexpr(settings.TOKEN)
_LOG_PROB = tl.constexpr(settings.LOG_PROB)
_SCORE = tl.constexpr(settings.SCORE)
_PARENT = tl.constexpr(settings.PARENT)
_CUM_LOG_PROB = tl.constexpr(settings.CUM_LOG_PROB)
_LENGTH = tl.constexpr(settings.LENGTH)
_FINISH = tl.constexpr(settings.FINISH)
_FIRST_ROW = tl.constexpr(settings.FIRST_ROW)
_LIVE = tl.constexpr(settings.LIVE)
_NEXT_WIDTH = tl.constexpr(settings.NEXT_WIDTH)
_WIDTH = tl.constexpr(settings.WIDTH)
_CANDIDATES = tl.constexpr(settings.CANDIDATES)
_SEARCH_SLOTS = tl.constexpr(settings.SEARCH_SLOTS)
_OUTPUT_START = tl.constexpr(settings.OUTPUT_START)
_EARLY_STOPPING = tl.constexpr(settings.EARLY_STOPPING)
_LENGTH_PENALTY = tl.constexpr(settings.LENGTH_PENALTY)
_DIVERSITY = tl.constexpr(settings.DIVERSITY)
_RANK_FIELDS = tl.constexpr(settings.RANK_FIELDS)
_BEAM_FIELDS = tl.constexpr(settings.BEAM_FIELDS)
_RULES = tl.constexpr(settings.RULES)
_RATES = tl.constexpr(settings.RATES)
_GATHERED = tl.constexpr(32)  # positions of all beams that move at a time


@jit
def _next_best(
    values: tl.tensor, ids: tl.tensor, count: tl.tensor, score: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The score and token that follow the given ones, by falling score and then rising id."""
    best, best_id = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        value, candidate = tl.load(values + i, i < count, other=float("-inf")), tl.load(ids + i, i < count, other=0)
        better = ((value < score) | ((value == score) & (candidate > token))) & (value > best)
        best, best_id = tl.where(better, value, best), tl.where(better, candidate, best_id)
    return tl.max(best), tl.min(tl.where(best == tl.max(best), best_id, 1 << 30))


@jit
def rank(
    logits: tl.tensor,
    scores: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    summaries: tl.tensor,
    score_summaries: tl.tensor,
    kept_values: tl.tensor,
    kept_ids: tl.tensor,
    STRIDE: tl.constexpr,
    SCORES_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    best = tl.load(wanted + 2 * row + 1, chain.has_row(rows), other=-1)
    if best >= 0:
        own, own_scores, entries = logits + row * STRIDE, scores + row * SCORES_STRIDE, out + row * OUT_STRIDE
        _, top, total = read_summary(summaries + row * 2 * CHUNKS, 1.0, CHUNKS)
        total = tl.log(total)
        tl.store(entries + _LOG_PROB, tl.load(own + tl.load(wanted + 2 * row)).to(tl.float32) - top - total)
        if best > 0:
            values, ids = kept_values + row * VOCABULARY, kept_ids + row * (VOCABULARY + CHUNKS)
            maxima = tl.load(score_summaries + row * 2 * CHUNKS + tl.arange(0, CHUNKS))
            floor = floor_below_best(best.to(tl.float32), maxima, tl.max(maxima))
            count = keep_from(floor, own_scores, None, False, maxima, values, ids, VOCABULARY, CHUNKS)
            score, token = tl.max(maxima), tl.full((), -1, tl.int32)
            for place in range(1, best + 1):
                score, token = _next_best(values, ids, count, score, token)
                entry = entries + place * _RANK_FIELDS
                tl.store(entry + _TOKEN, token.to(tl.float32))
                tl.store(entry + _LOG_PROB, tl.load(own + token).to(tl.float32) - top - total)
                tl.store(entry + _SCORE, score)


@jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@jit
def _write_beam(
    entry: tl.tensor,
    where: tl.tensor,
    token: tl.tensor,
    log_prob: tl.tensor,
    parent: tl.tensor,
    cum_log_prob: tl.tensor,
    length: tl.tensor,
) -> None:
    tl.store(entry + _TOKEN, token.to(tl.float32), where)
    tl.store(entry + _LOG_PROB, log_prob, where)
    tl.store(entry + _PARENT, parent.to(tl.float32), where)
    tl.store(entry + _CUM_LOG_PROB, cum_log_prob, where)
    tl.store(entry + _LENGTH, length.to(tl.float32), where)


@jit
def select_beams(
    searches: tl.tensor,
    rows: tl.tensor,
    candidates: tl.tensor,
    beams: tl.tensor,
    all_rules: tl.tensor,
    all_rates: tl.tensor,
    ids: tl.tensor,
    sequence_lengths: tl.tensor,
    cum_log_probs: tl.tensor,
    max_lengths: tl.tensor,
    stop_counts: tl.tensor,
    stops: tl.tensor,
    SEARCH_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Lane i holds beam i, entry i of the finished pool, and the next beam i."""
    if chain.has_row(rows):
        search, lane = searches + tl.program_id(0) * SEARCH_STRIDE, tl.arange(0, LANES)
        inside, live = lane < tl.load(search + _WIDTH), lane < tl.load(search + _LIVE)
        next_width, first = tl.load(search + _NEXT_WIDTH), tl.load(search + _SEARCH_SLOTS)
        slots = tl.load(search + _SEARCH_SLOTS + lane, inside, other=0)
        rules, rates, length = all_rules + first * _RULES, all_rates + first * _RATES, tl.load(sequence_lengths + first)
        output_start, length_penalty = tl.load(rules + _OUTPUT_START), tl.load(rates + _LENGTH_PENALTY)
        made = length + 1 - output_start
        divisor = tl.exp(length_penalty * tl.log(made.to(tl.float32)))
        own, finished = beams + 2 * slots * _BEAM_FIELDS, beams + (2 * slots + 1) * _BEAM_FIELDS
        ranks = candidates + (tl.load(search + _FIRST_ROW) + lane) * STRIDE
        scores, sums = tl.load(own + _SCORE, live, other=float("-inf")), tl.load(cum_log_probs + slots, live, other=0)
        pool = tl.load(finished + _SCORE, inside, other=float("inf"))
        probes = tl.load(ranks + _LOG_PROB, live, other=0)
        broken = tl.sum((probes != probes).to(tl.int32)) > 0
        tl.debug_barrier()  # every thread has read the old beams

        taken, count = tl.zeros((LANES,), tl.int32), tl.full((), 0, tl.int32)
        next_scores, next_sums = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.float32)
        next_tokens, sources = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
        for place in range(tl.load(search + _CANDIDATES)):
            heads = ranks + (1 + taken) * _RANK_FIELDS  # each beam's candidates are in order already
            totals = scores + tl.load(heads + _SCORE, live, other=float("-inf"))
            diversity = tl.load(rates + _DIVERSITY) * lane.to(tl.float32)
            ranking = tl.where(totals > float("-inf"), totals + diversity, float("-inf"))
            if (tl.max(ranking) > float("-inf")) & (count < next_width):
                parent = tl.min(tl.where(ranking == tl.max(ranking), lane, LANES))
                chosen = lane == parent
                taken += chosen.to(tl.int32)
                token = tl.sum(tl.load(heads + _TOKEN, chosen, other=0)).to(tl.int32)
                log_prob = tl.sum(tl.load(heads + _LOG_PROB, chosen, other=0))
                slot, score, cumulative = _pick(slots, chosen), _pick(totals, chosen), _pick(sums, chosen) + log_prob
                reason = finish_reason(ids + slot * CAPACITY, length, token, slot, max_lengths, stop_counts, stops)

                is_kept = (reason != 0) & (place < next_width) & (score / divisor > tl.min(pool))
                enters = lane == tl.where(is_kept, tl.min(tl.where(pool == tl.min(pool), lane, LANES)), -1)
                pool = tl.where(enters, score / divisor, pool)
                _write_beam(finished, enters, token, log_prob, parent, cumulative, made)
                tl.store(finished + _FINISH, reason.to(tl.float32), enters)

                goes_on = lane == tl.where(reason == 0, count, -1)
                _write_beam(own, goes_on, token, log_prob, parent, cumulative, made)
                next_scores, next_sums = tl.where(goes_on, score, next_scores), tl.where(goes_on, cumulative, next_sums)
                next_tokens, sources = tl.where(goes_on, token, next_tokens), tl.where(goes_on, slot, sources)
                count += (reason == 0).to(tl.int32)

        early_stopping, worst = tl.load(rules + _EARLY_STOPPING), tl.min(pool)
        if early_stopping > 1:
            divisor = tl.exp(length_penalty * tl.log((tl.load(max_lengths + first) - output_start).to(tl.float32)))
        over = (tl.max(next_scores) / divisor <= worst) | ((early_stopping == 1) & (worst > float("-inf")))

        for start in range(output_start, length, _GATHERED):
            position = start + tl.arange(0, _GATHERED)[None, :]
            moves = ((lane < count) & (sources != slots))[:, None] & (position < length)
            moved = tl.load(ids + sources[:, None] * CAPACITY + position, moves)
            tl.debug_barrier()  # a beam's slot may be another's source
            tl.store(ids + slots[:, None] * CAPACITY + position, moved, moves)
        tl.store(ids + slots * CAPACITY + length, next_tokens, lane < count)
        tl.store(cum_log_probs + slots, next_sums, inside)
        tl.store(sequence_lengths + slots, length + 1, inside)
        tl.store(finished + _SCORE, pool, inside)
        tl.store(own + _SCORE, next_scores, inside)
        tl.store(own + _FINISH, tl.where(broken, float("nan"), over.to(tl.float32)), inside)
