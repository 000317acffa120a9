"""Several context servers behind one name, as they come, go and fill up."""

import contextlib
import functools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve import Client
from tests.support.servers import (
    Server,
    answer,
    at_start,
    cold_request,
    free_port,
    in_two_calls,
    prompt_of,
    refused,
    sources,
    together,
    wait_until,
)

HOSTS = "127.0.0.2", "127.0.0.3"
# In the servers, the name resolves to what a file lists. No name server is asked.
RESOLVER = """
    import pathlib, socket
    real = socket.getaddrinfo

    def resolve(host, port, *arguments, **settings):
        if host != "context.test":
            return real(host, port, *arguments, **settings)
        hosts = pathlib.Path({file!r}).read_text().split()
        if hosts in ([], ["outage"]):
            raise socket.gaierror(socket.EAI_AGAIN if hosts else socket.EAI_NONAME, "no answer")
        return [entry for host in hosts for entry in real(host, port, *arguments, **settings)]

    socket.getaddrinfo = resolve
"""


class Fleet:
    def __init__(self, tiny, folder):
        self.port, self._file = free_port(HOSTS[0]), folder / "hosts"
        self._file.write_text(" ".join(HOSTS))
        environment = at_start(folder, RESOLVER.format(file=str(self._file)))
        name = f"context.test:{self.port}"
        self.new_generation = functools.partial(Server, "generation", tiny, context=name, environment=environment)
        self.new_context = lambda host: Server("context", tiny, host=host, port=self.port, max_num_tokens=16)

    def list(self, *hosts):
        self._file.with_suffix(".new").write_text(" ".join(hosts))
        self._file.with_suffix(".new").replace(self._file)

    def settle(self, ready):
        for server in self.generation, self.strict:
            wait_until(lambda s=server: s.metric("context_servers", state="ready") == ready, f"{ready} to be ready")

    def transfers(self):
        return [server.metric("requests_total", method="Transfer", status="OK") for server in self.contexts]

    def sender_of(self, serve):
        """Which context server got the transfer, and the result."""
        before, result = self.transfers(), serve()
        wait_until(lambda: self.transfers() != before, "the transfer to be counted")
        return [now > then for now, then in zip(self.transfers(), before, strict=True)].index(True), result


@pytest.fixture(scope="module")
def _fleet(tiny, tmp_path_factory):
    fleet = Fleet(tiny, tmp_path_factory.mktemp("fleet"))
    with together(
        lambda: fleet.new_generation(transfer_timeout=2),
        lambda: fleet.new_generation(transfer_timeout=2, local_prefill="never"),
        *(functools.partial(fleet.new_context, host) for host in HOSTS),
    ) as (fleet.generation, fleet.strict, *fleet.contexts):
        yield fleet
        for server in fleet.contexts:  # some are replacements
            server.close()


@pytest.fixture
def fleet(_fleet):
    _fleet.list(*HOSTS)
    _fleet.settle(2)
    yield _fleet
    for server in _fleet.generation, _fleet.strict, *_fleet.contexts:
        server.assert_idle()


def test_a_conversation_returns_to_its_cache_through_any_generation_server(fleet):
    firsts = []
    for seed in range(12):
        prompt = prompt_of(300, seed)
        opening = cold_request(prompt)
        sender, _ = fleet.sender_of(functools.partial(fleet.generation.generate, opening))
        firsts.append((sender, cold_request(prompt + prompt_of(30), cache_salt=opening.cache_salt)))
    fleet.list(*HOSTS, "127.0.0.4")  # once the other has seen this, it has had their status as well
    wait_until(lambda: fleet.strict.metric("context_servers") == 3, "the name to be resolved again")
    fleet.list(*HOSTS)
    wait_until(lambda: fleet.strict.metric("context_servers") == 2, "the name to be resolved again")
    for sender, next_turn in firsts:
        computed = fleet.contexts[sender].metric("prompt_tokens_total", source="computed")
        assert fleet.sender_of(functools.partial(fleet.strict.generate, next_turn))[0] == sender
        assert fleet.contexts[sender].metric("prompt_tokens_total", source="computed") == computed + 30


def test_a_burst_is_spread_even_if_it_shares_a_prefix(fleet):
    before, shared = fleet.transfers(), prompt_of(128)
    requests = [cold_request(shared + prompt_of(800, seed), cache_salt="burst") for seed in range(12)]
    with ThreadPoolExecutor(12) as threads:
        assert not any(sources(result)[2] for result in threads.map(fleet.generation.generate, requests))
    assert all(now - then >= 3 for now, then in zip(fleet.transfers(), before, strict=True))


def test_the_load_of_other_callers_counts(fleet):
    busy, free = fleet.contexts
    with ThreadPoolExecutor(40) as threads:
        calls = [threads.submit(busy.prefill, cold_request(1000)) for _ in range(40)]
        wait_until(lambda: busy.metric("prompt_tokens_backlog") > 20000, "the calls to arrive")
        senders = []

        def is_avoided():
            if sum(not call.done() for call in calls) < 20:
                calls.extend(threads.submit(busy.prefill, cold_request(1000)) for _ in range(10))
            senders.append(fleet.sender_of(lambda: fleet.generation.generate(cold_request(5, max_tokens=1)))[0])
            return senders[-10:] == [1] * 10

        wait_until(is_avoided, "the busy server to be avoided")
    for call in calls:
        busy.release(call.result().context_phase_params)
    assert free.metric("prompt_tokens_backlog") == 0


