"""Refuses calls that lack the bearer token, before their message is parsed."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from common.errors import RequestError
from common.serving.calls import Call, handling
from common.serving.metrics import Metrics
from common.serving.tenants import parse_bearer_token

_OPEN_TO_ALL = "/grpc.health.", "/grpc.reflection."  # probes cannot bring a token, and the contract is no secret


def token_refusal(authorization: str, tokens: Sequence[str]) -> RequestError | None:
    caller_token = parse_bearer_token(authorization)
    if not tokens or (caller_token and any(hmac.compare_digest(caller_token, token.encode()) for token in tokens)):
        return None
    problem = "is not a token of this server" if authorization else "is missing"
    return RequestError(f"the header 'authorization: Bearer TOKEN' {problem}", "UNAUTHENTICATED")


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, tokens: Sequence[str], metrics: Metrics) -> None:
        self._tokens, self._metrics = tokens, metrics

    async def intercept_service(
        self,
        continuation: "Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler[Any, Any] | None]]",
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or method.startswith(_OPEN_TO_ALL):
            return handler
        given = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if (refusal := token_refusal(given, self._tokens)) is None:
            return handler

        async def refuse(_: object, call: Call) -> None:
            async with handling(method.rpartition("/")[2], call, self._metrics):  # one of ours, as it has a handler
                raise refusal

        return grpc.stream_stream_rpc_method_handler(refuse)
