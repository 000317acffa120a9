"""A context server that relays a real one's transfers, after a test has had its way with them."""

import contextlib

import grpc

from splitserve.v1 import KvTransferServiceStub, TransferResponse
from splitserve.v1.transfer_pb2_grpc import KvTransferServiceServicer, add_KvTransferServiceServicer_to_server
from tests.support.relay import Relay
from tests.support.servers import wait_until


class MockContext(Relay, KvTransferServiceServicer):
    def __init__(self, real_address):
        self.tamper = lambda responses: responses  # [identity, frames..., hand-off] -> any iterable
        self.numerics_id, self._confirmed = None, set()
        super().__init__(real_address, add_KvTransferServiceServicer_to_server)

    def GetStatus(self, request, context):
        status = KvTransferServiceStub(self._channel).GetStatus(request)
        status.identity.numerics_id = self.numerics_id or status.identity.numerics_id
        return status

    def Transfer(self, request, context):
        self.requests.append(request)
        real, responses = KvTransferServiceStub(self._channel).Transfer(request), []
        for response in real:
            for one in response.exposed.frames:
                responses.append(TransferResponse(exposed={"agent": response.exposed.agent, "frames": [one]}))
            if response.WhichOneof("part") not in (None, "exposed"):
                responses.append(response)
            if response.HasField("context_phase_params"):
                break  # with NIXL, the call goes on until its frames have been read
        context.add_callback(real.cancel)
        relayed = set()
        for response in self.tamper(responses):
            relayed |= {one.ticket for one in response.exposed.frames}
            yield response
        wait_until(lambda: relayed <= self._confirmed or not context.is_active(), "the frames to be read")

    def ConfirmRead(self, requests, context):
        with contextlib.suppress(grpc.RpcError):  # the receiver cancels it
            for request in requests:
                yield self.confirm(request)

    def confirm(self, request):
        [response] = KvTransferServiceStub(self._channel).ConfirmRead(iter([request]))
        self._confirmed |= set(request.tickets)
        return response
