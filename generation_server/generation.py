"""One request on a generation server, from its admission to its last result, whichever protocol has brought it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from common.engine.messages import Goal, Job
from common.serving.admission import Together
from common.serving.hand_off import HandOff, read_hand_off
from common.serving.interruptions import Interruption
from common.serving.order import Order
from common.serving.results import Output
from generation_server.fetching import Fetch
from generation_server.receiving import Receiver
from splitserve.v1 import Request, RequestType, Result

Send = Callable[[Result], Awaitable[None]]


@dataclass(frozen=True)
class Generation:
    order: Order
    hand_off: HandOff | None
    interruption: Interruption
    receiver: Receiver

    async def run(self, send: Send) -> None:
        job = self.receiver.front_end.job_for(self.order, Goal.WHOLE_OUTPUT)
        output = self.receiver.front_end.output_for(job, self.order)
        if not output.has_ended:  # a resumed output may have
            await self._follow(job, output, send)
        for result in output.results():
            await send(result)

    async def _follow(self, job: Job, output: Output, send: Send) -> None:
        """Leaves the last results unsent, so that the job is dropped before a slow client is waited for."""
        front_end = self.receiver.front_end
        job.receives_kv = bool(front_end.options.context or self.hand_off)
        fetch = Fetch(self.receiver, job, self.order, output, self.hand_off) if job.receives_kv else None
        async with front_end.running(job, self.order, self.interruption) as inbox:
            while True:
                for update in await inbox.take():  # several tokens of a sequence only if the client has fallen behind
                    output.add(update)
                if output.has_ended:
                    return
                if fetch:  # the job has been admitted
                    async with self.interruption.abandoning():
                        await fetch.run()
                    fetch = None
                for result in output.results():
                    await send(result)


@contextlib.asynccontextmanager
async def accepted(request: Request, receiver: Receiver, together: Together | None = None) -> AsyncIterator[Generation]:
    """Within the block, the request counts toward the server's limits."""
    front_end = receiver.front_end
    with front_end.admission.admitting(together) as hold, front_end.interruptions.watching(request) as interruption:
        order, hand_off = await _validated(request, receiver)
        hold(order)
        yield Generation(order, hand_off, interruption, receiver)


async def _validated(request: Request, receiver: Receiver) -> tuple[Order, HandOff | None]:
    validator = receiver.front_end.validator
    if not request.HasField("context_phase_params"):
        return await validator.accept(request, RequestType.REQUEST_TYPE_CONTEXT_AND_GENERATION), None
    hand_off = read_hand_off(request.context_phase_params, receiver.fingerprint, validator.limits.vocab_size)
    order = await validator.accept(request, RequestType.REQUEST_TYPE_GENERATION_ONLY, hand_off.state)
    hand_off.check_belongs_to(order)
    return order, hand_off
