"""The command `serve`: two servers as child processes. Run as a module, this is one of those."""

import contextlib
import dataclasses
import io
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import time

import msgspec

from common.devices.sharing import Sharing
from common.errors import StartupError
from common.logs import start_logging
from common.options import Options
from common.parallel.launcher import launched_rank
from common.processes import start_child, stop_child, when_parent_ends
from common.serving.pairing import Pairing
from splitserve.cli.servers import run_one

_STOP_SECONDS = 10
_MAX_RESTART_DELAY_SECONDS = 30
_STABLE_UPTIME_SECONDS = 60


class RestartBackoff:
    """Delays of 0, 1, 2, 4... seconds, up to a maximum. A server that stays up for long enough resets them."""

    def __init__(self) -> None:
        self._next_delay = 0

    def record_exit(self, uptime_seconds: float) -> int:
        """Returns the seconds to wait before the restart."""
        delay = 0 if uptime_seconds >= _STABLE_UPTIME_SECONDS else self._next_delay
        self._next_delay = min(max(2 * delay, 1), _MAX_RESTART_DELAY_SECONDS)
        return delay


class _Pair:
    """Both start at once. The generation server takes calls only after it is told that the context server does.

    They talk through a socket in a private folder, so that no certificate has to name that link.
    """

    def __init__(self, options: Options, folder: str) -> None:
        context = dataclasses.replace(options, port=options.context_port, http_port=options.context_http_port)
        self._link = f"unix:{folder}/kv"
        self._options = {
            "context": dataclasses.replace(context, health_port=None, metrics_port=None, max_connection_age=None),
            "generation": dataclasses.replace(options, context=(self._link,)),
        }
        self._sharing = dict(zip(self._options, Sharing.between_two(), strict=True))
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._outputs = selectors.DefaultSelector()
        self._has_started = False  # whether a context server has ever been ready
        self._backoff = RestartBackoff()
        self._context_ready_time: float | None = None
        self._context_restart_time: float | None = None
        self._drain_request = os.eventfd(0)
        self._outputs.register(self._drain_request, selectors.EVENT_READ)

    def ask_to_drain(self) -> None:
        os.eventfd_write(self._drain_request, 1)

    def run(self) -> None:
        """Returns once it is asked to drain."""
        for role in self._options:
            self._start(role)
        while True:
            restart_time = self._context_restart_time
            timeout = None if restart_time is None else restart_time - time.monotonic()
            outputs = [output for output, _ in self._outputs.select(timeout)]
            if any(output.fd == self._drain_request for output in outputs):
                return
            if restart_time is not None and time.monotonic() >= restart_time:
                self._context_restart_time = None
                self._start("context")
            for output in outputs:
                # Whole lines, as one may come in pieces; unbuffered, so that the selector sees all that is unread.
                if line := io.FileIO(output.fd, closefd=False).readline().decode():
                    self._relay(line)
                else:
                    self._outputs.unregister(output.fd)
                    self._handle_exit(output.data)

    def drain(self) -> None:
        """The generation server first, since its open requests may still need the other."""
        for role in "generation", "context":
            if child := self._children.get(role):
                stop_child(child, self._options[role].drain_seconds + _STOP_SECONDS)

    def stop(self) -> None:
        for child in reversed(self._children.values()):
            child.terminate()  # ends one that is still starting, where SIGINT would print a traceback
            stop_child(child, _STOP_SECONDS, signal.SIGINT)

    def _start(self, role: str) -> None:
        sharing = self._sharing[role]
        child = start_child(__name__, inherits=sharing.inherited_fds, stdout=subprocess.PIPE)
        assert child.stdout is not None
        _tell(child, [role, self._options[role], sharing, self._link])  # not as an argument, since it has the token
        self._children[role] = child
        self._outputs.register(child.stdout, selectors.EVENT_READ, role)

    def _relay(self, line: str) -> None:
        print(line, end="", flush=True)
        if ready := re.match(r"context server ready on \S+:(\d+),", line):
            self._options["context"] = dataclasses.replace(self._options["context"], port=int(ready[1]))
            self._context_ready_time = time.monotonic()
            if not self._has_started:
                _tell(self._children["generation"], "the context server is ready")
                self._has_started = True

    def _handle_exit(self, role: str) -> None:
        """The generation server can prefill locally, so after the first start a context server's exit is not fatal."""
        if role != "context" or not self._has_started:
            raise StartupError(f"the {role} server has ended")
        now, ready_time = time.monotonic(), self._context_ready_time
        delay = self._backoff.record_exit(uptime_seconds=0 if ready_time is None else now - ready_time)
        logging.error("the context server exited; restarting it in %d s", delay)
        stop_child(self._children[role])
        self._sharing[role].clear_signal()
        self._context_ready_time, self._context_restart_time = None, now + delay


def _tell(child: "subprocess.Popen[bytes]", message: object) -> None:
    assert child.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # its end is noticed on its output
        os.write(child.stdin.fileno(), msgspec.json.encode(message) + b"\n")


def run_pair(options: Options) -> None:
    launched_rank("serve", options.tensor_parallel)  # which refuses torchrun
    start_logging("serve", options)
    is_short = len(os.fsencode(tempfile.gettempdir())) < 80  # a socket's path has at most 107 bytes
    with tempfile.TemporaryDirectory(prefix="splitserve-", dir=None if is_short else "/tmp") as folder:
        pair = _Pair(options, folder)
        # SIGTERM only wakes the loop, so that it cannot break into a stop that has begun for another reason.
        signal.signal(signal.SIGTERM, lambda *_: pair.ask_to_drain())
        try:
            with contextlib.suppress(KeyboardInterrupt):
                pair.run()
                pair.drain()
        finally:
            pair.stop()


def _run_member() -> None:
    when_parent_ends()
    role, options, sharing, link = msgspec.json.decode(sys.stdin.readline(), type=tuple[str, Options, Sharing, str])
    if role == "context":
        pairing = Pairing(sharing, private_address=link)
    else:
        pairing = Pairing(sharing, wait_for_partner=sys.stdin.readline)
    try:
        run_one(role, options, pairing)
    except StartupError as error:
        sys.exit(f"splitserve {role}: {error}")


if __name__ == "__main__":
    _run_member()
