"""A generation server that relays a real one's results, and breaks off where a test says."""

import itertools

import grpc

from splitserve.v1 import GenerationServiceStub
from splitserve.v1.service_pb2_grpc import GenerationServiceServicer, add_GenerationServiceServicer_to_server
from tests.support.relay import Relay


class FlakyFront(Relay, GenerationServiceServicer):
    def __init__(self, real_address):
        self.cuts = iter(())  # for each call, after how many results it breaks
        super().__init__(real_address, add_GenerationServiceServicer_to_server)

    def Generate(self, request, context):
        self.requests.append(request)
        call, cut = GenerationServiceStub(self._channel).Generate(request), next(self.cuts, None)
        try:
            yield from itertools.islice(call, cut)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        call.cancel()
        if cut is not None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "cut")
