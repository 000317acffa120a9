"""What surrounds every call: its status, its count, its line in the log, and a limit on waiting for its client."""

import asyncio
import contextlib
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from common.errors import Overloaded, RequestError
from common.logs import call_tags, tag_call
from common.serving.metrics import Metrics
from common.serving.tenants import identify_tenant
from splitserve.wire import PUSHBACK_KEY, TRACE_KEY

Call = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger(__name__)
_TRACE_ID = re.compile(r"[A-Za-z0-9_.:/+-]{1,128}")
RETRY_AFTER_MS = "250"
_PUSHBACK = ((PUSHBACK_KEY, RETRY_AFTER_MS),)


class Stalled(RequestError):
    """The caller has stopped reading. gRPC keeps the unsent message until it goes on or hangs up."""

    def __init__(self, call: Call, patience: float, unsent_bytes: int) -> None:
        super().__init__(f"the caller has read nothing for {patience:g} s", "UNAVAILABLE")
        self.call, self.unsent_bytes = call, unsent_bytes


def ignore_disconnect_errors() -> None:
    """Drops the traceback that grpc.aio logs when a send fails before it has noticed the peer's disconnect.

    grpc.aio ignores the same error if it notices the disconnect first. A handler cannot catch it, because the final
    status is sent after the handler has returned.
    """

    def should_log(record: logging.LogRecord) -> bool:
        return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")  # not exported

    logging.getLogger("grpc._cython.cygrpc").addFilter(should_log)


def trace_id() -> str:
    """Of the call that is being handled."""
    return str((call_tags.get() or {}).get("trace_id", ""))


@contextlib.contextmanager
def on_record(method: str, given_id: str, metrics: Metrics) -> Iterator[None]:
    """Counts and logs a call, over either protocol."""
    began, status = time.monotonic(), "UNKNOWN"
    call_tags.set({"trace_id": given_id if _TRACE_ID.fullmatch(given_id) else secrets.token_hex(8), "method": method})
    try:
        yield
        status = "OK"
    except RequestError as error:
        status = error.status
        raise
    except (asyncio.CancelledError, grpc.aio.InternalError):  # the latter: a write to a client that has gone
        status = "CANCELLED"
        raise asyncio.CancelledError from None
    finally:
        seconds = time.monotonic() - began
        metrics.requests.labels(method, status).inc()
        metrics.request_time.labels(method).observe(seconds)
        tag_call(status=status, ms=round(seconds * 1000, 1))
        log.info("call ended")


@contextlib.asynccontextmanager
async def handling(method: str, call: Call, metrics: Metrics) -> AsyncIterator[None]:
    """Turns a RequestError into a gRPC call's status."""
    metadata = dict(iter(call.invocation_metadata() or ()))
    given_id = str(metadata.get(TRACE_KEY, ""))
    identify_tenant(str(metadata.get("authorization", "")))
    try:
        with on_record(method, given_id, metrics):
            yield
    except Stalled as error:
        # An abort would wait for the client too, and keep all of the handler's memory meanwhile.
        call.set_code(grpc.StatusCode[error.status])
        call.set_details(str(error))
    except RequestError as error:
        await call.abort(grpc.StatusCode[error.status], str(error), _PUSHBACK if isinstance(error, Overloaded) else ())


async def write(call: Call, message: Message, patience: float) -> None:
    """Send the initial metadata first. If it went with a write that is given up, gRPC would try to send it again."""
    try:
        async with asyncio.timeout(patience):
            await call.write(message)
    except TimeoutError:
        raise Stalled(call, patience, message.ByteSize()) from None
