"""Gathers what the engine says of a request, and makes its Results."""

from collections.abc import Callable, Iterator

import numpy as np

from common.decoding.readings import record_bytes, records
from common.decoding.settings import Finish
from common.engine.messages import Admitted, EndSequence, Failed, NewBeams, NewToken, Preempted, PromptReadings
from common.errors import RequestError
from common.logs import tag_call
from common.serving import result_fields
from common.serving.beam_tree import BeamTree
from common.serving.engine_client import Interrupted, Update
from common.serving.metrics import Metrics
from common.serving.order import Order
from common.serving.output_fields import prompt_reading_bytes
from common.serving.progress import Progress
from common.serving.tokenizer import Tokenizer
from common.serving.transcript import Transcript
from splitserve.v1 import Result


class Output:
    """All of a request's sequences."""

    def __init__(
        self,
        job_id: int,
        order: Order,
        tokenizer: Tokenizer,
        progress: Progress,
        metrics: Metrics,
        tell_engine: Callable[[EndSequence], None],
    ) -> None:
        self._job_id, self._order, self.progress = job_id, order, progress
        self._metrics, self._tell_engine = metrics, tell_engine
        features = order.features
        self._tree = BeamTree(order, tokenizer) if features.search else None
        self._transcripts = [] if self._tree else [Transcript(order, tokenizer) for _ in range(features.sequences)]
        self._sequences: list[Transcript | BeamTree] = [self._tree] if self._tree else [*self._transcripts]
        self._last_steps = [0] * len(self._sequences)
        self._drafted, self._accepted = [0] * len(self._sequences), [0] * len(self._sequences)
        self._unannounced = set(range(len(self._sequences)))
        self._unsent = len(self._sequences)
        self._has_tokens, self._sent_tokens = False, 0
        self._prompt_readings = bytearray()
        self._first_readings: list[bytes] = []

    @property
    def has_ended(self) -> bool:
        """Whether nothing more is needed from the engine."""
        return all(sequence.finish for sequence in self._sequences)

    def adopt_readings(self, data: bytearray) -> None:
        """Those of the prompt and the first tokens, from a context server."""
        features = self._order.features
        end, size = prompt_reading_bytes(features, self._order.known_length), record_bytes(features.token_reading)
        self._first_readings = [bytes(data[end + size * index :][:size]) for index in range(features.sequences)]
        del data[end:]
        self._prompt_readings = data

    def add(self, update: Update) -> None:
        match update:
            case NewToken():
                self._add_token(update)
            case NewBeams() if self._tree and not self._tree.finish:
                if update.made == 1 and self._first_readings:
                    update.readings = self._first_readings
                self._note_step(update, 0)
                self._tree.add(update)
            case Failed() if not self._sequences[update.index].finish:
                raise RequestError(update.message, update.status)
            case PromptReadings():
                self._prompt_readings += update.data
            case Admitted() | Preempted():
                self.progress.note(update)
            case Interrupted():
                for sequence in self._sequences:
                    if not sequence.finish:
                        sequence.end(update.reason)

    def _add_token(self, new: NewToken) -> None:
        transcript = self._transcripts[new.index]
        if transcript.finish:
            return  # the engine runs on past a stop string until it hears of it
        if self._first_readings and not new.reading:
            new.reading = self._first_readings[new.index]
        self._note_step(new, new.index)
        if not transcript.made and (asked := self._order.features.speculation) and asked.external:
            self._count_drafts(new.index, 1, new.token == asked.external.tokens[0])  # no step has it as a draft
        if new.drafted or new.is_accepted:
            self._count_drafts(new.index, new.drafted, new.is_accepted)
        transcript.add(new)
        if transcript.finish and new.finish == Finish.NOT_FINISHED:
            self._tell_engine(EndSequence(self._job_id, new.index))

    def _count_drafts(self, index: int, drafted: int, accepted: int) -> None:
        self._drafted[index] += drafted
        self._accepted[index] += accepted
        self._metrics.draft_tokens.inc(drafted)
        self._metrics.accepted_draft_tokens.inc(accepted)

    def _note_step(self, new: NewToken | NewBeams, index: int) -> None:
        self._last_steps[index] = self.progress.step = new.step
        self.progress.pages_taken = new.pages_taken
        if not self._has_tokens:
            self._has_tokens = True
            self.progress.note_prompt_done()
            if self._order.resumed and (reading := self._order.features.prompt_reading):
                log_probs = records(reading, self._prompt_readings)["log_prob"][:-1]
                self._transcripts[0].resumed_log_prob = float(np.cumsum(log_probs, dtype=np.float32)[-1])

    def results(self) -> Iterator[Result]:
        """What has not been sent yet."""
        for index, sequence in enumerate(self._sequences):
            while sequence.has_news:
                result = self._result(index)
                if sequence.is_sent:
                    self._unsent -= 1
                    self._conclude(result, is_final=not self._unsent)
                yield result

    def only_result(self) -> Result:
        """Prefill's: the first sequence as it stands."""
        self._conclude(result := self._result(0), is_final=True)
        return result

    def _result(self, index: int) -> Result:
        order, sequence = self._order, self._sequences[index]
        excerpts, steps = sequence.take(), sequence.steps
        result = Result(
            request_id=self._job_id,
            sequence_index=index,
            decoding_iter=steps,
            avg_decoded_tokens_per_iter=(steps if self._tree else self._transcripts[index].made) / max(steps, 1),
        )
        result_fields.add_beams(result, order, excerpts)
        if order.request.HasField("client_id"):
            result.client_id = order.request.client_id
        if index in self._unannounced:
            self._unannounced.remove(index)
            result.seed, result.model_digest = order.sampling.of_sequence(index).seed, order.model_digest
            if order.template_time is not None:
                result.template_time = order.template_time
            result.warnings.extend(order.warnings)
            if index == 0 and self._has_tokens and not order.resumed:
                result_fields.add_prompt_outputs(result, order, self._prompt_readings)
                self._prompt_readings = bytearray()
        self._metrics.generated_tokens.inc(new_tokens := sum(excerpt.new_tokens for excerpt in excerpts))
        self._sent_tokens += new_tokens
        tag_call(generated=self._sent_tokens)
        return result

    def _conclude(self, result: Result, is_final: bool) -> None:
        index = result.sequence_index
        result.is_sequence_final, result.is_final = True, is_final
        result.usage.prompt_tokens = len(self._order.prompt)
        result.usage.completion_tokens = self._sequences[index].length
        if source := self._order.inputs.source:
            result.usage.encoder_tokens = source.length
        if self._order.request.output_config.return_perf_metrics:
            self.progress.report(result.perf_metrics, self._last_steps[index])
            figures, drafted = result.perf_metrics.speculative_decoding, self._drafted[index]
            figures.total_draft_tokens, figures.total_accepted_draft_tokens = drafted, self._accepted[index]
            figures.acceptance_rate = self._accepted[index] / max(drafted, 1)
