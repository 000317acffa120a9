"""LoRA against PEFT: by name and sent with a request, alone and beside others."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import transformers

from common.engine.shelf import Shelf
from common.errors import StartupError
from common.inputs.adapter import Targets
from common.inputs.peft import read_peft
from common.models.source import find_model
from common.options import Options
from splitserve import from_tensor, to_tensor
from splitserve.v1 import LoraConfig
from tests.support.adapters import inline, make_adapter, with_adapter
from tests.support.checkpoints import assert_greedy, oracle_log_probs
from tests.support.http import openai_client
from tests.support.servers import (
    Server,
    answer,
    cold_request,
    failed_start,
    in_two_calls,
    prompt_of,
    refused,
    sources,
    splitserve,
)
from tests.support.ways import with_fields

VARIANTS = {
    "plain": {},
    "wide": {"r": 33, "lora_alpha": 20},
    "rslora": {"r": 9, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "rank_pattern": {"k_proj": 7},
        "alpha_pattern": {r"1\.mlp\.up_proj": 30},
        "layers_to_transform": [1, 3],
        "target_modules": ["k_proj", "up_proj"],
    },
}


def load(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return {
        name: make_adapter(load(tiny), tmp_path_factory.mktemp(name), seed, **settings)
        for seed, (name, settings) in enumerate(VARIANTS.items())
    }


@pytest.fixture(scope="module")
def pair(tiny, folders):
    """Its device holds the wide adapter and hardly more, and its host a few plain ones."""
    named = [f"{name}={folder}" for name, folder in folders.items()]
    with Server("serve", tiny, lora=named, lora_device_cache_mib=4, lora_host_cache_mib=3, max_lora_rank=33) as server:
        yield server


@pytest.mark.parametrize("name", VARIANTS)
def test_a_named_adapter_matches_peft(tiny, folders, pair, name):
    prompt = prompt_of(300)
    result = pair.generate(cold_request(prompt, temperature=0, lora=name))
    assert_greedy(result, oracle_log_probs(with_adapter(load(tiny), folders[name]), prompt, answer(result)["ids"]))
    assert sources(result) == (0, 300, 0)
    by_index = with_fields(cold_request(prompt, temperature=0), language_adapter_uid=list(VARIANTS).index(name))
    assert answer(in_two_calls(pair.context, pair, by_index)) == answer(result)
    assert pair.model_info().lora_names == list(VARIANTS)


def test_adapters_share_a_batch_but_no_kv(pair, unsplit):
    requests = [cold_request(100, lora=name, max_tokens=40, cache_salt="shared") for name in [*VARIANTS, None]]
    alone = [pair.generate(request) for request in requests]
    assert [sources(result) for result in alone] == [(0, 100, 0)] * 5
    assert answer(alone[-1]) == answer(unsplit.generate(requests[-1]))
    assert len({result.beams[0].cum_log_prob for result in alone}) == 5
    with ThreadPoolExecutor(15) as threads:
        together = list(threads.map(pair.generate, requests * 3))
    assert list(map(answer, together)) == list(map(answer, alone)) * 3
    assert all(sources(result)[0] == 99 for result in together)


def test_the_openai_api_has_them_as_models(pair, tiny):
    with openai_client(pair) as client:
        assert [model.id for model in client.models.list()] == [tiny, *VARIANTS]
        got = client.completions.create(model="wide", prompt=prompt_of(9), seed=5, max_tokens=12, logprobs=0)
    expected = pair.generate(cold_request(9, lora="wide", end_id=None)).beams[0]
    assert (got.model, got.choices[0].logprobs.token_logprobs) == ("wide", list(expected.log_probs))


def test_the_command_line_chooses_one(pair):
    expected = pair.generate(cold_request("the dog", lora="plain", end_id=None)).beams[0].text
    flags = "--max-tokens=12", "--temperature=1", "--seed=5", "--lora=plain", f"--target={pair.address}"
    assert splitserve("generate", "the dog", *flags)[1] == expected + "\n"


@pytest.mark.parametrize("settings", [{}, {"beam_width": 3}, {"num_return_sequences": 2, "prompt_log_probs": 2}])
def test_a_sent_adapter_equals_the_named_one_in_every_way(folders, pair, every_way, settings):
    sent = every_way(with_fields(cold_request(70, **settings), lora_config=inline(folders["plain"], 1)))
    named = pair.generate_all(cold_request(70, lora="plain", **settings))
    assert [result.beams for result in sent] == [result.beams for result in named]


def test_drafts_are_checked_under_the_adapter(pair):
    plain = answer(pair.generate(cold_request(20, lora="wide")))
    drafted = pair.generate(cold_request(20, lora="wide", draft_tokens=plain["ids"]))
    assert answer(drafted) == plain
    assert drafted.decoding_iter < 4


def test_fused_rows_equal_their_parts(unsplit):
    down, up = np.random.default_rng(0).normal(0, 0.1, (2, 2048))
    parts = [np.r_[down[:144], own, np.zeros(2048 - len(own))] for own in np.split(up, [1024, 1536])]
    forms = ([np.r_[down[:144], up]], [[0, 2, 2]]), (parts, [[module, 2, 2] for module in (1, 2, 3)])
    fused, apart = (
        answer(
            unsplit.generate(
                with_fields(
                    cold_request(9),
                    lora_config=LoraConfig(task_id=1, weights=to_tensor(weights), config=to_tensor(config, "int32")),
                )
            )
        )
        for weights, config in forms
    )
    assert fused["log_probs"] == pytest.approx(apart["log_probs"], abs=1e-4)
    assert fused["log_probs"] != answer(unsplit.generate(cold_request(9)))["log_probs"]


def test_a_task_id_is_kept_for_its_salt_until_it_is_replaced_or_evicted(tiny, folders, pair, tmp_path):
    def ask(server, lora, salt="one", prompt=80):
        request = with_fields(cold_request(prompt, cache_salt=salt), lora_config=lora)
        return server.prefill(request) if server is pair.context else server.generate(request)

    by_id, other = LoraConfig(task_id=7), make_adapter(load(tiny), tmp_path, seed=9)
    first = answer(ask(pair, inline(folders["plain"], 7)))
    assert answer(ask(pair, by_id)) == first
    with refused("NOT_FOUND", "task_id is 7", "send it again"):
        ask(pair, by_id, "another")

    # Whether the context server has other weights under the id, or none, it is sent the right ones.
    for count, task_ids in enumerate([[7], range(8, 16)]):
        for task_id in task_ids:
            ask(pair.context, inline(other, task_id))
        result = ask(pair, by_id, prompt=40 + count)
        assert answer(result) == answer(pair.generate(cold_request(40 + count, lora="plain")))
        assert sources(result)[2] == 0
    assert 0 < pair.context.metric("lora_cache_bytes") <= 3 << 20
    with refused("NOT_FOUND", "task_id is 8"):
        ask(pair.context, LoraConfig(task_id=8))

    replaced = ask(pair, inline(other, 7))
    assert sources(replaced) == (0, 80, 0)
    assert answer(replaced) != first
    assert answer(ask(pair, by_id)) == answer(replaced)


def test_a_hand_off_belongs_to_its_adapter(pair):
    hand_off = pair.context.prefill(cold_request(9, lora="plain", cache_salt="")).context_phase_params
    with refused("FAILED_PRECONDITION", "another request"):
        pair.generate(cold_request(9, lora="wide", cache_salt=""), hand_off=hand_off)
    pair.generate(cold_request(9, lora="plain", cache_salt=""), hand_off=hand_off)


def test_a_context_server_with_other_weights_under_the_name_is_not_used(tiny, folders, pair):
    with Server("generation", tiny, lora=f"plain={folders['rslora']}", context=pair.context.address) as other:
        result = other.generate(cold_request(30, lora="plain"))
        assert other.metric("local_prefill_fallbacks_total", reason="adapter") == 1
    assert answer(result) == answer(pair.generate(cold_request(30, lora="rslora")))


def rows(*config, width=2000, value=0.1):
    weights = to_tensor(np.full((len(config), width), value))
    return {"lora_config": LoraConfig(task_id=1, weights=weights, config=to_tensor(config, "int32"))}


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"lora_config": {"name": "none"}}, "NOT_FOUND", "'plain', 'wide'"),
        ({"lora_config": {}}, "INVALID_ARGUMENT", "has nothing"),
        ({"lora_config": {"name": "plain", "task_id": 0}}, "INVALID_ARGUMENT", "name, task_id"),
        ({"lora_config": {"task_id": 1, "weights": to_tensor([[1]])}}, "INVALID_ARGUMENT", "task_id, weights;"),
        ({"language_adapter_uid": 4}, "INVALID_ARGUMENT", "has 4 adapters"),
        ({"language_adapter_uid": 0, "lora_config": {"name": "plain"}}, "INVALID_ARGUMENT", "both set"),
        (rows([9, 0, 1]), "INVALID_ARGUMENT", "module 9"),
        (rows([1, 4, 1]), "INVALID_ARGUMENT", "the layer of lora_config.config[0]"),
        (rows([1, 0, 0]), "INVALID_ARGUMENT", "the rank of"),
        (rows([1, 0, 4]), "INVALID_ARGUMENT", "needs 2336"),
        (rows([1, 0]), "INVALID_ARGUMENT", "[rows, 3]"),
        (rows([0, 0, 1], [2, 0, 1]), "INVALID_ARGUMENT", "an earlier row"),
        (rows([1, 0, 1], value=np.nan), "INVALID_ARGUMENT", "weights[0] is nan"),
        (rows([6, 0, 34], width=6000), "INVALID_ARGUMENT", "--max-lora-rank"),
        (rows([6, 0, 1], width=1 << 20), "INVALID_ARGUMENT", "--lora-host-cache-mib"),
    ],
)
def test_a_bad_adapter_is_refused(pair, fields, status, named):
    with refused(status, named):
        pair.generate(with_fields(cold_request(5), **fields))


def test_half_precision_weights_are_taken(folders, unsplit):
    lora, answers = inline(folders["plain"], 1), []
    halves = from_tensor(lora.weights).astype(np.float16)
    for dtype in "float16", "float32":
        lora.weights.CopyFrom(to_tensor(halves, dtype))
        answers.append(answer(unsplit.generate(with_fields(cold_request(5), lora_config=lora))))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"invented_next_year": 1},
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tiny, folders, tmp_path, setting):
    file = Path(shutil.copytree(folders["plain"], tmp_path / "adapter"), "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    with pytest.raises(StartupError, match=f"{min(setting)} = .* is not implemented"):
        read_peft(file.parent, Targets(find_model(Options(model=tiny)).architecture))


def test_a_server_says_which_adapter_it_cannot_use(tiny, tmp_path):
    folder = make_adapter(load(tiny), tmp_path, target_modules=["lm_head"])
    assert f"--lora head={folder}: it changes lm_head" in failed_start("generation", tiny, lora=f"head={folder}")
    assert "NAME=FOLDER" in failed_start("generation", tiny, lora=folder)


def test_the_shelf_evicts_only_idle_adapters_and_never_overlaps_two():
    draw, shelf, running, placed, waits = np.random.default_rng(0), Shelf(100, 4), [], {}, 0
    for adapter in draw.integers(1, 12, 2000).tolist():
        running, loads = running[-int(draw.integers(1, 4)) :], []
        if shelf.hold(adapter, 6 * adapter, set(running).copy, loads):
            running.append(adapter)
        else:
            waits += 1
        for new in loads:
            placed = {
                old.adapter: old
                for old in placed.values()
                if old.slot != new.slot and not (old.start < new.stop and new.start < old.stop)
            }
            placed[adapter] = new
        assert all(placed[one].stop <= 100 for one in running)
    assert 0 < waits < 2000
