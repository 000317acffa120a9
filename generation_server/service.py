"""GenerationService: the front door for gRPC."""

from common.serving.calls import Call, handling, write
from generation_server.generation import accepted
from generation_server.model_info import model_info
from generation_server.receiving import Receiver
from splitserve.v1 import CancelRequest, CancelResponse, GetModelInfoRequest, ModelInfo, Request
from splitserve.v1.service_pb2_grpc import GenerationServiceServicer


class GenerationService(GenerationServiceServicer):
    def __init__(self, receiver: Receiver) -> None:
        self._front_end, self._receiver = receiver.front_end, receiver

    async def Cancel(self, request: CancelRequest, context: Call) -> CancelResponse:
        return await self._front_end.cancel(request, context)

    async def GetModelInfo(self, request: GetModelInfoRequest, context: Call) -> ModelInfo:
        async with handling("GetModelInfo", context, self._front_end.metrics):
            return model_info(self._front_end)

    # A coroutine that writes, not a generator: grpc.aio cancels the former at once, but may never close the latter.
    async def Generate(self, request: Request, context: Call) -> None:  # type: ignore[override]
        patience = self._front_end.options.write_timeout
        async with (
            handling("Generate", context, self._front_end.metrics),
            accepted(request, self._receiver) as generation,
        ):
            await context.send_initial_metadata(())
            await generation.run(lambda result: write(context, result, patience))
