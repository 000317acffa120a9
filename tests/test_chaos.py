"""A short `make chaos`: each kind of blow falls once on each role."""

import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_no_request_is_lost_or_changed(tiny):
    flags = "--model", tiny, "--seconds=30", "--requests=300", "--calm=1.5"
    ended = subprocess.run([sys.executable, "-m", "scripts.chaos", *flags], capture_output=True, text=True, timeout=280)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(r"\d+ prefilled locally", ended.stdout), ended.stdout
