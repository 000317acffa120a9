"""What a generation server knows of one context server."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator

import grpc

from common.errors import RequestError
from common.models.card import ModelCard
from common.serving.hand_off import cache_layout_of, check_same_model, fingerprint_of
from common.transfer.blocks import PromptBlocks, RecentBlocks
from common.transfer.frames import BadTransfer
from generation_server.failures import Failure, explain
from generation_server.link import Dialler, Link, Stream
from generation_server.routine import Routine
from splitserve.v1 import ContextIdentity, ContextStatus, GetStatusRequest, TransferRequest

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_LATE_SECONDS = 1
_SUSPECT_SECONDS = 2
_NO_NIXL_SECONDS = 60


class Peer:
    """Its status alone decides whether it is asked, so no request pays for finding out that it is back."""

    def __init__(self, dialler: Dialler, address: str, host: str, card: ModelCard) -> None:
        self._dialler, self.address, self._host = dialler, address, host
        self._fingerprint, self._cache_layout = fingerprint_of(card), cache_layout_of(card)
        self._link: Link | None = None
        self.identity = ContextIdentity()
        self.trouble: Failure | None = Failure("unavailable", "it has not answered yet")
        self._logged_state = ""
        self._recent, self._blocks_run = RecentBlocks(0), 0
        self._own_work = self._others_work = 0  # in tokens to compute; the latter as of its last status
        self._suspect_until = self._no_nixl_until = -math.inf
        self.polling = Routine(dialler, self._poll, _POLL_SECONDS)

    @property
    def state(self) -> str:
        return "ready" if self.trouble is None else "mismatch" if self.trouble.reason == "mismatch" else "down"

    @property
    def is_doubtful(self) -> bool:
        return time.monotonic() < self._suspect_until or self.polling.running_for > _LATE_SECONDS

    async def until_sure(self) -> None:
        """A server whose status is late may be frozen. That shows sooner than a new transfer would time out."""
        if self.polling.running_for > _LATE_SECONDS:
            await self.polling.until_idle()

    def suspect(self) -> None:
        """After a failed transfer. Others are preferred for a while, whatever its status says."""
        self._suspect_until = time.monotonic() + _SUSPECT_SECONDS

    @property
    def may_use_nixl(self) -> bool:
        return time.monotonic() > self._no_nixl_until

    def note_nixl_failed(self) -> None:
        """It may have no route to this server, where gRPC has one."""
        self._no_nixl_until = time.monotonic() + _NO_NIXL_SECONDS

    def work_until_done(self, prompt: PromptBlocks) -> int:
        return self._others_work + self._own_work + self._recent.work_for(prompt)

    def cached_tokens(self, prompt: PromptBlocks) -> int:
        return self._recent.tokens_of(prompt)

    @contextlib.contextmanager
    def transferring(self, request: TransferRequest, prompt: PromptBlocks) -> Iterator[tuple[Link, Stream]]:
        assert self._link is not None
        work = self._recent.work_for(prompt)
        self._recent.add(reversed(prompt.digests))
        self._own_work += work
        try:
            with self._link.transferring(request) as call:
                yield self._link, call
        finally:
            self._own_work -= work

    def accept_identity(self, identity: ContextIdentity) -> None:
        check_same_model(identity.fingerprint, self._fingerprint)
        if list(identity.cache_layout) != self._cache_layout:
            raise BadTransfer("its cache layout is not the model's")
        if identity.boot_id != self.identity.boot_id:
            self._recent, self._blocks_run, self._no_nixl_until = RecentBlocks(0), 0, -math.inf
        self.identity = identity

    def forget(self) -> None:
        """Transfers that are under way go on."""
        self.trouble = Failure("unavailable", "it has left --context")
        self.polling.stop()
        self._hang_up()

    async def _poll(self) -> None:
        self._link = self._link or Link(self._dialler, self.address, self._host)
        known, own_work = GetStatusRequest(boot_id=self.identity.boot_id, blocks_run=self._blocks_run), self._own_work
        try:
            self._take_status(await self._link.status(known), max(own_work, self._own_work))
        except (grpc.RpcError, RequestError, BadTransfer) as error:
            failure = explain(error, self._dialler.patience)
            self.trouble = failure if isinstance(failure, Failure) else Failure("protocol", str(failure))
            if isinstance(error, grpc.RpcError):  # a new channel has no back-off to sit out, and renewed certificates
                self._hang_up()
        # Without its numbers, which may be those of a thread or a port and differ each time.
        if (state := re.sub(r"\d+", "", str(self.trouble))) != self._logged_state:
            self._logged_state = state
            if self.trouble:
                log.warning("the context server at %s is not used: %s", self.address, self.trouble)
            else:
                log.info("the context server at %s is ready", self.address)

    def _take_status(self, status: ContextStatus, own_work: int) -> None:
        self.accept_identity(status.identity)
        self._recent.capacity, self._blocks_run = status.capacity_blocks, status.blocks_run
        self._recent.add(status.new_blocks)
        self._others_work = max(0, status.backlog - own_work)
        self.trouble = Failure("timeout", "its engine is stuck") if status.is_stuck else None

    def _hang_up(self) -> None:
        if self._link:
            self._link.retire()
        self._link = None
