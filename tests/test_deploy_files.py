"""The Dockerfile, the Compose files and the alert rules, as far as they can be checked without servers."""

import argparse
import os
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import yaml

from common.options import Options
from splitserve.cli import flags
from tests.support.pods import image_variables
from tests.support.tools import ALERTS, attempt, compose_services, label_text, promtool_test, run


def test_the_dockerfile_passes_hadolint():
    ended = attempt("hadolint", "deploy/Dockerfile")
    assert ended.returncode == 0, ended.stdout


def test_the_build_context_holds_all_that_the_package_needs():
    project = tomllib.loads(Path("pyproject.toml").read_text())
    packages = [pattern.rstrip("*") for pattern in project["tool"]["setuptools"]["packages"]["find"]["include"]]
    files = "pyproject.toml", "constraints.txt", project["project"]["readme"], *project["project"]["license-files"]
    assert set(re.findall(r"^!(.*)", Path(".dockerignore").read_text(), re.MULTILINE)) == {*packages, *files}


def options_of(service):
    given = {name: value for name, value in service["environment"].items() if value is not None}
    assert {name for name in given if name.startswith("SPLITSERVE_")} <= {flag.variable for flag in flags.flags_of()}
    role, *words = service["command"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    flags.add_flags(parser, role)
    with mock.patch.dict(os.environ, image_variables() | given, clear=True):
        return flags.read_options(parser, parser.parse_args(words, argparse.Namespace(command=role)))


@pytest.mark.parametrize(
    ("files", "variables", "device", "token"),
    [
        (["compose.yaml"], {}, "auto", ()),
        (["compose.yaml", "compose.cuda.yaml"], {"SPLITSERVE_TOKEN": "new,old"}, "cuda", ("new", "old")),
    ],
)
def test_the_compose_services_are_valid_servers(files, variables, device, token):
    services = compose_services(*files, **variables)
    for service in services.values():
        options = options_of(service)
        assert (options.host, options.device, options.token) == ("0.0.0.0", device, token)
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert service["stop_grace_period"] == f"{Options().drain_seconds + 5:g}s"
        build = service["build"]
        assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()
    assert options_of(services["generation"]).context == ("context:50052",)


def calls(status, each_minute):
    return {("requests_total", f'method="Generate",status="{status}"'): f"0+{each_minute}x60"}


def times(name, limit, quick):
    """Of 100 a minute, `quick` are within the limit."""
    counts = {limit: quick, "100.0": 100, "+Inf": 100}
    return {(f"{name}_seconds_bucket", f'le="{bound}"'): f"0+{count}x60" for bound, count in counts.items()}


# Each series is a little short of its alert, and failures that are the client's fault abound.
HEALTHY = {
    ("kv_tokens_capacity", ""): "1000x60",
    ("context_servers", 'state="ready"'): "1x60",
    ("context_servers", 'state="down"'): "1x60",
    ("context_servers", 'state="mismatch"'): "0x39 1x20",
    ("local_prefill_fallbacks_total", 'reason="timeout"'): "0+45x60",
    ("preemptions_total", ""): "0x54 9x5",
    **calls("OK", 782),
    **calls("CANCELLED", 100),
    **calls("INVALID_ARGUMENT", 100),
    **calls("UNAVAILABLE", 9),
    **calls("RESOURCE_EXHAUSTED", 9),
    **times("time_to_first_token", "2.5", 91),
    **times("inter_token", "0.1", 91),
}
RELEASE = {"namespace": "serving", "job": "splitserve"}
ROLE = RELEASE | {"role": "generation"}
TROUBLES = {
    "NoGenerationServer": ({("kv_tokens_capacity", ""): "1000x40"}, {"job": "splitserve", "role": "generation"}),
    "CallsFail": (calls("INTERNAL", 2), RELEASE),
    "Overloaded": (calls("RESOURCE_EXHAUSTED", 11), ROLE),
    "NoContextServer": ({("context_servers", 'state="ready"'): "1x50 0x9"}, ROLE | {"state": "ready"}),
    "ModelsDiffer": ({("context_servers", 'state="mismatch"'): "1x60"}, RELEASE),
    "LocalPrefill": ({("local_prefill_fallbacks_total", 'reason="full"'): "0+10x60"}, RELEASE),
    "SlowFirstToken": (times("time_to_first_token", "2.5", 89), RELEASE),
    "SlowStreams": (times("inter_token", "0.1", 89), RELEASE),
    "KvPoolTooSmall": ({("preemptions_total", ""): "0+1x60"}, ROLE),
}


def scenario(changes, firing):
    """An hour of one generation server, and all the alerts that fire at its end."""
    series = [
        {"series": f"splitserve_{name}{{{label_text(ROLE)},{labels}}}", "values": values}
        for (name, labels), values in (HEALTHY | changes).items()
    ]
    query = 'count without (alertstate, severity) (ALERTS{alertstate="firing"})'
    samples = [{"labels": f"{{{label_text(labels)}}}", "value": 1} for labels in firing]
    check = {"expr": query, "eval_time": "60m", "exp_samples": samples}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_trouble_fires_its_own_alert_and_no_other(tmp_path):
    [group] = yaml.safe_load(Path(ALERTS).read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"Splitserve{name}" for name in TROUBLES]
    assert "SUCCESS" in run("promtool", "check", "rules", ALERTS)
    scenarios = [scenario({}, [])] + [
        scenario(changes, [labels | {"alertname": f"Splitserve{name}"}]) for name, (changes, labels) in TROUBLES.items()
    ]
    assert "SUCCESS" in promtool_test(tmp_path, [ALERTS], scenarios)
