"""Real checkpoints from the Hub, token for token with `generate` in float32, through the pair."""

import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from examples import ask_about_picture, transcribe
from splitserve import make_request
from tests.support.adapters import make_adapter, with_adapter
from tests.support.checkpoints import REAL_MODEL
from tests.support.servers import Server, answer, refused, sources


def serve(model, **options):
    return Server("serve", model, dtype="float32", **options)


def load(kind, model):
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(model, dtype=torch.float32)


def assert_same(pair, request, generated):
    result, end_ids = pair.generate(request), pair.model_info().end_ids
    assert answer(result)["ids"] == [token for token in generated.tolist() if token not in end_ids]
    assert sources(result)[2] == 0
    return result.beams[0].text


def run_example(example, pair, *words):
    command = [sys.executable, example.__file__, *words, "--target", pair.address]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_smollm2_with_adapters(tmp_path):
    model, ids = (
        load("CausalLM", REAL_MODEL),
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode("The sea is"),
    )
    variants = {"all": {"r": 8}, "some": {"r": 16, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]}}
    folders = {name: make_adapter(model, tmp_path / name, spread=0.03, **own) for name, own in variants.items()}
    with serve(REAL_MODEL, lora=[f"{name}={folder}" for name, folder in folders.items()]) as pair:
        texts = {pair.generate(make_request(ids, max_tokens=16)).beams[0].text}
        for name, folder in folders.items():
            generated = (adapted := with_adapter(model, folder)).generate(torch.tensor([ids]), max_new_tokens=16)
            texts.add(assert_same(pair, make_request(ids, max_tokens=16, lora=name), generated[0, len(ids) :]))
            adapted.unload()
    assert len(texts) == 3


def test_gpt2(tmp_path):
    name, text = "openai-community/gpt2", "Once upon a time, in a village by the sea,"
    model, ids = load("CausalLM", name), transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    folder = make_adapter(model, tmp_path, spread=0.05, fan_in_fan_out=True)
    with serve(name, lora=f"one={folder}") as pair:
        for lora in None, "one":
            generated = (with_adapter(model, folder) if lora else model).generate(**ids, max_new_tokens=20)
            assert_same(pair, make_request(text, max_tokens=20, lora=lora), generated[0, ids.input_ids.shape[1] :])


@pytest.mark.slow
def test_flan_t5_with_and_without_beams():
    name, text = "google/flan-t5-small", "Translate to German: The house is wonderful, and the garden is large."
    model, ids = load("Seq2SeqLM", name), transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    with serve(name) as pair:
        for width in 1, 4:
            generated = model.generate(**ids, max_new_tokens=30, num_beams=width)[0, 1:]
            assert "Haus" in assert_same(pair, make_request(text, max_tokens=30, beam_width=width), generated)


@pytest.mark.slow
def test_whisper_and_its_example():
    name, samples = "openai/whisper-tiny", transcribe.read_sound("examples/speech.wav")
    inputs = transformers.AutoProcessor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")
    [generated] = load("SpeechSeq2Seq", name).generate(**inputs, language="en", task="transcribe")
    with serve(name) as pair:
        text = assert_same(pair, transcribe.speech_request(name, samples), generated)
        assert run_example(transcribe, pair, "examples/speech.wav") == text + "\n"
    assert "we will walk to the park" in text


@pytest.mark.slow
def test_smolvlm_and_its_example(tmp_path):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colour is the circle?"
    ImageDraw.Draw(picture := Image.new("RGB", (300, 300), "white")).ellipse((50, 50, 250, 250), "red")
    picture.save(file := tmp_path / "circle.png")
    processor = transformers.AutoProcessor.from_pretrained(name)
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    chat = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(text=chat, images=[picture], do_image_splitting=False, return_tensors="pt")
    generated = load("ImageTextToText", name).generate(**inputs, max_new_tokens=100)[0, inputs.input_ids.shape[1] :]
    with serve(name) as pair:
        text = assert_same(pair, ask_about_picture.picture_request(name, picture, question), generated)
        assert run_example(ask_about_picture, pair, str(file), question) == text + "\n"
        for prompt in f"<image>{question}", [{"role": "user", "content": f"<image>{question}"}]:
            with refused("INVALID_ARGUMENT", "placeholder for an image"):
                pair.generate(make_request(prompt))
    assert "red" in text.lower()
