"""The Helm chart, installed into a real API server. No pod runs here."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import running_cluster
from tests.support.tools import CHART, DASHBOARD, attempt, render, run

LEAST = {"image": "splitserve:test"}
PEER = {"namespaceSelector": {"matchLabels": {"team": "a"}}}
TERM = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
ROLE = {
    "replicas": 3,
    "gpu": "nvidia.com/gpu",
    "resources": {"limits": {"cpu": 8, "memory": "32Gi"}, "requests": {"cpu": 4}},
    "options": {"max-batch-size": 16},
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "50%"},
    "maxDisrupted": "25%",
    "autoscaling": {"enabled": True, "maxReplicas": 5, "metric": "load", "averageValue": 2000000},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]}}},
    "runtimeClassName": "nvidia",
}
EVERYTHING = {
    "image": "splitserve:cuda",
    "imagePullPolicy": "Always",
    "imagePullSecrets": [{"name": "pull"}],
    "model": "/models/one",
    "hubTokenSecret": "hub",
    "cache": {"persistentVolumeClaim": {"claimName": "cache"}},
    "options": {"deterministic": True},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models", "readOnly": True}],
    "podAnnotations": {"team": "a"},
    "podSecurityContext": {"runAsUser": 20000},
    "clusterDomain": "cluster.test",
    "preStopSeconds": 10,
    "drainSeconds": 300,
    "token": {"existingSecret": "ours"},
    "tls": {"secret": "tls", "serverName": "llm.test", "mutual": True},
    "networkPolicy": {"clients": [PEER], "contextClients": [PEER], "scrapers": [PEER]},
    "context": ROLE,
    "generation": ROLE | {"service": {"type": "LoadBalancer", "annotations": {"team": "a"}}},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}},
    "loadTest": {"image": "ghz:test", "config": "rate", "args": ["--rps=5"]},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def defaults():
    return render(LEAST)


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def install(cluster, release, namespace, values):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.call("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
    cluster.helm("install", release, CHART, f"--namespace={namespace}", values=values)


def admitted_pods(cluster, namespace):
    """A Deployment is stored even if its pods would be refused, so they are made as its controller would."""
    kinds = f"/apis/apps/v1/namespaces/{namespace}/deployments", f"/apis/batch/v1/namespaces/{namespace}/jobs"
    templates = [one["spec"]["template"] for kind in kinds for one in cluster.call(kind)["items"]]
    for template in templates:
        template["metadata"]["generateName"] = "pod-"
    pods = [cluster.call(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", template) for template in templates]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"] for pod in pods}


def test_the_defaults_install_and_an_upgrade_keeps_the_token(cluster):
    install(cluster, "splitserve", "plain", LEAST)
    pods = admitted_pods(cluster, "plain")
    assert {role: pod["enableServiceLinks"] for role, pod in pods.items()} == {"context": False, "generation": False}
    assert cluster.call("/api/v1/namespaces/plain/services/splitserve-context")["spec"]["clusterIP"] == "None"

    secret = "/api/v1/namespaces/plain/secrets/splitserve-token"
    token = cluster.call(secret)["data"]["token"]
    cluster.helm("upgrade", "splitserve", CHART, "--namespace=plain", values={"image": "splitserve:next"})
    assert admitted_pods(cluster, "plain")["context"]["containers"][0]["image"] == "splitserve:next"
    assert cluster.call(secret)["data"]["token"] == token
    assert render(LEAST)["Secret", "llm-token"]["data"]["token"] != token


def test_everything_installs_under_the_longest_name(cluster):
    for kind in "PodMonitor", "PrometheusRule":
        cluster.add_kind("monitoring.coreos.com", kind)
    release = "a" * 53
    install(cluster, release, "full", EVERYTHING)
    assert admitted_pods(cluster, "full").keys() == {"context", "generation"}

    waited = attempt("helm", "test", release, "--namespace=full", "--timeout=1s", **cluster.helm_settings)
    pods = admitted_pods(cluster, "full")
    assert "load-test" in pods, waited.stderr
    for role in "context", "generation":
        assert pods[role]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
        assert "--device=cuda" in pods[role]["containers"][0]["args"]
        assert pods[role]["terminationGracePeriodSeconds"] == 10 + 300 + 5
    for kind, count in ("autoscaling/v2/horizontalpodautoscalers", 2), ("monitoring.coreos.com/v1/prometheusrules", 1):
        assert len(cluster.call(f"/apis/{kind}")["items"]) == count


def test_ranks_get_their_gpus_and_nixl_its_ports():
    context = {"gpu": "nvidia.com/gpu", "options": {"tensor-parallel": 4}}
    objects = render(
        {"image": "i", "options": {"kv-transport": "nixl"}, "context": context, "generation": {"gpu": "nvidia.com/gpu"}}
    )
    for role, other, ranks in ("context", "generation", 4), ("generation", "context", 1):
        pod = objects["Deployment", f"llm-{role}"]["spec"]["template"]["spec"]
        assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == ranks
        assert ("shm" in [volume["name"] for volume in pod["volumes"]]) == (ranks > 1)
        [rule] = (rule for rule in objects["NetworkPolicy", f"llm-{role}"]["spec"]["ingress"] if "ports" not in rule)
        assert rule["from"][0]["podSelector"]["matchLabels"]["app.kubernetes.io/component"] == other


def leaves(values, path=()):
    """Down to the keys that the chart's own values have."""
    for key, value in values.items():
        if isinstance(value, dict) and value and key not in ("options", "resources", "podSecurityContext"):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key)


