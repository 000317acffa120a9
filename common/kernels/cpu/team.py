"""Runs programs on several threads.

The calling thread leads. For each call it deals every thread a contiguous run of tasks, so that a thread streams
through neighbouring weights; a thread that runs out takes from the others. The leader waits for tasks, never for
threads, so a helper may fall asleep, wake late or step aside at any time.
"""

import functools
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from common.devices.sharing import BusySignal
from common.kernels.cpu import ir as code
from common.kernels.cpu.ir import I32, I64, Address, Builder, Code, PointerType, primitive
from common.kernels.cpu.program import ARGUMENTS, BLOCK_ROWS, ENTRY, LIVE_ROWS, PARTS, ROW_WORDS, Program
from common.kernels.cpu.target import IS_X86
from common.kernels.cpu.vectors import Pointer, as_integers, compiled, inlined

# The words that threads share. Those written by different threads lie in different cache lines.
_CALL, _THREADS, _RUNNING = 0, 1, 2
_DONE = 16
_MEMBERS, _MEMBER_WORDS = 32, 16
_TICKET, _SCRATCH = 0, 8  # of a member. A ticket is (end of the run << 32) + next task

_SPINS_BEFORE_YIELD = 64
_YIELDS_BEFORE_SLEEP = 400  # a little longer than the host needs between two steps

_INT = types.Integer


@primitive(PointerType("int64"), _INT)
def _words_at(b: Builder, address: Code) -> Code:
    return b.inttoptr(address, I64.as_pointer())


@primitive(types.int64, PointerType)
def _acquire(b: Builder, word: Address) -> Code:
    return b.load_atomic(word.code, "acquire", 8)


@primitive(types.none, PointerType, _INT)
def _publish(b: Builder, word: Address, value: Code) -> None:
    b.store_atomic(value, word.code, "release", 8)


@primitive(types.int64, PointerType, _INT)
def _fetch_add(b: Builder, word: Address, amount: Code) -> Code:
    return b.atomic_rmw("add", word.code, amount, "acq_rel")


@primitive(types.none)
def _spin(b: Builder) -> None:
    if IS_X86:
        code.call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.none)
def _yield_core(b: Builder) -> None:
    code.call(b, "sched_yield", I32)


@primitive(types.none, PointerType, _INT, _INT, _INT, _INT)
def _enter(b: Builder, call: Address, *arguments: Code) -> None:
    entry = ir.FunctionType(ir.VoidType(), [call.code.type, I64, I64, I64, I64])
    b.call(b.inttoptr(b.load(call.plus(b, ENTRY).code), entry.as_pointer()), [call.plus(b, ARGUMENTS).code, *arguments])


@inlined
def _rows_and_blocks(call: Pointer) -> tuple[int, int]:
    rows = as_integers(_words_at(call[LIVE_ROWS]))[0]
    return rows, (rows + call[BLOCK_ROWS] - 1) // call[BLOCK_ROWS]