def test_a_hand_off_reaches_the_server_that_holds_its_kv(fleet):
    for holder in 0, 1, 1, 0, 0, 1:
        # It is too short for a block, so only the hand-off can tell.
        serve = functools.partial(in_two_calls, fleet.contexts[holder], fleet.generation, cold_request(30))
        sender, result = fleet.sender_of(serve)
        assert (sender, sources(result)) == (holder, (0, 30, 0))

    fleet.list(HOSTS[0])
    fleet.settle(1)
    fleet.list(*HOSTS)  # too new to be known, but for the hand-off
    assert fleet.sender_of(lambda: in_two_calls(fleet.contexts[1], fleet.generation, cold_request(30)))[0] == 1


def test_a_client_of_several_context_servers_releases_on_the_right_one(fleet):
    with Client([server.address for server in fleet.contexts]) as client:
        hand_offs = [client.prefill(cold_request(30)).context_phase_params for _ in range(2)]
        assert {one.disagg_info_endpoint for one in hand_offs} == {server.address for server in fleet.contexts}
        for hand_off in hand_offs:
            client.release(hand_off)
    wait_until(lambda: not any(server.metric("kv_tokens_in_use") for server in fleet.contexts), "the leases to end", 10)


def test_addresses_follow_the_name_but_outlast_an_outage(fleet):
    fleet.list(HOSTS[1])
    fleet.settle(1)
    assert {fleet.sender_of(lambda: fleet.generation.generate(cold_request(9)))[0] for _ in range(8)} == {1}
    fleet.list("outage")
    with pytest.raises(AssertionError):
        wait_until(lambda: not fleet.generation.metric("context_servers"), "the address to go", seconds=2.5)
    fleet.list()
    fleet.settle(0)
    assert sources(fleet.generation.generate(cold_request(9))) == (0, 0, 9)
    with refused("UNAVAILABLE", "context.test", "has no address"):
        fleet.strict.generate(cold_request(9))
    fleet.list(HOSTS[0])
    assert sources(fleet.strict.generate(cold_request(9))) == (0, 9, 0)


def amid_a_transfer(fleet, server, threads):
    """Calls, and a context server that is in the middle of one. Its engine is held, so that it stays there."""
    victim, sent = fleet.contexts[0], fleet.contexts[0].metric("kv_transfer_bytes_total")
    calls, engine = [], victim.family()[1]
    while True:
        calls += [threads.submit(server.generate, cold_request(1000)) for _ in range(6)]
        wait_until(lambda sent=sent: victim.metric("kv_transfer_bytes_total") > sent, "KV to flow")
        os.kill(engine, signal.SIGSTOP)
        time.sleep(0.2)
        if victim.metric("requests_open"):
            return calls, victim, engine
        os.kill(engine, signal.SIGCONT)
        sent = victim.metric("kv_transfer_bytes_total")


@pytest.mark.parametrize("blow", [signal.SIGSTOP, signal.SIGTERM, signal.SIGKILL])
def test_requests_outlive_a_context_server_and_it_is_taken_back(fleet, unsplit, blow):
    expected, failures = answer(unsplit.generate(cold_request(1000))), fleet.strict.metric("transfer_failures_total")
    with ThreadPoolExecutor(6) as threads:
        calls, victim, engine = amid_a_transfer(fleet, fleet.strict, threads)
        victim.process.send_signal(blow)
        with contextlib.suppress(ProcessLookupError):
            os.kill(engine, signal.SIGCONT)
        assert all((answer(call.result()), sources(call.result())) == (expected, (0, 1000, 0)) for call in calls)
    assert blow == signal.SIGTERM or fleet.strict.metric("transfer_failures_total") > failures
    fleet.settle(1)
    failures = fleet.strict.metric("transfer_failures_total")
    for _ in range(6):
        fleet.strict.generate(cold_request(9))
    assert fleet.strict.metric("transfer_failures_total") == failures, "a server that is down was asked"

    place = fleet.contexts.index(victim)
    if blow == signal.SIGSTOP:
        victim.process.send_signal(signal.SIGCONT)
    else:
        assert victim.process.wait(30) == (0 if blow == signal.SIGTERM else -blow)
        victim.close()
        fleet.contexts[place] = fleet.new_context(HOSTS[place])
    wait_until(lambda: fleet.sender_of(lambda: fleet.strict.generate(cold_request(9)))[0] == place, "it to get work")


def test_with_every_context_server_frozen_requests_are_run_here_or_refused(fleet, unsplit):
    expected = answer(unsplit.generate(cold_request(50)))
    timeouts = fleet.generation.metric("local_prefill_fallbacks_total", reason="timeout")
    with fleet.contexts[0].frozen(), fleet.contexts[1].frozen(), ThreadPoolExecutor(1) as threads:
        call = threads.submit(fleet.generation.generate, cold_request(50))
        with refused("UNAVAILABLE", "--local-prefill is never", *HOSTS):
            fleet.strict.generate(cold_request(50))
        assert (answer(call.result()), sources(call.result())) == (expected, (0, 0, 50))
        assert fleet.generation.metric("local_prefill_fallbacks_total", reason="timeout") == timeouts + 1
