"""Starts, runs and stops one server."""

import asyncio
import contextlib
import functools
import gc
import ipaddress
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass

import grpc
import uvloop
from aiohttp.typedefs import Handler
from google.protobuf.descriptor import ServiceDescriptor

from common.engine.messages import Launch
from common.errors import StartupError
from common.kv.groups import in_tokens
from common.logs import start_logging
from common.models.source import find_model
from common.options import Options
from common.resources import keep_freed_memory
from common.serving import ports
from common.serving.adapters import Adapters
from common.serving.admission import Admission
from common.serving.calls import ignore_disconnect_errors
from common.serving.engine_client import EngineClient
from common.serving.front_end import FrontEnd
from common.serving.grammar_trial import GrammarTrials
from common.serving.health import Health
from common.serving.http import HttpPort
from common.serving.metrics import Metrics
from common.serving.pairing import Pairing
from common.serving.reflection import enable_reflection
from common.serving.speculation_fields import usual_speculation
from common.serving.tls import Certificates
from common.serving.tokenizer import Tokenizer
from common.serving.validation import Validator
from common.serving.watchdog import Watchdog
from common.transfer.nixl_agent import check_installed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    descriptors: list[ServiceDescriptor]  # for health and reflection
    http_api: Handler | None = None


@dataclass(frozen=True)
class Role:
    name: str
    default_port: int
    default_http_port: int
    services: Callable[[FrontEnd, grpc.aio.Server], AbstractAsyncContextManager[Services]]  # adds them to the server


def run_server(role: Role, options: Options, pairing: Pairing) -> None:
    """Returns after SIGINT or SIGTERM."""
    start_logging(role.name, options)
    ignore_disconnect_errors()
    keep_freed_memory()
    # Until it serves, there is nothing to finish; children follow. A container's first process has no default actions.
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    uvloop.run(_serve(role, options, pairing))


async def _serve(role: Role, options: Options, pairing: Pairing) -> None:
    async with AsyncExitStack() as cleanup:
        metrics, health = Metrics(), Health()
        engine = EngineClient(metrics, pairing.sharing)
        cleanup.callback(engine.stop)
        tls = Certificates(options.tls_cert, options.tls_key, options.tls_client_ca) if options.tls_cert else None
        # Only tried for now. While it is closed, callers are refused at once and go elsewhere.
        ports.bind(options.host, port := role.default_port if options.port is None else options.port).close()
        http = HttpPort(metrics, health, cleanup)
        url = await _open_side_ports(role, options, http, tls, health, cleanup)

        server = ports.main_server(options, metrics)
        listen = functools.partial(ports.listen, server, options.host, port, tls)
        front_end = await _start_front_end(options, pairing, engine, metrics, cleanup, listen)
        if pairing.private_address:
            server.add_insecure_port(pairing.private_address)
        services = await cleanup.enter_async_context(role.services(front_end, server))
        names, http.api = [service.full_name for service in services.descriptors], services.http_api
        health.services += names
        health.offer_on(server)
        enable_reflection(server, names)
        await health.set_ready(True)
        await server.start()
        cleanup.push_async_callback(_stop_calls, server, http)
        cleanup.push_async_callback(health.set_stopping)
        watching = front_end.watchdog.run(lambda is_stuck: health.set_ready(not is_stuck))
        cleanup.callback(asyncio.create_task(watching).cancel)
        gc.freeze()  # keeps full collections, which stall every stream, short

        api = f", OpenAI API on {url}/v1" if http.api else ""
        announcement = f"{role.name} server ready on {front_end.address}{api}, metrics on {url}/metrics"
        await _until_stopped(front_end, server, health, announcement)


async def _stop_calls(server: grpc.aio.Server, http: HttpPort) -> None:
    """Calls that are still open after the grace period end with UNAVAILABLE, over either protocol."""
    await asyncio.gather(server.stop(ports.GRACE_SECONDS), http.open_calls.stop(ports.GRACE_SECONDS))


