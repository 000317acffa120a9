"""Checks the fields that decide which tokens are chosen, fills in their defaults, and gives them the engine's form."""

import math
import secrets
from typing import Any

import numpy as np

from common.decoding.settings import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, Sampling, Search, Steering, pack_bad_words
from common.errors import RequestError
from common.models.card import SAMPLING_RANGES, GenerationDefaults
from common.serving.checks import check_count, check_known_fields, check_range, check_token_id, checked_words
from common.serving.order import Limits
from common.serving.tensors import checked_floats
from splitserve.v1 import Request, SamplingConfig

GREEDY_BELOW = 1e-5
MAX_BEAM_WIDTH_STEPS = 8
# Each with the value at which it changes nothing.
_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "top_p_decay": 1}
_OF_DECAY = {"top_p_min": 1e-6}
_OF_SEARCH = {"length_penalty": 1, "early_stopping": 0, "beam_search_diversity_rate": 0}
_PENALTIES = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
}


def resolve_sampling(
    config: SamplingConfig, defaults: GenerationDefaults, limits: Limits, name: str = "sampling_config"
) -> SamplingConfig:
    """With every field that matters set, the result resolves to itself on any server."""
    check_known_fields(name, config)
    given: dict[str, Any] = {field.name: value for field, value in config.ListFields()}
    for field in given.keys() & SAMPLING_RANGES.keys():
        low, high, above = SAMPLING_RANGES[field]
        check_range(f"{name}.{field}", given[field], low, high, above=above)
    if "top_p_reset_ids" in given:
        check_token_id(f"{name}.top_p_reset_ids", config.top_p_reset_ids, limits.vocab_size)
    chosen: dict[str, Any] = _FILTERS | _OF_DECAY | _OF_SEARCH | _PENALTIES | defaults.sampling | given
    chosen.setdefault("seed", secrets.randbits(53))  # exact in any JSON client's numbers

    width = chosen["beam_width"] = _beam_width(config, limits, name)
    count = chosen.setdefault("num_return_sequences", width)
    limit, source = (width, "the beam width") if width > 1 else (limits.max_sequences, "--max-batch-size")
    check_range(f"{name}.num_return_sequences", count, 1, limit, source=source)
    samples = defaults.do_sample or given.keys() & _FILTERS.keys()
    if width > 1 or not samples or chosen["temperature"] < GREEDY_BELOW:
        chosen |= _FILTERS | {"temperature": 0}
    return SamplingConfig(**chosen)


def _beam_width(config: SamplingConfig, limits: Limits, name: str) -> int:
    check_count(f"{name}.beam_width_array", len(config.beam_width_array), "entries", MAX_BEAM_WIDTH_STEPS)
    widths = {f"beam_width_array[{step}]": width for step, width in enumerate(config.beam_width_array)}
    widths["beam_width"] = config.beam_width if config.HasField("beam_width") else 1
    source = "the least of --max-beam-width, --max-batch-size and --max-num-tokens"
    for field, width in widths.items():
        check_range(f"{name}.{field}", width, 1, limits.max_beam_width, source=source)
    return max(widths.values())


def without_effect(config: SamplingConfig, resolved: SamplingConfig) -> list[str]:
    """Warnings. Clients of the reference send these fields whether they search or not, so they are not refused."""
    searches = resolved.beam_width > 1
    unused = _FILTERS if searches else _OF_SEARCH
    return [
        f"sampling_config.{field.name} has no effect {'in' if searches else 'without'} beam search"
        for field, value in config.ListFields()
        if value not in (unused.get(field.name, value), 0)
    ]


def sampling_of(config: SamplingConfig) -> Sampling:
    return Sampling(config.temperature, config.top_k, config.top_p, config.min_p, config.seed)


def search_of(config: SamplingConfig, end_ids: list[int]) -> Search | None:
    if (width := config.beam_width) == 1:
        return None
    candidates = max(2, 1 + len(end_ids)) * width  # so that enough go on even if every end token is among the best
    ranking = config.length_penalty, config.early_stopping, config.beam_search_diversity_rate
    return Search(width, list(config.beam_width_array) or [width], candidates, *ranking)


def steering_of(
    request: Request, config: SamplingConfig, defaults: GenerationDefaults, prompt: list[int], vocab_size: int
) -> Steering | None:
    banned = [[token] for token in defaults.banned]
    banned += ([*prompt[1 - MAX_BAD_WORD_TOKENS :], token] for token in defaults.banned_first)
    banned += checked_words(
        "bad_words", request.bad_words, MAX_BAD_WORDS - len(banned), MAX_BAD_WORD_TOKENS, vocab_size
    )
    decays = config.top_p_decay < 1
    steering = Steering(
        config.repetition_penalty,
        config.presence_penalty,
        config.frequency_penalty,
        config.no_repeat_ngram_size,
        0 if request.HasField("guided_decoding_params") else config.min_tokens,  # a grammar may have to end sooner
        config.top_p_decay,
        config.top_p_min if decays else 0,
        config.top_p_reset_ids if decays and config.HasField("top_p_reset_ids") else -1,
        pack_bad_words(banned),
        _bias(request, vocab_size),
    )
    return None if steering == Steering() else steering


def _bias(request: Request, vocab_size: int) -> bytes:
    sparse, is_dense = request.sparse_embedding_bias, request.HasField("embedding_bias")
    if not (sparse or is_dense):
        return b""
    bias = np.zeros(vocab_size, np.float32)
    if is_dense:
        bias += checked_floats("embedding_bias", request.embedding_bias, [vocab_size])
    check_count("sparse_embedding_bias", len(sparse), "entries", vocab_size)
    ids, values = np.fromiter(sparse, np.int64), np.fromiter(sparse.values(), np.float32)
    for token in ids[(ids < 0) | (ids >= vocab_size)][:1].tolist():
        check_token_id("a key of sparse_embedding_bias", token, vocab_size)
    for token in ids[~np.isfinite(values)][:1].tolist():
        check_range(f"sparse_embedding_bias[{token}]", sparse[token], -math.inf)
    with np.errstate(over="ignore"):  # scores saturate
        bias[ids] += values
    return bias.tobytes()


def check_combination(request: Request, config: SamplingConfig, seed_is_known: bool) -> None:
    if config.beam_width > 1:
        others = {
            "guided_decoding_params": request.HasField("guided_decoding_params"),
            "resume_token_ids": request.resume_token_ids,
            "stop": request.stop,
        }
        for field in filter(others.get, others):
            hint = "; stop_words work with beams" if field == "stop" else ""
            raise RequestError(f"sampling_config.beam_width is {config.beam_width}; with {field} it must be 1{hint}")
    if request.resume_token_ids and config.num_return_sequences > 1:
        raise RequestError(
            f"sampling_config.num_return_sequences is {config.num_return_sequences}; with resume_token_ids it must "
            "be 1. Resume each sequence by itself, with its own seed"
        )
    if request.resume_token_ids and config.temperature > 0 and not seed_is_known:
        raise RequestError("sampling_config.seed is unset; to resume a sampled output, set the one that it reported")
    if request.HasField("max_tokens"):
        check_range("max_tokens", request.max_tokens, 1)
        check_range(
            "sampling_config.min_tokens", request.sampling_config.min_tokens, 0, request.max_tokens, source="max_tokens"
        )
