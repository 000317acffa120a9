"""Follows each guided sequence through its grammar, and tells the device which tokens may come next."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray
from torch import Tensor

from common.decoding.settings import Guide, History
from common.devices.interface import Device
from common.engine.messages import Failed, Job
from common.grammars.kinds import GrammarError, load_vocabulary, start_matcher
from common.models.card import ModelCard
from common.resources import usable_cores

_MOST_THREADS = 8
_WORTH_THREADS_SECONDS = 0.002  # for a step's masks together
# All streams wait for a mask, and an ambiguous grammar's get slower without end. Both are processor time.
_SECONDS_PER_TOKEN, _VOCABULARY_OF_THAT = 0.01, 50_000
_SPARE_SECONDS = 0.5
# Jobs above either limit compile in a separate thread pool, so that they do not delay small grammars.
_MAX_FAST_GRAMMAR_CHARACTERS = 8 << 10
_MAX_FAST_RESUMED_TOKENS = 64


@dataclass
class _Guided:
    """A job with a grammar."""

    job: Job
    guide: Guide
    allowance: float  # seconds for each token
    start: "Future[LLMatcher]" = field(init=False)  # after the resumed tokens
    matchers: dict[int, LLMatcher] = field(default_factory=dict)  # by sequence; they outlast a preemption
    lengths: dict[int, int] = field(default_factory=dict)  # how far each has come
    overdraft: float = 0

    def spend(self, seconds: float) -> None:
        self.overdraft = max(0, self.overdraft + seconds - self.allowance)
        if self.overdraft > _SPARE_SECONDS:
            raise GrammarError(f"it is too ambiguous: following it takes over {self.allowance * 1000:.0f} ms a token")


class Guides:
    def __init__(self, card: ModelCard, device: Device, masks: Tensor, fail: Callable[[Failed], None]) -> None:
        self._device, self._masks, self._fail = device, masks, fail
        self._jobs: dict[int, _Guided] = {}
        self._compiling: dict[int, _Guided] = {}
        self._allowance = _SECONDS_PER_TOKEN * max(1, card.architecture.vocab_size / _VOCABULARY_OF_THAT)
        # llguidance releases the GIL while it compiles, and while it computes a mask.
        self._fast_compiler = ThreadPoolExecutor(2, "grammars")
        self._slow_compiler = ThreadPoolExecutor(2, "slow-grammars")
        self._threads = min(usable_cores(), _MOST_THREADS)
        self._maskers = ThreadPoolExecutor(self._threads, "masks")
        self._last_seconds = 0.0
        # Loaded now, as that does hold the GIL. If it fails, the front end refuses all grammars.
        tokenizer_json = Path(card.tokenizer_file).read_text("utf-8") if card.tokenizer_file else None
        with contextlib.suppress(GrammarError):
            self._vocabulary: LLTokenizer = load_vocabulary(tokenizer_json, card.defaults.end_ids)
            self._own_ends = self._vocabulary.eos_tokens

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def compile(self, job: Job) -> None:
        assert job.features.guide is not None
        guided = self._jobs[job.id] = self._compiling[job.id] = _Guided(job, job.features.guide, self._allowance)
        resumed_count = len(job.prompt) - job.output_start
        is_slow = len(guided.guide.grammar) > _MAX_FAST_GRAMMAR_CHARACTERS or resumed_count > _MAX_FAST_RESUMED_TOKENS
        compiler = self._slow_compiler if is_slow else self._fast_compiler
        guided.start = compiler.submit(self._start, guided)

    def _start(self, guided: _Guided) -> LLMatcher:
        # Not from a cache: copies of a matcher share one lexer, with its lock and its limit on states.
        job, matcher = guided.job, start_matcher(self._vocabulary, guided.guide.grammar)
        for index, token in enumerate(job.prompt[job.output_start :]):
            began = time.thread_time()
            if job.id not in self._jobs or not matcher.consume_token(token):
                raise GrammarError(f"it does not allow resume_token_ids[{index}], which is {token}")
            guided.spend(time.thread_time() - began)
            time.sleep(0)  # consuming holds the GIL
        return matcher

    def take_compiled(self) -> list[Job]:
        jobs = []
        for guided in [one for one in self._compiling.values() if one.start.done()]:
            del self._compiling[guided.job.id]
            if error := guided.start.exception():
                self._refuse(guided.job.id, 0, error)
            else:
                jobs.append(guided.job)
        return jobs

    def forget(self, job_id: int) -> None:
        self._compiling.pop(job_id, None)
        if guided := self._jobs.pop(job_id, None):
            guided.start.cancel()

    def apply(self, histories: list[History]) -> None:
        """Fills the guided rows of DecoderState.masks."""
        if not (histories := [history for history in histories if history.features.guide]):
            return
        rows, words = histories[-1].row + 1, self._masks.shape[1]
        found = np.zeros((rows, (self._vocabulary.vocab_size + 31) // 32), np.int32)
        threads = min(len(histories), self._threads if self._last_seconds > _WORTH_THREADS_SECONDS else 1)
        shares = [histories[first::threads] for first in range(threads)]
        others = [self._maskers.submit(self._find_masks, share, found) for share in shares[1:]]
        seconds = self._find_masks(shares[0], found)
        for other in others:
            seconds |= other.result()
        self._last_seconds = sum(seconds.values())

        masks = np.zeros((rows, words), np.uint32)  # a model may have more tokens than its tokenizer, or fewer
        masks[:, : found.shape[1]] = found[:, :words]
        for history in histories:
            try:
                self._jobs[history.job_id].spend(seconds[history.row])
                self._place_ends(history, masks[history.row])
            except GrammarError as error:
                self._refuse(history.job_id, history.sequence_index, error)
        self._device.upload(self._masks[:rows], masks.view(np.int32))

    def _find_masks(self, histories: list[History], found: NDArray[np.int32]) -> dict[int, float]:
        """Returns the time that each row took."""
        seconds = {}
        for history in histories:
            guided, index, began = self._jobs[history.job_id], history.sequence_index, time.thread_time()
            if index not in guided.matchers:
                guided.matchers[index] = guided.start.result().deep_copy()
                guided.lengths[index] = len(guided.job.prompt)
            guided.matchers[index].consume_tokens(history.tokens[guided.lengths[index] :])
            guided.lengths[index] = len(history.tokens)
            fill_next_token_bitmask(guided.matchers[index], found, history.row)
            seconds[history.row] = time.thread_time() - began
        return seconds

    def _place_ends(self, history: History, mask: NDArray[np.uint32]) -> None:
        """The request's end tokens take the place of the one that the vocabulary was loaded with."""
        guided = self._jobs[history.job_id]
        if (matcher := guided.matchers[history.sequence_index]).is_error():
            raise GrammarError.of(matcher)
        ends, made = guided.job.stopping.end_ids, len(history.tokens) - history.output_start
        for token in *self._own_ends, *ends:
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        if matcher.is_accepting() and (made >= guided.guide.min_tokens or not mask.any()):
            for token in ends:
                mask[token // 32] |= np.uint32(1 << token % 32)

    def _refuse(self, job_id: int, index: int, error: BaseException) -> None:
        self._fail(Failed(job_id, index, "INVALID_ARGUMENT", f"guided_decoding_params: {error}"))
