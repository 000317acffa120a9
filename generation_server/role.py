"""Puts a generation server together."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from common.serving.front_end import FrontEnd
from common.serving.host import Role, Services
from generation_server.link import Dialler
from generation_server.openai_api.endpoints import OpenAiApi
from generation_server.peers import Peers
from generation_server.pulling import Puller
from generation_server.receiving import Receiver
from generation_server.service import GenerationService
from splitserve.v1 import service_pb2
from splitserve.v1.service_pb2_grpc import add_GenerationServiceServicer_to_server


@contextlib.asynccontextmanager
async def _services(front_end: FrontEnd, server: grpc.aio.Server) -> AsyncIterator[Services]:
    agent, dialler = await front_end.start_nixl(is_read_from=False), Dialler(front_end)
    puller = Puller(agent, front_end.engine, dialler) if agent else None
    async with contextlib.aclosing(Peers(front_end, dialler)) as peers:
        await peers.start()
        receiver = Receiver(front_end, peers, puller)
        add_GenerationServiceServicer_to_server(GenerationService(receiver), server)
        yield Services([service_pb2.DESCRIPTOR.services_by_name["GenerationService"]], OpenAiApi(receiver).answer)


ROLE = Role("generation", default_port=50051, default_http_port=8000, services=_services)
