"""What the body of a call may hold. Values are checked here only as far as a Request could not carry them."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec

from common.errors import RequestError, quoted
from common.serving.checks import check_count

Int32 = Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)]

_LEAST_MARKS = 1 << 17

# Parameters of OpenAI and vLLM that cannot change the response, whatever their value.
_IGNORED_PARAMETERS = {
    *("metadata", "safety_identifier", "store", "user", "request_id"),  # labels and logging
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),  # caching hints
    *("prediction", "priority", "service_tier", "guided_decoding_backend"),  # latency hints
    # These qualify tools, beam search and reasoning, which a request cannot enable.
    *("parallel_tool_calls", "length_penalty", "early_stopping", "include_reasoning"),
}
# Parameters that are not implemented, with the values at which they have no effect.
_NO_OP_VALUES: dict[str, list[object]] = {
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    # vLLM's extensions
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "documents": [[]],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "mm_processor_kwargs": [{}],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "stop_token_ids": [[]],
    "structured_outputs": [{}],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
}
# Client libraries add these to a response message, which applications then send back.
_IGNORED_MESSAGE_FIELDS = {"parsed", "annotations"}


class BadParameter(RequestError):
    def __init__(self, parameter: str, problem: str, status: str = "INVALID_ARGUMENT") -> None:
        super().__init__(f"{parameter} {problem}", status)
        self.parameter = parameter


class _Object(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(_Object):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # ignored: the padding is not part of the content


class Schema(_Object):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # if true, a constraint that cannot be enforced is an error instead of a warning


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class TextPart(_Object):
    text: str
    type: Literal["text"]
    prompt_cache_breakpoint: Any = None  # ignored: every prefix is cached
    cache_control: Any = None  # likewise


class Message(_Object):
    role: str
    content: str | list[TextPart]
    name: str = ""


class Parameters(_Object):
    model: str = ""
    max_tokens: Int32 | None = None
    n: Int32 = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    stop: str | list[str] = []
    response_format: ResponseFormat | None = None
    # Not OpenAI's own.
    top_k: Int32 | None = None
    min_p: float | None = None
    min_tokens: Int32 | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    cache_salt: str = ""

    @property
    def wants_only_prompt(self) -> bool:
        """A Request has at least one token of output, which is then dropped."""
        return isinstance(self, Completion) and self.echo and self.max_tokens == 0

    @property
    def scores_prompt(self) -> bool:
        return isinstance(self, Completion) and self.echo and self.logprobs is not None


class Completion(Parameters, kw_only=True):
    prompt: str | list[str | Int32 | list[Int32]]
    max_tokens: Int32 | None = 16
    echo: bool = False
    logprobs: Int32 | None = None


class Chat(Parameters, kw_only=True):
    messages: list[Message]
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0


def read_parameters[Kind: (Completion, Chat)](body: bytes, kind: type[Kind], max_seq_len: int) -> Kind:
    # All streams wait while it is parsed, which takes time by the value and not by the byte.
    most = max(_LEAST_MARKS, max_seq_len)
    check_count("the body", sum(map(body.count, b"[{:")), "opening brackets and colons", most)
    check_count("the body", body.count(b","), "commas", 8 * most)
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object: {error}") from None
    no_op_values = _NO_OP_VALUES.copy()
    no_op_values["best_of"] = [given.get("n") or 1]
    no_op_values["add_special_tokens"] = [kind is Completion]  # a chat template adds its own
    given = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _IGNORED_PARAMETERS and value not in no_op_values.get(name, [])
    }
    if isinstance(messages := given.get("messages"), list):
        given["messages"] = list(map(_without_empty_fields, messages))
    try:
        parameters = msgspec.convert(given, kind, str_keys=True)
        if (response_format := parameters.response_format) and response_format.json_schema:
            response_format.json_schema.schema = _decode_exact_schema(body)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None
    except (ArithmeticError, RecursionError):
        raise BadParameter("response_format", "has an exponent out of range, or is nested too deeply") from None
    return parameters


def _decode_exact_schema(body: bytes) -> dict[str, Any] | None:
    """Decodes response_format.json_schema.schema again, with `Decimal`s, because floats would round its numbers."""
    response_format = msgspec.json.decode(body, type=dict[str, msgspec.Raw])["response_format"]
    json_schema = msgspec.json.Decoder(ResponseFormat, float_hook=Decimal).decode(response_format).json_schema
    return json_schema.schema if json_schema else None


def _without_empty_fields(message: object) -> object:
    """Clients send an answer back as their library has it: with no refusal or tool calls, and maybe `parsed`."""
    if not isinstance(message, dict):
        return message
    return {
        name: value
        for name, value in message.items()
        if name == "content" or (name not in _IGNORED_MESSAGE_FIELDS and value not in (None, [], ""))
    }


def _named(complaint: str) -> BadParameter:
    """msgspec's complaints end in the place, as in "... - at `$.messages[0]`"."""
    parts = re.fullmatch(r"(.*?)(?: - at (?:`key` in )?`\$\.([\w.\[\]]*)`)?", complaint, re.DOTALL)
    assert parts is not None
    problem, place = parts[1], parts[2] or ""
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        name = field[2] if re.fullmatch(r"\w{1,80}", field[2]) else quoted(field[2])
        problem = "is missing" if field[1].startswith("missing") else "is not supported"
        return BadParameter(f"{place}.{name}" if place else name, problem)
    if value := re.fullmatch("Invalid enum value (.{0,80}).*", problem, re.DOTALL):
        return BadParameter(place, f"is {value[1]}, which is not supported")
    return BadParameter(place, f"cannot be used: {problem[:200]}")
