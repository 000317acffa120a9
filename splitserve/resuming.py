"""Makes one output of several calls: what to ask for after a stream has broken, and how its results join on."""

import struct
import time
from dataclasses import dataclass, field

from splitserve.v1 import Beam, Request, Result

_SEEDS = 1 << 64


def sequences_of(request: Request) -> int:
    """How many streams of results it has. A search has one, whatever it returns."""
    return 1 if _searches(request) else max(1, request.sampling_config.num_return_sequences)


def _searches(request: Request) -> bool:
    return max(request.sampling_config.beam_width, 1, *request.sampling_config.beam_width_array) > 1


@dataclass
class _Delivered:
    """Of one sequence."""

    output: Beam = field(default_factory=Beam)  # its ids and cum_log_prob; all of it, if each result repeats that
    steps: int = 0
    is_final: bool = False


class Continuation:
    """Streamed sequences are resumed after their last token, one after another.

    Where each result stands alone (a search, or no streaming), the request is repeated, and what is known is dropped.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._began = request, time.monotonic()
        self._resumes = request.streaming and not _searches(request)
        self._delivered: dict[int, _Delivered] = {}
        self._seed: int | None = None  # of sequence 0
        self._model_digest = ""
        self._template_time: int | None = None
        self._calls = self._finished = 0
        self._resumed: int | None = None  # the sequence that the current call is for, if not for all
        self._before = Beam()  # its output before that call
        self.is_done = False

    def next_request(self) -> Request:
        self._calls += 1
        if self._calls == 1:
            return self._request
        request = Request()
        request.CopyFrom(self._request)
        if request.allotted_time_ms:
            elapsed = round((time.monotonic() - self._began) * 1000)
            request.allotted_time_ms = max(1, request.allotted_time_ms - elapsed)
        if self._template_time is not None:
            request.template_time = self._template_time
        if self._seed is not None:
            request.sampling_config.seed, request.model_digest = self._seed, self._model_digest
            if self._resumes:
                self._narrow(request)
        return request

    def _narrow(self, request: Request) -> None:
        """To the first sequence that has not ended."""
        ended = {index for index, delivered in self._delivered.items() if delivered.is_final}
        self._resumed = index = next(index for index in range(len(ended) + 1) if index not in ended)
        self._before.CopyFrom(self._delivered.get(index, _Delivered()).output)
        request.resume_token_ids.extend(self._before.output_token_ids)
        request.sampling_config.seed = (request.sampling_config.seed + index) % _SEEDS
        request.sampling_config.num_return_sequences = 1
        if request.logits_post_processor_name:
            request.first_sequence_index += index
        request.ClearField("context_phase_params")  # its first tokens are behind us, and KV is only a cache
        request.ClearField("type")
        if index:  # the prompt's outputs belong to sequence 0
            request.output_config.ClearField("prompt_log_probs")
            request.output_config.ClearField("return_context_logits")
            request.output_config.ClearField("return_encoder_output")
            for output in request.output_config.additional_model_outputs:
                output.gather_context = False

    def take(self, result: Result) -> bool:
        """Makes it the result that an unbroken stream would have had. False if that has been delivered."""
        if self._resumed is not None:
            result.sequence_index = self._resumed
            self._join(result)
        if (delivered := self._delivered.get(result.sequence_index)) is None:
            delivered = self._delivered[result.sequence_index] = _Delivered()
            self._seed, self._model_digest = (result.seed - result.sequence_index) % _SEEDS, result.model_digest
            if result.HasField("template_time"):
                self._template_time = result.template_time
        elif self._calls > 1:
            is_old = not (self._resumes or result.is_sequence_final) and result.decoding_iter <= delivered.steps
            if is_old or delivered.is_final:
                return False
            for announcement in "seed", "model_digest", "template_time", "warnings":
                result.ClearField(announcement)
        delivered.steps, delivered.is_final = result.decoding_iter, result.is_sequence_final
        if delivered.is_final:
            self._finished += 1
            self.is_done = result.is_final = self._finished == sequences_of(self._request)
        elif self._resumes and self._request.return_all_generated_tokens:
            delivered.output.CopyFrom(result.beams[0])
        elif self._resumes:
            delivered.output.output_token_ids.extend(result.beams[0].output_token_ids)
            delivered.output.cum_log_prob = result.beams[0].cum_log_prob
        return True

    def note_call_ended(self) -> None:
        """Without an error. Only a call for one sequence of several leaves more to ask for."""
        of_call = self._delivered.get(-1 if self._resumed is None else self._resumed)
        self.is_done |= not (of_call and of_call.is_final)

    def _join(self, result: Result) -> None:
        beam, before = result.beams[0], self._before
        if not beam.cum_log_prob and not beam.output_token_ids:  # the server has run nothing
            beam.cum_log_prob = before.cum_log_prob
        if self._request.return_all_generated_tokens:
            whole = Beam()
            whole.CopyFrom(before)
            whole.MergeFrom(beam)
            whole.text = before.text + beam.text
            beam.CopyFrom(whole)
            if result.HasField("padded_token_ids"):
                ids = beam.output_token_ids
                result.padded_token_ids.shape[1] = len(ids)
                result.padded_token_ids.data = struct.pack(f"<{len(ids)}i", *ids)
