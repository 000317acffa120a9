"""Real server processes on loopback, and what tests ask of them."""

import contextlib
import itertools
import os
import random
import re
import secrets
import signal
import socket
import ssl
import subprocess
import tempfile
import textwrap
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from common.processes import python_module, stop_child
from splitserve import Client, make_request
from tests.support.checkpoints import VOCABULARY
from tests.support.target import DEVICE


def command_line(command, model, **options):
    options = {
        "port": 0,
        "http_port": 0,
        "device": DEVICE,
        "kv_cache_max_tokens": 16384,
    } | options
    if command == "serve":
        options.setdefault("context_port", 0)
    words = python_module("splitserve", command, "--model", model)
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}={one}" for one in (value if isinstance(value, list) else [value])]
    return words


def ssl_context(tls):
    context = ssl.create_default_context(cafile=tls.ca)
    context.check_hostname = tls.server_name is None
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context


class Endpoint(Client):
    """Its client does not retry, so that no failure is hidden."""

    def __init__(self, address, url, **client):
        super().__init__(address, retry_seconds=0, **client)
        self.address, self.port, self.url = address, int(address.split(":")[1]), url
        self.https = ssl_context(client["tls"]) if "tls" in client else None

    def metrics_page(self):
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=10, context=self.https) as page:
            return page.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.metrics_page())
        samples = [sample for family in families for sample in family.samples if sample.name == f"splitserve_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def assert_idle(self):
        gauges = "requests_open", "kv_tokens_in_use", "sequences_running", "sequences_waiting"
        wait_until(lambda: not any(map(self.metric, gauges)), f"{self.address} to hold nothing")


class Server(Endpoint):
    """For `serve`, this is the generation server and `.context` the other."""

    def __init__(self, command, model, *, environment=None, folder=None, words=None, client=None, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        words = words or command_line(command, model, **options)
        environment = os.environ | (environment or {})
        self.process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=self._log, text=True, env=environment, cwd=folder, process_group=0
        )
        try:
            if command == "serve":
                self.context = Endpoint(*self._next_announcement(), **client or {})
            super().__init__(*self._next_announcement(), **client or {})
            self._family_at_start = self.family()
        except BaseException:
            stop_child(self.process)
            raise

    def _next_announcement(self):
        ready = re.search(r"ready on (\S+),.* metrics on (\S+)/metrics", self.process.stdout.readline())
        assert ready, self.log
        return ready.groups()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def family(self):
        """The ids of its process and all below it."""
        return descendants(self.process.pid)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        """With its children, which may be frozen."""
        for pid in self._family_at_start:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def close(self):
        super().close()
        stop_child(self.process)
        self.process.stdout.close()
        assert "Traceback" not in self.log, self.log


def descendants(pid):
    children = [
        word for task in Path(f"/proc/{pid}/task").iterdir() for word in (task / "children").read_text().split()
    ]
    return [pid, *(below for child in children for below in descendants(int(child)))]


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


def at_start(folder, code):
    """An environment in which each Python process first runs this code."""
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code))
    return {"PYTHONPATH": str(folder)}


def _own_ports():
    """Each worker has a block of its own, below the ports that the system hands out to whoever asks for any."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    block = range(10000 + 500 * worker, 10500 + 500 * worker)
    return itertools.cycle(random.SystemRandom().sample(block, len(block)))


_OWN_PORTS = _own_ports()


def free_port(host="127.0.0.1"):
    """It stays free until the server that is told of it has started."""
    for port in itertools.islice(_OWN_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server((host, port)):
            return port
    raise AssertionError(f"no port is free on {host}")


def health(address, service=""):
    """The name of the status, or of the error."""
    with grpc.insecure_channel(address) as channel:
        try:
            reply = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=10)
        except grpc.RpcError as error:
            return error.code().name
    return reply.ServingStatus.Name(reply.status)


@contextlib.contextmanager
def together(*starts):
    """Starts servers side by side, which takes half the time."""
    with contextlib.ExitStack() as servers:
        with ThreadPoolExecutor(len(starts)) as threads:
            started = [threads.submit(lambda start=start: servers.enter_context(start())) for start in starts]
        yield [one.result() for one in started]


def failed_start(command, model, **options):
    ended = subprocess.run(command_line(command, model, **options), capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr


def splitserve(*words, typed="", **environment):
    command = python_module("splitserve", *words)
    ended = subprocess.run(command, input=typed.encode(), capture_output=True, env=os.environ | environment, timeout=60)
    return ended.returncode, ended.stdout.decode(), ended.stderr.decode()


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(1, VOCABULARY), k=length)


def cold_request(prompt, **settings):
    """Sampled with a seed, without an end token, and under a salt that no cache has seen."""
    defaults = {"max_tokens": 12, "temperature": 1.0, "seed": 5, "end_id": -1, "log_probs": True}
    return make_request(
        prompt_of(prompt) if isinstance(prompt, int) else prompt,
        **defaults | {"cache_salt": secrets.token_hex(8)} | settings,
    )


def answer(*results):
    """What must be the same, bit for bit, however a request is served. Streamed results are joined."""
    beams = [result.beams[0] for result in results]
    return {
        "ids": [token for beam in beams for token in beam.output_token_ids],
        "log_probs": [value for beam in beams for value in beam.log_probs],
        "text": "".join(beam.text for beam in beams),
        "cum_log_prob": beams[-1].cum_log_prob,
        "finish_reason": beams[-1].finish_reason,
        "usage": (results[-1].usage.prompt_tokens, results[-1].usage.completion_tokens),
    }


def sources(result):
    """Prompt tokens (reused, transferred, computed)."""
    perf = result.perf_metrics
    return perf.prompt_tokens_reused, perf.prompt_tokens_transferred, perf.prompt_tokens_computed


def in_two_calls(context, generation, request):
    return generation.generate(request, hand_off=context.prefill(request).context_phase_params)


@contextlib.contextmanager
def refused(status, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == status, caught.value
    for word in words:
        assert str(word) in caught.value.details()
