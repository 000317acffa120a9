"""How ranks find each other, get the leader's messages, and notice that one has died. All of it is Gloo on the host."""

import contextlib
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
import torch
import torch.distributed as dist

from common.parallel.launcher import is_launched
from common.processes import start_child
from common.resources import memory_file

log = logging.getLogger(__name__)
FOR_EVER = timedelta(days=20000)  # an idle server's followers just wait; the front end's watchdog finds a hang
_FIRST_BYTES, _LENGTH_BYTES = 8192, 8  # most messages fit into one broadcast
_LIFELINE_SECONDS = 0.5
_ending = threading.Lock()


def path_of(descriptor: int) -> str:
    """For the other ranks, which run on this machine as this user."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class Control:
    def __init__(self, rank: int, size: int, meeting_place: str | None) -> None:
        """Returns once all have come. Without a meeting place, torchrun's is used."""
        self.rank, self.size = rank, size
        for library in "GLOO", "NCCL":  # or they would listen on the network
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        method = meeting_place and f"file://{meeting_place}"
        dist.init_process_group("gloo", method, FOR_EVER, size, rank)
        lifeline = dist.new_group(timeout=FOR_EVER)
        for other in [0] if rank else range(1, size):
            _in_thread(self._watch, other, lifeline)

    @staticmethod
    def lead(size: int, follower_module: str) -> "Control":
        if is_launched():
            return Control(0, size, None)
        meeting_place = path_of(memory_file("ranks"))
        for rank in range(1, size):
            _in_thread(_wait_for, start_child(follower_module, str(rank), str(size), meeting_place), rank)
        return Control(0, size, meeting_place)

    def _watch(self, other: int, lifeline: Any) -> None:
        """Nothing is ever sent, so this ends when the connection does."""
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.zeros(1), other, lifeline)
        if self.rank:
            os._exit(0)
        _end(f"rank {other} has ended")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """No rank can go on without the others."""
        try:
            yield
        except RuntimeError as error:
            time.sleep(_LIFELINE_SECONDS)  # if another rank has ended, that is the cause to report
            _end(f"rank {self.rank} cannot go on: {error}")

    def send(self, messages: Sequence[msgspec.Struct]) -> None:
        msgspec.msgpack.Encoder().encode_into(messages, data := bytearray(), _LENGTH_BYTES)
        data[:_LENGTH_BYTES] = len(data).to_bytes(_LENGTH_BYTES)
        data += bytes(max(0, _FIRST_BYTES - len(data)))
        self._broadcast(memoryview(data)[:_FIRST_BYTES])
        self._broadcast(memoryview(data)[_FIRST_BYTES:])

    def receive(self) -> memoryview:
        """A list of messages, as msgpack."""
        self._broadcast(data := bytearray(_FIRST_BYTES))
        length = int.from_bytes(data[:_LENGTH_BYTES])
        data = data + bytes(max(0, length - _FIRST_BYTES))
        self._broadcast(memoryview(data)[_FIRST_BYTES:])
        return memoryview(data)[_LENGTH_BYTES:length]

    def _broadcast(self, data: bytearray | memoryview) -> None:
        if data:
            with self.guarded():
                dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0)

    def check_in(self) -> "CheckIn":
        return CheckIn(self, dist.barrier(async_op=True))


class CheckIn:
    """A marker that is reached once every rank has made its own."""

    def __init__(self, control: Control, work: Any) -> None:
        self._control, self._work = control, work

    def query(self) -> bool:
        if is_over := bool(self._work.is_completed()):
            self.synchronize()  # it may have failed
        else:
            os.sched_yield()  # to Gloo's threads, where cores are short
        return is_over

    def synchronize(self) -> None:
        with self._control.guarded():
            self._work.wait()


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="ranks", daemon=True).start()


def _wait_for(child: "subprocess.Popen[bytes]", rank: int) -> None:
    """It may never get as far as the meeting place."""
    _end(f"rank {rank} has ended with status {child.wait()}")


def _end(cause: str) -> NoReturn:
    with _ending:
        log.error("%s", cause)
        os._exit(1)
