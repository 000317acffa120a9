"""Imports point one way: command line, the two servers, common, stubs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import splitserve

OURS = "splitserve", "common", "context_server", "generation_server", "benchmarks", "scripts", "examples", "tests"
CONTRACT = "splitserve.v1", "splitserve.wire"
CLIENT = tuple(f"splitserve.{name}" for name in ("client", "requests", "resuming", "servers", "tensors"))
FOR_USERS = *CONTRACT, *CLIENT, *(f"splitserve.{name}" for name in splitserve.__all__)
MAY_IMPORT = {
    "splitserve/v1": ("splitserve.v1",),
    "splitserve/wire.py": CONTRACT,
    **{f"{module.replace('.', '/')}.py": CONTRACT + CLIENT for module in CLIENT},
    "splitserve/bench": ("splitserve.bench", *FOR_USERS),
    "splitserve/cli": ("splitserve", "common"),
    "examples": FOR_USERS,
    "common": ("common", *CONTRACT),
    "context_server": ("context_server", "common", *CONTRACT),
    "generation_server": ("generation_server", "common", *CONTRACT),
}
BELOW_THE_ENGINE = "decoding", "devices", "grammars", "inputs", "kernels", "kv", "models", "parallel", "speculation"


def imports_of(part):
    """(file, full name), for this project's names."""
    for file in Path(part).rglob("*.py") if Path(part).is_dir() else [Path(part)]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [
                    f"{node.module}.{one.name}" if isinstance(node, ast.ImportFrom) else one.name for one in node.names
                ]
                yield from ((str(file), name) for name in names if name.split(".")[0] in OURS)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    assert [found for found in imports_of(part) if not found[1].startswith(MAY_IMPORT[part])] == []


@pytest.mark.parametrize("part", ["engine", *BELOW_THE_ENGINE])
def test_the_engine_and_its_parts_know_nothing_of_what_is_above_them(part):
    above = "common.serving", "splitserve", *["common.engine"] * (part != "engine")
    assert [found for found in imports_of(f"common/{part}") if found[1].startswith(above)] == []


def test_the_front_ends_and_the_scheduler_need_no_torch():
    modules = "context_server.role, generation_server.role, common.engine.intake, common.engine.speculator"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules or 'numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
