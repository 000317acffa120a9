"""Checks OutputConfig, and works out what has to be read off the model for it."""

from common.decoding.readings import record_bytes
from common.decoding.settings import MAX_TOP_LOG_PROBS, Features, Reading
from common.errors import RequestError, quoted
from common.inputs.values import Inputs
from common.options import Options
from common.serving.checks import check_count, check_known_fields, check_range
from common.serving.order import Limits
from splitserve.v1 import Request

HIDDEN_STATES = "hidden_states"
_NOTHING = Reading()


def check_output_config(request: Request, searches: bool, options: Options) -> None:
    config = request.output_config
    check_known_fields("output_config", config)
    check_range("output_config.top_log_probs", config.top_log_probs, 0, MAX_TOP_LOG_PROBS)
    check_range("output_config.prompt_log_probs", config.prompt_log_probs, 0, MAX_TOP_LOG_PROBS)
    check_count("output_config.additional_model_outputs", len(config.additional_model_outputs), "entries", 1)
    for output in config.additional_model_outputs:
        check_known_fields("output_config.additional_model_outputs[0]", output)
        if output.name != HIDDEN_STATES:
            raise RequestError(
                f"output_config.additional_model_outputs[0].name is {quoted(output.name)}; it must be {HIDDEN_STATES!r}"
            )
    if config.return_generation_logits and not options.gather_generation_logits:
        raise RequestError(
            "output_config.return_generation_logits is true; the server needs --gather-generation-logits"
        )
    if searches and config.normalize_log_probs:
        raise RequestError(
            "output_config.normalize_log_probs is true; in beam search, which draws nothing, it must be false"
        )
    if searches and request.streaming and (config.return_generation_logits or config.additional_model_outputs):
        field = "return_generation_logits" if config.return_generation_logits else "additional_model_outputs"
        raise RequestError(f"streaming is true; in beam search with output_config.{field} it must be false")


def token_reading_of(request: Request, searches: bool, options: Options, limits: Limits) -> Reading | None:
    config = request.output_config
    normalizes = config.normalize_log_probs if config.HasField("normalize_log_probs") else options.normalize_log_probs
    reading = Reading(
        min(config.top_log_probs, limits.vocab_size),
        limits.vocab_size * config.return_generation_logits,
        limits.hidden_size * bool(config.additional_model_outputs),
        normalizes and config.return_log_probs and not searches,
    )
    return None if reading == _NOTHING else reading


def prompt_reading_of(request: Request, prompt_length: int, limits: Limits) -> tuple[Reading | None, int]:
    """And the position at which it begins."""
    config = request.output_config
    if request.resume_token_ids:  # the client has the prompt's outputs, but cum_log_prob needs the resumed tokens'
        return (_NOTHING, prompt_length - 1) if config.return_log_probs else (None, 0)
    reading = Reading(
        min(config.prompt_log_probs, limits.vocab_size),
        limits.vocab_size * config.return_context_logits,
        limits.hidden_size * any(output.gather_context for output in config.additional_model_outputs),
    )
    return reading if reading != _NOTHING or config.HasField("prompt_log_probs") else None, 0


def encoder_reading_of(request: Request, inputs: Inputs, limits: Limits) -> int:
    if not request.output_config.return_encoder_output:
        return 0
    if not inputs.source:
        raise RequestError("output_config.return_encoder_output is true; this model has no encoder")
    return 0 if request.resume_token_ids else 4 * inputs.source.seen * limits.hidden_size


def prompt_reading_bytes(features: Features, known_length: int) -> int:
    return features.encoder_reading + (known_length - features.read_from) * record_bytes(features.prompt_reading)


def checked_output_bytes(features: Features, known_length: int, max_tokens: int, limits: Limits) -> int:
    """Streamed or not, since a server keeps what a slow client has not read yet."""
    tokens = features.slots * max_tokens
    of_prompt = prompt_reading_bytes(features, known_length)
    of_output = tokens * record_bytes(features.token_reading)
    if of_prompt + of_output > limits.max_output_bytes:
        raise RequestError(
            f"output_config asks for {of_prompt + of_output} bytes: {of_prompt} for {known_length} prompt "
            f"tokens, and {of_output} for up to {tokens} generated ones, by max_tokens; "
            f"the limit is {limits.max_output_bytes} (--max-output-mib)"
        )
    return of_prompt + of_output
