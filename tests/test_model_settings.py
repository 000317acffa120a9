"""End tokens, generation_config.json, tokenizer formats and the context length, as read from a checkpoint."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import transformers

from common.errors import StartupError
from common.options import Options
from common.serving.tokenizer import Tokenizer
from splitserve import make_request
from splitserve.v1 import FinishReason
from tests.support.checkpoints import END_ID, VOCABULARY, assert_greedy, make_checkpoint, oracle_log_probs
from tests.support.loading import load_card, update_json_file
from tests.support.servers import Server, answer, cold_request, prompt_of, refused


@pytest.fixture
def model_directory(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def write_sentencepiece_model(file, model_type="bpe", **special_ids):
    """With Llama 2's settings."""
    with file.open("wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(topics["exceptions"].splitlines()),
            model_writer=stream,
            model_type=model_type,
            vocab_size=VOCABULARY,
            byte_fallback=model_type == "bpe",
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **special_ids,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(file))


@pytest.mark.parametrize(
    ("config_end_ids", "eos_token", "expected_end_ids"),
    [(END_ID, "!", [END_ID, 1]), ([5, 1], "!", [5, 1]), ([5, VOCABULARY], "<end>", [5, END_ID])],
)
def test_the_end_tokens_include_the_tokenizers(model_directory, tmp_path, config_end_ids, eos_token, expected_end_ids):
    update_json_file(model_directory / "generation_config.json", eos_token_id=config_end_ids)
    update_json_file(model_directory / "tokenizer_config.json", eos_token=eos_token)
    assert load_card(model_directory, tmp_path).defaults.end_ids == expected_end_ids


def test_each_setting_that_is_not_applied_is_named(model_directory, tmp_path):
    effective = {"forced_bos_token_id": 0, "guidance_scale": 1.5, "max_new_tokens": 9, "top_h": 0.4, "unknown": True}
    neutral = {"num_beams": 1, "typical_p": 1.0, "token_healing": False, "bad_words_ids": [], "max_length": 1024}
    update_json_file(model_directory / "generation_config.json", **effective, **neutral, top_k=3, pad_token_id=1)
    expected = [f"{name} = {value}" for name, value in effective.items()]
    assert load_card(model_directory, tmp_path).defaults.not_applied == expected


def test_without_a_generation_config_the_settings_come_from_the_model_config(model_directory, tmp_path):
    (model_directory / "generation_config.json").unlink()
    update_json_file(model_directory / "config.json", do_sample=True, temperature=0.5, num_beams=4)
    defaults = load_card(model_directory, tmp_path).defaults
    assert (defaults.do_sample, defaults.sampling) == (True, {"temperature": 0.5})
    assert defaults.not_applied == ["num_beams = 4"]


@pytest.mark.parametrize("setting", [{"eos_token_id": "</s>"}, {"suppress_tokens": 3}, {"do_sample": "no"}])
def test_a_setting_of_the_wrong_type_is_refused_by_name(model_directory, tmp_path, setting):
    update_json_file(model_directory / "generation_config.json", **setting)
    with pytest.raises(StartupError, match=f"generation_config.json: {min(setting)} = .* wrong type"):
        load_card(model_directory, tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("tokenizer_config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}])
def test_a_sentencepiece_model_is_converted(tmp_path, family, tokenizer_config):
    model_directory = Path(make_checkpoint(tmp_path / "model", family, tokenizer=None, eos_token_id=2))
    reference = write_sentencepiece_model(model_directory / "tokenizer.model")
    if tokenizer_config:
        (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokenizer, text = Tokenizer(load_card(model_directory, tmp_path)), "The interpreter raises an exception: 日本"
    token_ids = tokenizer.encode_prompt(text)
    assert token_ids == transformers.AutoTokenizer.from_pretrained(model_directory).encode(text)
    if tokenizer_config:
        assert token_ids == reference.encode(text, add_bos=True)
    assert tokenizer.decode(token_ids) == text


def test_the_sentencepiece_model_of_t5_is_converted(tmp_path):
    transformers.T5Config(vocab_size=512).save_pretrained(tmp_path / "model")
    special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    reference = write_sentencepiece_model(tmp_path / "model" / "spiece.model", "unigram", **special_ids)
    tokenizer = Tokenizer(load_card(tmp_path / "model", tmp_path, random_weights=True))
    assert tokenizer.encode_prompt("the exception") == reference.encode("the exception", add_eos=True)


def test_a_damaged_sentencepiece_model_is_refused_by_name(model_directory, tmp_path):
    (model_directory / "tokenizer.json").rename(model_directory / "tokenizer.model")
    with pytest.raises(StartupError, match=r"tokenizer\.model is not a valid SentencePiece model"):
        load_card(model_directory, tmp_path)


def add_yarn(model_directory, **rope_scaling):
    """As in Qwen's model cards, whose config.json has `rope_theta` at the top level."""
    config = json.loads((model_directory / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (model_directory / "config.json").write_text(json.dumps(config | {"rope_scaling": rope_scaling}))


@pytest.mark.parametrize(
    ("rope_scaling", "expected_length"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),  # Qwen2.5
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 800}, 3200),  # Qwen3
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),  # already raised
    ],
)
def test_yarn_extends_the_context(model_directory, tmp_path, rope_scaling, expected_length):
    add_yarn(model_directory, **rope_scaling)
    assert load_card(model_directory, tmp_path).architecture.max_positions == expected_length


def test_a_server_applies_yarn_and_the_end_token_of_a_sentencepiece_tokenizer(tmp_path):
    generation = {"max_new_tokens": 9}
    model = make_checkpoint(tmp_path, "mistral", tokenizer=None, max_position_embeddings=128, generation=generation)
    add_yarn(tmp_path, type="yarn", factor=4.0, original_max_position_embeddings=128)
    end_id = write_sentencepiece_model(tmp_path / "tokenizer.model").eos_id()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    load_card(model, Options().cache_folder)
    prompt, ending_request = prompt_of(490), make_request("The exception", max_tokens=5)
    ending_request.sparse_embedding_bias[end_id] = 100
    with Server("generation", model, max_batch_size=4) as server:
        long_result = server.generate(cold_request(prompt, temperature=0, max_tokens=20))
        ended_result = server.generate(ending_request)
        with refused("INVALID_ARGUMENT", "513"):
            server.generate(cold_request(513))
    assert_greedy(long_result, oracle_log_probs(model, prompt, answer(long_result)["ids"]))
    assert (answer(ended_result)["ids"], ended_result.beams[0].finish_reason) == ([], FinishReason.FINISH_REASON_END_ID)
    assert ended_result.warnings == ["generation_config.json: max_new_tokens = 9 is not applied"]
