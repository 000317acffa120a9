"""Checks a Request and fills in its defaults. Kernels check no bounds, so nothing unchecked may get past here."""

import time

from common.decoding.settings import MAX_STOP_WORD_TOKENS, MAX_STOP_WORDS, Features, Guide, Stopping
from common.engine.messages import Ready
from common.errors import RequestError, quoted
from common.inputs.keys import with_adapter
from common.inputs.values import VIRTUAL, Inputs
from common.models.card import ModelCard
from common.options import Options
from common.serving import output_fields, sampling_fields, speculation_fields
from common.serving.adapters import Adapters
from common.serving.checks import (
    check_count,
    check_known_fields,
    check_range,
    check_token_id,
    check_token_ids,
    checked_words,
)
from common.serving.hand_off import model_digest_of
from common.serving.order import Limits, Order
from common.serving.prompt_fields import PromptReader
from common.serving.retention_fields import retention_of
from common.serving.room import room_after
from common.serving.tokenizer import Tokenizer
from splitserve.v1 import DataTransceiverState, Request, RequestType, SamplingConfig

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARACTERS = 1024
MAX_KEY_CHARACTERS = 1024
MAX_TEMPLATE_TIME = 253_402_300_799  # the last second of the year 9999
_NEVER = (1 << 31) - 1


