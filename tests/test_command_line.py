import os
import subprocess
from pathlib import Path

import pytest

from common.processes import python_module
from splitserve import make_request
from splitserve.cli.flags import markdown_table
from tests.support.servers import Server, splitserve


def test_generate(generation):
    expected = generation.generate(make_request("the dog\nwanders", max_tokens=9, top_k=5, seed=3)).beams[0].text + "\n"
    flags = ["--target", generation.address, "--max-tokens", "9", "--top-k", "5", "--seed", "3"]
    status, out, errors = splitserve("generate", "the dog\nwanders", *flags, "--stats")
    assert (status, out) == (0, expected)
    assert "0 computed by the generation server" in errors
    assert splitserve("generate", "-", *flags, typed="\ufeffthe dog\r\nwanders") == (0, expected, "")


def test_chat_keeps_the_conversation(generation):
    turns, expected = [{"role": "system", "content": "be brief"}], ""
    for question in "one", "two":
        turns.append({"role": "user", "content": question})
        turns.append(
            {"role": "assistant", "content": generation.generate(make_request(turns, max_tokens=6)).beams[0].text}
        )
        expected += turns[-1]["content"] + "\n"
    words = "chat", "--system", "be brief", "--max-tokens", "6"
    assert splitserve(*words, typed="one\r\n\r\ntwo\n", SPLITSERVE_TARGET=generation.address) == (0, expected, "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_chat_reports_a_refused_turn_and_continues_without_it(generation, is_terminal):
    expected = generation.generate(make_request([{"role": "user", "content": "two"}], max_tokens=6)).beams[0].text
    command = python_module("splitserve", "chat", "--max-tokens", "6", "--target", generation.address)
    write_fd, read_fd = os.openpty() if is_terminal else reversed(os.pipe())
    with open(read_fd, "rb") as stdin, open(write_fd, "wb", buffering=0) as keyboard:
        keyboard.write(b"~^" * 1000 + b"\ntwo\n")  # the first turn exceeds the model's maximum length
        keyboard.write(b"\x04") if is_terminal else keyboard.close()
        process = subprocess.run(command, stdin=stdin, capture_output=True, timeout=60)
    assert process.stdout.decode() == (f"> > {expected}\n> " if is_terminal else f"{expected}\n")
    assert process.stderr.count(b"\n") == process.stderr.count(b"INVALID_ARGUMENT") == 1
    assert process.returncode == (0 if is_terminal else 1)


def test_a_refusal_is_one_line(generation):
    status, _, errors = splitserve("generate", "hi", "--target", generation.address, "--top-p", "2")
    assert (status, errors.count("\n")) == (1, 1)
    assert "INVALID_ARGUMENT: sampling_config.top_p is 2" in errors


def test_the_wrong_server_is_pointed_out(context):
    assert "must be a generation server" in splitserve("chat", "hi", "--target", context.address)[2]


def test_a_closed_pipe_ends_it_quietly(generation):
    reader, writer = os.pipe()
    os.close(reader)
    command = python_module("splitserve", "generate", "the dog", "--max-tokens", "9", "--target", generation.address)
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize("prompt", [b"hello", {"role": "user", "content": "hi"}])
def test_a_prompt_of_another_type_is_not_taken_for_token_ids(prompt):
    with pytest.raises(TypeError, match="pass a str"):
        make_request(prompt)


@pytest.mark.parametrize(
    ("words", "environment", "complaint"),
    [
        (["serve"], {}, "--model is required"),
        (["serve", "--model", "m", "--threads", "0"], {}, "--threads: 0 is not between 1 and"),
        (["context", "--model", "m", "--context", "a:1"], {}, "unrecognized arguments"),
        (["generation", "--model", "m", "--context", "nowhere"], {}, "not HOST:PORT"),
        (["generation", "--model", "m", "--context", "a:1,b:2"], {}, "not HOST:PORT"),
        (["generation", "--model", "m", "--context", "a:99999"], {}, "not HOST:PORT"),
        (["generation", "--model", "m", "--local-prefill", "never"], {}, "needs a --context"),
        (["generation"], {"SPLITSERVE_DTYPE": "int8"}, "SPLITSERVE_DTYPE: 'int8' is not one of"),
        (["serve", "--model", "m"], {"SPLITSERVE_TOKEN": ""}, "SPLITSERVE_TOKEN is empty"),
        (["serve", "--model", "m", "--token", ""], {}, "--token must be printable"),
        (["serve", "--model", "m", "--debug-tensor", "logits"], {}, "--debug-tensor needs --debug-folder"),
        (["serve", "--model", "m"], {"SPLITSERVE_ATTENTION_WINDOW": "64,0"}, "0 is not between 1 and"),
        (["context", "--model", "m", "--device-id=0", "--device-id=1"], {}, "each rank takes one GPU"),
        (["serve", "--model", "m", "--tls-cert", "c"], {}, "--tls-cert needs --tls-key"),
        (["serve", "--model", "m", "--tls-client-ca", "c"], {}, "--tls-client-ca needs --tls-cert"),
    ],
)
def test_bad_options(words, environment, complaint):
    status, _, errors = splitserve(*words, **environment)
    assert status == 2
    assert complaint in errors


def test_a_flag_wins_over_its_variable(tiny):
    variables = {"SPLITSERVE_KV_CACHE_MAX_TOKENS": "64", "SPLITSERVE_MAX_SEQ_LEN": "100"}
    variables["SPLITSERVE_HEALTH_PORT"] = "tcp://10.0.0.1:50051"  # as Kubernetes sets it for a Service
    with Server("generation", tiny, kv_cache_max_tokens=200, environment=variables) as server:
        assert server.metric("kv_tokens_capacity") == 256
        assert server.generate(make_request([1], end_id=-1)).usage.completion_tokens == 99


def test_the_docs_list_every_option():
    assert markdown_table() in Path("docs/options.md").read_text(), "run `make docs`"


def test_beams_and_grammars(generation):
    flags = "generate", "the dog", "--target", generation.address, "--max-tokens", "9"
    best = generation.generate(make_request("the dog", max_tokens=9, beam_width=3, repetition_penalty=2)).beams[0]
    assert splitserve(*flags, "--beam-width", "3", "--repetition-penalty", "2") == (0, best.text + "\n", "")
    assert splitserve(*flags, "--json-schema", '{"const": [true]}') == (0, "[true]\n", "")
