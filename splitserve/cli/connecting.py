"""The flags by which the client commands reach a server."""

import argparse
import os
from typing import Any

from splitserve.servers import DEFAULT_TARGET, Tls


def add_flags(parser: Any, value_name: str, about_target: str) -> None:
    target = os.environ.get("SPLITSERVE_TARGET", DEFAULT_TARGET)
    about_token = "Any token is taken from $SPLITSERVE_TOKEN."
    parser.add_argument(
        "--target", metavar=value_name, default=target, help=f"{about_target} {about_token} Default: {target}."
    )
    parser.add_argument("--tls", action="store_true", help="Connect over TLS. Each of the next flags implies it.")
    parser.add_argument("--tls-ca", metavar="FILE", help="Trust this CA, not the public ones.")
    parser.add_argument("--tls-cert", metavar="FILE", help="A client certificate.")
    parser.add_argument("--tls-key", metavar="FILE", help="Its private key.")
    parser.add_argument("--tls-name", metavar="NAME", help="The name in the server's certificate, if not the target's.")


def tls(arguments: argparse.Namespace) -> Tls | None:
    given = Tls(arguments.tls_ca, arguments.tls_cert, arguments.tls_key, arguments.tls_name)
    return given if arguments.tls or given != Tls() else None


def token() -> str | None:
    """The first, if the variable is a server's and lists several."""
    return next(iter(os.environ.get("SPLITSERVE_TOKEN", "").replace(",", " ").split()), None)
