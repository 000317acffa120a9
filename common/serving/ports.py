"""Opens a server's ports."""

import socket

import grpc

from common.errors import StartupError
from common.options import Options
from common.serving.metrics import Metrics
from common.serving.tls import Certificates
from common.serving.tokens import TokenCheck

GRACE_SECONDS = 2
_OWN_PORT = ("grpc.so_reuseport", 0)  # or a second server on the port would silently take half of the calls


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from error


def listen(server: grpc.aio.Server, host: str, port: int, tls: Certificates | None = None) -> str:
    bind(host, port).close()  # gRPC would not say why it cannot
    address = join_address(host, port)
    port = server.add_secure_port(address, tls.for_server()) if tls else server.add_insecure_port(address)
    return join_address(host, port)


def main_server(options: Options, metrics: Metrics) -> grpc.aio.Server:
    settings = [
        _OWN_PORT,
        ("grpc.max_receive_message_length", options.max_request_mib << 20),
        ("grpc.keepalive_time_ms", 60_000),  # finds clients whose machine has gone
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),  # a client may ping as often as it likes while it waits
        # Calls that gRPC has taken and Python has not seen yet. Beyond 1,000 it would cancel some at random.
        ("grpc.server.max_pending_requests", 1 << 16),
        ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
        ("grpc.server_max_unrequested_time_in_server", 86_400),  # seconds; by default it cancels them after 30
    ]
    if options.max_connection_age:
        settings.append(("grpc.max_connection_age_ms", round(options.max_connection_age * 1000)))
    guards = [TokenCheck(options.token, metrics)] if options.token else None
    return grpc.aio.server(options=settings, interceptors=guards)


def probe_server() -> grpc.aio.Server:
    return grpc.aio.server(options=[_OWN_PORT, ("grpc.max_receive_message_length", 1024)])
