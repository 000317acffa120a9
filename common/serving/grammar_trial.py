"""Test-compiles each new grammar in a subprocess (`common.grammars.compile_server`) before the engine receives it.

The cost of a grammar is unknown until it has compiled, so grammars pass through a multilevel feedback queue. Each level
has one worker and a CPU time limit, and a grammar that exceeds the limit restarts at the next level.
"""

import asyncio
import contextlib
import heapq
import itertools
import os
import signal
import socket
import sys
import time
from collections import OrderedDict
from pathlib import Path

import msgspec

from common.errors import RequestError
from common.grammars.compile_protocol import (
    MAX_MEMORY_BYTES,
    STACK_BYTES,
    CompileRequest,
    CompileResult,
    GuideSpec,
    encode_line,
)
from common.models.card import ModelCard
from common.processes import start_child
from common.resources import memory_file
from common.serving.checks import check_count, check_known_fields
from common.serving.tenants import current_tenant
from splitserve.v1 import GuidedDecodingParams

MAX_GUIDE_CHARACTERS = 256 << 10
MAX_COMPILE_SECONDS = 2  # of CPU time, so that a busy machine refuses no more than an idle one
_CPU_SECONDS_BY_LEVEL = 0.03, 0.25, MAX_COMPILE_SECONDS
# Within a level, a grammar ranks as if it had arrived this much later. Short ones go first; none starves.
_DELAY_SECONDS_PER_CHARACTER = 0.001
_MAX_CACHED_RESULTS = 64
_FIELD = "guided_decoding_params"
_TOO_COMPLEX = CompileResult(
    error=f"it is too complex or too deeply nested; it must compile within {MAX_COMPILE_SECONDS} s, "
    f"{MAX_MEMORY_BYTES >> 30} GiB and a stack of {STACK_BYTES >> 20} MiB"
)


class _PriorityLock:
    """A lock that is granted to the waiter with the lowest rank."""

    def __init__(self) -> None:
        self._is_locked = False
        self._waiters: list[tuple[float, int, asyncio.Future[None]]] = []
        self._sequence_numbers = itertools.count()

    async def acquire(self, rank: float) -> None:
        if not self._is_locked:
            self._is_locked = True
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, (rank, next(self._sequence_numbers), granted))
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiters:
            *_, granted = heapq.heappop(self._waiters)
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._is_locked = False


class _CompileServer:
    """A handle to the subprocess, with one connection for each level."""

    def __init__(self, tokenizer_descriptor: int, end_ids: list[int]) -> None:
        pairs = [socket.socketpair() for _ in _CPU_SECONDS_BY_LEVEL]
        self._sockets = [parent_socket for parent_socket, _ in pairs]
        self._streams: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}
        descriptors = [child_socket.fileno() for _, child_socket in pairs]
        arguments = str(tokenizer_descriptor), str(list(end_ids)), *map(str, descriptors)
        self._process = start_child(
            "common.grammars.compile_server", *arguments, inherits=[tokenizer_descriptor, *descriptors]
        )
        for _, child_socket in pairs:
            child_socket.close()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    async def run_worker(self, level: int, guide: GuideSpec) -> CompileResult | None:
        """Returns None if the worker exceeds the level's CPU time limit."""
        exit_code = None
        with contextlib.suppress(msgspec.DecodeError, OSError):
            if level not in self._streams:
                self._streams[level] = await asyncio.open_unix_connection(sock=self._sockets[level], limit=sys.maxsize)
            reader, writer = self._streams[level]
            writer.write(encode_line(CompileRequest(guide, _CPU_SECONDS_BY_LEVEL[level])))
            line = await reader.readline()
            if line.startswith(b"{"):
                await reader.readline()  # the exit code
                return msgspec.json.decode(line, type=CompileResult)
            exit_code = msgspec.json.decode(line, type=int)
        if exit_code == -signal.SIGPROF:
            return None
        if exit_code in (-signal.SIGSEGV, -signal.SIGABRT):
            return _TOO_COMPLEX
        self.stop()
        raise RequestError(f"the grammar compiler exited with code {exit_code or self._process.poll()}", "UNAVAILABLE")

    def stop(self) -> None:
        if self.is_running:
            os.killpg(self._process.pid, signal.SIGKILL)  # its process group includes the workers
            self._process.wait()
        for level, connection in enumerate(self._sockets):
            (self._streams[level][1] if level in self._streams else connection).close()


class GrammarTrials:
    """The subprocess starts with the first grammar, and restarts if it has exited."""

    def __init__(self, card: ModelCard) -> None:
        # A copy in memory, because the model cache may be deleted while the server runs.
        self._tokenizer_descriptor = memory_file("tokenizer")
        if card.tokenizer_file:
            with open(self._tokenizer_descriptor, "wb", closefd=False) as tokenizer_copy:
                tokenizer_copy.write(Path(card.tokenizer_file).read_bytes())
        self._end_ids = card.defaults.end_ids
        self._server: _CompileServer | None = None
        self._locks = [_PriorityLock() for _ in _CPU_SECONDS_BY_LEVEL]
        self._results: OrderedDict[tuple[bytes, GuideSpec], CompileResult] = OrderedDict()  # by tenant and guide

    async def compile_grammar(self, params: GuidedDecodingParams) -> tuple[str, list[str]]:
        """Returns the grammar for the engine, and the warnings for the client."""
        check_known_fields(_FIELD, params)
        if (kind := params.WhichOneof("guide")) is None:
            raise RequestError(
                f"{_FIELD} is empty; set one of json, json_schema, regex, ebnf_grammar and structural_tag"
            )
        if kind == "json" and not params.json:
            raise RequestError(f"{_FIELD}.json is false; it must be true, or {_FIELD} unset")
        guide = GuideSpec(kind, "" if kind == "json" else getattr(params, kind), params.best_effort)
        check_count(f"{_FIELD}.{kind}", len(guide.text), "characters", MAX_GUIDE_CHARACTERS)
        result = self._get_cached_result(guide) or await self._schedule_compilation(guide)
        if result.error:
            raise RequestError(f"{_FIELD}.{kind}: {result.error}")
        return result.grammar, result.warnings

    def stop(self) -> None:
        if self._server:
            self._server.stop()

    def _get_cached_result(self, guide: GuideSpec) -> CompileResult | None:
        if (key := (current_tenant.get(), guide)) in self._results:
            self._results.move_to_end(key)
        return self._results.get(key)

    async def _schedule_compilation(self, guide: GuideSpec) -> CompileResult:
        rank = time.monotonic() + len(guide.text) * _DELAY_SECONDS_PER_CHARACTER
        for level, lock in enumerate(self._locks):
            await lock.acquire(rank)
            # Shielded, because the worker's reply must be read even if the call is cancelled.
            if result := await asyncio.shield(self._compile_and_release(level, guide)):
                return result
        raise AssertionError("the last level always has a result")

    async def _compile_and_release(self, level: int, guide: GuideSpec) -> CompileResult | None:
        try:
            if result := self._get_cached_result(guide):
                return result
            if self._server is None or not self._server.is_running:
                self.stop()
                self._server = _CompileServer(self._tokenizer_descriptor, self._end_ids)
            result = await self._server.run_worker(level, guide)
            if result is None and level < len(self._locks) - 1:
                return None
            result = self._results[current_tenant.get(), guide] = result or _TOO_COMPLEX
            if len(self._results) > _MAX_CACHED_RESULTS:
                self._results.popitem(last=False)
            return result
        finally:
            self._locks[level].release()
