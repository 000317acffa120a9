"""From a call's parameters to Requests, and from a refusal's field names back to those parameters."""

import re
from collections.abc import Iterator
from typing import cast

from common.errors import RequestError, quoted
from common.grammars.schema_tree import encode_json
from common.serving.checks import check_count
from common.serving.front_end import FrontEnd
from common.serving.grammar_trial import MAX_GUIDE_CHARACTERS
from generation_server.openai_api.parameters import BadParameter, Chat, Completion, Message, Parameters
from splitserve.v1 import ChatMessage, OutputConfig, Request, SamplingConfig

_MAX_BIAS_ENTRIES = 1 << 19  # each prompt gets a copy
_AS_THEY_ARE = "top_p", "min_p", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty"
_PARAMETER_OF_FIELD = {
    **{f"sampling_config.{name}": name for name in (*_AS_THEY_ARE, "temperature", "top_k")},
    **{name: name for name in ("cache_salt", "max_tokens", "messages", "prompt", "stop")},
    "sampling_config.num_return_sequences": "n",
    "input_token_ids": "prompt",
    "encoder_input_token_ids": "prompt",
    "sparse_embedding_bias": "logit_bias",
    "guided_decoding_params": "response_format",
    "output_config.top_log_probs": "logprobs",
    "output_config": "logprobs",
}
_FIELD = re.compile(rf"\b({'|'.join(map(re.escape, _PARAMETER_OF_FIELD))})\b")


def requests_of(parameters: Completion | Chat, front_end: FrontEnd) -> Iterator[Request]:
    """One for each prompt."""
    request, has_encoder = _common_part(parameters, front_end), bool(front_end.card.architecture.encoder)
    if isinstance(parameters, Chat):
        yield _chat(request, parameters)
        return
    if parameters.echo and has_encoder:
        raise BadParameter("echo", "is true; this model's prompt goes to an encoder")
    if parameters.wants_only_prompt:
        request.max_tokens = 1
    if parameters.logprobs is not None:
        request.output_config.return_log_probs, request.output_config.top_log_probs = True, parameters.logprobs
    if parameters.scores_prompt:
        request.output_config.prompt_log_probs = request.output_config.top_log_probs
    prompts = _prompts(parameters)
    check_count("prompt", len(prompts), "prompts", front_end.options.max_requests, source="--max-requests")
    entries = len(prompts) * len(parameters.logit_bias)
    check_count("sparse_embedding_bias", entries, "entries for all prompts together", _MAX_BIAS_ENTRIES)
    for prompt in prompts:
        if isinstance(prompt, str):
            own = Request(prompt=prompt)
        else:
            own = Request(encoder_input_token_ids=prompt) if has_encoder else Request(input_token_ids=prompt)
        own.MergeFrom(request)
        yield own


def _prompts(parameters: Completion) -> list[str | list[int]]:
    prompt = parameters.prompt
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) > 1:
        raise BadParameter("prompt", "must be a string, or a list of strings, of token ids or of lists of those")
    prompts = cast(list[str | list[int]], [prompt] if isinstance(prompt, str) or kinds <= {int} else prompt)
    if not all(prompts):
        raise BadParameter("prompt", "is empty, or has an empty entry")
    return prompts


def is_list(parameters: Completion | Chat) -> bool:
    """Of several prompts."""
    prompt = parameters.prompt if isinstance(parameters, Completion) else ""
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def _chat(request: Request, parameters: Chat) -> Request:
    if not parameters.messages:
        raise BadParameter("messages", "is empty")
    if parameters.top_logprobs and not parameters.logprobs:
        raise BadParameter("top_logprobs", "is set; it needs logprobs to be true")
    if parameters.max_completion_tokens is not None:
        if parameters.max_tokens not in (None, parameters.max_completion_tokens):
            raise BadParameter("max_tokens", "and max_completion_tokens differ; set one of them")
        request.max_tokens = parameters.max_completion_tokens
    request.messages.extend(map(_turn, parameters.messages))
    config = request.output_config
    config.return_log_probs, config.top_log_probs = parameters.logprobs, parameters.top_logprobs
    return request


def _turn(message: Message) -> ChatMessage:
    text = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    return ChatMessage(role=message.role, content=text, name=message.name)


def _common_part(parameters: Parameters, front_end: FrontEnd) -> Request:
    request = Request(
        max_tokens=parameters.max_tokens,
        streaming=parameters.stream,
        sampling_config=_sampling(parameters, front_end.card.defaults.do_sample),
        output_config=OutputConfig(exclude_input_from_output=True),
        end_id=-1 if parameters.ignore_eos else None,
        stop=filter(None, [parameters.stop] if isinstance(parameters.stop, str) else parameters.stop),
        sparse_embedding_bias=parameters.logit_bias,
        cache_salt=parameters.cache_salt,
    )
    if parameters.model not in ("", front_end.options.model):
        check_is_served(parameters.model, front_end)
        request.lora_config.name = parameters.model
    if asked := parameters.response_format:
        if (asked.type == "json_schema") != bool(asked.json_schema):
            raise BadParameter("response_format.json_schema", "must be set if the type is json_schema, and only then")
        if asked.json_schema and asked.json_schema.schema is not None:
            schema = encode_json(asked.json_schema.schema)
            check_count(
                "guided_decoding_params", len(schema), "characters", MAX_GUIDE_CHARACTERS
            )  # before it is copied
            request.guided_decoding_params.json_schema = schema
            request.guided_decoding_params.best_effort = not asked.json_schema.strict
        elif asked.type != "text":
            request.guided_decoding_params.json = True
    return request


def _sampling(parameters: Parameters, model_samples: bool) -> SamplingConfig:
    """Clients of this API count on sampling unless they set a temperature of 0."""
    return SamplingConfig(
        temperature=1 if parameters.temperature is None and not model_samples else parameters.temperature,
        top_k=0 if parameters.top_k == -1 else parameters.top_k,
        seed=None if parameters.seed is None else parameters.seed % (1 << 64),
        num_return_sequences=parameters.n,
        **{name: getattr(parameters, name) for name in _AS_THEY_ARE},
    )


def served_names(front_end: FrontEnd) -> list[str]:
    return [front_end.options.model, *front_end.validator.adapters.named]


def check_is_served(name: str, front_end: FrontEnd) -> None:
    if name not in (names := served_names(front_end)):
        raise BadParameter(
            "model", f"is {quoted(name)}; this server has {', '.join(map(repr, names[:20]))}", "NOT_FOUND"
        )


def in_own_terms(error: RequestError, parameters: Parameters | None) -> tuple[str, str | None]:
    """The message, and the parameter that it is about: the first that it names."""
    if isinstance(error, BadParameter):
        return str(error), error.parameter
    if error.status != "INVALID_ARGUMENT" or not (field := _FIELD.search(str(error))):
        return str(error), None
    name = _PARAMETER_OF_FIELD[field[0]]
    if isinstance(parameters, Chat) and name == "logprobs":
        name = "top_logprobs"
    if isinstance(parameters, Chat) and name == "max_tokens" and parameters.max_completion_tokens is not None:
        name = "max_completion_tokens"
    return str(error).replace(field[0], name, 1), name
