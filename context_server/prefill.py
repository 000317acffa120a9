"""ContextService: the first of two calls."""

from common.engine.messages import EndLease, Goal
from common.errors import RequestError
from common.logs import tag_call
from common.serving.calls import Call, handling
from common.serving.front_end import FrontEnd
from common.serving.hand_off import write_hand_off
from common.serving.interruptions import Interruption
from common.serving.order import Order
from common.serving.results import Output
from context_server.leases import Leases
from context_server.ledger import Ledger
from context_server.opening import Opening
from splitserve.v1 import CancelRequest, CancelResponse, ContextIdentity, Request, RequestType, Result
from splitserve.v1.service_pb2_grpc import ContextServiceServicer


class ContextService(ContextServiceServicer):
    def __init__(self, front_end: FrontEnd, identity: ContextIdentity, leases: Leases, ledger: Ledger) -> None:
        self._front_end, self._identity, self._leases, self._ledger = front_end, identity, leases, ledger

    async def Cancel(self, request: CancelRequest, context: Call) -> CancelResponse:
        return await self._front_end.cancel(request, context)

    async def Prefill(self, request: Request, context: Call) -> Result:
        front_end = self._front_end
        async with handling("Prefill", context, front_end.metrics):
            if request.HasField("context_phase_params"):
                raise RequestError("context_phase_params is set; send it to Generate, not to Prefill")
            with (
                front_end.admission.admitting() as hold,
                front_end.interruptions.watching(request) as interruption,
            ):
                order = await front_end.validator.accept(request, RequestType.REQUEST_TYPE_CONTEXT_ONLY)
                hold(order)
                job = front_end.job_for(order, Goal.FIRST_TOKEN)
                opening, output = Opening(job), front_end.output_for(job, order)
                if not output.has_ended:  # a resumed output may have
                    with self._ledger.running(job):
                        await self._run(opening, order, output, interruption)
            if opening.is_whole:
                lease = self._leases.grant(opening), self._leases.seconds
                params = write_hand_off(self._identity, job.id, order, opening.first_tokens, opening.drafts, *lease)
            else:
                params = write_hand_off(self._identity, job.id, order, [], [])
            output.progress.perf.disagg_id = params.disagg_id
            tag_call(disagg_id=params.disagg_id)
            result = output.only_result()
            result.context_phase_params.CopyFrom(params)
            return result

    async def _run(self, opening: Opening, order: Order, output: Output, interruption: Interruption) -> None:
        opening.job.leased, has_lease = True, False
        async with self._front_end.running(opening.job, order, interruption) as inbox:
            try:
                while not (opening.is_whole or output.has_ended):
                    for update in await inbox.take():
                        opening.add(update)
                        output.add(update)
                has_lease = opening.is_whole
            finally:
                if not has_lease:  # nobody will learn of it
                    self._front_end.engine.send(EndLease(opening.job.id))
