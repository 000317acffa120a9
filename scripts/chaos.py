"""Loads two context and two generation servers while they are killed, frozen, drained and restarted.

It fails unless every request ends as on one undisturbed server, no KV stays held, and memory stays flat.
"""

import argparse
import contextlib
import functools
import itertools
import random
import secrets
import signal
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.servers import running
from splitserve import Client, make_request
from splitserve.v1 import Request, Result

_FLAGS = "--threads=1", "--kv-cache-max-tokens=2048", "--transfer-timeout=2"
_SILENCE_SECONDS = 3
_FROZEN_SECONDS = 4  # long enough for both clients and transfers to give up
_STREAMS = 12
_MEMORY_GROWTH = 1.05


class Member:
    """A server that comes back on the same port."""

    def __init__(self, role: str, model: str, log: IO[bytes], *flags: str) -> None:
        self._run = functools.partial(running, role, model, *_FLAGS, *flags, log=log)
        self._life = contextlib.ExitStack()
        self.server = self._life.enter_context(self._run())
        self.address = self.server.address

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.server.process.pid)
        return [parent, *parent.children()]

    def replace(self, end: Callable[[], None]) -> int:
        """Returns the exit status of the old one."""
        end()
        status = self.server.process.wait(60)
        self.server = self._life.enter_context(self._run("--port", self.address.rpartition(":")[2]))
        return status

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        for process in (family := self.family()):
            process.suspend()
        try:
            yield
        finally:
            for process in family:
                process.resume()

    def memory(self) -> int:
        return sum(process.memory_info().rss for process in self.family())

    def holdings(self) -> float:
        with urllib.request.urlopen(f"{self.server.url}/metrics", timeout=30) as page:
            families = text_string_to_metric_families(page.read().decode())
        held = "splitserve_kv_tokens_in_use", "splitserve_requests_open"
        return sum(family.samples[0].value for family in families if family.name in held)

    def close(self) -> None:
        self._life.close()


class Trial:
    def __init__(self, arguments: argparse.Namespace, contexts: list[Member], generations: list[Member]) -> None:
        self._arguments, self._roles = arguments, {"context": contexts, "generation": generations}
        # The first of each role is only ever frozen, so that a leak has the whole run to show.
        self._veterans = contexts[0], generations[0]
        self._began, self._is_over = time.monotonic(), threading.Event()
        self.outcomes: list[str] = []
        self.blows: list[str] = []
        self.problems: list[str] = []

    def run(self, cases: list[tuple[Request, object]]) -> None:
        settings = {"retry_seconds": 120, "silence_seconds": _SILENCE_SECONDS}
        contexts, generations = ([one.address for one in members] for members in self._roles.values())
        with (
            Client(contexts, token=None, tls=None, **settings) as context,
            Client(generations, token=None, tls=None, **settings) as generation,
            ThreadPoolExecutor(_STREAMS + 2) as threads,
        ):
            try:
                streams = [threads.submit(self._load, context, generation, cases, seed) for seed in range(_STREAMS)]
                tormentors = [threads.submit(self._torment, role) for role in self._roles]
                time.sleep(self._arguments.seconds / 2)
                halfway = [member.memory() for member in self._veterans]
                for tormentor in tormentors:
                    tormentor.result()
            finally:
                self._is_over.set()
            for stream in streams:
                stream.result()
        for role, member, before in zip(self._roles, self._veterans, halfway, strict=True):
            print(f"memory of a {role} server: {before >> 20} MiB half-way, {member.memory() >> 20} MiB at the end")
            if member.memory() > before * _MEMORY_GROWTH:
                self.problems.append(f"the memory of a {role} server has grown")
        self._check_nothing_is_held()

    def _load(self, context: Client, generation: Client, cases: list[tuple[Request, object]], seed: int) -> None:
        chance = random.Random(f"{self._arguments.seed} {seed}")
        while not self._is_over.is_set():
            case, expected = chance.choice(cases)
            request = Request()
            request.CopyFrom(case)
            request.cache_salt = chance.choice(["", secrets.token_hex(8), secrets.token_hex(8)])
            try:
                hand_off = context.prefill(request).context_phase_params if chance.random() < 0.2 else None
                call = generation.stream if chance.random() < 0.8 else generation.generate_all
                results = list(call(request, hand_off=hand_off))
            except grpc.RpcError as error:
                self.outcomes.append("lost")
                self.problems.append(f"a request was lost: {error.code().name}: {error.details()}")
                continue
            perf = results[-1].perf_metrics
            known = perf.prompt_tokens_reused + perf.prompt_tokens_transferred + perf.prompt_tokens_computed
            if _essence(results) != expected:
                self.outcomes.append("different")
                self.problems.append(f"an output differs: {_essence(results)} for {expected}")
            elif known > results[-1].usage.prompt_tokens:
                self.outcomes.append("resumed")
            else:
                self.outcomes.append("prefilled locally" if perf.prompt_tokens_computed else "plain")

    def _torment(self, role: str) -> None:
        """Each kind of blow falls at least once."""
        chance = random.Random(f"{self._arguments.seed} {role}")
        veteran, other = self._roles[role]

        def drain() -> None:
            if status := other.replace(lambda: other.server.process.send_signal(signal.SIGTERM)):
                self.problems.append(f"a drained {role} server has exited with {status}")

        def freeze() -> None:
            with chance.choice([veteran, other]).frozen():
                time.sleep(_FROZEN_SECONDS)

        def lose_both() -> None:
            with veteran.frozen():
                other.replace(other.family()[1].kill)

        blows: dict[str, Callable[[], object]] = {
            "killed": lambda: other.replace(other.server.process.kill),
            "drained": drain,
            "frozen": freeze,
            "engine killed with the other frozen": lose_both,
        }
        order = itertools.chain.from_iterable(chance.sample(list(blows), len(blows)) for _ in itertools.count())
        for dealt, name in enumerate(order):
            elapsed = time.monotonic() - self._began
            is_enough = elapsed > self._arguments.seconds and len(self.outcomes) >= self._arguments.requests
            if (is_enough and dealt >= len(blows)) or self._is_over.wait(chance.uniform(0.5, 1) * self._arguments.calm):
                return
            elapsed = time.monotonic() - self._began
            print(f"{elapsed:5.0f} s  {len(self.outcomes):6} requests  {role}: {name}", flush=True)
            blows[name]()
            self.blows.append(name)

    def _check_nothing_is_held(self) -> None:
        members, deadline = [one for role in self._roles.values() for one in role], time.monotonic() + 20
        while holders := [member.address for member in members if member.holdings()]:
            if time.monotonic() > deadline:
                self.problems.append(f"KV or calls are still held by {', '.join(holders)}")
                return
            time.sleep(0.2)


