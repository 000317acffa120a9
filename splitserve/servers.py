"""The servers that a client has: how to connect to them, and which to try after a failure."""

import functools
import itertools
import math
import os
import random
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from splitserve.v1 import ContextServiceStub, GenerationServiceStub, KvTransferServiceStub
from splitserve.wire import TOKEN_PATTERN, call_metadata, is_full

DEFAULT_TARGET = "127.0.0.1:50051"
_BROKEN = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED  # the latter from a server that is stopping
_LEAST_ROUNDS = 3  # so that a long call outlives more than one server
File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the public CAs are trusted."""

    ca: File | None = None
    cert: File | None = None  # for a server that asks for a client certificate
    key: File | None = None
    server_name: str | None = None  # in the server's certificate, if it is not the target's host

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate and its key must be given together")
        return grpc.ssl_channel_credentials(
            *(Path(file).read_bytes() if file else None for file in (self.ca, self.key, self.cert))
        )


class Server:
    """The stubs are those of grpc or of grpc.aio, as the channel is."""

    def __init__(self, target: str, channel: Any) -> None:
        self.target, self.channel = target, channel
        self.generation: Any = GenerationServiceStub(channel)
        self.context: Any = ContextServiceStub(channel)
        self.transfer: Any = KvTransferServiceStub(channel)


class Servers:
    def __init__(
        self,
        library: Any,
        targets: str | Sequence[str],
        token: str | None,
        tls: Tls | None,
        retry_seconds: float,
        silence_seconds: float,
    ) -> None:
        """`library` is grpc or grpc.aio."""
        names = [name.strip() for name in (targets.split(",") if isinstance(targets, str) else targets)]
        if not names or not all(names):
            raise ValueError(f"targets is {targets!r}; it must be one or more HOST:PORT")
        if token is not None and not re.fullmatch(TOKEN_PATTERN, token):
            raise ValueError("the token must be printable ASCII, without spaces, commas or a line end")
        if not (retry_seconds >= 0 and 0 < silence_seconds <= 86400):
            raise ValueError("retry_seconds must be at least 0, and silence_seconds above 0 and at most a day")
        half = math.ceil(silence_seconds * 500)
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", -1),
            # A server that is frozen or cut off closes no connection. Pings find it, however long a request waits.
            ("grpc.keepalive_time_ms", half),
            ("grpc.keepalive_timeout_ms", half),
            ("grpc.http2.ping_timeout_ms", half),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.min_reconnect_backoff_ms", half),  # despite its name, the time allowed for connecting
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if tls and tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        self._dial = functools.partial(library.insecure_channel, options=options)
        if tls:
            self._dial = functools.partial(library.secure_channel, credentials=tls.credentials(), options=options)
        self._lasting = [Server(name, self._dial(name)) for name in dict.fromkeys(names)]
        self.all = list(self._lasting)  # with the connections of single attempts
        self._lock = threading.Lock()
        self.metadata, self._token, self._retry_seconds = call_metadata(token), token, retry_seconds
        self._turns = itertools.count(random.randrange(len(self._lasting)))
        self._cancelled: weakref.WeakValueDictionary[str, threading.Event] = weakref.WeakValueDictionary()
        self.is_closed = False

    def attempts(self, timeout: float | None, request_key: str = "", waits: bool = True) -> "Attempts":
        with self._lock:
            cancelled = self._cancelled.setdefault(request_key, threading.Event())
        first = next(self._turns) % len(self._lasting)
        return Attempts(
            self._lasting[first:] + self._lasting[:first],
            self._connect_anew,
            call_metadata(self._token, trace_id=secrets.token_hex(8)),
            timeout,
            self._retry_seconds if waits else 0,
            lambda: self.is_closed or cancelled.is_set(),
        )

    def _connect_anew(self, server: Server) -> Server:
        self.all.append(new := Server(server.target, self._dial(server.target)))
        return new

    def give_back(self, server: Server) -> bool:
        """After an attempt. True if the channel was for that alone, and is to be closed."""
        if is_passing := server not in self._lasting:
            self.all.remove(server)
        return is_passing

    def note_cancel(self, request_key: str) -> None:
        """A Cancel may miss a call whose server has just died, which must not then start again elsewhere."""
        if request_key and (cancelled := self._cancelled.pop(request_key, None)):
            cancelled.set()


class Attempts:
    """Of one call. A round tries each server once. One that is known to be down fails at once, in its channel.

    Later rounds connect anew, since a target may be a balancer with better servers than the one connected to.
    """

    def __init__(
        self,
        servers: list[Server],
        connect_anew: Callable[[Server], Server],
        metadata: tuple[tuple[str, str], ...],
        timeout: float | None,
        retry_seconds: float,
        is_called_off: Callable[[], bool],
    ) -> None:
        self._servers, self._metadata, self._is_called_off = servers, metadata, is_called_off
        self._connect_anew = connect_anew
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._retry_seconds, self._give_up_at = retry_seconds, math.inf
        self._turn = self._failures = 0  # the latter since the last progress
        self._is_owed = False  # a server may have admitted it, so it waits for one that is full
        self._has_results = False
        self._error: grpc.RpcError | None = None

    def begin(self) -> tuple[Server, dict[str, Any]]:
        """The server to call, and the call's keyword arguments."""
        if self._error and self._is_called_off():
            raise self._error
        timeout = None if self._deadline == math.inf else max(0, self._deadline - time.monotonic())
        server = self._servers[self._turn % len(self._servers)]
        if self._failures >= len(self._servers):
            server = self._connect_anew(server)
        return server, {"timeout": timeout, "metadata": self._metadata}

    def note_progress(self) -> None:
        self._failures, self._is_owed, self._has_results = 0, True, True

    def pause_after(self, error: grpc.RpcError) -> float:
        """Seconds until the next attempt. Raises the error if there is to be none."""
        is_other_model = self._has_results and error.code() is grpc.StatusCode.FAILED_PRECONDITION  # as in a rollout
        if not (error.code() in _BROKEN or is_full(error) or is_other_model):
            raise error
        now = time.monotonic()
        if not self._failures:
            self._give_up_at = now + self._retry_seconds
        self._error, self._is_owed = error, self._is_owed or not is_full(error)
        self._turn, self._failures = self._turn + 1, self._failures + 1
        rounds, tried = divmod(self._failures, len(self._servers))
        if tried:
            return 0
        pause = min(1, 0.025 * 2.0 ** min(rounds, 6)) * random.uniform(0.5, 1)
        has_waited = rounds >= _LEAST_ROUNDS and now >= self._give_up_at
        if has_waited or not (self._is_owed and self._retry_seconds) or now + pause >= self._deadline:
            raise error
        return pause
