"""Finds the context servers that --context names, and chooses among them. No other address is ever dialled."""

import asyncio
import contextlib
import functools
import logging
import random
import socket
from dataclasses import dataclass

from common.serving.front_end import FrontEnd
from common.serving.ports import join_address
from common.transfer.blocks import PromptBlocks
from generation_server.failures import Failure
from generation_server.link import Dialler
from generation_server.peer import Peer
from generation_server.routine import Routine

log = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2
_LOOK_SECONDS = 0.25  # that a request waits for a server that may just have come up
_FIRST_LOOK_SECONDS = 2
_NO_SUCH_NAME = socket.EAI_NONAME, socket.EAI_NODATA


@dataclass
class Need:
    """What one request's choice of server depends on."""

    blocks: PromptBlocks
    holder: bytes | None  # the boot id of the server that made its hand-off
    numerics_id: str | None = None  # of the KV that it has been given from the cache


class Peers:
    def __init__(self, front_end: FrontEnd, dialler: Dialler) -> None:
        self._dialler, self._card = dialler, front_end.card
        self._addresses: dict[str, dict[str, str]] = {}  # for each name, its addresses and their host
        self._peers: dict[str, Peer] = {}
        self._resolving = [
            Routine(self._dialler, functools.partial(self._resolve, name), _RESOLVE_SECONDS)
            for name in front_end.options.context
        ]
        self._names = front_end.options.context
        servers = front_end.metrics.gauge("context_servers", "The addresses that --context resolves to.", ["state"])
        for state in "ready", "down", "mismatch":
            servers.labels(state).set_function(functools.partial(self._count, state))

    async def start(self) -> None:
        await self._look(_FIRST_LOOK_SECONDS, insists=False)

    async def aclose(self) -> None:
        await self._dialler.stop_chores()

    def best_first(self, need: Need) -> list[Peer]:
        """Those that are ready. After the holder of a hand-off comes whoever would be done with the prompt soonest."""

        def rank(peer: Peer) -> tuple[float, ...]:
            identity = peer.identity
            is_other_numerics = need.numerics_id not in (None, identity.numerics_id)
            work = peer.work_until_done(need.blocks)
            return identity.boot_id != need.holder, peer.is_doubtful, is_other_numerics, work, random.random()

        return sorted((peer for peer in self._peers.values() if not peer.trouble), key=rank)

    def troubles(self) -> dict[str, Failure]:
        """Why the others are not ready. It is not empty if none is."""
        unknown = Failure("unavailable", "the name has no address")
        of_names = {name: unknown for name in self._names if not self._addresses.get(name)}
        return {address: peer.trouble for address, peer in self._peers.items() if peer.trouble} | of_names

    async def look_for(self, need: Need) -> None:
        """If no server is ready, or the holder is unknown, one may have come up since the last look."""
        ready = {peer.identity.boot_id for peer in self._peers.values() if not peer.trouble}
        if not ready or (need.holder is not None and need.holder not in ready):
            await self._look(_LOOK_SECONDS, insists=need.holder is not None)

    async def _look(self, seconds: float, insists: bool) -> None:
        """What is silent already is not waited for."""

        async def run_all(routines: list[Routine]) -> None:
            due = [one for one in routines if one.running_for < seconds and (insists or not one.has_just_run)]
            await asyncio.gather(*(routine.run_now() for routine in due))

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await run_all(self._resolving)
                peers = self._peers.values()
                await run_all([peer.polling for peer in peers if not peer.trouble or peer.trouble.reason != "timeout"])

    def _count(self, state: str) -> int:
        return sum(peer.state == state for peer in list(self._peers.values()))

    async def _resolve(self, name: str) -> None:
        try:
            addresses = await _addresses_of(name)
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_SUCH_NAME and name in self._addresses:
                return  # the name server is in trouble, not the context servers
            addresses = {}
        if not addresses and self._addresses.get(name) != {}:
            log.warning("--context %s has no address", name)
        self._addresses[name] = addresses
        hosts = {address: host for known in self._addresses.values() for address, host in known.items()}
        for address in self._peers.keys() - hosts.keys():
            log.info("the context server at %s has left --context", address)
            self._peers.pop(address).forget()
        for address in hosts.keys() - self._peers.keys():
            self._peers[address] = Peer(self._dialler, address, hosts[address], self._card)


async def _addresses_of(name: str) -> dict[str, str]:
    if name.startswith("unix:/"):
        return {name: "localhost"}
    host, _, port = name.rpartition(":")
    host = host.strip("[]")
    found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    return {join_address(str(address[0]), int(port)): host for *_, address in found}
