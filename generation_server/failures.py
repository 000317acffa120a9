"""Why a context server cannot be used."""

import grpc

from common.errors import RequestError
from common.transfer.frames import BadTransfer
from common.transfer.nixl_agent import NixlError
from splitserve.wire import is_full

REASONS = (
    "unavailable",
    "timeout",
    "idle",
    "full",
    "refused",
    "mismatch",
    "adapter",
    "unauthenticated",
    "protocol",
    "nixl",
    "error",
)
_REASON_OF_STATUS = {
    "UNAVAILABLE": "unavailable",
    "CANCELLED": "unavailable",  # by a server that is stopping
    "DEADLINE_EXCEEDED": "timeout",
    "FAILED_PRECONDITION": "mismatch",
    "NOT_FOUND": "adapter",
    "UNAUTHENTICATED": "unauthenticated",
}


class Failure(Exception):
    def __init__(self, reason: str, detail: str, status: str = "UNAVAILABLE") -> None:
        super().__init__(detail)
        self.reason = reason  # a metric label
        # For the client, if all fail alike.
        self.status = "FAILED_PRECONDITION" if reason in ("mismatch", "adapter") else status


def explain(error: Exception, patience: float) -> Exception:
    """A Failure if another server may do better."""
    if isinstance(error, grpc.aio.AioRpcError):
        status, details = error.code().name, (error.details() or "")[:500]
        if status == "INVALID_ARGUMENT":  # such as a prompt beyond its pool
            return Failure("refused", f"the context server refused the request: {details}", status)
        reason = "full" if is_full(error) else _REASON_OF_STATUS.get(status, "error")
        return Failure(reason, f"{status} {details!r}", status if status == "INTERNAL" else "UNAVAILABLE")
    if isinstance(error, RequestError):
        return Failure("mismatch" if error.status == "FAILED_PRECONDITION" else "protocol", str(error))
    if isinstance(error, NixlError):
        return Failure("nixl", f"NIXL: {error}; gRPC takes its place for a while")
    if isinstance(error, BadTransfer):
        return Failure("protocol", str(error))
    return Failure("timeout", f"nothing came for {patience} s") if isinstance(error, TimeoutError) else error
