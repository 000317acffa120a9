"""Servers as processes: starting, idling, dying and stopping."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from splitserve.cli.pair import RestartBackoff
from splitserve.v1 import GenerationServiceStub
from tests.support.reflection import fetch_files
from tests.support.servers import (
    Server,
    answer,
    at_start,
    cold_request,
    command_line,
    descendants,
    failed_start,
    free_port,
    health,
    is_running,
    refused,
    sources,
    wait_until,
)


def all_end(pids):
    wait_until(lambda: not any(map(is_running, pids)), "every process to end")


def test_health_and_reflection(context, generation):
    for server, names in (context, ["ContextService", "KvTransferService"]), (generation, ["GenerationService"]):
        with grpc.insecure_channel(server.address) as channel:
            reflected = ProtoReflectionDescriptorDatabase(channel)
            for name in "", *(f"splitserve.v1.{name}" for name in names):
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == reply.SERVING
                assert not name or (name in reflected.get_services() and reflected.FindFileContainingSymbol(name))


def context_switches(pids):
    statuses = [(task / "status").read_text() for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int(line.split()[1]) for status in statuses for line in status.splitlines() if "ctxt_switches" in line)


def test_an_idle_engine_sleeps_and_ctrl_c_leaves_no_process(tiny, tmp_path):
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common')")
    words = [word for word in command_line("serve", tiny, threads=4) if word != "-P"]
    with Server("serve", tiny, words=words, folder=tmp_path) as pair:
        assert sources(pair.generate(cold_request(50))) == (0, 50, 0)
        family = pair.family()
        engines = [pid for pid in family if b"common.engine.process" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        assert (len(family), len(engines)) == (5, 2)

        def asleep():
            before = context_switches(engines)
            time.sleep(0.3)
            states = [
                (task / "stat").read_text().split()[2]
                for pid in engines
                for task in Path(f"/proc/{pid}/task").iterdir()
            ]
            return context_switches(engines) == before and set(states) == {"S"}

        wait_until(asleep, "the engines to sleep")
        os.killpg(pair.process.pid, signal.SIGINT)
        assert pair.process.wait(30) == 0
        assert not any(map(is_running, family))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_start_that_is_cut_short(tiny, tmp_path, sent):
    with subprocess.Popen(command_line("serve", tiny, cache_dir=tmp_path), stderr=subprocess.PIPE, text=True) as pair:
        wait_until(lambda: len(descendants(pair.pid)) >= 6, "the model's reader to start")
        family = descendants(pair.pid)
        pair.send_signal(sent)
        all_end(family)
        assert "Traceback" not in pair.stderr.read()


def test_when_an_engine_dies_calls_get_a_status_and_the_pair_ends(tiny):
    with Server("serve", tiny) as pair:
        family = pair.family()
        os.kill(family[-1], signal.SIGSTOP)
        with grpc.insecure_channel(pair.address) as channel:
            call = GenerationServiceStub(channel).Generate(cold_request(5))
            time.sleep(0.5)
            os.kill(family[-1], signal.SIGKILL)
            with refused("UNAVAILABLE"):
                list(call)
        assert pair.process.wait(30) != 0
        assert "engine process has died" in pair.log
        all_end(family)


def read_child_pids(server):
    return {child.pid for child in psutil.Process(server.process.pid).children()}


def test_serve_restarts_a_context_server_that_keeps_dying_and_streams_continue(tiny, unsplit):
    with Server("serve", tiny) as pair:
        stream = pair.stream(cold_request(50, max_tokens=900))
        first, context = next(stream), pair.family()[1:3]
        old_children = read_child_pids(pair)
        os.kill(context[0], signal.SIGKILL)
        wait_until(lambda: read_child_pids(pair) - old_children, "the replacement process")
        [replacement_pid] = read_child_pids(pair) - old_children
        os.kill(replacement_pid, signal.SIGKILL)  # before it is ready
        wait_until(lambda: "restarting it in 1 s" in pair.log, "the second restart to be scheduled")
        assert sources(pair.generate(cold_request(50))) == (0, 0, 50)
        assert answer(first, *stream) == answer(unsplit.generate(cold_request(50, max_tokens=900)))
        all_end(context)
        wait_until(lambda: sources(pair.generate(cold_request(50))) == (0, 50, 0), "a new context server", 60)
        family = pair.family()
    all_end(family)


def test_restart_delays_double_up_to_a_maximum_and_reset_after_a_stable_run():
    backoff = RestartBackoff()
    uptimes = [5, 0, 0, 59, 0, 0, 0, 0, 60, 0]
    assert list(map(backoff.record_exit, uptimes)) == [0, 1, 2, 4, 8, 16, 30, 30, 0, 1]


def test_a_taken_port_is_an_error(tiny, unsplit):
    assert "Address already in use" in failed_start("generation", tiny, port=unsplit.port)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in failed_start("serve", tiny, context_http_port=taken.getsockname()[1])


def test_a_starting_server_is_alive_but_not_ready_and_refuses_connections(tiny):
    port, probes = free_port(), free_port()
    with subprocess.Popen(command_line("generation", tiny, port=port, health_port=probes)) as server:
        wait_until(lambda: health(f"127.0.0.1:{probes}", "liveness") == "SERVING", "the health port")
        family = descendants(server.pid)
        os.kill(family[1], signal.SIGSTOP)  # the engine, which is still importing
        assert (health(f"127.0.0.1:{probes}"), health(f"127.0.0.1:{port}")) == ("NOT_SERVING", "UNAVAILABLE")
        with grpc.insecure_channel(f"127.0.0.1:{probes}") as channel:
            assert fetch_files(channel, file_containing_symbol="grpc.health.v1.Health.Check")
        os.kill(family[1], signal.SIGCONT)
        server.terminate()
        assert server.wait(30) == 0
        all_end(family)


@pytest.mark.parametrize(("quota", "threads"), [("350000 100000", 3), ("max 100000", 6)])
def test_threads_follow_a_containers_cpu_quota(tiny, tmp_path, quota, threads):
    """The server is shown a machine of six cores, and control groups of our own."""
    (tmp_path / "cpu.max").write_text(quota)
    patch = f"""
        import os, pathlib, common.resources
        os.sched_getaffinity = lambda _: set(range(6))
        common.resources._CGROUPS = pathlib.Path({str(tmp_path)!r})
    """
    with Server("context", tiny, device="cpu", environment=at_start(tmp_path, patch)) as server:
        assert f"on cpu with {threads} thread" in server.log
