"""Reads generation_config.json: what a model asks for where a request says nothing."""

import json
import reprlib
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from transformers import GenerationConfig

from common.decoding.settings import MAX_BAD_WORDS, MAX_END_IDS
from common.errors import StartupError
from common.models.card import SAMPLING_RANGES, Architecture, GenerationDefaults

# The settings that are defaults for requests, each with its field of SamplingConfig and its type.
_SAMPLING: dict[str, tuple[str, type[int | float]]] = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "min_new_tokens": ("min_tokens", int),
    "repetition_penalty": ("repetition_penalty", float),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", int),
    "length_penalty": ("length_penalty", float),
    "early_stopping": ("early_stopping", int),
}
_SPELLINGS: dict[tuple[str, str], int] = {("top_k", "-1"): 0, ("early_stopping", "never"): 2}
# Metadata, and settings that only change how transformers computes or returns its result.
_WITHOUT_EFFECT = {
    *("_from_model_config", "_commit_hash", "transformers_version", "bos_token_id", "pad_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
# These build Whisper's decoder prompt, which each request supplies instead, or matter only with `return_timestamps`.
_WITHOUT_EFFECT_ON_WHISPER = {
    *("forced_decoder_ids", "is_multilingual", "lang_to_id", "task_to_id", "prev_sot_token_id"),
    *("no_timestamps_token_id", "max_initial_timestamp_index", "alignment_heads"),
}
# For settings that are not implemented: the value that disables each, besides null, false and an empty collection.
_NEUTRAL_VALUES = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["diversity_penalty", "penalty_alpha"], 0),
}


def read_defaults(
    model_directory: Path, config: Any, architecture: Architecture, tokenizer_end_id: int | None
) -> GenerationDefaults:
    """Pops each setting that it applies. All that remain are reported, unless they are known to have no effect."""
    settings = _read_settings(model_directory, config)
    vocab_size, is_whisper = architecture.vocab_size, config.model_type == "whisper"

    config_end_id = config.get_text_config(decoder=True).eos_token_id
    end_id = _pop_setting(settings, "eos_token_id", int | list[int] | None, config_end_id)
    candidate_ids = [*(end_id if isinstance(end_id, list) else [end_id]), tokenizer_end_id]
    end_ids = [token for token in dict.fromkeys(candidate_ids) if token is not None and 0 <= token < vocab_size]
    if len(end_ids) > MAX_END_IDS:
        _refuse(f"eos_token_id and the tokenizer's eos_token are {len(end_ids)} tokens; the limit is {MAX_END_IDS}")

    banned = _pop_setting(settings, "suppress_tokens", list[int], [])
    # A ban on the first token is one on what follows the prompt's end. Only Whisper's never comes again in an output.
    banned_first = _pop_setting(settings, "begin_suppress_tokens", list[int], []) if is_whisper else []
    bans = banned + banned_first
    if len(bans) > MAX_BAD_WORDS or not all(0 <= token < vocab_size for token in bans):
        _refuse(f"suppress_tokens must be at most {MAX_BAD_WORDS} ids of the vocabulary")

    config_start_id = getattr(config, "decoder_start_token_id", None)
    start_id = _pop_setting(settings, "decoder_start_token_id", int | None, config_start_id)
    do_sample = _pop_setting(settings, "do_sample", bool, False)
    sampling = dict(_sampling_default(name, settings.pop(name)) for name in _SAMPLING if name in settings)
    ignored_names = _WITHOUT_EFFECT | _WITHOUT_EFFECT_ON_WHISPER if is_whisper else _WITHOUT_EFFECT
    return GenerationDefaults(
        start_id=None if is_whisper else start_id,  # its prompt also says the language and the task
        banned=banned,
        banned_first=banned_first,
        end_ids=end_ids,
        do_sample=do_sample,
        sampling=sampling,
        not_applied=[
            f"{name} = {reprlib.repr(value)}"  # abbreviated, since every result repeats it
            for name, value in sorted(settings.items())
            if name not in ignored_names and not _is_neutral(name, value, architecture.max_positions)
        ],
    )


def _read_settings(model_directory: Path, config: Any) -> dict[str, Any]:
    if (file := model_directory / "generation_config.json").exists():
        settings = json.loads(file.read_bytes())
    else:  # older checkpoints have them in config.json, and AutoConfig discards them
        raw_config = json.loads((model_directory / "config.json").read_bytes())
        settings = GenerationConfig.from_model_config(config.to_dict() | raw_config).to_diff_dict()
    return {name: value for name, value in settings.items() if value is not None}


def _pop_setting(settings: dict[str, Any], name: str, expected_type: Any, default: Any) -> Any:
    value = settings.pop(name, default)
    try:
        return msgspec.convert(value, expected_type, strict=False)
    except msgspec.ValidationError as error:
        _refuse(f"{name} = {reprlib.repr(value)} has the wrong type: {error}")


def _is_neutral(name: str, value: Any, max_positions: int) -> bool:
    if name in ("max_length", "max_new_tokens"):
        return isinstance(value, int) and value >= max_positions
    return value is False or value in ([], {}, _NEUTRAL_VALUES.get(name))


def _sampling_default(name: str, given: Any) -> tuple[str, int | float]:
    field, kind = _SAMPLING[name]
    value = _SPELLINGS.get((name, str(given)), given)
    low, high, excludes_low = SAMPLING_RANGES[field]
    low, high = low + 1e-30 * excludes_low, min(high, 2**31 - 1)  # what a field of 32 bits can hold
    if not isinstance(value, int | float) or not low <= value <= high:
        _refuse(f"{name} = {given!r} is not between {low} and {high}")
    return field, kind(value)


def _refuse(cause: str) -> NoReturn:
    raise StartupError(f"generation_config.json: {cause}")
