"""The clients in examples/, as their users run them. Those that need other models are in test_real_inputs.py."""

import contextlib
import json
import os
import re
import subprocess
import sys

from splitserve import make_request
from tests.support.flaky_front import FlakyFront
from tests.support.servers import wait_until
from tests.support.tools import TOOLS_PATH, missing, tool

QUESTION = [{"role": "user", "content": "the dog"}]


def greedy(server, prompt, max_tokens):
    return server.generate(make_request(prompt, max_tokens=max_tokens, temperature=0)).beams[0].text


def output_of(*words):
    ended = subprocess.run(words, capture_output=True, timeout=60, env=os.environ | {"PATH": TOOLS_PATH})
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.decode()


@contextlib.contextmanager
def expect_hand_offs(context, generation, expected_count):
    """The output is the same without a hand-off, so this checks that Generate received each Prefill's disagg_id."""

    def read_disagg_ids(server, method):
        return set(re.findall(rf"method={method} .*disagg_id=(\d+) .*status=OK", server.log))

    previous_ids = read_disagg_ids(context, "Prefill")
    yield
    prefill_ids = read_disagg_ids(context, "Prefill") - previous_ids
    assert len(prefill_ids) == expected_count
    wait_until(lambda: prefill_ids <= read_disagg_ids(generation, "Generate"), "Generate to log each disagg_id")


def test_the_python_client(generation, unsplit):
    printed = output_of(sys.executable, "examples/stream_chat.py", "the dog", "--target", generation.address)
    assert printed == greedy(unsplit, QUESTION, 60) + "\n"


def test_the_router(context, generation, unsplit):
    flags = "--contexts", context.address, "--target", generation.address
    with expect_hand_offs(context, generation, 2):
        printed = output_of(sys.executable, "examples/router.py", "one", "two", *flags)
    assert printed == "".join(f"{greedy(unsplit, one, 30)!r} (KV from {context.address})\n" for one in ("one", "two"))


def test_grpcurl(context, generation, unsplit):
    tool("grpcurl"), tool("jq")
    with expect_hand_offs(context, generation, 1):
        printed = output_of("examples/grpcurl.sh", generation.address, context.address)
    assert list(map(json.loads, printed.split("\n")[:-1])) == [greedy(unsplit, "Once upon a time", 12)] * 2


def test_the_node_client_resumes_a_broken_stream(generation, unsplit):
    if not os.path.isdir("examples/node/node_modules"):
        missing("examples/node/node_modules")
    with FlakyFront(generation.address) as front:
        front.cuts = iter([1])
        printed = output_of(tool("node"), "examples/node/generate.js", "the dog", front.address)
        assert [bool(request.resume_token_ids) for request in front.requests] == [False, True]
    assert printed == greedy(unsplit, QUESTION, 60) + "\n"