def without(values, path):
    first, *rest = path
    others = {key: value for key, value in values.items() if key != first}
    return others | {first: without(values[first], rest)} if rest else others


def test_every_value_has_an_effect(everything):
    on_by_default = {("token", "enabled"), ("networkPolicy", "enabled")}
    for path in set(leaves(yaml.safe_load(Path(CHART, "values.yaml").read_text()))) - on_by_default:
        needed = [("image",), ("tls", "secret"), ("monitoring", "podMonitor"), ("loadTest", "image")]
        assert path in needed or render(without(EVERYTHING, path)) != everything, path
    bare = render(LEAST | {switch: {"enabled": False} for switch, _ in on_by_default})
    assert {kind for kind, _ in bare} == {"Deployment", "Service", "PodDisruptionBudget"}
    assert "TOKEN" not in json.dumps(list(bare.values()))


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("image=", "deploy/Dockerfile"),
        ("modle=a", "modle"),
        ("context.replica=1", "replica"),
        ("generation.autoscaling.enable=true", "enable"),
        ("context.service.type=NodePort", "service"),
        ("options.max_requests=1", "max_requests"),
        ("options.token=a", "token is set by the chart"),
        ("generation.options.port=1", "port is set by the chart"),
        ("context.resources.limits.nvidia\\.com/gpu=1", "context.gpu"),
        ("generation.autoscaling.enabled=true,generation.replicas=9", "maxReplicas"),
        ("tls.mutual=true", "tls.secret"),
        ("token.enabled=false,token.existingSecret=a", "token.enabled"),
        ("networkPolicy.enabled=false,networkPolicy.clients[0].a=b", "networkPolicy.enabled"),
        ("monitoring.alerts=true", "monitoring.podMonitor"),
        ("monitoring.labels.a=b", "monitoring.podMonitor"),
        ("loadTest.args={--rps=1}", "loadTest.image"),
        ("loadTest.config=stream", "stream.json"),
    ],
)
def test_a_wrong_value_is_refused(setting, complaint):
    ended = attempt("helm", "template", "llm", CHART, "--set=image=a", f"--set={setting}")
    assert ended.returncode != 0
    assert complaint in ended.stderr


def test_options_become_flags():
    common = {"max-prompt-tokens": 1 << 23, "cuda-graphs": True, "transfer-timeout": 0.5, "revision": "a: b"}
    objects = render(LEAST | {"drainSeconds": 0, "options": common, "context": {"options": {"cuda-graphs": False}}})
    both = {"--max-prompt-tokens=8388608", "--transfer-timeout=0.5", "--revision=a: b", "--drain-seconds=0"}
    for role, switch in ("context", "--no-cuda-graphs"), ("generation", "--cuda-graphs"):
        [container] = objects["Deployment", f"llm-{role}"]["spec"]["template"]["spec"]["containers"]
        assert {*both, switch} <= set(container["args"])


def pods_of(objects, kind, name):
    return {"podSelector": {"matchLabels": objects[kind, name]["spec"]["template"]["metadata"]["labels"]}}


def admitted(objects, role):
    """For each open port's name, who may reach it; None is anyone."""
    policy = objects["NetworkPolicy", f"llm-{role}"]["spec"]
    assert policy["podSelector"] == pods_of(objects, "Deployment", f"llm-{role}")["podSelector"]
    [container] = objects["Deployment", f"llm-{role}"]["spec"]["template"]["spec"]["containers"]
    names = {port["containerPort"]: port["name"] for port in container["ports"]}
    return {names[port["port"]]: rule.get("from") for rule in policy["ingress"] for port in rule["ports"]}


def test_only_generation_pods_and_listed_peers_reach_the_context_servers(defaults, everything):
    generation, any_pod = pods_of(defaults, "Deployment", "llm-generation"), {"namespaceSelector": {}}
    assert admitted(defaults, "context") == {"grpc": [generation], "metrics": [any_pod]}
    assert admitted(defaults, "generation") == {"grpc": None, "http": None, "metrics": [any_pod]}
    assert admitted(everything, "context") == {"grpc": [generation, PEER], "metrics": [PEER]}
    clients = [pods_of(everything, "Job", "llm-load-test"), PEER]
    assert admitted(everything, "generation") == {"grpc": clients, "http": clients, "metrics": [PEER]}


def test_the_rules_select_the_job_that_the_monitor_sets(everything):
    [endpoint] = everything["PodMonitor", "llm-servers"]["spec"]["podMetricsEndpoints"]
    [job] = (step["replacement"] for step in endpoint["relabelings"] if step["targetLabel"] == "job")
    rules = everything["PrometheusRule", "llm-alerts"]["spec"]["groups"][0]["rules"]
    assert all(rule["expr"].count("{") == rule["expr"].count(f'{{job="{job}"') > 0 for rule in rules)


def test_a_packaged_chart_holds_the_files_that_it_links_to(tmp_path, everything):
    run("helm", "package", CHART, f"--destination={tmp_path}")
    [package] = tmp_path.iterdir()
    assert render(EVERYTHING, package) == everything
    dashboard = everything["ConfigMap", "llm-dashboard"]["data"]["splitserve.json"]
    assert dashboard == Path(DASHBOARD).read_text()