@inlined
def _run_task(call: Pointer, task: int, scratch: int) -> None:
    rows, blocks = _rows_and_blocks(call)
    if call[BLOCK_ROWS] == 1:  # neighbouring rows read the same memory (attention): part by part
        part, block = divmod(task, blocks)
    else:  # all parts read the same rows (linear layers): block by block
        block, part = divmod(task, call[PARTS])
    _enter(call, rows * block // blocks, rows * (block + 1) // blocks, part, scratch)


@compiled
def _work(shared: Pointer, member: int, stand_down: Pointer) -> int:
    """Runs tasks until none is left to take, or `stand_down` is set. Returns how many it ran."""
    threads, done = _acquire(shared + _THREADS), 0
    for turn in range(threads):
        ticket = shared + _MEMBERS + (member + turn) % threads * _MEMBER_WORDS + _TICKET
        while not _acquire(stand_down):
            taken = _acquire(ticket)
            if taken & 0xFFFFFFFF < taken >> 32:
                taken = _fetch_add(ticket, 1)
            if taken & 0xFFFFFFFF >= taken >> 32:
                break
            # The leader cannot move on before this task is counted, so the call read here is the ticket's.
            scratch = shared[_MEMBERS + member * _MEMBER_WORDS + _SCRATCH]
            _run_task(_words_at(_acquire(shared + _CALL)), taken & 0xFFFFFFFF, scratch)
            done += 1
    if done:
        _fetch_add(shared + _DONE, done)
    return done


def _lead(shared_at: int, table_at: int, calls: int, own: int, size: int, lender_busy_at: int, never_at: int) -> None:
    shared = _words_at(shared_at)
    _publish(shared + _RUNNING, 1)
    for index in range(calls):
        call_at = table_at + 8 * ROW_WORDS * index
        call = _words_at(call_at)
        tasks = _rows_and_blocks(call)[1] * call[PARTS]
        threads = own if _acquire(_words_at(lender_busy_at)) else size
        if tasks == 1 or threads == 1:
            for task in range(tasks):
                _run_task(call, task, shared[_MEMBERS + _SCRATCH])
            continue
        _publish(shared + _DONE, 0)
        _publish(shared + _THREADS, threads)
        _publish(shared + _CALL, call_at)
        for member in range(threads):
            first, end = tasks * member // threads, tasks * (member + 1) // threads
            _publish(shared + _MEMBERS + member * _MEMBER_WORDS + _TICKET, (end << 32) + first)
        _work(shared, 0, _words_at(never_at))
        spins = 0
        while _acquire(shared + _DONE) < tasks:
            spins += 1
            _spin() if spins % _SPINS_BEFORE_YIELD else _yield_core()
    _publish(shared + _RUNNING, 0)


def _help(shared_at: int, member: int, stand_down_at: int) -> None:
    shared, stand_down = _words_at(shared_at), _words_at(stand_down_at)
    spins = 0
    while not _acquire(stand_down):
        spins = 0 if _work(shared, member, stand_down) else spins + 1
        if spins > _SPINS_BEFORE_YIELD * _YIELDS_BEFORE_SLEEP and not _acquire(shared + _RUNNING):
            return
        _spin() if (spins + 1) % _SPINS_BEFORE_YIELD else _yield_core()


@functools.cache
def _without_gil(function: Any) -> Any:
    arguments = (types.int64,) * function.__code__.co_argcount
    return numba.njit(arguments, nogil=True, cache=True, error_model="numpy")(function)


class Team:
    """`threads` of its own, and `borrowed` more that work only while their lender is idle."""

    def __init__(self, threads: int, borrowed: int = 0, lender: BusySignal | None = None) -> None:
        self._own, self._size, self._lender = threads, threads + borrowed, lender
        self._never = np.zeros(1, np.int64)
        self._lender_busy = self._never if lender is None else np.frombuffer(lender.word, np.int64)
        self._shared = _aligned(8 * (_MEMBERS + self._size * _MEMBER_WORDS)).view(np.int64)
        self._scratch = [_aligned(0)]
        self._lead = functools.partial(_without_gil(_lead), self._shared.ctypes.data)
        self._team = self._own, self._size, self._lender_busy.ctypes.data, self._never.ctypes.data
        self._alarms = [threading.Event() for _ in range(1, self._size)]
        for member, alarm in enumerate(self._alarms, 1):
            stand_down = self._never if member < threads else self._lender_busy
            arguments = _without_gil(_help), alarm, member, stand_down.ctypes.data
            threading.Thread(target=self._serve, args=arguments, name=f"kernels-{member}", daemon=True).start()

    def run(self, program: Program) -> None:
        if program.scratch_bytes > len(self._scratch[0]):
            self._scratch = [_aligned(program.scratch_bytes) for _ in range(self._size)]
            self._shared[_MEMBERS + _SCRATCH :: _MEMBER_WORDS] = [memory.ctypes.data for memory in self._scratch]
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        self._lead(program.address, len(program.rows), *self._team)

    def _serve(self, help_out: Any, alarm: threading.Event, member: int, stand_down_at: int) -> None:
        while alarm.wait():
            if member >= self._own and self._lender is not None:
                self._lender.wait_until_idle()
            help_out(self._shared.ctypes.data, member, stand_down_at)
            if not self._shared[_RUNNING]:
                alarm.clear()


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.zeros(size + 128, np.uint8)
    start = -memory.ctypes.data % 128
    return memory[start : start + size]
