"""The programs that `make tools` installs, and what they make of the files in deploy/."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

CHART = "deploy/helm/splitserve"
ALERTS = "deploy/monitoring/alerts.yaml"
DASHBOARD = "deploy/monitoring/dashboard.json"
TOOLS_PATH = os.pathsep.join([os.path.abspath(".tools/bin"), os.environ["PATH"]])


def missing(name):
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(f"{name} is missing: run `make tools`")


def tool(name):
    return shutil.which(name, path=TOOLS_PATH) or missing(name)


def attempt(name, *words, **settings):
    return subprocess.run([tool(name), *map(str, words)], capture_output=True, text=True, timeout=60, **settings)


def run(name, *words, **settings):
    ended = attempt(name, *words, **settings)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def render(values, chart=CHART):
    """The objects of a release called llm, by kind and name."""
    text = run("helm", "template", "llm", chart, "--namespace=serving", "--values=-", input=json.dumps(values))
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def compose_services(*files, **variables):
    words = [f"--file=deploy/{file}" for file in files]
    environment = {"PATH": os.environ["PATH"]} | variables
    return json.loads(run("docker-compose", *words, "config", "--format=json", env=environment))["services"]


def label_text(labels):
    return ",".join(f'{name}="{value}"' for name, value in labels.items())


def promtool_test(folder, rule_files, tests):
    file = folder / "tests.yaml"
    file.write_text(yaml.safe_dump({"rule_files": list(map(os.path.abspath, rule_files)), "tests": tests}))
    return run("promtool", "test", "rules", file)
