"""The channel to one context server."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import grpc

from common.serving.calls import trace_id
from common.serving.front_end import FrontEnd
from common.serving.tls import Certificates
from common.transfer.layout import frame_layouts
from splitserve.v1 import (
    ConfirmReadRequest,
    ConfirmReadResponse,
    ContextStatus,
    GetStatusRequest,
    KvTransferServiceStub,
    TransferRequest,
    TransferResponse,
)
from splitserve.wire import call_metadata

Stream = grpc.aio.UnaryStreamCall[TransferRequest, TransferResponse]
Confirm = Callable[[list[int]], Awaitable[bool]]
_HEADER_BYTES = 128 << 10  # room for a frame's header, a hand-off or a status


class Dialler:
    """What all links have in common."""

    def __init__(self, front_end: FrontEnd) -> None:
        options, frame_bytes = front_end.options, max(one.frame_bytes for one in frame_layouts(front_end.card))
        self.token, self.patience = next(iter(options.token), None), options.transfer_timeout
        self._tls = Certificates(options.tls_cert, options.tls_key, options.context_ca) if options.context_ca else None
        self._tls_name = options.context_tls_name
        self._settings: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", frame_bytes + _HEADER_BYTES),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # or a new channel would share the old one's connection
        ]
        self._chores: set[asyncio.Task[None]] = set()

    def channel(self, address: str, host: str) -> grpc.aio.Channel:
        """`host` is the name that has resolved to the address."""
        if self._tls is None:
            return grpc.aio.insecure_channel(address, self._settings)
        name = ("grpc.ssl_target_name_override", self._tls_name or host)
        return grpc.aio.secure_channel(address, self._tls.for_channel(), [*self._settings, name])

    def in_background(self, chore: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    async def stop_chores(self) -> None:
        while self._chores:  # one that ends may leave a channel to close
            for chore in self._chores:
                chore.cancel()
            await asyncio.wait(self._chores)


class Link:
    """Once it is retired, it closes with its last call. So a server that drains can finish its transfers."""

    def __init__(self, dialler: Dialler, address: str, host: str) -> None:
        self._dialler, self._channel = dialler, dialler.channel(address, host)
        self._stub = KvTransferServiceStub(self._channel)
        self._users = 1  # the transfers, and its owner

    async def status(self, request: GetStatusRequest) -> ContextStatus:
        metadata = call_metadata(self._dialler.token)
        return await self._stub.GetStatus(request, timeout=self._dialler.patience, metadata=metadata)

    @contextlib.contextmanager
    def confirming(self) -> Iterator[Confirm]:
        """Within `transferring`. The function says whether the frames of these tickets were still exposed."""
        call = self._stub.ConfirmRead(metadata=call_metadata(self._dialler.token))

        async def confirm(tickets: list[int]) -> bool:
            async with asyncio.timeout(self._dialler.patience):
                with contextlib.suppress(asyncio.InvalidStateError):  # it has ended, and reading says how
                    await call.write(ConfirmReadRequest(tickets=tickets))
                response = await call.read()
            return isinstance(response, ConfirmReadResponse) and response.is_intact

        try:
            yield confirm
        finally:
            call.cancel()

    @contextlib.contextmanager
    def transferring(self, request: TransferRequest) -> Iterator[Stream]:
        call = self._stub.Transfer(request, metadata=call_metadata(self._dialler.token, trace_id()))
        self._users += 1
        try:
            yield call
        except BaseException:
            call.cancel()
            raise
        finally:
            self._dialler.in_background(self._finish(call))

    async def _finish(self, call: Stream) -> None:
        """The first token need not wait for the call's status, and the sender should see no cancellation."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(call.code(), self._dialler.patience)
        finally:
            call.cancel()
            self.retire()

    def retire(self) -> None:
        self._users -= 1
        if not self._users:
            self._dialler.in_background(self._channel.close())
