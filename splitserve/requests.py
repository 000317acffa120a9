"""Makes a Request from plain Python values."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack, cast

from splitserve.tensors import to_tensor
from splitserve.v1 import ChatMessage, LoraConfig, OutputConfig, Request, SamplingConfig, Tokens

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class SamplingFields(TypedDict, total=False):
    """The fields of SamplingConfig, which documents them."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    num_return_sequences: int | None
    min_tokens: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    top_p_decay: float | None
    top_p_min: float | None
    top_p_reset_ids: int | None
    beam_width: int | None
    beam_width_array: Sequence[int] | None
    length_penalty: float | None
    early_stopping: int | None
    beam_search_diversity_rate: float | None


def make_request(
    prompt: str | Sequence[int] | Sequence[Mapping[str, str]],
    *,
    max_tokens: int | None = None,
    end_id: int | None = None,
    stop: str | Sequence[str] = (),
    stop_words: Sequence[Sequence[int]] = (),
    bad_words: Sequence[Sequence[int]] = (),
    bias: Mapping[int, float] | None = None,
    json_schema: str | Mapping[str, object] | None = None,
    best_effort: bool = False,
    regex: str | None = None,
    log_probs: bool = False,
    top_log_probs: int | None = None,
    prompt_log_probs: int | None = None,
    draft_tokens: Sequence[int] = (),
    lora: str | None = None,
    encoder_tokens: Sequence[int] = (),
    encoder_features: "ArrayLike | None" = None,
    cache_salt: str = "",
    priority: float | None = None,
    **sampling: Unpack[SamplingFields],
) -> Request:
    """A Request for text, token ids, or chat messages such as {"role": "user", "content": "Hi"}.

    It asks for perf metrics, and for the output without the prompt. Any field can be changed afterwards.
    """
    if isinstance(prompt, bytes | bytearray | Mapping):
        raise TypeError(f"the prompt is {type(prompt).__name__}; pass a str, a list of token ids or a list of messages")
    if (seed := sampling.get("seed")) is not None and not 0 <= seed < 1 << 64:  # -1 means "random" to other servers
        raise ValueError(f"seed is {seed}; it must be from 0 to 2**64 - 1, or unset for a random one")
    if isinstance(draft_tokens, str | bytes | bytearray):
        raise TypeError(f"draft_tokens is {type(draft_tokens).__name__}; pass a list of token ids")
    if json_schema is not None and regex is not None:
        raise ValueError("json_schema and regex are both set; an output follows one grammar")
    request = Request(
        max_tokens=max_tokens,
        sampling_config=SamplingConfig(**sampling),
        output_config=OutputConfig(
            return_log_probs=log_probs,
            top_log_probs=top_log_probs,
            prompt_log_probs=prompt_log_probs,
            exclude_input_from_output=True,
            return_perf_metrics=True,
        ),
        end_id=end_id,
        stop=[stop] if isinstance(stop, str) else stop,
        stop_words=[Tokens(ids=word) for word in stop_words],
        bad_words=[Tokens(ids=word) for word in bad_words],
        sparse_embedding_bias=bias,
        lora_config=None if lora is None else LoraConfig(name=lora),
        encoder_input_token_ids=encoder_tokens,
        encoder_input_features=None if encoder_features is None else to_tensor(encoder_features),
        cache_salt=cache_salt,
        priority=priority,
    )
    if json_schema is not None:
        request.guided_decoding_params.json_schema = (
            json_schema if isinstance(json_schema, str) else json.dumps(json_schema)
        )
        request.guided_decoding_params.best_effort = best_effort
    if regex is not None:
        request.guided_decoding_params.regex = regex
    if len(draft_tokens):
        request.external_draft_tokens_config.tokens.extend(draft_tokens)
    if isinstance(prompt, str):
        request.prompt = prompt
    elif len(prompt) and isinstance(prompt[0], Mapping):
        request.messages.extend(ChatMessage(**turn) for turn in cast(Sequence[Mapping[str, str]], prompt))
    else:
        request.input_token_ids.extend(cast(Sequence[int], prompt))
    return request
