"""Keeps docs/tensorrt-llm.md true as the contract grows."""

import re
from pathlib import Path

import pytest

from splitserve.cli.flags import flags_of
from splitserve.v1 import Request, Result

PAGE = Path("docs/tensorrt-llm.md").read_text(encoding="utf-8")
OURS_ALONE = {
    Request: {
        "prompt",
        "messages",
        "stop",
        "cache_salt",
        "resume_token_ids",
        "first_sequence_index",
        "request_key",
        "model",
        "model_digest",
        "template_time",
        "sparse_embedding_bias",
    },
    Result: {
        "seed",
        "model_digest",
        "template_time",
        "warnings",
        "usage",
        "prompt_log_probs",
        "prompt_top_log_probs",
        "padded_token_ids",
    },
}


def test_all_36_parameters_have_a_row():
    assert re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE) == [str(number) for number in range(1, 37)]


@pytest.mark.parametrize(("message", "start"), [(Request, r"\| \d+ "), (Result, "")])
def test_the_table_has_exactly_the_contracts_fields(message, start):
    paths = [path.split(".") for path in re.findall(rf"^{start}\| `\w+` \| `([\w.]+)` \|", PAGE, re.MULTILINE)]
    for path in paths:
        descriptor = message.DESCRIPTOR
        for name in path:
            descriptor = descriptor.fields_by_name[name].message_type
    assert {path[0] for path in paths} | OURS_ALONE[message] == set(message.DESCRIPTOR.fields_by_name)


def test_all_23_options_have_a_row_with_a_real_flag_or_a_reason():
    main, nested = (
        re.findall(r"^\| `.+?` \| (.+?) \|(.*)\|$", part, re.MULTILINE)
        for part in PAGE.split("## Server options")[1].split("###")
    )
    assert len(main) == 23
    for ours, remark in main + nested:
        assert set(re.findall(r"--[\w-]+", ours)) <= {flag.name for flag in flags_of()}
        assert ours != "\N{EN DASH}" or remark.strip()
