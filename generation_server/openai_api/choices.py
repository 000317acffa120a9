"""Turns the Results of one prompt into the API's choices, whole or as the pieces of a stream."""

from collections import defaultdict

from common.serving.order import Order
from common.serving.tokenizer import Tokenizer
from generation_server.openai_api.log_probs import Json, Offsets, Scored, Spelling, scored
from generation_server.openai_api.parameters import Chat, Completion
from splitserve.v1 import Beam, FinishReason, Result

_FINISH_REASONS = {
    FinishReason.FINISH_REASON_UNSPECIFIED: None,
    FinishReason.FINISH_REASON_END_ID: "stop",
    FinishReason.FINISH_REASON_STOP_WORDS: "stop",
    FinishReason.FINISH_REASON_LENGTH: "length",
}
_NO_OUTPUT = Beam(finish_reason=FinishReason.FINISH_REASON_LENGTH)


class ChatChoices:
    def __init__(self, parameters: Chat, spelling: Spelling) -> None:
        self._parameters, self._spelling = parameters, spelling

    def of(self, result: Result) -> Json:
        beam, log_probs = result.beams[0], None
        if self._parameters.logprobs:
            log_probs = self._spelling.for_chat(scored(beam.output_token_ids, beam.log_probs, beam.top_log_probs))
        message = {"content": beam.text} if self._parameters.stream else {"role": "assistant", "content": beam.text}
        return {
            "index": result.sequence_index,
            "delta" if self._parameters.stream else "message": message,
            "logprobs": log_probs,
            "finish_reason": _FINISH_REASONS[beam.finish_reason],
        }


def chat_opening(index: int) -> Json:
    """A stream's first piece of a choice. The official client would count any log-probs in it twice."""
    return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


class CompletionChoices:
    """Sequence 0 has to come first, since it brings the prompt's log-probs."""

    def __init__(
        self, parameters: Completion, order: Order, first_index: int, tokenizer: Tokenizer, spelling: Spelling
    ) -> None:
        self._parameters, self._order, self._first_index = parameters, order, first_index
        self._tokenizer, self._spelling = tokenizer, spelling
        self._offsets = defaultdict[int, Offsets](lambda: Offsets(spelling, tokenizer.special_ids))
        self._opening = Result()

    def of(self, result: Result) -> Json:
        parameters, prompt = self._parameters, self._order.prompt
        beam = _NO_OUTPUT if parameters.wants_only_prompt else result.beams[0]
        echoes, echo, log_probs = parameters.echo and is_first(result), "", None
        if echoes:
            echo = self._order.request.prompt or self._tokenizer.decode(prompt, skips_special=False)
        if parameters.logprobs is not None:
            offsets, tokens, starts = self._offsets[result.sequence_index], list[Scored](), list[int]()
            if echoes:
                opening = self._opening = self._opening if result.sequence_index else result
                tokens += (
                    Scored(prompt[0], None, []),
                    *scored(prompt[1:], opening.prompt_log_probs, opening.prompt_top_log_probs),
                )
                starts += offsets.in_prompt(prompt, echo)
            tokens += scored(beam.output_token_ids, beam.log_probs, beam.top_log_probs)
            log_probs = self._spelling.for_completion(tokens, starts + offsets.in_output(beam.output_token_ids))
        return {
            "index": self._first_index + result.sequence_index,
            "text": echo + beam.text,
            "logprobs": log_probs,
            "finish_reason": _FINISH_REASONS[beam.finish_reason],
        }


def is_first(result: Result) -> bool:
    """Of its sequence."""
    return result.HasField("seed")
