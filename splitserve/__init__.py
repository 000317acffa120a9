"""Clients for Splitserve's servers. The messages are in `splitserve.v1`."""

from splitserve.client import AsyncClient, Client
from splitserve.requests import make_request
from splitserve.servers import Tls
from splitserve.tensors import from_tensor, to_tensor

__all__ = ["AsyncClient", "Client", "Tls", "from_tensor", "make_request", "to_tensor"]
