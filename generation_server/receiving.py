"""The receiving side of a transfer: checks what a context server sends, and passes it on to the engine."""

import asyncio
import contextlib
import time

from common.decoding.readings import record_bytes
from common.engine.messages import Job
from common.kv.groups import Span, without
from common.serving.front_end import FrontEnd
from common.serving.hand_off import HandOff, fingerprint_of, read_hand_off
from common.serving.order import Order
from common.serving.output_fields import prompt_reading_bytes
from common.serving.results import Output
from common.serving.tenants import current_tenant
from common.transfer.blocks import PromptBlocks
from common.transfer.frames import BadTransfer, check_values, checked_span
from common.transfer.layout import frame_layouts
from common.transfer.nixl_agent import NixlError
from generation_server.failures import REASONS, explain
from generation_server.forwarding import forwarded
from generation_server.link import Confirm, Stream
from generation_server.peer import Peer
from generation_server.peers import Peers
from generation_server.pulling import Puller
from splitserve.v1 import (
    ContextPhaseParams,
    ExposedFrames,
    Range,
    TransferRequest,
    TransferResponse,
    WantedKv,
)

_HEARTBEATS_PER_TIMEOUT = 4


class Receiver:
    """What all of a server's transfers share."""

    def __init__(self, front_end: FrontEnd, peers: Peers, puller: Puller | None) -> None:
        self.front_end, self.peers, self.puller = front_end, peers, puller
        self.layouts = frame_layouts(front_end.card)
        self.fingerprint = fingerprint_of(front_end.card)
        counter = front_end.metrics.counter
        self.failures = counter("transfer_failures", "Transfers that this server gave up.", ["reason"])
        self.fallbacks = counter("local_prefill_fallbacks", "Prompts run here as no context server did.", ["reason"])
        self.nixl_bytes = counter("kv_nixl_bytes", "The part of the received KV that NIXL has moved.")
        for reason in REASONS:  # from 0, or a rate would miss the first
            self.failures.labels(reason)
            self.fallbacks.labels(reason)


class Delivery:
    """What has arrived for one job. Each transfer goes on from where the one before it broke."""

    def __init__(self, receiver: Receiver, job: Job, order: Order, output: Output, hand_off: HandOff | None) -> None:
        self._receiver, self._front_end = receiver, receiver.front_end
        self._job, self._order, self._output, self._progress = job, order, output, output.progress
        self._lease_id = hand_off.state.lease_id if hand_off else b""
        self.blocks = PromptBlocks.of(job)
        self.sources: set[str] = set()  # the numerics ids of what has gone into the job's pages
        self.last_kv = 0.0  # when it came
        # Readings are too large for a hand-off. They come in the transfer, with the tokens that they belong to.
        features = order.features
        self.first_tokens = hand_off.first_tokens(order) if hand_off and not features.has_readings else None
        self.drafts = list(hand_off.params.draft_tokens) if hand_off else []
        self._readings = bytearray()
        self._reading_bytes = prompt_reading_bytes(features, order.known_length)
        self._reading_bytes += features.sequences * record_bytes(features.token_reading)

    async def transfer(self, peer: Peer, with_weights: bool) -> None:
        """Raises a Failure unless all has come."""
        patience = self._front_end.options.transfer_timeout
        self._readings, request, agent = bytearray(), self._request(patience, with_weights), b""
        puller = self._receiver.puller if peer.may_use_nixl else None
        request.accepts_nixl = puller is not None
        with (
            peer.transferring(request, self.blocks) as (link, call),
            link.confirming() if puller else contextlib.nullcontext() as confirm,
        ):
            try:
                peer.accept_identity((await _read(call, patience)).identity)
                numerics_id = peer.identity.numerics_id
                while self._progress.missing or self.first_tokens is None:
                    if (response := await _read(call, patience)).HasField("exposed") and puller and confirm:
                        agent = agent or response.exposed.agent
                        await self._pull(numerics_id, puller, agent, response.exposed, confirm)
                    else:
                        await self._take(numerics_id, response)
            except Exception as error:
                if isinstance(error, NixlError):
                    peer.note_nixl_failed()
                raise explain(error, patience) from None

    def _request(self, patience: float, with_weights: bool) -> TransferRequest:
        return TransferRequest(
            request=forwarded(self._order, self.first_tokens is None, with_weights),
            adapter_digest=self._order.adapter.digest if self._order.adapter else b"",
            fingerprint=self._receiver.fingerprint,
            wanted=[
                WantedKv(cache_group=group, tokens=Range(start=start, stop=stop))
                for group, start, stop in self._progress.missing
            ],
            want_first_token=self.first_tokens is None,
            lease_id=self._lease_id,
            tenant=current_tenant.get(),
            heartbeat_ms=round(patience * 1000 / _HEARTBEATS_PER_TIMEOUT),
        )

    async def _take(self, numerics_id: str, response: TransferResponse) -> None:
        if response.HasField("frame"):
            data, layouts = response.frame.data, self._receiver.layouts
            span = checked_span(response.frame, len(data), layouts, self._progress.missing)
            check_values(data, layouts[span.group])
            await self._front_end.engine.import_kv(self._job.id, span, data)
            self._note_received(numerics_id, span, len(data))
        elif response.HasField("exposed"):
            raise BadTransfer("it exposed frames, which was not asked for")
        elif response.HasField("readings"):
            self._readings += response.readings
            if len(self._readings) > self._reading_bytes:
                raise BadTransfer(f"it sent more than the {self._reading_bytes} bytes of readings asked for")
        elif response.HasField("context_phase_params"):
            if self._progress.missing:
                raise BadTransfer(f"it ended without the KV from token {self._progress.first_missing} on")
            self._take_hand_off(response.context_phase_params)

    async def _pull(
        self, numerics_id: str, puller: Puller, agent: bytes, exposed: ExposedFrames, confirm: Confirm
    ) -> None:
        frames, missing = [], self._progress.missing
        for one in exposed.frames:
            frames.append((span := checked_span(one.frame, one.size, self._receiver.layouts, missing), one))
            missing = without(missing, span)
        while frames:
            count = await puller.pull(self._job.id, agent, frames, confirm)
            for span, one in frames[:count]:
                self._note_received(numerics_id, span, one.size)
                self._receiver.nixl_bytes.inc(one.size)
            del frames[:count]

    def _note_received(self, numerics_id: str, span: Span, size: int) -> None:
        self.sources.add(numerics_id)
        self.last_kv = time.monotonic()
        self._progress.note_received(span, size)

    def _take_hand_off(self, params: ContextPhaseParams) -> None:
        if len(self._readings) < self._reading_bytes:
            raise BadTransfer(f"it ended after {len(self._readings)} of {self._reading_bytes} bytes of readings")
        hand_off = read_hand_off(params, self._receiver.fingerprint, self._front_end.card.architecture.vocab_size)
        self.first_tokens = hand_off.first_tokens(self._order)
        if self.first_tokens is None:
            raise BadTransfer("it ended without the first tokens")
        self.drafts = list(params.draft_tokens)
        if self._readings:
            self._output.adopt_readings(self._readings)
        if not self._progress.perf.HasField("disagg_id"):
            self._progress.perf.disagg_id = params.disagg_id


async def _read(call: Stream, patience: float) -> TransferResponse:
    async with asyncio.timeout(patience):
        response = await call.read()
    if not isinstance(response, TransferResponse):
        raise BadTransfer("it ended early")
    return response
