"""The package as installed outside the checkout. Its dependencies are borrowed from the test environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.servers import Server, cold_request, command_line, sources


def run(*command, folder=None):
    ended = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize("form", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package_serves(tiny, tmp_path, form):
    source, environment, work = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    shutil.copytree(".", source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "wheels"))
    if form == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for words in ("init",), ("add", "."), (*identity, "commit", "-m", "test"):
            run("git", *words, folder=source)
        requirement = f"git+file://{source}"
    venv.create(environment)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # without the .pth files of that folder
    run(
        environment / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
        folder=tmp_path,
    )
    shutil.rmtree(source)

    work.mkdir()
    (work / "common.py").write_text("raise SystemExit('the wrong common')")
    words = [environment / "bin/splitserve", *command_line("serve", tiny)[4:]]
    if form == "git":  # a start at a new path compiles all kernels, so one is enough
        run(words[0], "--help", folder=work)
    else:
        with Server("serve", tiny, words=words, folder=work) as pair:
            assert sources(pair.generate(cold_request("the quick fox")))[1] > 0
    assert (packages / "splitserve/v1/request_pb2.pyi").exists()
    assert (packages / "splitserve/v1/descriptors.binpb").exists()
