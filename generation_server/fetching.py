"""Gets one prompt's KV from whichever context server will send it, or leaves the prompt to this server."""

import asyncio
import itertools
import logging
import time

from common.engine.messages import Job, Proceed
from common.errors import RequestError
from common.logs import tag_call
from common.serving.hand_off import HandOff
from common.serving.order import Order
from common.serving.results import Output
from common.transfer.blocks import BLOCK_TOKENS
from generation_server.failures import Failure
from generation_server.peer import Peer
from generation_server.peers import Need
from generation_server.receiving import Delivery, Receiver

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_LEAST_SAVING = 2 * BLOCK_TOKENS
_LOCAL_TOKENS_ALONE, _LOCAL_TOKENS_BESIDE_STREAMS = 1024, 256


class Fetch:
    def __init__(self, receiver: Receiver, job: Job, order: Order, output: Output, hand_off: HandOff | None) -> None:
        """Sets the numerics id under which the job looks for cached KV."""
        self._receiver, self._front_end, self._peers = receiver, receiver.front_end, receiver.peers
        self._job, self._order, self._progress = job, order, output.progress
        self._delivery = Delivery(receiver, job, order, output, hand_off)
        self._need = Need(self._delivery.blocks, hand_off.state.context.boot_id if hand_off else None)
        if choices := self._peers.best_first(self._need):
            job.numerics_id = self._need.numerics_id = choices[0].identity.numerics_id
        if hand_off:
            self._progress.perf.disagg_id = hand_off.params.disagg_id
            tag_call(disagg_id=hand_off.params.disagg_id)

    async def run(self) -> None:
        """For a job that has been admitted. Ends by telling the engine to proceed, with whatever has arrived."""
        progress, job = self._progress, self._job
        if self._front_end.options.context and not self._is_cheaper_here() and (failures := await self._try()):
            self._check_may_prefill(failures)
            self._receiver.fallbacks.labels(reason := next(iter(failures.values())).reason).inc()
            tag_call(fallback=reason)
            self._delivery.sources.add(self._front_end.numerics_id)
        if progress.missing and not progress.can_go_on:  # the windows lack the tokens before the break
            progress.note_recomputed(progress.perf.prompt_tokens_reused)
        if self._delivery.first_tokens is None and job.features.reads_prompt:
            progress.note_recomputed(job.features.read_from)
        is_cacheable = self._delivery.sources <= {job.numerics_id}
        self._front_end.engine.send(
            Proceed(job.id, progress.first_missing, self._delivery.first_tokens, is_cacheable, self._delivery.drafts)
        )

    def _is_cheaper_here(self) -> bool:
        """As for a short turn after a long answer, whose KV is here and which a context server would have to run."""
        front_end, job, held = self._front_end, self._job, self._progress.tokens_held
        if held < _LEAST_SAVING or front_end.options.local_prefill == "never" or self._need.holder is not None:
            return False
        if job.features.reads_prompt or job.numerics_id != front_end.numerics_id or not self._progress.can_go_on:
            return False
        saving = min(
            (held - peer.cached_tokens(self._need.blocks) for peer in self._peers.best_first(self._need)[:1]), default=0
        )
        most = (
            _LOCAL_TOKENS_BESIDE_STREAMS if front_end.engine.load.running > job.features.slots else _LOCAL_TOKENS_ALONE
        )
        return saving >= _LEAST_SAVING and len(job.prompt) - held <= min(2 * saving, most)

    async def _try(self) -> dict[str, Failure]:
        """Gives up if the job's slot lies idle while others wait."""
        options, loop, scope = self._front_end.options, asyncio.get_running_loop(), asyncio.timeout(None)

        self._delivery.last_kv, timer = time.monotonic(), loop.call_later(options.max_idle_seconds, lambda: check())

        def check() -> None:
            nonlocal timer
            if (
                time.monotonic() - self._delivery.last_kv > options.max_idle_seconds
                and self._front_end.engine.load.waiting
            ):
                scope.reschedule(0)
            else:
                timer = loop.call_later(_RETRY_SECONDS, check)

        try:
            async with scope:
                return await (self._insist() if options.local_prefill == "never" else self._ask_in_turn())
        except TimeoutError:
            detail = f"no KV came for {options.max_idle_seconds:g} s while other requests waited"
            return {"--max-idle-seconds": Failure("idle", detail)}
        finally:
            timer.cancel()

    def _check_may_prefill(self, failures: dict[str, Failure]) -> None:
        statuses = {failure.status for failure in failures.values()}
        if "INVALID_ARGUMENT" in statuses and self._order.resumed:
            return  # prompt and output together need not fit a context server; it is run here, as after a preemption
        if statuses == {"INVALID_ARGUMENT"}:
            raise RequestError(str(next(iter(failures.values()))))
        if self._front_end.options.local_prefill == "never":
            causes = "; ".join(f"{name}: {failure}" for name, failure in itertools.islice(failures.items(), 4))
            message = f"no context server ran the prompt, and --local-prefill is never ({causes})"
            raise RequestError(message, statuses.pop() if len(statuses) == 1 else "UNAVAILABLE")

    async def _insist(self) -> dict[str, Failure]:
        """Waits for a server that is full, since the request has been admitted; and briefly for one that is down."""
        last_heard, pause = time.monotonic(), _RETRY_SECONDS / 8
        while failures := await self._ask_in_turn():
            reasons = {failure.reason for failure in failures.values()}
            silence = time.monotonic() - max(last_heard, self._delivery.last_kv)
            is_recent = silence < self._front_end.options.transfer_timeout
            if "full" in reasons:
                last_heard = time.monotonic()
            elif not (reasons & {"unavailable", "timeout", "nixl"} and is_recent):
                break
            await asyncio.sleep(pause := min(2 * pause, _RETRY_SECONDS))
        return failures

    async def _ask_in_turn(self) -> dict[str, Failure]:
        """Why each server has not sent everything, by address; those that were asked come first. Empty if one has."""
        await self._peers.look_for(self._need)
        failures: dict[str, Failure] = {}
        while untried := [peer for peer in self._peers.best_first(self._need) if peer.address not in failures]:
            await (peer := untried[0]).until_sure()
            if peer.trouble:
                continue
            try:
                await self._ask(peer)
                tag_call(context_server=peer.address)
                return {}
            except Failure as failure:
                failures[peer.address] = failure.with_traceback(None)
                self._receiver.failures.labels(failure.reason).inc()
                # Those two are no fault of the server's, and may quote the request.
                if failure.reason not in ("refused", "adapter"):
                    peer.suspect()
                    level = logging.DEBUG if failure.reason == "full" else logging.WARNING
                    log.log(level, "the transfer from %s failed: %s", peer.address, failure)
        return failures | {name: failure for name, failure in self._peers.troubles().items() if name not in failures}

    async def _ask(self, peer: Peer) -> None:
        """And again if it lacks the adapter, or NIXL has failed. Either happens at most once."""
        adapter, remedied = self._order.adapter, set[str]()
        while True:
            try:
                return await self._delivery.transfer(peer, with_weights="adapter" in remedied)
            except Failure as failure:
                lacks_weights = failure.reason == "adapter" and adapter and adapter.whole
                if failure.reason in remedied or not (lacks_weights or (failure.reason == "nixl" and not peer.trouble)):
                    raise
                remedied.add(failure.reason)
                if not lacks_weights:
                    self._receiver.failures.labels(failure.reason).inc()
                    log.warning("the transfer from %s failed: %s", peer.address, failure)
