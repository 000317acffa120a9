"""What the log and the metrics say of a request."""

import json
import re
import subprocess
from pathlib import Path

import grpc
import pytest

from common.processes import stop_child
from splitserve import Client
from splitserve.v1 import GenerationServiceStub
from tests.support.servers import Server, cold_request, command_line, in_two_calls, refused, wait_until
from tests.support.ways import with_fields


@pytest.fixture(scope="module")
def pair(tiny):
    with Server("serve", tiny, log_format="json") as pair:
        yield pair


def lines(pair, **tags):
    return [line for line in map(json.loads, pair.log.splitlines()) if tags.items() <= line.items()]


def test_histograms_count_each_request_and_gap_once(pair):
    assert len(list(pair.stream(cold_request(300, max_tokens=10, num_return_sequences=2)))) >= 2
    for server in pair, pair.context:
        wait_until(lambda server=server: server.metric("request_seconds_count") == 1, "the call to be counted")
        for name in "queue", "prefill", "time_to_first_token", "kv_transfer":
            assert server.metric(f"{name}_seconds_count") == 1
        queue, prefill, first = (
            server.metric(f"{name}_seconds_sum") for name in ("queue", "prefill", "time_to_first_token")
        )
        assert 0 < server.metric("kv_transfer_seconds_sum") < first == pytest.approx(queue + prefill)
    assert (pair.metric("inter_token_seconds_count"), pair.context.metric("inter_token_seconds_count")) == (18, 0)


def test_the_docs_list_every_metric(pair):
    documented = set(re.findall(r"`(\w+)`", Path("docs/metrics.md").read_text()))
    for server in pair, pair.context:
        exported = set(re.findall(r"^# TYPE splitserve_(\w+)", server.metrics_page(), re.MULTILINE))
        assert len(exported) > 15 and exported <= documented


def test_a_request_can_be_followed_through_both_servers(pair):
    with grpc.insecure_channel(pair.address) as channel:
        list(GenerationServiceStub(channel).Generate(cold_request(40), metadata=[("x-request-id", "mine-1")]))
    wait_until(lambda: len(lines(pair, trace_id="mine-1")) == 2, "both lines")
    assert lines(pair, trace_id="mine-1", source="context", method="Transfer", status="OK", computed=40)
    assert lines(pair, trace_id="mine-1", source="generation", status="OK", transferred=40, generated=12)

    joint = in_two_calls(pair.context, pair, cold_request(41)).perf_metrics.disagg_id
    wait_until(lambda: len(lines(pair, disagg_id=joint)) == 2, "both calls")
    [generate] = lines(pair, disagg_id=joint, method="Generate")
    wait_until(lambda: lines(pair, trace_id=generate["trace_id"], method="Transfer", reused=41), "the transfer")


def test_no_text_of_a_client_is_logged(pair):
    secret = "zebra"
    request = with_fields(cold_request(f"the {secret}", stop=secret, cache_salt=secret), request_key=secret)
    pair.generate(request)
    for bad in with_fields(cold_request(5), model=secret), cold_request(5, regex=f"({secret}"):
        with pytest.raises(grpc.RpcError, match=secret):
            pair.generate(bad)
    with refused("INVALID_ARGUMENT"):
        pair.generate(cold_request([{"role": "robot", "content": secret}]))
    with grpc.insecure_channel(pair.address) as channel:
        list(GenerationServiceStub(channel).Generate(request, metadata=[("x-request-id", f'" {secret} status=OK')]))
    assert lines(pair, status="NOT_FOUND") and secret not in pair.log


def test_a_log_that_nobody_reads_stalls_no_call(tiny):
    server = subprocess.Popen(command_line("generation", tiny), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        with Client(re.search(r"ready on (\S+),", server.stdout.readline().decode())[1]) as client:
            for _ in range(1000):  # more lines than a pipe holds
                client.model_info(timeout=10)
            server.stderr.read1(1 << 20)
            client.model_info()
            assert any(b"lines_dropped=" in line for line in server.stderr)
    finally:
        stop_child(server)
