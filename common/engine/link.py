"""Batches of messages over a socket, each as a length and msgpack."""

import contextlib
import queue
import select
import socket
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from common.devices.sharing import BusySignal
from common.engine.messages import Command, Event

_LENGTH_BYTES = 4
_READS_AT_ONCE, _SECONDS_FOR_MORE = 32, 0.002
_encoder = msgspec.msgpack.Encoder()


def encode(messages: Sequence[msgspec.Struct]) -> bytearray:
    _encoder.encode_into(messages, data := bytearray(), _LENGTH_BYTES)
    data[:_LENGTH_BYTES] = (len(data) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES)
    return data


class Decoder[Received]:
    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[kinds])
        self._pending = bytearray()

    @property
    def is_midway(self) -> bool:
        return bool(self._pending)

    def feed(self, data: bytes) -> list[Received]:
        self._pending += data
        messages: list[Received] = []
        while len(self._pending) >= (end := _LENGTH_BYTES + int.from_bytes(self._pending[:_LENGTH_BYTES])):
            messages += self._decoder.decode(memoryview(self._pending)[_LENGTH_BYTES:end])
            del self._pending[:end]
        return messages


class EngineLink:
    """The engine's end. Sending never blocks: what the socket does not take at once is left to a thread.

    A step's logits can be many times a socket's buffer, and other streams' tokens are in line behind them.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._decoder: Decoder[Command] = Decoder(Command)
        self._unsent: queue.Queue[memoryview] = queue.Queue()
        self._buffer = bytearray(1 << 18)
        threading.Thread(target=self._send_backlog, name="backlog", daemon=True).start()

    def send(self, events: Sequence[Event]) -> None:
        if events:
            data = memoryview(encode(events))
            if rest := data if self._unsent.unfinished_tasks else self._send_some(data):
                self._unsent.put(rest)

    def _send_some(self, data: memoryview) -> memoryview:
        with contextlib.suppress(BlockingIOError):
            return data[self._connection.send(data) :]
        return data

    def _send_backlog(self) -> None:
        with contextlib.suppress(ConnectionError):  # the main thread finds that out too
            while data := self._unsent.get():
                while data := self._send_some(data):
                    select.select([], [self._connection], [])
                self._unsent.task_done()

    def wait(self, seconds: float | None = None, or_for: Sequence[BusySignal] = ()) -> None:
        """It may end without a command."""
        readable: list[socket.socket | BusySignal] = [self._connection, *or_for]
        select.select(readable, [], [], seconds)

    def receive(self) -> list[Command]:
        """Raises ConnectionError once the front end is gone.

        It follows a long message for a while. With one socket's worth in each step, all behind it would wait long.
        """
        commands = self._read()
        for _ in range(_READS_AT_ONCE):
            if not self._decoder.is_midway or not select.select([self._connection], [], [], _SECONDS_FOR_MORE)[0]:
                break
            commands += self._read()
        return commands

    def _read(self) -> list[Command]:
        try:
            size = self._connection.recv_into(self._buffer)
        except BlockingIOError:
            return []
        if size == 0:
            raise ConnectionError("the front end has ended")
        return self._decoder.feed(bytes(self._buffer[:size]))
