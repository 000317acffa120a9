"""Typed clients, blocking and asyncio. A call that is refused, or that no server can finish, raises grpc.RpcError."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, Self, cast

import grpc

from splitserve.resuming import Continuation, sequences_of
from splitserve.servers import DEFAULT_TARGET, Attempts, Server, Servers, Tls
from splitserve.v1 import (
    CancelRequest,
    ContextPhaseParams,
    DataTransceiverState,
    GetModelInfoRequest,
    ModelInfo,
    ReleaseLeaseRequest,
    Request,
    Result,
)

_Method = Callable[[Server], Any]


def _for_generate(request: Request, streaming: bool, hand_off: ContextPhaseParams | None) -> Request:
    call = Request()
    call.CopyFrom(request)
    call.streaming = streaming
    if hand_off is not None:
        call.context_phase_params.CopyFrom(hand_off)
    return call


def _check_one_result(request: Request) -> None:
    if (count := sequences_of(request)) > 1:
        raise ValueError(f"the request has {count} sequences, each with a result; use generate_all")


def _in_order(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.sequence_index)


def _release_of(hand_off: ContextPhaseParams) -> ReleaseLeaseRequest:
    return ReleaseLeaseRequest(lease_id=DataTransceiverState.FromString(hand_off.state).lease_id)


def _answers(outcomes: Sequence[Any]) -> list[Any]:
    """Of a call to all servers, which fails only if it fails on each."""
    if not (answers := [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]):
        raise outcomes[0]
    return answers


class _Base:
    _library: Any

    def __init__(
        self,
        targets: str | Sequence[str] = DEFAULT_TARGET,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        retry_seconds: float = 10,
        silence_seconds: float = 10,
    ) -> None:
        """`targets` are servers of one role and one model. They take turns, and continue each other's broken calls.

        If none can, a call keeps trying for `retry_seconds`; 0 tries each once. A server that answers no ping for
        `silence_seconds` counts as gone. A method's `timeout` covers all attempts.
        """
        self._servers = Servers(self._library, targets, token, tls, retry_seconds, silence_seconds)


class Client(_Base):
    """`prefill`, `cancel_prefill` and `release` are for context servers; the others for generation servers."""

    _library = grpc

    def generate(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> Result:
        _check_one_result(request)
        return self.generate_all(request, hand_off=hand_off, timeout=timeout)[0]

    def generate_all(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> list[Result]:
        """A result for each of num_return_sequences, in order."""
        return _in_order(self._results(_for_generate(request, False, hand_off), timeout))

    def stream(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> Generator[Result, None, None]:
        """Closing the iterator cancels the request."""
        return self._results(_for_generate(request, True, hand_off), timeout)

    def cancel(self, request_key: str, *, timeout: float | None = None) -> int:
        """Ends the calls with this key, which return what they have made. Returns how many there were."""
        return self._cancel(lambda server: server.generation.Cancel, request_key, timeout)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        attempts = self._servers.attempts(timeout, waits=False)
        return cast(ModelInfo, self._on_any(lambda one: one.generation.GetModelInfo, GetModelInfoRequest(), attempts))

    def prefill(self, request: Request, *, timeout: float | None = None) -> Result:
        """Pass the result's context_phase_params on as `hand_off`, with the same request."""
        attempts = self._servers.attempts(timeout, request.request_key)
        return cast(Result, self._on_any(lambda server: server.context.Prefill, request, attempts))

    def cancel_prefill(self, request_key: str, *, timeout: float | None = None) -> int:
        return self._cancel(lambda server: server.context.Cancel, request_key, timeout)

    def release(self, hand_off: ContextPhaseParams, *, timeout: float | None = None) -> None:
        """Ends the lease of a hand-off that will not be used."""
        self._on_all(lambda server: server.transfer.ReleaseLease, _release_of(hand_off), timeout)

    def close(self) -> None:
        self._servers.is_closed = True
        for server in list(self._servers.all):
            server.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(self, request: Request, timeout: float | None) -> Generator[Result, None, None]:
        attempts, continuation = self._servers.attempts(timeout, request.request_key), Continuation(request)
        while not continuation.is_done:
            server, settings = attempts.begin()
            call = server.generation.Generate(continuation.next_request(), **settings)
            try:
                for result in filter(continuation.take, call):
                    attempts.note_progress()
                    yield result
                continuation.note_call_ended()
            except grpc.RpcError as error:
                if not continuation.is_done:
                    time.sleep(attempts.pause_after(error))
            finally:
                call.cancel()
                self._end_attempt(server)

    def _on_any(self, method: _Method, message: object, attempts: Attempts) -> Any:
        while True:
            server, settings = attempts.begin()
            try:
                return method(server)(message, **settings)
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))
            finally:
                self._end_attempt(server)

    def _end_attempt(self, server: Server) -> None:
        if self._servers.give_back(server):
            server.channel.close()

    def _on_all(self, method: _Method, message: object, timeout: float | None) -> list[Any]:
        servers = self._servers
        calls = [
            method(server).future(message, timeout=timeout, metadata=servers.metadata) for server in [*servers.all]
        ]
        return _answers([call.exception() or call.result() for call in calls])

    def _cancel(self, method: _Method, key: str, timeout: float | None) -> int:
        self._servers.note_cancel(key)
        return sum(answer.cancelled for answer in self._on_all(method, CancelRequest(request_key=key), timeout))