async def _open_side_ports(
    role: Role, options: Options, http: HttpPort, tls: Certificates | None, health: Health, cleanup: AsyncExitStack
) -> str:
    """Those that answer while the model loads. Returns the URL of the HTTP port."""
    await health.set_ready(False)
    await health.set_alive(True)
    listener = ports.bind(options.host, role.default_http_port if options.http_port is None else options.http_port)
    host, port, *_ = listener.getsockname()
    if not (options.token or options.tls_client_ca or ipaddress.ip_address(host).is_loopback):
        log.warning("anyone who can reach %s may call this server; see --token and --tls-client-ca", options.host)
    await http.open(listener, tls.for_http() if tls else None)
    if options.metrics_port:
        await http.open(ports.bind(options.host, options.metrics_port), only_metrics=True)
    if options.health_port:
        health.offer_on(probes := ports.probe_server())
        enable_reflection(probes)
        ports.listen(probes, options.host, options.health_port)
        await probes.start()
        cleanup.push_async_callback(probes.stop, None)
    return f"{'https' if tls else 'http'}://{ports.join_address(options.host, port)}"


async def _start_front_end(
    options: Options,
    pairing: Pairing,
    engine: EngineClient,
    metrics: Metrics,
    cleanup: AsyncExitStack,
    listen: Callable[[], str],
) -> FrontEnd:
    usual_speculation(options)  # a mistake there need not wait for the model
    if options.kv_transport == "nixl":
        check_installed()
    card = await asyncio.to_thread(find_model, options)
    await engine.launch(Launch(options, card, pairing.sharing))
    adapters = Adapters(options, card, engine.send)
    additions = await asyncio.to_thread(adapters.read_named)
    tokenizer = Tokenizer(card)
    ready = await engine.ready()
    while additions:  # one at a time, since together they may be too large for a message
        await engine.deliver(additions.pop())
    pool_tokens = in_tokens(ready.pools, [pool.pages for pool in ready.pools])
    await asyncio.to_thread(pairing.wait_for_partner)
    log.info(
        "%s in %s on %s: KV for %d tokens, sequences up to %d, numerics %s",
        f"{options.model} with the drafter {options.drafter}" if options.drafter else options.model,
        card.dtype,
        ready.device,
        pool_tokens,
        ready.max_seq_len,
        ready.numerics_id,
    )
    for setting in card.defaults.not_applied:
        log.warning("generation_config.json: %s is not applied", setting)

    grammars, watchdog = GrammarTrials(card), Watchdog(engine, options.engine_timeout)
    admission = Admission(options, watchdog, engine.wakeups)
    metrics.output_bytes_open.set_function(lambda: admission.output_bytes.used)
    metrics.gauge("lora_cache_bytes", "Host memory of the adapters that requests have sent.").set_function(
        lambda: adapters.cached_bytes
    )
    cleanup.callback(grammars.stop)
    metrics.kv_capacity.set(pool_tokens)
    metrics.requests_open.set_function(lambda: admission.requests.used)
    metrics.prompt_tokens_open.set_function(lambda: admission.prompt_tokens.used)
    return FrontEnd(
        options=options,
        card=card,
        address=listen(),
        numerics_id=ready.numerics_id,
        engine=engine,
        watchdog=watchdog,
        tokenizer=tokenizer,
        validator=Validator(options, card, ready, tokenizer, adapters),
        grammars=grammars,
        admission=admission,
        metrics=metrics,
    )


async def _until_stopped(front_end: FrontEnd, server: grpc.aio.Server, health: Health, announcement: str) -> None:
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    for number, event in (signal.SIGTERM, terminated), (signal.SIGINT, interrupted):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    print(announcement, flush=True)

    async def drain() -> None:
        await terminated.wait()
        log.info("draining %d open calls", front_end.admission.requests.used)
        await health.set_stopping()
        # The port closes and clients are told to go away, so that their next calls reach another server.
        waits.append(asyncio.create_task(server.stop(front_end.options.drain_seconds + ports.GRACE_SECONDS)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(front_end.admission.until_idle(), front_end.options.drain_seconds)

    waits: list[asyncio.Task[object]] = [
        asyncio.create_task(ending) for ending in (drain(), interrupted.wait(), front_end.engine.died.wait())
    ]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    if front_end.engine.died.is_set():
        await health.set_alive(False)
        log.error("%s", front_end.engine.cause_of_death)
        raise StartupError(front_end.engine.cause_of_death)
