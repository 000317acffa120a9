"""The subprocess that test-compiles grammars. It loads the vocabulary once, and forks a worker for each grammar.

llguidance cannot be interrupted, and a long chain of rules overflows its stack, so a worker may be killed.

Arguments: the descriptor of the tokenizer's JSON, the end token ids as JSON, and the descriptor of one socket for each
concurrent worker. For each `CompileRequest` line on a socket, the worker writes a `CompileResult` line unless it is
killed, and the server then writes a line with the worker's exit code.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import msgspec
from llguidance import LLTokenizer

from common.grammars.compile_protocol import MAX_MEMORY_BYTES, STACK_BYTES, CompileRequest, CompileResult, encode_line
from common.grammars.kinds import GrammarError, compile_guide, load_vocabulary


def _handle_request(connection: socket.socket, vocabulary: LLTokenizer | GrammarError) -> None:
    with contextlib.suppress(ConnectionError, msgspec.DecodeError), connection.makefile("rb") as lines:
        request = msgspec.json.decode(lines.readline(), type=CompileRequest)
        signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)  # SIGPROF kills the worker
        try:
            if isinstance(vocabulary, GrammarError):
                raise vocabulary
            guide = request.guide
            grammar, warnings = compile_guide(guide.kind, guide.text, vocabulary, guide.best_effort)
            result = CompileResult(grammar=grammar, warnings=warnings)
        except GrammarError as error:
            result = CompileResult(error=str(error))
        except Exception as error:  # without a result, the front end would stop the other workers too
            result = CompileResult(error=f"the compiler raised {type(error).__name__}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(encode_line(result))


def _run_worker(connection: socket.socket, vocabulary: LLTokenizer | GrammarError) -> None:
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_handle_request, args=(connection, vocabulary))
    thread.start()
    thread.join()


def _serve_connections(connections: list[socket.socket], vocabulary: LLTokenizer | GrammarError) -> None:
    """Returns when the front end closes a connection."""
    context = multiprocessing.get_context("fork")
    workers: dict[socket.socket, BaseProcess] = {}
    while True:
        ready = wait(
            [workers[connection].sentinel if connection in workers else connection for connection in connections]
        )
        for connection in connections:
            if connection in ready:
                if not connection.recv(1, socket.MSG_PEEK):
                    return
                workers[connection] = context.Process(target=_run_worker, args=(connection, vocabulary), daemon=True)
                workers[connection].start()
            elif connection in workers and workers[connection].sentinel in ready:
                worker = workers.pop(connection)
                worker.join()
                connection.sendall(encode_line(worker.exitcode))
                worker.close()


def _load_vocabulary(descriptor: int, end_ids: list[int]) -> LLTokenizer | GrammarError:
    tokenizer_json = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode()
    try:
        vocabulary = load_vocabulary(tokenizer_json, end_ids)
        compile_guide("json", "", vocabulary, best_effort=False)  # workers inherit llguidance's lazy initialization
    except GrammarError as error:
        return error
    return vocabulary


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    tokenizer_descriptor, end_ids, *socket_descriptors = sys.argv[1:]
    vocabulary = _load_vocabulary(int(tokenizer_descriptor), msgspec.json.decode(end_ids, type=list[int]))
    with contextlib.suppress(ConnectionError):
        _serve_connections([socket.socket(fileno=int(descriptor)) for descriptor in socket_descriptors], vocabulary)


if __name__ == "__main__":
    main()
