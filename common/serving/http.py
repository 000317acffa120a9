"""The HTTP port: /metrics and /health from the start, and the role's API once the server is ready."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from common.errors import RequestError
from common.serving.health import Health
from common.serving.metrics import Metrics
from common.serving.ports import GRACE_SECONDS

_IDLE_SECONDS = 620  # longer than load balancers keep a connection, or one would be closed just as they use it
_BACKLOG = 4096  # clients without keep-alive connect in bursts


class OpenCalls:
    """The API calls in progress. At shutdown, aiohttp would close their connections without a response."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @asynccontextmanager
    async def abort_on_shutdown(self) -> AsyncIterator[None]:
        """Raises RequestError if the block outlasts the grace period of `stop`."""
        self._timeouts.add(timeout := asyncio.timeout(None))
        self._is_idle.clear()
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise RequestError("the server shut down before the call completed", "UNAVAILABLE") from None
        finally:
            self._timeouts.remove(timeout)
            if not self._timeouts:
                self._is_idle.set()

    async def stop(self, grace_seconds: float) -> None:
        """Returns when every call has completed or been aborted. The server must already refuse new calls."""
        deadline = asyncio.get_running_loop().time() + grace_seconds
        for timeout in self._timeouts:
            timeout.reschedule(deadline)
        await self._is_idle.wait()


OPEN_CALLS = web.AppKey("open_calls", OpenCalls)


class HttpPort:
    def __init__(self, metrics: Metrics, health: Health, cleanup: AsyncExitStack) -> None:
        self._metrics, self._health, self._cleanup = metrics, health, cleanup
        self.api: Handler | None = None
        self.open_calls = OpenCalls()

    async def open(
        self, listener: socket.socket, tls: ssl.SSLContext | None = None, only_metrics: bool = False
    ) -> None:
        application = web.Application()
        application[OPEN_CALLS] = self.open_calls
        application.router.add_get("/metrics", make_aiohttp_handler(self._metrics.registry))
        if not only_metrics:
            application.router.add_get("/health", self._answer_health)
            application.router.add_route("*", "/{path:.*}", self._answer)
        runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,  # a client that hangs up stops its work
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            shutdown_timeout=GRACE_SECONDS / 2,  # it waits that long twice
        )
        await runner.setup()
        self._cleanup.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start()

    async def _answer_health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._health.is_ready else 503)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        if self._health.is_ready and self.api:
            return await self.api(request)
        if self._health.is_ready:
            return error_response(404, "this is a context server; the API is on a generation server")
        response = error_response(503, "the server is starting, stopping or stuck")
        response.force_close()  # so that the next attempt can reach another
        return response


def error_body(status: int, message: str, parameter: str | None = None, code: str | None = None) -> object:
    """In the form of the OpenAI API."""
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def error_response(status: int, message: str) -> web.Response:
    return web.json_response(error_body(status, message), status=status)
