"""The state of every running sequence, on the device."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from common.decoding import settings
from common.decoding.settings import Features, Finish, Search, Seat, Steering
from common.devices.interface import Device
from common.speculation.settings import MAX_DRAFT_TOKENS

_NO_SEARCH = Search(1, [1], 0)


class DecoderState:
    """A sequence or a beam has one slot for as long as it runs, and slots are never moved.

    The host fills a slot once, in `seat`. From then on only kernels write it: `steer` turns logits into scores,
    `draw` chooses new_tokens, `commit` appends them and checks for stops, and the next step reads its input ids from
    here. For beams, `rank` and `select_beams` take the place of the last two. With drafts, `verify` follows `commit`,
    and sends the slots whose guess has come true through all of that again. `settings.py` names the columns.
    """

    def __init__(self, device: Device, slots: int, max_length: int, vocabulary: int, max_beam_width: int = 1) -> None:
        def per_slot(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(slots, *shape, dtype=dtype, device=device.place)

        self._device = device
        self.ids = per_slot(torch.int32, max_length)  # prompt and output. A beam's are gathered after every step
        self.log_probs = per_slot(torch.float32, max_length)  # at the positions drawn since the seating
        self.sequence_lengths = per_slot(torch.int32)
        self.cum_log_probs = per_slot(torch.float32)
        self.finish_reasons = per_slot(torch.int32)  # the first reason stays, if a surplus step follows

        self.max_lengths = per_slot(torch.int32)
        self.seeds = per_slot(torch.int64)
        self.sampling = per_slot(torch.float32, 4)  # temperature, top-k, top-p, min-p
        self.stop_counts = per_slot(torch.int32)
        self.stops = per_slot(torch.int32, settings.STOP_ROWS, settings.STOP_WIDTH)
        self.flags = per_slot(torch.int32)

        # Filled only for steered slots.
        self.rules = per_slot(torch.int32, settings.RULES)
        self.rates = per_slot(torch.float32, settings.RATES)
        self.bad_words = per_slot(torch.int32, settings.MAX_BAD_WORDS, settings.BAD_WORD_WIDTH)
        self.bias = per_slot(torch.float32, vocabulary)
        # Two Hypothesis rows: the live beam in this slot, with its parent's id, and one entry of its search's finished
        # pool. A score of -inf marks either as empty. A live row's FINISH is 1 once the search is over, and NaN if
        # the logits were not finite.
        self.beams = per_slot(torch.float32, 2, settings.BEAM_FIELDS)

        # The rest is by output row of the last step, not by slot.
        self.masks = per_slot(torch.int32, math.ceil(vocabulary / 32))  # a bit for each token that a grammar allows
        self.scores = per_slot(torch.float32, vocabulary)
        self.candidates = per_slot(torch.float32, 1 + (1 + settings.MAX_END_IDS) * max_beam_width, settings.RANK_FIELDS)
        self.normalized_log_probs = per_slot(torch.float32)
        self.floors = per_slot(torch.float32)  # the lowest score that the filters have left
        # Token, log-prob, cumulative log-prob, finish reason. One float32 tensor, so that one copy brings it to the
        # host. It is exact for ids below 2**24.
        self.new_tokens = per_slot(torch.float32, 4)

        # By draft of the last step. NEW_ROW is its row of new_tokens, and -1 once the draft has been left.
        self.checks = per_slot(torch.int32, settings.CHECK_FIELDS)
        self.draft_tokens = per_slot(torch.int32, MAX_DRAFT_TOKENS)
        self.draft_parents = per_slot(torch.int32, MAX_DRAFT_TOKENS)
        self.accepted_paths = per_slot(torch.int32, MAX_DRAFT_TOKENS)
        self.all_new_tokens = per_slot(torch.float32, MAX_DRAFT_TOKENS + 1, 4)
        # Where the next token goes, and the row of logits that it comes from. Both are -1 if there is none.
        self.going_slots = per_slot(torch.int32)
        self.going_logits = per_slot(torch.int32)

    def seat(self, seat: Seat) -> None:
        slot, sampling, stopping = seat.slot, seat.sampling, seat.stopping
        words = [(Finish.END_ID, [token]) for token in stopping.end_ids]
        words += [(Finish.STOP_WORDS, word) for word in stopping.stop_words]
        stops = [
            [reason, len(word), *word, *[0] * (settings.MAX_STOP_WORD_TOKENS - len(word))] for reason, word in words
        ]
        self._fill(self.ids, slot, seat.tokens)
        self._fill(self.sequence_lengths, slot, len(seat.tokens))
        self._fill(self.cum_log_probs, slot, seat.cum_log_prob, np.float32)
        self._fill(self.finish_reasons, slot, Finish.NOT_FINISHED)
        self._fill(self.max_lengths, slot, seat.max_length)
        self._fill(self.seeds, slot, np.uint64(sampling.seed).view(np.int64), np.int64)
        filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._fill(self.sampling, slot, filters, np.float32)
        self._fill(self.stop_counts, slot, len(words))
        self._fill(self.stops, slot, stops)
        self._fill(self.flags, slot, _flags(seat.features))
        if seat.features.is_steered:
            self._seat_steering(seat, seat.features.steering or Steering(), seat.features.search or _NO_SEARCH)

    def _seat_steering(self, seat: Seat, steering: Steering, search: Search) -> None:
        words = np.frombuffer(steering.bad_words, np.int32).reshape(-1, settings.BAD_WORD_WIDTH)
        bans = steering.min_tokens, steering.no_repeat_ngram_size, len(words)
        penalties = steering.repetition_penalty, steering.presence_penalty, steering.frequency_penalty
        decay = seat.sampling.top_p, steering.top_p_decay, steering.top_p_min
        self._fill(self.rules, seat.slot, (seat.output_start, *bans, steering.top_p_reset_id, search.early_stopping))
        rates = *penalties, *decay, search.length_penalty, search.diversity_rate
        self._fill(self.rates, seat.slot, rates, np.float32)
        self._fill(self.bad_words, seat.slot, words)
        self._fill(self.bias, seat.slot, np.frombuffer(steering.bias, np.float32), np.float32)
        if seat.features.search:
            beams = np.zeros((2, settings.BEAM_FIELDS))
            beams[1, settings.SCORE] = -math.inf
            self._fill(self.beams, seat.slot, beams, np.float32)

    def _fill(self, target: Tensor, slot: int, values: ArrayLike, dtype: DTypeLike = np.int32) -> None:
        if len(flat := np.array(values, dtype).ravel()):
            self._device.upload(target[slot].view(-1)[: len(flat)], flat)


def _flags(features: Features) -> int:
    return (
        settings.STEERED * features.is_steered
        | settings.EDITED * bool(features.processor)
        | settings.MASKED * bool(features.guide)
        | settings.BIASED * bool(features.steering and features.steering.bias)
        | settings.SEARCHED * bool(features.search)
        | settings.NORMALIZED * bool(features.token_reading and features.token_reading.normalized)
    )