class Validator:
    def __init__(
        self, options: Options, card: ModelCard, ready: Ready, tokenizer: Tokenizer, adapters: Adapters
    ) -> None:
        self.adapters = adapters
        self._options, self._defaults, self._tokenizer = options, card.defaults, tokenizer
        model, self._digest = card.architecture, model_digest_of(card)
        self._template_reads_clock = "strftime_now" in (card.chat_template or "")
        self.limits = Limits(
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            max_seq_len=ready.max_seq_len,
            max_sequences=ready.max_batch_size,
            max_beam_width=min(options.max_beam_width, ready.max_batch_size, ready.max_num_tokens),
            pools=ready.pools,
            max_output_bytes=options.max_output_mib << 20,
            processors=ready.processors,
        )
        self._usual_speculation = speculation_fields.usual_speculation(options)
        self._prompts = PromptReader(options, card, ready, self.limits, tokenizer)

    async def accept(
        self, request: Request, phase: RequestType.ValueType, state: DataTransceiverState | None = None
    ) -> Order:
        """`state` is from the request's hand-off, and has the defaults that the context server filled in."""
        arrival, limits = time.monotonic(), self.limits
        self._check_envelope(request, phase)
        config = self._sampling_config(request, state.sampling_config if state else None)
        end_ids, stop_words = self._ends(request)
        template_time = self._resolve_template_time(request, state)
        prompt, inputs = await self._prompts.read(request, template_time or 0)
        steering = sampling_fields.steering_of(request, config, self._defaults, prompt, limits.vocab_size)
        if adapter := await self.adapters.chosen_by(request):  # the last await
            inputs = with_adapter(inputs, adapter.number, adapter.size, adapter.digest)
        decodes = phase != RequestType.REQUEST_TYPE_CONTEXT_ONLY
        max_tokens, warnings = self._max_tokens(request, len(prompt), inputs, config, decodes)
        resumed = self._resumed(request, max_tokens, end_ids)
        if resumed and template_time is not None and not (state or request.HasField("template_time")):
            warnings.append("template_time is not set, so the prompt may differ from that of resume_token_ids")
        guide, end_ids = self._guide(request, config, end_ids)

        searches, usual = config.beam_width > 1, self._usual_speculation if decodes else None
        prompt_reading, read_from = output_fields.prompt_reading_of(request, len(prompt), limits)
        has_client_id = request.logits_post_processor_name and request.HasField("client_id")
        features = Features(
            sequences=1 if searches else config.num_return_sequences,
            search=sampling_fields.search_of(config, end_ids),
            steering=steering,
            guide=guide,
            processor=request.logits_post_processor_name,
            client_id=request.client_id if has_client_id else None,
            first_sequence_index=request.first_sequence_index,
            resumed=len(resumed),
            token_reading=output_fields.token_reading_of(request, searches, self._options, limits),
            prompt_reading=prompt_reading,
            read_from=read_from,
            encoder_reading=output_fields.encoder_reading_of(request, inputs, limits),
            speculation=speculation_fields.speculation_of(request, config, usual, self._options, limits.vocab_size),
        )
        left, known = max_tokens - len(resumed), len(prompt) + len(resumed)
        return Order(
            request=request,
            prompt=prompt,
            model_prompt=_with_virtual(prompt, limits.vocab_size) if inputs.embeddings else prompt,
            inputs=inputs,
            adapter=adapter,
            resumed=resumed,
            config=config,
            sampling=sampling_fields.sampling_of(config),
            stopping=Stopping(left, end_ids, stop_words),
            features=features,
            warnings=warnings,
            arrival=arrival,
            output_bytes=output_fields.checked_output_bytes(features, known, left if decodes else 1, limits),
            model_digest=self._digest,
            retention=retention_of(request, len(prompt)),
            rank=arrival - self._options.priority_seconds * (request.priority if request.HasField("priority") else 0.5),
            template_time=template_time,
        )

    def _resolve_template_time(self, request: Request, state: DataTransceiverState | None) -> int | None:
        """Returns None if the prompt does not depend on the clock."""
        template_time = int(time.time())
        for field, source in ("context_phase_params.state.template_time", state), ("template_time", request):
            if source and source.HasField("template_time"):
                check_range(field, template_time := source.template_time, 0, MAX_TEMPLATE_TIME)
        return template_time if request.messages and self._template_reads_clock else None

    def _sampling_config(self, request: Request, settled: SamplingConfig | None) -> SamplingConfig:
        config = sampling_fields.resolve_sampling(request.sampling_config, self._defaults, self.limits)
        if settled is not None:
            name = "context_phase_params.state.sampling_config"
            config = sampling_fields.resolve_sampling(settled, self._defaults, self.limits, name)
        seed_is_known = settled is not None or request.sampling_config.HasField("seed")
        sampling_fields.check_combination(request, config, seed_is_known)
        output_fields.check_output_config(request, config.beam_width > 1, self._options)
        return config

    def _max_tokens(
        self, request: Request, length: int, inputs: Inputs, config: SamplingConfig, decodes: bool
    ) -> tuple[int, list[str]]:
        """And all of the request's warnings."""
        warnings = [f"generation_config.json: {setting} is not applied" for setting in self._defaults.not_applied]
        warnings += sampling_fields.without_effect(request.sampling_config, config)
        room, reason = room_after(length, inputs, config if decodes else None, self.limits, self._options.scheduler)
        max_tokens = min(request.max_tokens or room, room)
        if max_tokens < request.max_tokens:
            warnings.append(f"max_tokens was lowered from {request.max_tokens} to {room}, to fit {reason}")
        return max_tokens, warnings + speculation_fields.cut_drafts(request, max_tokens)

    def _check_envelope(self, request: Request, phase: RequestType.ValueType) -> None:
        check_known_fields("Request", request)
        if request.model not in ("", name := self._options.model):
            raise RequestError(f"model is {quoted(request.model)}; this server has {name!r}", "NOT_FOUND")
        if request.model_digest not in ("", self._digest):
            message = f"model_digest is {quoted(request.model_digest)}; this server has another model, {self._digest!r}"
            raise RequestError(message, "FAILED_PRECONDITION")
        if request.type not in (RequestType.REQUEST_TYPE_UNSPECIFIED, phase):
            given = RequestType.Name(request.type) if request.type in RequestType.values() else request.type
            raise RequestError(
                f"type is {given}; this method and context_phase_params make it {RequestType.Name(phase)}"
            )
        check_count("cache_salt", len(request.cache_salt), "characters", MAX_KEY_CHARACTERS)
        check_count("request_key", len(request.request_key), "characters", MAX_KEY_CHARACTERS)
        check_range("first_sequence_index", request.first_sequence_index, 0)
        check_range("priority", request.priority, 0, 1)
        if request.HasField("allotted_time_ms"):
            check_range("allotted_time_ms", request.allotted_time_ms, 1)
        if request.HasField("pad_id"):
            check_token_id("pad_id", request.pad_id, self.limits.vocab_size)
        if (processor := request.logits_post_processor_name) and processor not in self.limits.processors:
            installed = ", ".join(map(repr, self.limits.processors)) or "none"
            raise RequestError(f"logits_post_processor_name is {quoted(processor)}; this server has {installed}")

    def _ends(self, request: Request) -> tuple[list[int], list[list[int]]]:
        end_ids, vocab_size = self._defaults.end_ids, self.limits.vocab_size
        if request.HasField("end_id"):
            if not -1 <= request.end_id < vocab_size:
                raise RequestError(f"end_id is {request.end_id}; it must be -1 or in [0, {vocab_size}), the vocabulary")
            end_ids = [request.end_id] if request.end_id >= 0 else []
        check_count("stop", len(request.stop), "strings", MAX_STOP_STRINGS)
        for index, stop in enumerate(request.stop):
            check_count(f"stop[{index}]", len(stop), "characters", MAX_STOP_STRING_CHARACTERS, may_be_empty=False)
        if request.stop and not self._tokenizer.has_text:
            raise RequestError("stop: the model has no tokenizer; send stop_words")
        words = checked_words("stop_words", request.stop_words, MAX_STOP_WORDS, MAX_STOP_WORD_TOKENS, vocab_size)
        return end_ids, words

    def _resumed(self, request: Request, max_tokens: int, end_ids: list[int]) -> list[int]:
        check_count("resume_token_ids", len(request.resume_token_ids), "tokens", max_tokens, source="max_tokens")
        check_token_ids("resume_token_ids", resumed := list(request.resume_token_ids), self.limits.vocab_size)
        for token in filter(resumed.__contains__, end_ids):
            raise RequestError(
                f"resume_token_ids[{resumed.index(token)}] is {token}, an end token; no output holds one"
            )
        return resumed

    def _guide(self, request: Request, config: SamplingConfig, end_ids: list[int]) -> tuple[Guide | None, list[int]]:
        """And the end tokens. Even under end_id -1, an output has to end where its grammar cannot go on."""
        if not request.HasField("guided_decoding_params"):
            return None, end_ids
        if not (end_ids or self._defaults.end_ids):
            raise RequestError(
                "end_id is not a token, and the model has no end token; guided_decoding_params needs one"
            )
        return Guide("", config.min_tokens if end_ids else _NEVER), end_ids or self._defaults.end_ids


def _with_virtual(prompt: list[int], vocab_size: int) -> list[int]:
    return [token if token < vocab_size else VIRTUAL for token in prompt]
