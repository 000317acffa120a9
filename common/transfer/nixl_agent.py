"""A front end's NIXL agent. Only the ring is registered, so no other machine ever touches a page of the pool."""

import importlib.util
import ipaddress
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.errors import StartupError

Piece = tuple[int, int]  # an address and a size
_IDLE_WAKE_MICROSECONDS = 200_000  # the progress thread sleeps until something arrives; by default it would spin
_POLL_SECONDS = 0.002


class NixlError(Exception):
    """NIXL's own errors have no common base."""


def check_installed() -> None:
    if importlib.util.find_spec("nixl") is None:
        raise StartupError('--kv-transport nixl needs the extra: pip install ".[nixl]"')


class Agent:
    """One thread at a time may use it."""

    def __init__(self, ring: memoryview, host: str, is_read_from: bool) -> None:
        """A reader makes its own progress. Over TCP, the other side has to take part."""
        if _is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")  # it would greet on standard output
        self.address = int(np.frombuffer(ring, np.uint8).ctypes.data)
        try:
            nixl = importlib.import_module("nixl")
            config = nixl.nixl_agent_config(
                enable_prog_thread=is_read_from,
                prog_thread_delay_us=_IDLE_WAKE_MICROSECONDS,
                sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT,
            )
            self._agent = nixl.nixl_agent(secrets.token_hex(16), config)
            self._agent.register_memory([(self.address, len(ring), 0, "")], "DRAM")
            self.metadata: bytes = self._agent.get_agent_metadata()
        except Exception as error:
            raise StartupError(f"cannot start NIXL: {error}") from error

    def meet(self, metadata: bytes) -> bytes:
        """Returns the other agent's name."""
        return bytes(self._call("add_remote_agent", metadata))

    def forget(self, name: bytes) -> None:
        self._call("remove_remote_agent", name)

    def prepare_read(self, name: bytes, into: Sequence[Piece], source: Sequence[Piece]) -> Any:
        ours, theirs = (self._agent.get_xfer_descs([(*one, 0) for one in own], "DRAM") for own in (into, source))
        return self._call("initialize_xfer", "READ", ours, theirs, name)

    def advance(self, read: Any, is_new: bool) -> bool:
        """Works on it for a moment. Until it is done or has failed, its memory may be written at any time."""
        deadline, state = time.monotonic() + _POLL_SECONDS, self._call("transfer", read) if is_new else "PROC"
        while state == "PROC" and time.monotonic() < deadline:
            state = self._call("check_xfer_state", read)
        if state == "ERR":
            raise NixlError("the read has failed")
        return bool(state == "DONE")

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:
            raise NixlError(str(error)) from error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
