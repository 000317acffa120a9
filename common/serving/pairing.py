"""What `splitserve serve` adds to the options of its two servers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from common.devices.sharing import Sharing


@dataclass(frozen=True)
class Pairing:
    sharing: Sharing = field(default_factory=Sharing)
    private_address: str | None = None  # a Unix socket to listen on as well, without TLS
    wait_for_partner: Callable[[], object] = lambda: None  # blocks until the server may take calls
