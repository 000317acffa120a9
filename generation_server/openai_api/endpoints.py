"""The paths of the OpenAI API. A call has the token, limits and record of the gRPC method that it stands for."""

import asyncio
import contextlib
import functools
import logging
import time
import traceback
import weakref
from dataclasses import dataclass

from aiohttp import web

from common.errors import Overloaded, RequestError, quoted
from common.logs import tag_call
from common.serving.admission import Together
from common.serving.calls import RETRY_AFTER_MS, on_record, trace_id
from common.serving.http import OPEN_CALLS, error_body, error_response
from common.serving.order import Order
from common.serving.tenants import identify_tenant
from common.serving.tokens import token_refusal
from generation_server.generation import Generation, accepted
from generation_server.openai_api.choices import ChatChoices, CompletionChoices
from generation_server.openai_api.log_probs import Spelling
from generation_server.openai_api.parameters import Chat, Completion, read_parameters
from generation_server.openai_api.reply import Choose, Reply
from generation_server.openai_api.translation import check_is_served, in_own_terms, is_list, requests_of, served_names
from generation_server.receiving import Receiver
from splitserve.wire import TRACE_KEY

log = logging.getLogger(__name__)

_COMPLETIONS, _CHAT, _MODELS = "/v1/completions", "/v1/chat/completions", "/v1/models"
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "DEADLINE_EXCEEDED": 408,
    "RESOURCE_EXHAUSTED": 413,
    "INTERNAL": 500,
}


@dataclass
class _Call:
    request: web.Request
    response: web.StreamResponse
    parameters: Completion | Chat | None = None
    reply: Reply | None = None
    prompt_index: int | None = None  # of the list's entry that is being checked


class OpenAiApi:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver, self._front_end, self._options = receiver, receiver.front_end, receiver.front_end.options
        self._spelling, self._started = Spelling(self._front_end.tokenizer), int(time.time())
        self._first_seen = weakref.WeakKeyDictionary[object, float]()  # by the task of each connection

    async def answer(self, request: web.Request) -> web.StreamResponse:
        generates = request.path in (_COMPLETIONS, _CHAT)
        if not (generates or f"{request.path}/".startswith(f"{_MODELS}/")):
            return error_response(404, f"{quoted(request.path)} is none of {_COMPLETIONS}, {_CHAT} and {_MODELS}")
        if request.method != (method := "POST" if generates else "GET"):
            return error_response(405, f"this path takes {method}")
        call, given_id = _Call(request, web.StreamResponse()), request.headers.get(TRACE_KEY, "")
        try:
            with on_record("Generate" if generates else "GetModelInfo", given_id, self._front_end.metrics):
                tag_call(path=request.path if generates else _MODELS)
                identify_tenant(authorization := request.headers.get("Authorization", ""))
                if refusal := token_refusal(authorization, self._options.token):
                    raise refusal
                async with request.app[OPEN_CALLS].abort_on_shutdown():
                    return await self._generate(call) if generates else self._models(request)
        except RequestError as error:
            return await self._refuse(call, error)
        except Exception as error:  # aiohttp's own log is off. The message is left out, as it may quote the call
            log.error("Traceback of %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            return await self._refuse(call, RequestError("the server has failed; its log says where", "INTERNAL"))

    def _models(self, request: web.Request) -> web.Response:
        def entry(name: str) -> object:
            about = {"created": self._started, "max_model_len": self._front_end.validator.limits.max_seq_len}
            return {"id": name, "object": "model", "owned_by": "splitserve"} | about

        if name := request.path[len(_MODELS) + 1 :]:
            check_is_served(name, self._front_end)
            return web.json_response(entry(name))
        return web.json_response({"object": "list", "data": list(map(entry, served_names(self._front_end)))})

    async def _generate(self, call: _Call) -> web.StreamResponse:
        parameters = call.parameters = await self._parameters(call.request)
        self._set_headers(call)
        model = parameters.model or self._options.model
        reply = call.reply = Reply(call.request, call.response, parameters, model, self._options.write_timeout)
        # The loop gets a turn between two prompts, so that a long list does not hold up the streams.
        async with contextlib.AsyncExitStack() as held:
            generations, together = list[Generation](), Together()
            for index, request in enumerate(requests_of(parameters, self._front_end)):  # all are accepted, or none
                call.prompt_index = index if is_list(parameters) else None
                generations.append(await held.enter_async_context(accepted(request, self._receiver, together)))
                reply.note_prompt(generations[-1].order)
                await asyncio.sleep(0)
            call.prompt_index = None
            try:
                async with asyncio.TaskGroup() as running:
                    for index, generation in enumerate(generations):
                        choose = self._chooser(parameters, generation.order, index)
                        running.create_task(generation.run(functools.partial(reply.add, index, choose)))
                        await asyncio.sleep(0)
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            await reply.finish()
        return call.response

    def _chooser(self, parameters: Completion | Chat, order: Order, index: int) -> Choose:
        if isinstance(parameters, Chat):
            return ChatChoices(parameters, self._spelling).of
        return CompletionChoices(parameters, order, index * parameters.n, self._front_end.tokenizer, self._spelling).of

    async def _parameters(self, request: web.Request) -> Completion | Chat:
        if request.content_type != "application/json":  # a web page can send other types to any host, unasked
            raise RequestError("the header 'Content-Type: application/json' is missing")
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise RequestError("the header 'Content-Encoding' is set; the body must not be compressed")
        body, longest = await self._body(request), self._front_end.validator.limits.max_seq_len
        if request.path == _CHAT:
            return read_parameters(body, Chat, longest)
        return read_parameters(body, Completion, longest)

    async def _body(self, request: web.Request) -> bytes:
        limit, body = self._options.max_request_mib << 20, bytearray()
        allowance = self._front_end.admission.input_bytes
        try:
            async with asyncio.timeout(self._options.write_timeout):
                while max(len(body), request.content_length or 0) <= limit:
                    if not (more := await request.content.readany()):
                        return bytes(body)
                    allowance.take(len(more))
                    body += more
        except TimeoutError:
            raise RequestError("the body has not arrived within --write-timeout", "DEADLINE_EXCEEDED") from None
        except (ConnectionError, web.RequestPayloadError):
            raise RequestError("the body has broken off") from None
        finally:
            allowance.used -= len(body)
        raise RequestError(f"the body has more than {limit} bytes (--max-request-mib)", "RESOURCE_EXHAUSTED")

    def _set_headers(self, call: _Call) -> None:
        # The last two keep proxies from holding a stream back.
        call.response.headers.update({TRACE_KEY: trace_id(), "Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        now, most = time.monotonic(), self._options.max_connection_age
        if most and now - self._first_seen.setdefault(call.request.task, now) > most:
            call.response.force_close()

    async def _refuse(self, call: _Call, error: RequestError) -> web.StreamResponse:
        status = 429 if isinstance(error, Overloaded) else _HTTP_STATUSES.get(error.status, 503)
        message, parameter = in_own_terms(error, call.parameters)
        if parameter == "prompt" and call.prompt_index is not None:
            message = f"at index {call.prompt_index} of the list: {message}"
        body = error_body(status, message, parameter, error.status)
        if call.reply and call.response.prepared:
            with contextlib.suppress(RequestError):
                await call.reply.fail(body)
            return call.response
        retry = {"Retry-After": "1", "Retry-After-Ms": RETRY_AFTER_MS} if status == 429 else {}
        return web.json_response(body, status=status, headers={TRACE_KEY: trace_id()} | retry)
