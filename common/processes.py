"""Child processes that never outlive their parent."""

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence


def python_module(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path, where a user's common.py would hide our package.
    return [sys.executable, "-P", "-m", module, *arguments]


def start_child(
    module: str, *arguments: str, inherits: Sequence[int] = (), stdout: int | None = None
) -> "subprocess.Popen[bytes]":
    """Its stdin is a pipe that only this process holds open. It has its own process group, so Ctrl-C comes to us."""
    # Children do their own threading; idle pools of NumPy and torch would only take memory and start-up time.
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive", **os.environ}
    command = python_module(module, *arguments)
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=stdout, pass_fds=inherits, process_group=0, env=environment
    )


def when_parent_ends(action: Callable[[], None] = lambda: os._exit(1)) -> None:
    """For a process from `start_child`. It works even while the main thread is busy, and reads nothing from stdin."""

    hang_up = select.poll()
    hang_up.register(sys.stdin.fileno(), select.POLLHUP)
    if hang_up.poll(0):  # during our imports; the thread would race with whatever comes next
        action()

    def watch() -> None:
        hang_up.poll()
        action()

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def stop_child(child: "subprocess.Popen[bytes]", patience: float = 10, number: int = signal.SIGTERM) -> None:
    child.send_signal(number)
    try:
        child.wait(patience)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