def _essence(results: list[Result]) -> object:
    beams = [result.beams[0] for result in results]
    tokens = [pair for beam in beams for pair in zip(beam.output_token_ids, beam.log_probs, strict=True)]
    return tokens, "".join(beam.text for beam in beams), beams[-1].cum_log_prob, beams[-1].finish_reason


def _undisturbed(model: str, seed: int) -> list[tuple[Request, object]]:
    chance = random.Random(seed)
    with running("generation", model) as server, Client(server.address) as client:
        vocabulary = range(client.model_info().vocab_size)
        requests = [
            make_request(
                chance.choices(vocabulary, k=chance.choice([1, 10, 30, 70, 150])),
                max_tokens=chance.randint(1, 32),
                temperature=chance.choice([0, 1]),
                repetition_penalty=chance.choice([None, 1.2]),
                seed=index,
                log_probs=True,
            )
            for index in range(100)
        ]
        return [(request, _essence([client.generate(request)])) for request in requests]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--seconds", type=float, default=300, help="The least time to run for.")
    parser.add_argument("--requests", type=int, default=1000, help="The least requests to send.")
    parser.add_argument("--calm", type=float, default=12, help="The most seconds between two blows to a role.")
    parser.add_argument("--seed", type=int, default=0, help="Of the requests and the blows.")
    arguments = parser.parse_args()
    cases = _undisturbed(arguments.model, arguments.seed)
    with contextlib.ExitStack() as cleanup:
        log = cleanup.enter_context(tempfile.TemporaryFile("a+b"))

        def start_two(role: str, *flags: str) -> list[Member]:
            def start(_: int) -> Member:
                return cleanup.enter_context(contextlib.closing(Member(role, arguments.model, log, *flags)))

            with ThreadPoolExecutor(2) as threads:
                return list(threads.map(start, range(2)))

        contexts = start_two("context", "--lease-seconds=3")
        generations = start_two("generation", *(f"--context={member.address}" for member in contexts))
        trial = Trial(arguments, contexts, generations)
        trial.run(cases)
        log.seek(0)
        if b"Traceback" in (text := log.read()):
            excerpt = text[text.index(b"Traceback") :][:3000].decode()
            trial.problems.append(f"a server has logged an exception:\n{excerpt}")
    for what, items in ("requests", trial.outcomes), ("blows", trial.blows):
        print(f"{len(items)} {what}: {', '.join(f'{count} {name}' for name, count in Counter(items).most_common())}")
    print("\n".join(trial.problems[:10]) or "No request was lost or changed, and no KV is held.")
    return bool(trial.problems)


if __name__ == "__main__":
    sys.exit(main())
