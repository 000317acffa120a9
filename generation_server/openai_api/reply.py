"""Writes the answer to one call: as server-sent events, or as one object."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable

import msgspec
from aiohttp import web

from common.errors import RequestError
from common.serving.order import Order
from generation_server.openai_api.choices import chat_opening, is_first
from generation_server.openai_api.log_probs import Json
from generation_server.openai_api.parameters import Chat, Completion
from splitserve.v1 import Result

Choose = Callable[[Result], Json]

_encode = msgspec.json.Encoder().encode
_WRITTEN_AT_ONCE = 64 << 10
_BYTES_RENDERED_IN_PLACE = 8 << 10  # of a result: about a millisecond's log-probs. A larger one goes to a thread


class Reply:
    """Its status is sent with its first bytes, so an error that comes before the first token still has its own."""

    def __init__(
        self,
        request: web.Request,
        response: web.StreamResponse,
        parameters: Completion | Chat,
        model: str,
        patience: float,
    ) -> None:
        self._request, self._response, self._parameters, self._patience = request, response, parameters, patience
        prefix, kind = "cmpl", "text_completion"
        if isinstance(parameters, Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if parameters.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        response.content_type = "text/event-stream" if parameters.stream else "application/json"
        self._turn = asyncio.Lock()  # each prompt writes from a task of its own
        self._prompt_token_counts: list[int] = []
        self._completion_token_counts = Counter[tuple[int, int]]()  # by prompt index and sequence index
        self._seen_warnings: set[str] = set()
        self._unsent_warnings: list[str] = []
        self._kept: list[tuple[int, int, Choose, Result]] = []

    def note_prompt(self, order: Order) -> None:
        self._prompt_token_counts.append(order.inputs.source.length if order.inputs.source else len(order.prompt))

    async def add(self, prompt_index: int, choose: Choose, result: Result) -> None:
        parameters, choice_key = self._parameters, (prompt_index, result.sequence_index)
        for warning in result.warnings:  # each sequence of each prompt repeats them
            if warning not in self._seen_warnings:
                self._seen_warnings.add(warning)
                self._unsent_warnings.append(warning)
        if not parameters.wants_only_prompt:
            self._completion_token_counts[choice_key] += len(result.beams[0].output_token_ids)
        if parameters.stream:
            choice, events = await self._rendered(choose, result), b""
            if isinstance(parameters, Chat) and is_first(result):
                events = self._encode_chunk(chat_opening(result.sequence_index), prompt_index, completion_token_count=0)
            events += self._encode_chunk(choice, prompt_index, self._completion_token_counts[choice_key])
            await self._write(events)
        else:
            self._kept.append((prompt_index, result.sequence_index, choose, result))

    async def finish(self) -> None:
        usage = _build_usage(sum(self._prompt_token_counts), self._completion_token_counts.total())
        if self._parameters.stream:
            usage_event = _event(self._object([], usage)) if self._parameters.stream_options.include_usage else b""
            await self._write(usage_event + b"data: [DONE]\n\n", is_last=True)
            return
        # A choice at a time: as JSON, log-probs take many times the memory that admission has counted for them.
        unsent = bytearray(b'{"choices":[')
        for place, (*_, choose, result) in enumerate(sorted(self._kept, key=lambda kept: kept[:2])):
            if len(unsent) > _WRITTEN_AT_ONCE:
                await self._write(unsent)
                unsent = bytearray()
            unsent += b"," * bool(place) + await self._rendered(choose, result)
        await self._write(unsent + b"]," + _encode(self._object(None, usage))[1:], is_last=True)

    async def fail(self, body: object) -> None:
        """For a stream that has begun."""
        await self._write(_event(body), is_last=True)

    def _encode_chunk(self, choice: object, prompt_index: int, completion_token_count: int) -> bytes:
        """As in vLLM, continuous usage requires include_usage, and counts only the chunk's own prompt and choice."""
        options, usage = self._parameters.stream_options, None
        if options.include_usage and options.continuous_usage_stats:
            usage = _build_usage(self._prompt_token_counts[prompt_index], completion_token_count)
        return _event(self._object([choice], usage))

    def _object(self, choices: list[object] | None, usage: Json | None) -> Json:
        fields: Json = self._head | ({} if choices is None else {"choices": choices})
        if usage:
            fields["usage"] = usage
        if self._unsent_warnings:
            fields["warnings"], self._unsent_warnings = self._unsent_warnings, []
        return fields

    async def _rendered(self, choose: Choose, result: Result) -> msgspec.Raw:
        has_prompt = self._parameters.scores_prompt and is_first(result)
        if has_prompt or result.ByteSize() > _BYTES_RENDERED_IN_PLACE:
            return msgspec.Raw(await asyncio.to_thread(lambda: _encode(choose(result))))
        return msgspec.Raw(_encode(choose(result)))

    async def _write(self, data: bytes | bytearray, is_last: bool = False) -> None:
        response = self._response
        try:
            async with self._turn, asyncio.timeout(self._patience):
                if not response.prepared:
                    response.content_length = len(data) if is_last else None
                    await response.prepare(self._request)
                await (response.write_eof(bytes(data)) if is_last else response.write(data))
        except ConnectionError:
            raise RequestError("the caller has hung up", "CANCELLED") from None
        except TimeoutError:
            if self._request.transport:  # which frees what it has not read
                self._request.transport.abort()
            raise RequestError(f"the caller has read nothing for {self._patience:g} s", "UNAVAILABLE") from None


def _build_usage(prompt_token_count: int, completion_token_count: int) -> Json:
    return {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": prompt_token_count + completion_token_count,
    }


def _event(fields: object) -> bytes:
    return b"data: %b\n\n" % _encode(fields)
