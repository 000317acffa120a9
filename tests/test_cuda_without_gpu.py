"""The CUDA kernels in Triton's interpreter, and the choice of a device. See also test_cuda_launches.py."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from msgspec.structs import replace

from common.devices import nvidia_driver
from common.devices.choice import open_device
from common.devices.cuda import choose_gpu, graph_shapes
from common.devices.interface import StepShape
from common.devices.sharing import Sharing
from common.errors import StartupError
from common.options import Options
from splitserve import make_request
from tests.support.adapters import make_adapter
from tests.support.checkpoints import assert_greedy, make_checkpoint, save_random
from tests.support.servers import Server, answer, at_start, cold_request, sources, together

INTERPRETER = {"TRITON_INTERPRET": "1", "SPLITSERVE_TEST_DEVICE": "cuda"}
FEATURED = [
    {"beam_width": 2, "repetition_penalty": 2, "prompt_log_probs": 1},
    {"num_return_sequences": 2, "regex": "[a-z]+", "top_log_probs": 2},
]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("suite", ["kernels", "choosing_kernels", "cuda_tiles"])
def test_the_kernel_suites_pass_in_the_interpreter(suite):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/test_{suite}.py"]
    command += (
        "-k",
        "not float16 or linear or row_wise or rotation or adapter or tiles",
    )  # the rest takes minutes
    ended = subprocess.run(command, env=os.environ | INTERPRETER, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout


@pytest.mark.parametrize("is_pair_interpreted", [pytest.param(True, marks=pytest.mark.slow), False])
def test_an_interpreted_server_agrees_with_the_cpu_and_shares_its_kv(tmp_path, is_pair_interpreted):
    model = make_checkpoint(tmp_path, "qwen3", attention_bias=True)
    interpreted = {"device": "cuda", "environment": INTERPRETER}
    with (
        Server("generation", model, device="cpu") as alone,
        Server(
            "context", model, max_num_tokens=24, gpu_weights_fraction=float(is_pair_interpreted), **interpreted
        ) as context,
        Server(
            "generation", model, context=context.address, **interpreted if is_pair_interpreted else {"device": "cpu"}
        ) as generation,
    ):
        expected, result = (server.generate(cold_request(37, top_k=30, max_tokens=5)) for server in (alone, generation))
        for settings in FEATURED if is_pair_interpreted else ():
            request = cold_request(5, max_tokens=3, **settings)
            for wanted, got in zip(alone.generate_all(request), generation.generate_all(request), strict=True):
                assert [beam.output_token_ids for beam in got.beams] == [beam.output_token_ids for beam in wanted.beams]
                assert got.prompt_log_probs == pytest.approx(wanted.prompt_log_probs, abs=1e-4)
    assert (answer(result)["ids"], sources(result)) == (answer(expected)["ids"], (0, 37, 0))
    assert answer(result)["log_probs"] == pytest.approx(answer(expected)["log_probs"], abs=1e-4)


@pytest.mark.slow
def test_an_interpreted_encoder_with_an_adapter_agrees_with_the_cpu(tmp_path):
    config = transformers.T5Config(
        vocab_size=333, d_model=24, d_kv=8, d_ff=20, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
    )
    model = transformers.T5ForConditionalGeneration(config)
    folder, lora = save_random(model, tmp_path / "model"), f"one={make_adapter(model, tmp_path / 'adapter')}"
    request = cold_request([1, 2], encoder_tokens=range(20), lora="one", max_tokens=3)
    with together(
        lambda: Server("generation", folder, lora=lora, device="cpu"),
        lambda: Server("generation", folder, lora=lora, device="cuda", environment=INTERPRETER),
    ) as servers:
        expected, got = (answer(server.generate(request)) for server in servers)
    assert got["log_probs"] == pytest.approx(expected["log_probs"], abs=1e-4)


@pytest.mark.slow
def test_interpreted_flan_t5_answers_as_transformers_in_float16(tmp_path):
    """Its residual stream exceeds 260,000."""
    name, text = "google/flan-t5-small", "Translate to German: The house is wonderful."
    wide_tiles = """
        from common.kernels.cuda import tiles
        tiles.get_default_tile = lambda row_count: tiles.Tile(16, 512, 1024, 4, 1)
        """  # the interpreter's time grows with the number of tiles
    environment = INTERPRETER | at_start(tmp_path, wide_tiles)
    settings = {"device": "cuda", "environment": environment, "max_num_tokens": 16, "max_seq_len": 16}
    with Server("generation", name, dtype="float16", deterministic=False, **settings) as server:
        result = server.generate(make_request(text, max_tokens=3, log_probs=True))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float16)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_greedy(result, torch.cat(expected.logits).log_softmax(-1), tolerance=0.02)


def test_graphs_and_gpus_are_chosen_as_asked():
    def get_sizes(max_graphs):
        return sorted({shape.tokens for shape in graph_shapes(StepShape(1000, 200, 64, False), max_graphs)})

    assert get_sizes(None) == get_sizes(99) == [1, 2, 4, 8, 16, 32, 48, 64, 128, 256, 384, 512, 768, 1000]
    assert (get_sizes(9), get_sizes(3), get_sizes(1)) == (get_sizes(None)[:9], [2, 16, 64], [64])
    pair = Sharing.between_two()
    assert [choose_gpu(4, ids, side) for ids in ((), (3, 1), (2,)) for side in pair] == [
        *[(0, 1), (1, 1)],
        *[(3, 1), (1, 1)],
        *[(2, 2), (2, 2)],
    ]
    assert (choose_gpu(1, (), pair[1]), choose_gpu(4, (3,), Sharing())) == ((0, 2), (3, 1))
    ranks = [replace(side, rank=rank) for side in pair for rank in range(2)]
    assert [choose_gpu(4, (), one, 2) for one in ranks] == [(0, 1), (1, 1), (2, 1), (3, 1)]
    assert [choose_gpu(2, (), one, 2) for one in ranks] == [(0, 2), (1, 2)] * 2
    with pytest.raises(StartupError, match="a GPU for each rank"):
        choose_gpu(1, (), Sharing(), 2)
    with pytest.raises(StartupError, match="--device-id is 4"):
        choose_gpu(4, (4,), Sharing())


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    """A directory that stands for /dev and for the PCI bus. The real torch finds no driver."""
    if torch.cuda.is_available() or not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch that finds no GPU")
    (tmp_path / "pci").mkdir()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvidia_driver, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(nvidia_driver, "_PCI_DEVICES", tmp_path / "pci")
    return tmp_path


def test_device_auto_refuses_an_unusable_gpu_and_names_the_driver(gpu_host, monkeypatch):
    (gpu_host / "nvidia0").touch()
    for device in "auto", "cuda":
        with pytest.raises(StartupError, match=r"needs NVIDIA driver \d+ or later. It reports: .*driver"):
            open_device(torch.float32, Options(device=device), Sharing())
    assert open_device(torch.float32, Options(device="cpu"), Sharing()).place.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_device(torch.float32, Options(), Sharing()).place.type == "cpu"


@pytest.mark.parametrize(("pci_class", "warning_count"), [("0x030200", 1), ("0x040300", 0)])
def test_device_auto_warns_of_a_gpu_without_a_device_file(gpu_host, caplog, pci_class, warning_count):
    (pci_device := gpu_host / "pci" / "0000:01:00.0").mkdir()
    (pci_device / "vendor").write_text("0x10de\n")
    (pci_device / "class").write_text(f"{pci_class}\n")
    assert open_device(torch.float32, Options(), Sharing()).place.type == "cpu"
    assert caplog.text.count("has an NVIDIA GPU") == warning_count
