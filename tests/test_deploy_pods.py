"""Real servers, started as the chart's pods would be, and all in deploy/ that talks to them."""

import base64
import concurrent.futures
import contextlib
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from common.serving.health import LIVENESS
from splitserve.v1 import GenerationServiceStub
from tests.support.certificates import make_certificates
from tests.support.pods import Pod
from tests.support.servers import cold_request, free_port, refused, sources, wait_until
from tests.support.tools import (
    ALERTS,
    CHART,
    DASHBOARD,
    compose_services,
    label_text,
    promtool_test,
    render,
    tool,
)

GHZ = [sys.executable, "-m", "tests.support.mock_ghz"]
CONFIGS = sorted(path.stem for path in Path("deploy/ghz").glob("*.json"))
# Readiness in the place of liveness would have a pod killed while it downloads its model.
PROBES = {"startupProbe": LIVENESS, "livenessProbe": LIVENESS, "readinessProbe": None}


@contextlib.contextmanager
def running_release(model, folder, values, secrets=None):
    values = values | {
        "image": "splitserve:test",
        "model": "/models",
        "volumes": [{"name": "models", "hostPath": {"path": model}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "options": {"threads": 1, "kv-cache-max-tokens": 16384},
        "loadTest": {"image": "ghz:test"},
    }
    objects = render(values) | (secrets or {})
    context = Pod(objects["Deployment", "llm-context"], objects, folder / "context")
    generation = Pod(objects["Deployment", "llm-generation"], objects, folder / "generation", [context])
    job = Pod(objects["Job", "llm-load-test"], objects, folder / "job", [generation])
    with contextlib.ExitStack() as started, concurrent.futures.ThreadPoolExecutor() as threads:
        starts = [threads.submit(lambda pod=pod: started.enter_context(pod.start())) for pod in (context, generation)]
        servers = dict(zip(("context", "generation"), (start.result() for start in starts), strict=True))
        for role, pod in ("context", context), ("generation", generation):
            servers[role].url = f"http://127.0.0.1:{pod.port('metrics')}"  # as a scraper has no certificate
        wait_until(lambda: servers["generation"].metric("context_servers", state="ready"), "the context server")
        yield SimpleNamespace(pods={"context": context, "generation": generation}, job=job, **servers)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    with running_release(tiny, tmp_path_factory.mktemp("plain"), {}) as release:
        yield release


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    files = make_certificates(folder, names=["llm.test"])
    contents = {"ca.crt": files.ca, "tls.crt": files.cert, "tls.key": files.key}
    secret = {"data": {key: base64.b64encode(Path(file).read_bytes()) for key, file in contents.items()}}
    values = {"tls": {"secret": "tls", "serverName": "llm.test", "mutual": True}}
    with running_release(tiny, folder, values, {("Secret", "tls"): secret}) as release:
        release.files = files
        yield release


@pytest.fixture(params=["plain", "guarded"])
def release(request):
    return request.getfixturevalue(request.param)


def token_of(release):
    return release.pods["generation"].variables["SPLITSERVE_TOKEN"]


def generate(channel, token):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with channel:
        [result] = GenerationServiceStub(channel).Generate(cold_request(70), metadata=metadata, timeout=30)
    return sources(result)


def test_the_pods_pass_their_probes(release):
    for pod in release.pods.values():
        assert {probe: pod.container[probe]["grpc"].get("service") for probe in PROBES if pod.passes(probe)} == PROBES


def test_by_default_a_call_needs_the_token(plain):
    assert generate(grpc.insecure_channel(plain.generation.address), token_of(plain)) == (0, 70, 0)
    with refused("UNAUTHENTICATED"):
        generate(grpc.insecure_channel(plain.generation.address), None)


def test_with_mutual_tls_a_call_needs_a_certificate_too(guarded):
    def channel(*files):
        credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() for file in files))
        options = [("grpc.ssl_target_name_override", "llm.test")]
        return grpc.secure_channel(guarded.generation.address, credentials, options)

    files = guarded.files
    assert generate(channel(files.ca, files.key, files.cert), token_of(guarded)) == (0, 70, 0)
    with refused("UNAVAILABLE"):
        generate(channel(files.ca), token_of(guarded))


