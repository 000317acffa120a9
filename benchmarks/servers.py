"""Our servers as child processes, on free ports."""

import contextlib
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from common.processes import python_module, stop_child
from splitserve.bench import BenchError


@dataclass(frozen=True)
class Running:
    address: str  # under `serve`, of the generation server
    url: str  # of its HTTP port
    process: "subprocess.Popen[bytes]"
    start_seconds: float


@contextlib.contextmanager
def running(command: str, model: str, *flags: str, log: IO[bytes] | None = None) -> Iterator[Running]:
    ports = ["--port", "0", "--http-port", "0", *(["--context-port", "0"] if command == "serve" else [])]
    words = python_module("splitserve", command, "--model", model, "--log-level", "warning", *ports, *flags)
    began, process = time.perf_counter(), subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log)
    try:
        pattern = rf"{'generation' if command == 'serve' else command} server ready on (\S+),.* (\S+)/metrics"
        announcements = (re.match(pattern, line.decode()) for line in process.stdout or ())
        if not (ready := next(filter(None, announcements), None)):
            raise BenchError(f"splitserve {command} did not start")
        yield Running(ready[1], ready[2], process, time.perf_counter() - began)
    finally:
        stop_child(process)
