"""Puts a context server together."""

import contextlib
import secrets
from collections.abc import AsyncIterator

import grpc

from common.serving.front_end import FrontEnd
from common.serving.hand_off import cache_layout_of, fingerprint_of
from common.serving.host import Role, Services
from context_server.leases import Leases
from context_server.ledger import Ledger
from context_server.outlets import Exposures
from context_server.prefill import ContextService
from context_server.sending import KvTransferService
from splitserve.v1 import ContextIdentity, service_pb2, transfer_pb2
from splitserve.v1.service_pb2_grpc import add_ContextServiceServicer_to_server
from splitserve.v1.transfer_pb2_grpc import add_KvTransferServiceServicer_to_server


@contextlib.asynccontextmanager
async def _services(front_end: FrontEnd, server: grpc.aio.Server) -> AsyncIterator[Services]:
    identity = ContextIdentity(
        address=front_end.address,
        boot_id=secrets.token_bytes(16),
        fingerprint=fingerprint_of(front_end.card),
        cache_layout=cache_layout_of(front_end.card),
        numerics_id=front_end.numerics_id,
    )
    leases = Leases(front_end.engine, front_end.options.lease_seconds, 2 * front_end.validator.limits.max_output_bytes)
    cached = max((pool.pages + pool.host_pages) * pool.page_size for pool in front_end.validator.limits.pools)
    ledger = Ledger(cached if front_end.options.kv_cache_reuse else 0)
    backlog = front_end.metrics.gauge("prompt_tokens_backlog", "The work of open calls, in prompt tokens to compute.")
    backlog.set_function(lambda: ledger.backlog)
    agent = await front_end.start_nixl(is_read_from=True)
    exposures = Exposures(agent, front_end.options.transfer_timeout) if agent else None
    add_ContextServiceServicer_to_server(ContextService(front_end, identity, leases, ledger), server)
    add_KvTransferServiceServicer_to_server(KvTransferService(front_end, identity, leases, ledger, exposures), server)
    yield Services(
        [
            service_pb2.DESCRIPTOR.services_by_name["ContextService"],
            transfer_pb2.DESCRIPTOR.services_by_name["KvTransferService"],
        ]
    )


ROLE = Role("context", default_port=50052, default_http_port=8001, services=_services)
