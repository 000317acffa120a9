"""The OpenAI API under overload, with clients that hang up or stall, and while its server stops."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.http import fetch, openai_client, unread_call
from tests.support.servers import Server, prompt_of, wait_until

LIMITS = {
    "max_requests": 3,
    "max_request_mib": 1,
    "max_open_input_mib": 1,
    "max_prompt_tokens": 500,
    "write_timeout": 1,
    "max_connection_age": 0.1,
}


@pytest.fixture(scope="module")
def server(tiny, _shared_context):
    with Server("generation", tiny, context=_shared_context.address, transfer_timeout=60, **LIMITS) as server:
        yield server


def ask(server, prompts=1, **settings):
    with openai_client(server) as client:
        return client.completions.create(model="", prompt=[prompt_of(100, seed) for seed in range(prompts)], **settings)


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_counts_until_its_client_hangs_up(server, context, stream):
    cancelled = server.metric("requests_total", status="CANCELLED")
    with context.frozen():  # so that no call can end by itself
        with unread_call(server, {"prompt": ["one", "two"], "stream": stream}):
            wait_until(lambda: server.metric("sequences_running") == 2, "both prompts")
            with pytest.raises(openai.RateLimitError, match="--max-requests") as full:
                ask(server, prompts=2)
            assert full.value.response.headers["Retry-After"] and server.metric("requests_open") == 2
        server.assert_idle()
    assert server.metric("requests_total", status="CANCELLED") == cancelled + 1
    assert len(ask(server, prompts=3).choices) == 3


def test_a_list_that_could_never_fit_is_not_worth_a_retry(server):
    status, text = fetch(f"{server.url}/v1/completions", {"prompt": [prompt_of(300)] * 2})
    assert status == 400 and "--max-prompt-tokens" in text


def test_bodies_count_while_they_arrive(server):
    large, url = {"prompt": "a", "user": "x" * 700_000}, f"{server.url}/v1/completions"
    before = server.metric("requests_total", status="RESOURCE_EXHAUSTED")
    with unread_call(server, large, missing_bytes=1), unread_call(server, large, missing_bytes=1):
        wait_until(lambda: server.metric("requests_total", status="RESOURCE_EXHAUSTED") > before, "a refusal")
    wait_until(lambda: fetch(url, large)[0] == 200, "the allowance to come back")


def test_a_body_has_a_size_and_a_time(server):
    for missing, status in (1 << 20, b"413"), (1, b"408"):
        with unread_call(server, {"prompt": "a"}, missing) as connection:
            assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_loses_its_call(server, stream):
    lost = server.metric("requests_total", status="UNAVAILABLE")
    large = {"prompt": prompt_of(900), "echo": True, "logprobs": 64, "n": 8, "stream": stream}
    with unread_call(server, large):
        wait_until(lambda: server.metric("requests_total", status="UNAVAILABLE") > lost, "the call to be given up")
        server.assert_idle()


def test_an_old_connection_is_asked_to_go(server):
    with openai_client(server) as client:
        create = client.completions.with_raw_response.create
        assert "Connection" not in create(model="", prompt="a").headers
        wait_until(lambda: create(model="", prompt="a").headers.get("Connection") == "close", "its age to count")


def test_a_call_is_logged_by_its_id_without_its_text(server):
    assert ask(server, extra_headers={"X-Request-Id": "mine-1"}, stop="private")._request_id == "mine-1"
    assert fetch(f"{server.url}/v1/models/private")[0] == 404
    wait_until(lambda: "trace_id=mine-1 method=Generate path=/v1/completions" in server.log, "the line")
    assert "private" not in server.log


def test_a_draining_server_finishes_its_calls_and_takes_no_more(server, context):
    with ThreadPoolExecutor() as threads:
        with context.frozen():
            open_call = threads.submit(ask, server, extra_body={"cache_salt": "drain", "ignore_eos": True})
            wait_until(lambda: server.metric("sequences_running"), "the call")
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: fetch(f"{server.url}/health")[0] == 503, "the drain")
            with pytest.raises(openai.InternalServerError, match="stopping"):
                ask(server)
        assert open_call.result().usage.completion_tokens == 16
    assert server.process.wait(30) == 0
