"""Guided decoding through the pair. A random model would write anything, so only the grammar keeps it right."""

import asyncio
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import lark
import pytest

from common.serving.grammar_trial import GrammarTrials
from common.serving.tenants import identify_tenant
from splitserve.v1 import FinishReason, GuidedDecodingParams
from tests.support.checkpoints import END_ID
from tests.support.servers import Server, answer, cold_request, descendants, in_two_calls, refused, wait_until
from tests.support.ways import with_fields

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["dog", "日本語", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SUMS = 'start: term ("+" term)?\nterm: /[1-9]/ | "(" start ")"'
SUMS_IN_GBNF = '\ufeffroot ::= term ("+" term)?\r\n\r\nterm ::= [1-9] | "(" root ")"\r\n'
PATTERN = r"(café|€\d{2,3})/[a-f]{4}\.🙂"


def guided(guide, prompt=12, **settings):
    return with_fields(
        cold_request(prompt, **{"max_tokens": 400, "end_id": None} | settings), guided_decoding_params=guide
    )


def texts(results):
    assert {result.beams[0].finish_reason for result in results} == {FinishReason.FINISH_REASON_END_ID}
    return [result.beams[0].text for result in results]


@pytest.mark.parametrize(
    ("guide", "check"),
    [
        ({"json_schema": json.dumps(SCHEMA)}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ({"regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text, re.ASCII)),
        ({"ebnf_grammar": SUMS}, lark.Lark(SUMS).parse),
        ({"ebnf_grammar": SUMS_IN_GBNF}, lark.Lark(SUMS).parse),
    ],
    ids=["schema", "regex", "lark", "gbnf"],
)
def test_output_is_valid_under_an_independent_validator(every_way, guide, check):
    outputs = texts(every_way(guided(guide, num_return_sequences=8)))
    assert all(map(check, outputs))
    assert len(set(outputs)) > 2


def test_any_json_object(every_way, tiny_tokenizer):
    closers = {tiny_tokenizer.encode(mark)[0]: bias for mark, bias in (('"', 6), ("}", 1), ("]", 3))}
    outputs = texts(every_way(guided({"json": True}, num_return_sequences=8, bias=closers)))
    assert all(isinstance(json.loads(text), dict) for text in outputs)
    assert any(map(json.loads, outputs))


def test_a_trigger_starts_a_structure(every_way, tiny_tokenizer):
    tag = {"triggers": ["@"], "structures": [{"begin": "@pet=", "schema": SCHEMA, "end": ";;"}]}
    request = guided({"structural_tag": json.dumps(tag)}, num_return_sequences=6, max_tokens=1000)
    request.sparse_embedding_bias.update({tiny_tokenizer.encode("@")[0]: 4, END_ID: 3})
    calls = 0
    for text in texts(every_way(request)):
        while "@" in text:
            text = text[text.index("@") :]
            assert text.startswith("@pet=")
            value, end = json.JSONDecoder().raw_decode(text, len("@pet="))
            jsonschema.validate(value, SCHEMA)
            assert text[end:].startswith(";;")
            text, calls = text[end:], calls + 1
    assert calls > 2


@pytest.mark.parametrize(
    ("pattern", "settings", "lengths"),
    [
        ("[0-9]{2,6}", {"end_id": -1}, {6}),
        ("[0-9]{2,6}", {"end_id": 5, "bias": {5: 50}}, {2}),
        ("[0-9]{2,6}", {"min_tokens": 4, "bias": {END_ID: 50}}, {4}),
        ("[0-9]{2}", {"min_tokens": 9}, {2}),
        ("", {"end_id": -1}, {0}),
    ],
)
def test_where_a_guided_output_may_end(every_way, pattern, settings, lengths):
    assert set(map(len, texts(every_way(guided({"regex": pattern}, num_return_sequences=2, **settings))))) == lengths


def test_a_grammar_is_replayed_on_resuming(every_way, generation):
    whole = answer(generation.generate(guided({"regex": PATTERN})))
    [rest] = every_way(with_fields(guided({"regex": PATTERN}), resume_token_ids=whole["ids"][:3]))
    assert answer(rest)["ids"] == whole["ids"][3:]
    with refused("INVALID_ARGUMENT", "does not allow resume_token_ids[3]"):
        generation.generate(with_fields(guided({"regex": PATTERN}), resume_token_ids=[*whole["ids"][:3], 1]))


def test_grammars_that_would_crash_or_stall_the_engine_harm_nobody(unsplit, generation):
    chain = "start: r0\n" + "".join(f'r{i}: r{i + 1} "a"\n' for i in range(12_000)) + 'r12000: "a"'
    good = [guided({"regex": f"[a-z]{{{size}}}"}) for size in range(20, 28)]
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(generation.generate, good)
        for _ in range(2):
            with refused("INVALID_ARGUMENT", "guided_decoding_params.ebnf_grammar", "too complex or too deeply nested"):
                generation.generate(guided({"ebnf_grammar": chain}))
        endless = generation.generate(guided({"regex": "[xy](a{1000}){1000}{1000}"}, max_tokens=20))
        assert list(map(answer, results)) == [answer(unsplit.generate(request)) for request in good]
    assert endless.beams[0].text[1:] == "a" * 19


def test_a_grammar_that_gets_slower_without_end_is_given_up(tiny_tokenizer, generation):
    [letter], ambiguous = tiny_tokenizer.encode("a"), {"ebnf_grammar": 'start: e\ne: e e e | e e | "a"'}
    for fields in {"sparse_embedding_bias": {letter: 100}}, {"resume_token_ids": [letter] * 900}:
        with refused("INVALID_ARGUMENT", "too ambiguous", "10 ms a token"):
            generation.generate(with_fields(guided(ambiguous, max_tokens=1000), **fields))


def test_a_dead_end_after_a_stop_string_fails_no_other_sequence(tiny_tokenizer, every_way):
    settings = {"bad_words": [tiny_tokenizer.encode("b")], "stop": "a", "temperature": 100, "num_return_sequences": 6}
    assert {result.beams[0].text for result in every_way(guided({"regex": "ab|c{30}"}, **settings))} == {"", "c" * 30}


def test_a_schemas_own_options_keep_the_limit_on_whitespace(tiny_tokenizer, generation):
    schema = {
        "type": "array",
        "items": {"type": "null"},
        "maxItems": 2,
        "uniqueItems": True,
        "x-guidance": {"lenient": True},
    }
    request = guided({"json_schema": json.dumps(schema)}, bias={tiny_tokenizer.encode("\n")[0]: 100})
    assert re.fullmatch(r"\[(null(, ?null)?)?\]", *texts([generation.generate(request)]))


def test_a_grammar_past_the_compile_limits_is_refused_and_transfers_wait_behind_it(tiny, context):
    slow = guided({"ebnf_grammar": 'root ::= "(" root ")" | ' + '"a"? ' * 40_000})
    settings = {"context": context.address, "transfer_timeout": 1, "local_prefill": "never"}
    with Server("generation", tiny, **settings) as server, ThreadPoolExecutor(1) as threads:
        hand_off = context.prefill(request := guided({"regex": "w+"}, max_tokens=2)).context_phase_params
        server.generate(request, hand_off=hand_off)  # starts both servers' processes for grammars
        trial = threads.submit(context.prefill, slow)
        wait_until(lambda: context.metric("requests_open") == 1, "the trial to begin")
        assert texts([server.generate(guided({"regex": "x{3}y"}))]) == ["xxxy"]
        with refused("INVALID_ARGUMENT", "too complex"):
            trial.result()


def test_a_large_integer_in_an_enum_is_not_rounded(every_way):
    assert texts(every_way(guided({"json_schema": '{"enum": [1234567890123456789]}'}))) == ["1234567890123456789"]


def test_an_unenforceable_keyword_is_refused_unless_best_effort_is_set(context, generation):
    guide = {"json_schema": json.dumps({"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True})}
    with refused("INVALID_ARGUMENT", '"uniqueItems" cannot be enforced', "set best_effort"):
        generation.generate(guided(guide))
    guide["best_effort"] = True
    results = generation.generate(guided(guide)), in_two_calls(context, generation, guided(guide))
    for result in results:
        assert result.warnings == ['JSON Schema: "uniqueItems" is not enforced']
        assert result.perf_metrics.prompt_tokens_transferred == 12
        assert json.loads(result.beams[0].text) in ([], [1], [1, 1])


def run_with_compiler(tokenizer_file, scenario):
    async def run_scenario():
        card = SimpleNamespace(tokenizer_file=tokenizer_file, defaults=SimpleNamespace(end_ids=[END_ID]))
        compiler = GrammarTrials(card)
        try:
            await scenario(compiler)
        finally:
            compiler.stop()

    asyncio.run(run_scenario())


def test_a_compiled_grammar_is_cached_only_for_its_tenant(tiny):
    async def compile_for_tenants(compiler):
        for token, entry_count in ("first", 1), ("first", 1), ("second", 2):
            identify_tenant(f"Bearer {token}")
            await compiler.compile_grammar(GuidedDecodingParams(regex="abc"))
            assert len(compiler._results) == entry_count

    run_with_compiler(f"{tiny}/tokenizer.json", compile_for_tenants)


def test_the_compiler_starts_and_restarts_without_the_tokenizer_file(tiny, tmp_path):
    tokenizer_file = shutil.copy(f"{tiny}/tokenizer.json", tmp_path)

    async def scenario(compiler):
        os.remove(tokenizer_file)
        earlier_pids = set(descendants(os.getpid()))
        await compiler.compile_grammar(GuidedDecodingParams(json=True))
        [compiler_pid] = set(descendants(os.getpid())) - earlier_pids
        os.kill(compiler_pid, signal.SIGKILL)
        os.waitid(os.P_PID, compiler_pid, os.WEXITED | os.WNOWAIT)
        grammar, _ = await compiler.compile_grammar(GuidedDecodingParams(regex="abc"))
        assert "/abc/" in grammar

    run_with_compiler(tokenizer_file, scenario)


def test_a_small_grammar_does_not_wait_for_complex_ones(tiny):
    async def scenario(compiler):
        grammars = ['root ::= "(" root ")" | ' + '"a"? ' * (40_000 + index) for index in range(12)]
        tasks = [asyncio.create_task(compiler.compile_grammar(GuidedDecodingParams(ebnf_grammar=g))) for g in grammars]
        await asyncio.sleep(0)  # the tasks enter the queue first
        await compiler.compile_grammar(GuidedDecodingParams(json_schema='{"type": "boolean"}'))
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        grammar, _ = await compiler.compile_grammar(GuidedDecodingParams(regex="abc"))
        assert "/abc/" in grammar

    run_with_compiler(f"{tiny}/tokenizer.json", scenario)
