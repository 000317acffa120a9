"""What clients and servers agree on beside the protos: the metadata of a call."""

from typing import Any

import grpc

TOKEN_PATTERN = r"[!-+\--~]+"  # printable ASCII but for the space and the comma, which separate tokens in a variable
TRACE_KEY = "x-request-id"
PUSHBACK_KEY = "grpc-retry-pushback-ms"  # gRPC's own retry policies honour it


def call_metadata(token: str | None, trace_id: str | None = None) -> tuple[tuple[str, str], ...]:
    entries = ("authorization", token and f"Bearer {token}"), (TRACE_KEY, trace_id)
    return tuple((key, value) for key, value in entries if value)


def is_full(error: grpc.RpcError) -> bool:
    """Whether the server refused the call only for its load. A message that is too large has the same status."""
    trailers: Any = error.trailing_metadata() or ()
    return error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and any(key == PUSHBACK_KEY for key, _ in trailers)