class AsyncClient(_Base):
    """The same as Client, for asyncio. Create it inside the running event loop."""

    _library = grpc.aio

    async def generate(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> Result:
        _check_one_result(request)
        return (await self.generate_all(request, hand_off=hand_off, timeout=timeout))[0]

    async def generate_all(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> list[Result]:
        return _in_order([one async for one in self._results(_for_generate(request, False, hand_off), timeout)])

    def stream(
        self, request: Request, *, hand_off: ContextPhaseParams | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Result, None]:
        return self._results(_for_generate(request, True, hand_off), timeout)

    async def cancel(self, request_key: str, *, timeout: float | None = None) -> int:
        return await self._cancel(lambda server: server.generation.Cancel, request_key, timeout)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        attempts = self._servers.attempts(timeout, waits=False)
        answer = await self._on_any(lambda server: server.generation.GetModelInfo, GetModelInfoRequest(), attempts)
        return cast(ModelInfo, answer)

    async def prefill(self, request: Request, *, timeout: float | None = None) -> Result:
        attempts = self._servers.attempts(timeout, request.request_key)
        return cast(Result, await self._on_any(lambda server: server.context.Prefill, request, attempts))

    async def cancel_prefill(self, request_key: str, *, timeout: float | None = None) -> int:
        return await self._cancel(lambda server: server.context.Cancel, request_key, timeout)

    async def release(self, hand_off: ContextPhaseParams, *, timeout: float | None = None) -> None:
        await self._on_all(lambda server: server.transfer.ReleaseLease, _release_of(hand_off), timeout)

    async def close(self) -> None:
        self._servers.is_closed = True
        for server in list(self._servers.all):
            await server.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _results(self, request: Request, timeout: float | None) -> AsyncGenerator[Result, None]:
        attempts, continuation = self._servers.attempts(timeout, request.request_key), Continuation(request)
        while not continuation.is_done:
            server, settings = attempts.begin()
            call = server.generation.Generate(continuation.next_request(), **settings)
            try:
                async for result in call:
                    if continuation.take(result):
                        attempts.note_progress()
                        yield result
                continuation.note_call_ended()
            except grpc.RpcError as error:
                if not continuation.is_done:
                    await asyncio.sleep(attempts.pause_after(error))
            finally:
                call.cancel()
                await self._end_attempt(server)

    async def _on_any(self, method: _Method, message: object, attempts: Attempts) -> Any:
        while True:
            server, settings = attempts.begin()
            try:
                return await method(server)(message, **settings)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))
            finally:
                await self._end_attempt(server)

    async def _end_attempt(self, server: Server) -> None:
        if self._servers.give_back(server):
            await server.channel.close()

    async def _on_all(self, method: _Method, message: object, timeout: float | None) -> list[Any]:
        servers = self._servers
        calls = [method(server)(message, timeout=timeout, metadata=servers.metadata) for server in [*servers.all]]
        return _answers(await asyncio.gather(*calls, return_exceptions=True))

    async def _cancel(self, method: _Method, key: str, timeout: float | None) -> int:
        self._servers.note_cancel(key)
        return sum(answer.cancelled for answer in await self._on_all(method, CancelRequest(request_key=key), timeout))
