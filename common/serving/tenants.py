"""A caller's bearer token decides its tenant. Tenants share no cached KV, sent adapters or request keys."""

import hashlib
from contextvars import ContextVar

# Of the call that is being handled: empty without a token, and otherwise a digest that only its holder can compute.
current_tenant: ContextVar[bytes] = ContextVar("current_tenant", default=b"")


def parse_bearer_token(authorization: str) -> bytes:
    """Empty if the header has another scheme."""
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


def identify_tenant(authorization: str) -> None:
    """Also without --token, since a gateway in front may have checked the header."""
    token = parse_bearer_token(authorization)
    current_tenant.set(token and hashlib.sha256(b"splitserve tenant\0" + token).digest())


def scope_to_tenant(name: str) -> str:
    """Returns a key for the caller's `name` that equals none of another tenant's."""
    return f"{current_tenant.get().hex()}:{name}"
