"""Tokens and TLS, on real servers."""

import shutil
from pathlib import Path

import grpc
import pytest

from splitserve import Client, Tls
from splitserve.v1 import GetStatusRequest, KvTransferServiceStub, TransferRequest
from tests.support.certificates import make_certificates
from tests.support.http import fetch, openai_client
from tests.support.servers import (
    Server,
    answer,
    cold_request,
    failed_start,
    free_port,
    health,
    in_two_calls,
    refused,
    sources,
    splitserve,
    ssl_context,
    together,
    wait_until,
)

TOKEN = "s3cret-Token"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("theirs"))


def mutual(files):
    return {"tls_cert": files.cert, "tls_key": files.key, "tls_client_ca": files.ca}


def identity(files):
    return Tls(files.ca, files.cert, files.key)


@pytest.fixture(scope="module")
def guarded(tiny, ours):
    client, environment = {"token": TOKEN, "tls": identity(ours)}, {"SPLITSERVE_TOKEN": f"{TOKEN},older"}
    ports = {"health_port": free_port(), "metrics_port": free_port()}
    with Server("serve", tiny, environment=environment, client=client, **ports, **mutual(ours)) as pair:
        pair.probes, pair.scraped = f"127.0.0.1:{ports['health_port']}", f"http://127.0.0.1:{ports['metrics_port']}"
        yield pair


def test_a_guarded_pair_serves_its_own_clients(guarded, unsplit, ours):
    expected = answer(unsplit.generate(cold_request(50))), (0, 50, 0)
    with Client(guarded.address, token="older", tls=identity(ours)) as client:
        for result in client.generate(cold_request(50)), in_two_calls(guarded.context, guarded, cold_request(50)):
            assert (answer(result), sources(result)) == expected
    assert (health(guarded.probes), health(guarded.address)) == ("SERVING", "UNAVAILABLE")
    assert TOKEN not in guarded.log
    assert not any(TOKEN in Path(f"/proc/{pid}/cmdline").read_text() for pid in guarded.family())


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.lower()])
def test_every_method_needs_the_token(guarded, ours, token):
    hand_off = guarded.context.prefill(cold_request(5)).context_phase_params
    with (
        Client(guarded.address, token=token, tls=identity(ours)) as generation,
        Client(guarded.context.address, token=token, tls=identity(ours)) as context,
        grpc.secure_channel(guarded.context.address, identity(ours).credentials()) as channel,
    ):
        stub, metadata = KvTransferServiceStub(channel), [("authorization", f"Bearer {token}")] if token else []
        for call in (
            lambda: generation.generate(cold_request(5)),
            lambda: generation.cancel("key"),
            generation.model_info,
            lambda: context.prefill(cold_request(5)),
            lambda: context.cancel_prefill("key"),
            lambda: context.release(hand_off),
            lambda: list(stub.Transfer(TransferRequest(), metadata=metadata)),
            lambda: stub.GetStatus(GetStatusRequest(), metadata=metadata),
        ):
            with refused("UNAUTHENTICATED", "authorization: Bearer"):
                call()
    guarded.context.release(hand_off)
    assert guarded.context.metric("requests_total", method="Transfer", status="UNAUTHENTICATED") > 0


def test_a_connection_needs_the_right_certificates(guarded, ours, theirs):
    misnamed = Tls(ours.ca, ours.cert, ours.key, "other.test")
    for tls in None, Tls(ours.ca), Tls(ours.ca, theirs.cert, theirs.key), Tls(theirs.ca, ours.cert, ours.key), misnamed:
        for address in guarded.address, guarded.context.address:
            with Client(address, token=TOKEN, tls=tls) as client, refused("UNAVAILABLE"):
                client.model_info()


