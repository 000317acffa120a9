"""KvTransferService: the sending side of a transfer."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from common.decoding.settings import PLAIN
from common.engine.messages import Admitted, Goal, Job, PromptReadings
from common.errors import RequestError
from common.kv.groups import CROSS_GROUP, Span, without
from common.serving.calls import Call, handling, write
from common.serving.checks import check_count, check_range
from common.serving.engine_client import ExportedKv, Inbox
from common.serving.front_end import FrontEnd
from common.serving.hand_off import check_same_model, write_hand_off
from common.serving.order import Order
from common.serving.tenants import current_tenant
from common.transfer.layout import frame_layouts
from context_server.leases import Leases
from context_server.ledger import Ledger
from context_server.opening import Opening
from context_server.outlets import ExposingOutlet, Exposures, Outlet
from splitserve.v1 import (
    ConfirmReadRequest,
    ConfirmReadResponse,
    ContextIdentity,
    ContextStatus,
    GetStatusRequest,
    ReleaseLeaseRequest,
    ReleaseLeaseResponse,
    RequestType,
    TransferRequest,
    TransferResponse,
)
from splitserve.v1.transfer_pb2_grpc import KvTransferServiceServicer

_TENANT_BYTES = 32
_FASTEST_HEARTBEAT_MS = 10
_READINGS_BYTES = 512 << 10  # no more than a frame, which is what the receiver's channel allows for


class KvTransferService(KvTransferServiceServicer):
    def __init__(
        self,
        front_end: FrontEnd,
        identity: ContextIdentity,
        leases: Leases,
        ledger: Ledger,
        exposures: Exposures | None,
    ) -> None:
        self._front_end, self._identity, self._leases, self._ledger = front_end, identity, leases, ledger
        self._layouts, self._exposures = frame_layouts(front_end.card), exposures

    async def GetStatus(self, request: GetStatusRequest, context: Call) -> ContextStatus:
        status = self._ledger.status(request.blocks_run if request.boot_id == self._identity.boot_id else 0)
        status.identity.CopyFrom(self._identity)
        status.is_stuck = self._front_end.watchdog.is_stuck
        return status

    async def ReleaseLease(self, request: ReleaseLeaseRequest, context: Call) -> ReleaseLeaseResponse:
        async with handling("ReleaseLease", context, self._front_end.metrics):
            self._leases.release(request.lease_id)
            return ReleaseLeaseResponse()

    async def ConfirmRead(self, requests: AsyncIterator[ConfirmReadRequest], context: Call) -> None:  # type: ignore[override]
        async for request in requests:
            tickets = list(request.tickets) if len(request.tickets) <= self._front_end.engine.ring.slots else []
            is_intact = bool(self._exposures and tickets and self._exposures.confirm(tickets))
            await context.write(ConfirmReadResponse(is_intact=is_intact))

    async def Transfer(self, request: TransferRequest, context: Call) -> None:  # type: ignore[override]
        async with handling("Transfer", context, self._front_end.metrics):
            with self._front_end.admission.admitting() as hold:
                await self._transfer(request, hold, context)

    async def _transfer(self, request: TransferRequest, hold: Callable[[Order], None], context: Call) -> None:
        front_end = self._front_end
        check_same_model(self._identity.fingerprint, request.fingerprint)
        check_count("tenant", len(request.tenant), "bytes", _TENANT_BYTES)
        current_tenant.set(request.tenant)  # the client's, not the generation server's own
        order = await front_end.validator.accept(request.request, RequestType.REQUEST_TYPE_CONTEXT_ONLY)
        hold(order)
        if request.adapter_digest != (order.adapter.digest if order.adapter else b""):
            raise RequestError("lora_config: this server has other weights under that name or task_id", "NOT_FOUND")
        spans = self._checked_spans(request, order)
        check_range("the room for output after resume_token_ids", order.stopping.max_tokens, 1)
        job = front_end.job_for(order, Goal.FIRST_TOKEN)
        await context.send_initial_metadata(())
        await self._write(context, TransferResponse(identity=self._identity))
        if job.features.guide:
            await self._with_heartbeats(front_end.add_grammar(job, order), request.heartbeat_ms, context)
        opening = self._leases.opening(request.lease_id)
        if not (opening and opening.serves(job)):
            opening = Opening(job)
        if opening.is_whole or not request.want_first_token:
            job.goal, job.features = Goal.KV_ONLY, PLAIN
        job.sends, job.cache_secret = spans, self._leases.cache_secret(request.lease_id) or job.cache_secret
        exposures = self._exposures if request.accepts_nixl else None
        try:
            with front_end.engine.running(job, keeps_slots=bool(exposures)) as inbox:
                way = front_end.engine, job.id, functools.partial(self._write, context)
                with contextlib.closing(
                    ExposingOutlet(*way, exposures, inbox) if exposures else Outlet(*way)
                ) as outlet:
                    with self._ledger.running(job):
                        await self._send_kv(job, order, opening, inbox, outlet, request.heartbeat_ms, context)
                    if request.want_first_token:
                        await self._send_opening(order, opening, context)
                    await outlet.finish()
        finally:
            self._leases.release(request.lease_id)

    def _checked_spans(self, request: TransferRequest, order: Order) -> list[Span]:
        pools, spans = self._front_end.validator.limits.pools, list[Span]()
        check_count("wanted", len(request.wanted), "ranges", 2 * len(self._layouts))
        for index, wanted in enumerate(request.wanted):
            group, start, stop = span = Span(wanted.cache_group, wanted.tokens.start, wanted.tokens.stop)
            check_range(f"wanted[{index}].cache_group", group, 0, len(self._layouts) - 1)
            unavailable, length = [other[1:] for other in spans if other.group == group], order.known_length
            if order.inputs.source and group == CROSS_GROUP:
                length = order.inputs.source.seen
            else:
                head, tail = pools[group].kept(length - 1, offered=length)
                unavailable.append((head * pools[group].page_size, tail * pools[group].page_size))
            check_range(f"wanted[{index}].tokens.stop", stop, start, length, above=True)
            if any(max(start, first) < min(stop, end) for first, end in unavailable):
                raise RequestError(f"wanted[{index}].tokens overlap another range, or lie outside the group's window")
            spans.append(span)
        return spans

    async def _send_kv(
        self, job: Job, order: Order, opening: Opening, inbox: Inbox, outlet: Outlet, heartbeat_ms: int, call: Call
    ) -> None:
        """And waits for the opening, if the job is to make it."""
        unsent, progress = job.sends or [], self._front_end.progress_for(order)
        while unsent or (job.goal is Goal.FIRST_TOKEN and not opening.is_whole):
            frames = []
            for update in await self._with_heartbeats(inbox.take(), heartbeat_ms, call):
                if isinstance(update, ExportedKv):
                    frames.append(update)
                elif isinstance(update, Admitted):
                    progress.note(update)
                else:
                    opening.add(update)
                    if isinstance(update, PromptReadings):  # or a receiver that has all KV would hear nothing
                        await self._write(call, TransferResponse())
            await outlet.send(frames)
            for span in (frame.span for frame in frames):
                progress.note_frame((span.stop - span.start) * self._layouts[span.group].token_bytes)
                unsent = without(unsent, span)
        progress.note_prompt_done()

    async def _send_opening(self, order: Order, opening: Opening, call: Call) -> None:
        for start in range(0, len(opening.readings), _READINGS_BYTES):
            await self._write(
                call, TransferResponse(readings=bytes(memoryview(opening.readings)[start:][:_READINGS_BYTES]))
            )
        params = write_hand_off(self._identity, opening.job.id, order, opening.first_tokens, opening.drafts)
        await self._write(call, TransferResponse(context_phase_params=params))

    async def _with_heartbeats[Value](self, work: Coroutine[Any, Any, Value], heartbeat_ms: int, call: Call) -> Value:
        interval = max(heartbeat_ms, _FASTEST_HEARTBEAT_MS) / 1000 if heartbeat_ms else None
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=interval))[0]:
                if not self._front_end.watchdog.is_stuck:  # silence makes the receiver ask another server
                    await self._write(call, TransferResponse())
            return task.result()
        finally:
            task.cancel()

    async def _write(self, call: Call, response: TransferResponse) -> None:
        """A receiver has its pages before it asks, so one that stops reading is stuck, and must not keep ours."""
        await write(call, response, self._front_end.options.transfer_timeout)
