"""Certificates for both ends of a connection. Their files are read for each new one, so a renewal needs no restart."""

import functools
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from common.errors import StartupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Material:
    cert: bytes | None
    key: bytes | None
    ca: bytes | None
    for_http: ssl.SSLContext


class Certificates:
    """`ca` is what the other end is checked against."""

    def __init__(self, cert: str | None, key: str | None, ca: str | None) -> None:
        self._files = cert, key, ca
        self._complain = functools.lru_cache(1)(log.warning)  # once, not for each connection
        self._material: _Material | None = None
        self._material = self._read()

    def for_server(self) -> grpc.ServerCredentials:
        def configuration(material: _Material) -> grpc.ServerCertificateConfiguration:
            assert material.key and material.cert
            return grpc.ssl_server_certificate_configuration([(material.key, material.cert)], material.ca)

        in_use = self._current()

        def renewed() -> Any:
            nonlocal in_use
            in_use, before = self._current(), in_use
            return None if in_use == before else configuration(in_use)

        return grpc.dynamic_ssl_server_credentials(configuration(in_use), renewed, in_use.ca is not None)

    def for_http(self) -> ssl.SSLContext:
        def renew(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:  # called in each handshake
            connection.context = self._current().for_http

        first = self._current().for_http
        first.sni_callback = renew
        return first

    def for_channel(self) -> grpc.ChannelCredentials:
        material = self._current()
        return grpc.ssl_channel_credentials(material.ca, material.key, material.cert)

    def _current(self) -> _Material:
        try:
            self._material = self._read()
        except StartupError as error:  # as in the middle of a renewal
            self._complain(f"{error}; the certificates in use are kept")
        assert self._material is not None
        return self._material

    def _read(self) -> _Material:
        cert, key, ca = self._files
        try:
            contents = [Path(file).read_bytes() if file else None for file in self._files]
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
        if (old := self._material) and contents == [old.cert, old.key, old.ca]:
            return old
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # it also says what is wrong, which gRPC would not
        try:
            problem = f"{cert} and {key} are not a PEM certificate and its unencrypted key"
            if cert:
                context.load_cert_chain(cert, key, password="")
            problem = f"{ca} holds no PEM certificate"
            if ca:
                context.load_verify_locations(ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError:
            raise StartupError(problem) from None
        return _Material(contents[0], contents[1], contents[2], context)
