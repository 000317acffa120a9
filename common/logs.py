"""The servers' log, as text or JSON. A line that is written during a call carries that call's tags.

No line may hold a client's text. That rules out the messages of refusals, which often quote it.
"""

import json
import logging
import select
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from common.options import Options

Tags = dict[str, str | float]
call_tags: ContextVar[Tags | None] = ContextVar("call_tags", default=None)


def tag_call(**tags: str | float) -> None:
    if (known := call_tags.get()) is not None:
        known.update(tags)


def start_logging(source: str, options: Options) -> None:
    logging.basicConfig(handlers=[_Lines(source, options.log_format == "json")])
    logging.captureWarnings(True)
    logging.getLogger("aiohttp.server").disabled = True  # it quotes whatever bytes were not HTTP
    for package in "common", "context_server", "generation_server":
        logging.getLogger(package).setLevel(options.log_level.upper())


class _Lines(logging.Handler):
    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self._source, self._as_json, self._dropped = source, as_json, 0
        self.setFormatter(logging.Formatter("%(message)s"))  # with any traceback
        self._room = select.poll()
        self._room.register(sys.stderr, select.POLLOUT)

    def emit(self, record: logging.LogRecord) -> None:
        """A reader that has stalled costs lines, and must not stall the streams."""
        if [events for _, events in self._room.poll(0)] != [select.POLLOUT]:
            self._dropped += 1
            return
        try:
            sys.stderr.write(self._line(record) + "\n")
            self._dropped = 0
        except OSError:  # a full disk
            self._dropped += 1

    def _line(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "source": self._source, "level": record.levelname.lower(), "message": self.format(record)}
        tags = (call_tags.get() or {}) | ({"lines_dropped": self._dropped} if self._dropped else {})
        if self._as_json:
            return json.dumps(head | tags)
        return " ".join([*head.values(), *(f"{name}={value}" for name, value in tags.items())])
