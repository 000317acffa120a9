"""gRPC health. The service "liveness" says whether to restart the server; all others, whether to send it calls."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

LIVENESS = "liveness"


class Health:
    def __init__(self) -> None:
        self._statuses = health.aio.HealthServicer()
        self.services = [""]
        self.is_ready = self._is_stopping = False

    def offer_on(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._statuses, server)

    async def set_alive(self, is_alive: bool) -> None:
        await self._set(LIVENESS, is_alive)

    async def set_ready(self, is_ready: bool) -> None:
        self.is_ready = is_ready and not self._is_stopping
        for service in self.services:
            await self._set(service, self.is_ready)

    async def set_stopping(self) -> None:
        self._is_stopping = True
        await self.set_ready(False)

    async def _set(self, service: str, is_serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        await self._statuses.set(service, statuses.SERVING if is_serving else statuses.NOT_SERVING)