def assert_two_cold_calls(release, config, words, **variables):
    def counts():
        metric = release.generation.metric
        prompt = (metric("prompt_tokens_total", source=source) for source in ("reused", "computed"))
        return metric("requests_total", status="OK"), metric("generated_tokens_total"), *prompt

    tool("grpcurl")
    tokens = json.loads(Path(f"deploy/ghz/{config}.json").read_text())["data"]["max_tokens"]
    calls, generated, *not_transferred = counts()
    ended = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0, ended.stderr
    assert counts() == (calls + 2, generated + 2 * tokens, *not_transferred)


@pytest.mark.parametrize("config", CONFIGS)
def test_make_load_test_makes_calls_that_no_cache_answers(plain, config):
    words = "make", "load-test", f"GHZ={' '.join(GHZ)}", f"CONFIG={config}", f"TARGET={plain.generation.address}"
    assert_two_cold_calls(plain, config, words, SPLITSERVE_TOKEN=f"{token_of(plain)},old")


def test_the_load_test_job_gets_through(release):
    assert_two_cold_calls(release, "streams", [*GHZ, *release.job.arguments])


def scrape(release):
    """(name, labels, value), with the labels that the monitor adds."""
    for role, pod in release.pods.items():
        target = {"namespace": "serving", "job": "splitserve", "role": role, "instance": role}
        with urllib.request.urlopen(f"http://127.0.0.1:{pod.port('metrics')}/metrics", timeout=10) as page:
            for family in text_string_to_metric_families(page.read().decode()):
                yield from ((sample.name, sample.labels | target, sample.value) for sample in family.samples)


@pytest.fixture(scope="module")
def exported(plain):
    generate(grpc.insecure_channel(plain.generation.address), token_of(plain))
    return list(scrape(plain))


def dashboard_queries():
    panels = json.loads(Path(DASHBOARD).read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$job", "splitserve").replace("$__rate_interval", "5m") for query in queries]


def test_queries_use_only_names_and_labels_that_are_exported(exported):
    rules = yaml.safe_load(Path(ALERTS).read_text())["groups"][0]["rules"]
    for query in [*dashboard_queries(), *(rule["expr"] for rule in rules)]:
        selectors = re.findall(r"(splitserve_\w+)\{(.*?)\}", query)
        assert len(selectors) == query.count("splitserve_") > 0
        grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
        for metric, text in selectors:
            wanted = dict(re.findall(r'(\w+)(?:=|=~|!=)"(.*?)"', text))
            # A status has a series only once a call has ended with it.
            statuses = wanted.pop("status", None)
            assert not statuses or set(statuses.split("|")) <= grpc.StatusCode.__members__.keys(), query
            needed = grouped | ({"status"} if statuses else set())
            found = [labels for name, labels, _ in exported if name == metric and wanted.items() <= labels.items()]
            assert found, query
            assert needed <= found[0].keys(), query
        if limit := re.search(r"(\w+_bucket).* > (\S+)", query):
            assert limit[2] in {labels["le"] for name, labels, _ in exported if name == limit[1]}, query


def test_every_dashboard_query_finds_data(exported, tmp_path):
    series = [
        {"series": f"{name}{{{label_text(labels)}}}", "values": f"0+{value:f}x5"} for name, labels, value in exported
    ]
    checks = [
        {"expr": f"group({query})", "eval_time": "5m", "exp_samples": [{"labels": "{}", "value": 1}]}
        for query in dashboard_queries()
    ]
    assert "SUCCESS" in promtool_test(
        tmp_path, [], [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    )


def test_the_autoscalers_read_gauges_of_their_roles(exported):
    for role in "context", "generation":
        metric = yaml.safe_load(Path(CHART, "values.yaml").read_text())[role]["autoscaling"]["metric"]
        assert (metric, role) in {(name, labels["role"]) for name, labels, _ in exported}


def test_the_compose_health_check_tells_a_ready_server_from_none(plain):
    kind, python, *words = compose_services("compose.yaml")["context"]["healthcheck"]["test"]
    assert (kind, python) == ("CMD", "python3")

    def status(port):
        variables = {"SPLITSERVE_HEALTH_PORT": str(port)}
        return subprocess.run([sys.executable, *words], env=variables, capture_output=True, timeout=30).returncode

    assert (status(plain.pods["context"].port("health")), status(free_port())) == (0, 1)