def test_http_needs_the_same_token_and_certificates(guarded, ours, theirs):
    with openai_client(guarded, TOKEN) as client:
        assert client.completions.create(model="", prompt="a", max_tokens=1).usage.prompt_tokens == 1
    for headers in {}, {"Authorization": f"Bearer {TOKEN[:-1]}"}:
        for path, body in ("models", None), ("completions", {"prompt": "a"}), ("chat/completions", b"{"):
            assert fetch(f"{guarded.url}/v1/{path}", body, headers, guarded.https)[0] == 401
    for tls in Tls(ours.ca), Tls(ours.ca, theirs.cert, theirs.key), None:
        with pytest.raises(OSError):
            fetch(
                f"{guarded.url if tls else guarded.url.replace('https', 'http')}/health",
                context=tls and ssl_context(tls),
            )
    assert [fetch(f"{guarded.scraped}/{path}")[0] for path in ("metrics", "v1/models")] == [200, 404]


def test_the_commands_bring_token_and_certificates(guarded, ours):
    flags = "--target", guarded.address, f"--tls-ca={ours.ca}", f"--tls-cert={ours.cert}", f"--tls-key={ours.key}"
    assert splitserve("generate", "the dog", "--max-tokens=3", *flags, SPLITSERVE_TOKEN=TOKEN)[0] == 0
    assert splitserve("bench", "--output-tokens=2", "--requests=2", *flags, SPLITSERVE_TOKEN=TOKEN)[0] == 0
    assert "Set SPLITSERVE_TOKEN" in splitserve("chat", "hi", *flags)[2]
    assert "No such file" in splitserve("chat", "hi", "--target", guarded.address, "--tls-ca=missing.pem")[2]


def test_separate_servers_check_each_other_and_take_renewed_certificates(tiny, tmp_path, ours, theirs):
    named, renewed = (make_certificates(tmp_path / name, ["kv.test", "127.0.0.1"]) for name in ("named", "renewed"))
    port, client = free_port(), {"token": TOKEN, "tls": identity(named)}
    common = {"client": client, **mutual(named)}
    dialling = {"context": f"localhost:{port}", "context_ca": named.ca, **common}
    with together(
        lambda: Server("context", tiny, port=port, token=TOKEN, **common),
        lambda: Server("generation", tiny, token=TOKEN, context_tls_name="kv.test", **dialling),
        lambda: Server("generation", tiny, token=TOKEN, **dialling),
        lambda: Server("generation", tiny, token=["unknown", TOKEN], context_tls_name="kv.test", **dialling),
    ) as (context, generation, misnamed, unknown):
        wait_until(lambda: sources(generation.generate(cold_request(50))) == (0, 50, 0), "a transfer")
        assert sources(misnamed.generate(cold_request(50))) == sources(unknown.generate(cold_request(50))) == (0, 0, 50)
        wait_until(lambda: "UNAUTHENTICATED" in unknown.log, "the cause to be logged")
        assert context.metric("prompt_tokens_total") == 50

        with Client(generation.address, token=TOKEN, tls=identity(named)) as late:
            shutil.copy(renewed.key, named.key)  # half-way through a renewal
            assert late.model_info().vocab_size
        assert "the certificates in use are kept" in generation.log
        shutil.copy(renewed.cert, named.cert)
        shutil.copy(renewed.ca, named.ca)
        context.kill()
        with (
            Server("context", tiny, port=port, token=TOKEN, **common),
            Client(generation.address, token=TOKEN, tls=identity(renewed)) as new,
        ):
            wait_until(lambda: sources(new.generate(cold_request(50))) == (0, 50, 0), "a transfer")
        assert fetch(f"{generation.url}/health", context=ssl_context(identity(renewed)))[0] == 200


def test_bad_certificates_are_named_at_the_start(tiny, ours, theirs):
    assert "cannot read missing.pem" in failed_start("context", tiny, tls_cert="missing.pem", tls_key=ours.key)
    assert "its unencrypted key" in failed_start("context", tiny, tls_cert=ours.cert, tls_key=theirs.key)
    assert "holds no PEM certificate" in failed_start("context", tiny, **mutual(ours) | {"tls_client_ca": ours.key})
