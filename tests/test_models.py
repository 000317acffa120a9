"""Each family against transformers, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from common.errors import StartupError
from common.models.describe import describe
from common.options import Options
from splitserve import make_request
from tests.support.checkpoints import assert_greedy, make_checkpoint, oracle_log_probs
from tests.support.servers import Server, answer, cold_request, failed_start, prompt_of, refused, sources


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 256}
FAMILIES = {
    "llama2-linear-sharded": ("llama", {"num_key_value_heads": 4, "shard_size": "100KB", **rope("linear")}),
    "llama2-dynamic-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tokenizer": None, **rope("dynamic")},
    ),
    "llama3-tied": (
        "llama",
        {"tie_word_embeddings": True, **rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)},
    ),
    "qwen2-yarn-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1, **rope("yarn", **ORIGINAL)},
    ),
    "qwen3": ("qwen3", {"head_dim": 40, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": 25}),
}


def chosen(log_probs, tokens):
    return log_probs[range(len(tokens)), tokens]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_through_the_pair(name, tmp_path):
    family, settings = FAMILIES[name]
    model, prompt = make_checkpoint(tmp_path, family, **settings), prompt_of(300)
    with Server("serve", model, max_batch_size=4) as pair:
        result = pair.generate(cold_request(prompt, temperature=0, max_tokens=30))
    assert_greedy(result, oracle_log_probs(model, prompt, answer(result)["ids"]))
    assert sources(result) == (0, 300, 0)


@pytest.mark.parametrize(("dtype", "graphs"), [("bfloat16", True), ("float16", False)])
def test_half_precision_is_about_as_near_as_that_of_transformers(tiny, dtype, graphs):
    prompt = prompt_of(100)
    with Server("serve", tiny, dtype=dtype, deterministic=graphs, cuda_graphs=graphs, max_batch_size=4) as pair:
        got = answer(pair.generate(cold_request(prompt, max_tokens=200)))
    truth, theirs = (
        chosen(oracle_log_probs(tiny, prompt, got["ids"], kind), got["ids"])
        for kind in (torch.float32, getattr(torch, dtype))
    )
    assert (torch.tensor(got["log_probs"]) - truth).abs().mean() < 1.3 * (theirs - truth).abs().mean()


def test_text_and_chat_are_tokenized_as_by_transformers(tiny, generation):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    turns = [{"role": "system", "content": "naïve 🙂"}, {"role": "user", "content": "the lazy dog " * 200}]
    chat_ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    for prompt, ids in ("café <end> 日本", tokenizer.encode("café <end> 日本")), (turns, chat_ids):
        assert answer(generation.generate(cold_request(prompt))) == answer(generation.generate(cold_request(ids)))


def test_unset_fields_come_from_the_generation_config(tmp_path, unsplit):
    settings = {
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 7,
        "eos_token_id": list(range(16)),
        "repetition_penalty": 1.5,
        "typical_p": 0.5,
        "min_new_tokens": 1,
        "no_repeat_ngram_size": 9,
        "num_beams": 2,
        "length_penalty": 2.0,
        "early_stopping": "never",
    }
    model = make_checkpoint(tmp_path, generation=settings, tokenizer=None)
    with Server("generation", model) as server:
        unset = server.generate(make_request([20, 21], seed=1))
        spelled_out = server.generate(
            make_request([20, 21], seed=1, temperature=0.6, top_k=7, repetition_penalty=1.5, end_id=-1, max_tokens=900)
        )
        greedy = server.generate(make_request([20, 21], temperature=0, end_id=-1, max_tokens=900))
        defaults = server.model_info().default_sampling_config
        with refused("INVALID_ARGUMENT", "guided_decoding_params.regex", "no tokenizer"):
            server.generate(make_request([20], regex="a"))
        with refused("INVALID_ARGUMENT", "prompt", "no tokenizer"):
            server.generate(make_request("text"))
    ids, longer = answer(unset)["ids"], answer(spelled_out)["ids"]
    assert ids == longer[: next(index for index, token in enumerate(longer) if token < 16)]
    assert answer(greedy)["ids"] != longer
    assert (defaults.top_k, defaults.repetition_penalty) == (7, 1.5)
    assert (defaults.min_tokens, defaults.no_repeat_ngram_size, defaults.length_penalty, defaults.early_stopping) == (
        1,
        9,
        2,
        2,
    )
    assert "num_beams" in unset.warnings[0] and "typical_p" in unset.warnings[1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_hidden_layers": 5}, "lacks the tensor model.layers.4"),
        ({"num_hidden_layers": 3}, "not implemented: model.layers.3"),
        ({"vocab_size": 500}, "model.embed_tokens.weight has the shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, change, named):
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(StartupError, match=named):
        describe(Options(model=str(folder), cache_dir=str(tmp_path)))


@pytest.mark.parametrize("setting", [{"top_p": 0.0}, {"temperature": -1}, {"top_k": "many"}])
def test_an_impossible_default_is_refused_at_the_start(tiny, tmp_path, setting):
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps(setting))
    with pytest.raises(StartupError, match=f"generation_config.json: {min(setting)}"):
        describe(Options(model=str(folder), cache_dir=str(tmp_path)))


@pytest.mark.slow
def test_a_server_says_why_it_cannot_read_a_model(tiny, tmp_path):
    assert "neither a folder nor a Hub name" in failed_start("generation", str(tmp_path / "nothing"))
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    assert f"cannot read {folder}/model.safetensors" in failed_start("serve", str(folder))
    (folder / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(StartupError, match=r"tokenizer\.json, which is damaged"):
        describe(Options(model=str(folder), cache_dir=str(tmp_path)))


def test_a_hub_model_stays_at_the_commit_that_was_downloaded(tiny, tmp_path, monkeypatch):
    repository, asked = tmp_path / "hub" / "models--some--model", []
    snapshot = shutil.copytree(tiny, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(
        "common.models.describe.snapshot_download", lambda _, revision, **__: asked.append(revision) or snapshot
    )
    describe(Options(model="some/model", cache_dir=str(tmp_path)))
    assert set(asked) == {snapshot.name}


@pytest.mark.slow
def test_weights_changed_in_place_are_read_again_and_nan_is_an_error(tiny, tmp_path, unsplit):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Server("generation", str(folder)) as server:
        assert answer(server.generate(cold_request([7, 8]))) == answer(unsplit.generate(cold_request([7, 8])))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    with Server("serve", str(folder), kv_cache_max_tokens=64) as pair:  # one page, which the next request inherits
        with refused("INTERNAL", "not finite"):
            pair.generate(cold_request([7] * 50))
        assert answer(pair.generate(cold_request([8, 9]))) == answer(unsplit.generate(cold_request([8, 9])))
