"""The engine's real launches through Triton's binder and compiler, with tensors on torch's meta device."""

import ast
import itertools
from pathlib import Path

import pytest
import torch
import transformers
import triton
import triton.language as tl
from msgspec.structs import replace

from benchmarks.shapes import write_shape
from common.decoding.settings import Features, Reading, Sampling, Search, Steering, Stopping
from common.devices.cuda import CudaDevice, graph_shapes
from common.devices.interface import StepShape
from common.engine.engine import Engine
from common.engine.messages import Job
from common.engine.warm_up import warm_up
from common.inputs.values import VIRTUAL, Inputs, Rows
from common.kernels.cuda.matmul_launcher import Product, launch_cublas, launch_matmul
from common.kernels.cuda.tiles import ROW_BUCKETS, get_candidate_tiles
from common.models import describe, source
from common.models.source import find_model
from common.options import Options
from common.transfer.ring import Ring, create_ring
from tests.support import drafters
from tests.support.meta_device import MetaDevice, OneDevice, make_meta_runner
from tests.support.offline_gpu import activate_offline_gpu

SLOW = pytest.mark.slow
CAPABILITIES = [90, *(pytest.param(capability, marks=SLOW) for capability in (80, 86, 100))]
WINDOWS = {"attention_window": (512, 1 << 20), "sink_tokens": 4}


@pytest.fixture
def gpu():
    with activate_offline_gpu(90) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(source, "_describe", describe.describe)  # in this process, which has transformers loaded
        return make_cards(tmp_path_factory.mktemp("models"))


def make_cards(directory):
    """Real widths, which decide the launch configurations. Together they have every kind of layer and drafter."""
    qwen = {"model_type": "qwen3", "attention_bias": True, "head_dim": 64, "num_attention_heads": 28}
    models = {
        "llama": write_shape("Llama-3.1-8B", directory / "llama", num_hidden_layers=2),
        "qwen": write_shape("Llama-3.2-1B", directory / "qwen", num_hidden_layers=2, num_key_value_heads=4, **qwen),
    }
    for family in "t5", "whisper", "gpt2":
        transformers.AutoConfig.for_model(family, num_hidden_layers=2, vocab_size=128256).save_pretrained(
            directory / family
        )
        models[family] = str(directory / family)
    settings = {"qwen": WINDOWS, "t5": {"dtype": "float16"}, "whisper": {"dtype": "bfloat16"}}
    settings["gpt2"] = settings["whisper"]
    cards = {
        name: find_model(Options(model=model, random_weights=True, **settings.get(name, {})))
        for name, model in models.items()
    }
    target = drafters.make_target(directory / "target")
    for name, head in ("eagle", drafters.Eagle(target)), ("redrafter", drafters.Recurrent(target)):
        drafter = drafters.save(directory / name, head.settings(), head.state_dict())
        cards[name] = find_model(Options(model=target.name_or_path, drafter=drafter, dtype="bfloat16"))
    return cards


def start_engine(card, gpu, **options):
    runner = make_meta_runner(card, gpu, **options)
    runner.device.warm_up_steps = CudaDevice.warm_up_steps
    engine = Engine(runner, Ring(create_ring(), card, Options()), Options(), lambda events: None)
    warm_up(runner, engine.mover)
    return engine, runner.device


def run_mixed_traffic(engine):
    for index, length in enumerate([1, 3, 40, 100, 3000, *[2] * 40]):
        engine.turn([Job(index, [1] * length, Sampling(1.0, 50), Stopping(100), str(index), "")])


def run_featured_traffic(engine):
    readings = {"token_reading": Reading(3), "prompt_reading": Reading(2)}
    for index, features in enumerate([Features(3, None, Steering(2.0)), Features(search=Search(4, [4], 8))]):
        engine.turn([Job(-1 - index, [1] * 9, Sampling(), Stopping(9), "", "", features=replace(features, **readings))])


def test_a_decode_step_never_waits_for_the_device_nor_mixes_devices(cards, gpu):
    engine, device = start_engine(cards["qwen"], gpu)
    with OneDevice():
        engine.turn([Job(-1, [1], Sampling(), Stopping(100), "", "", features=Features(2, None, Steering(2.0)))])
        run_mixed_traffic(engine)
        device.transfers.clear()
        engine.turn([])
    assert device.transfers == ["upload", "download"]


def test_prompts_and_mixed_steps_are_replayed_from_graphs(cards, gpu, monkeypatch):
    engine, _ = start_engine(cards["llama"], gpu)
    unrecorded_steps = []
    monkeypatch.setattr(engine._runner._forwards, "_work", unrecorded_steps.append)
    run_mixed_traffic(engine)
    assert unrecorded_steps == []


def test_streamed_layers_take_one_layers_memory(cards, gpu):
    resident, streamed = (
        make_meta_runner(cards["llama"], gpu, gpu_weights_fraction=fraction).decoder._weights for fraction in (1, 0)
    )
    matrices = [name for name in resident if name[0].isdigit() and resident[name].dim() > 1]
    assert len({id(streamed[name]) for name in matrices}) * 2 == len({id(resident[name]) for name in matrices}) == 8


@pytest.mark.parametrize("max_graphs", [None, 1])
def test_warm_up_reaches_every_variant_that_traffic_does(cards, gpu, monkeypatch, max_graphs):
    monkeypatch.setattr(MetaDevice, "recorded_shapes", lambda _, largest: graph_shapes(largest, max_graphs))
    engine, device = start_engine(cards["llama"], gpu)
    warmed_variants, warmed_products = set(gpu.variants), set(device.kernels._autotuner._tables)
    run_featured_traffic(engine)
    run_mixed_traffic(engine)
    for token_count, has_detours, has_adapters in itertools.product((2, 1000), (False, True), (False, True)):
        engine._runner._forwards.run(StepShape(token_count, 2, 2, has_detours, has_adapters))
    assert set(device.kernels._autotuner._tables) == warmed_products
    # On a GPU, the first product of a kind compiles the tiles for all row counts.
    assert {name for name, *_ in set(gpu.variants) - warmed_variants} <= {"matmul"}


def test_none_for_an_int_parameter_is_caught(gpu):
    @triton.jit
    def store_window(out: tl.tensor, window: int):
        tl.store(out, window)

    with pytest.raises(AssertionError, match="window=None is bound as i32"):
        gpu.launch(store_window, (1,), torch.empty(1, device="meta"), None)


def list_entry_kernels():
    """The functions under `@jit` that no other one calls."""
    trees = [ast.parse(file.read_text()) for file in Path("common/kernels/cuda").glob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    kernels = [function for function in functions if "jit" in map(ast.unparse, function.decorator_list)]
    calls = [node for kernel in kernels for node in ast.walk(kernel) if isinstance(node, ast.Call)]
    return {kernel.name for kernel in kernels} - {ast.unparse(call.func).removeprefix("chain.") for call in calls}


def assert_variants_compile_and_fit(gpu):
    for kernel in gpu.compile_variants():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= gpu.max_shared_bytes, (kernel.name, kernel.src.constants)
        assert ("griddepcontrol" in kernel.asm["ptx"]) == (
            gpu.capability >= 90 and kernel.name != "wait_for_prior_kernels"
        )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_launch_binds_compiles_and_fits(cards, capability):
    with activate_offline_gpu(capability) as gpu:
        for name, card in cards.items():
            engine, _ = start_engine(card, gpu, tokens_per_page=32 if name == "qwen" else 64)
            if name in ("llama", "qwen"):
                run_featured_traffic(engine)
                run_mixed_traffic(engine)
        engine, _ = start_engine(cards["llama"], gpu, prompt_table_offloading=False)
        inputs = Inputs(embeddings=Rows([0], [0], bytes(4 * 4096)))
        engine.turn([Job(0, [VIRTUAL, 1], Sampling(), Stopping(1), "", "", inputs=inputs)])
        assert {name for name, *_ in gpu.variants} == list_entry_kernels()
        assert_variants_compile_and_fit(gpu)


@SLOW
@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [86, 90])
def test_float32_launches_compile_and_fit(cards, capability):
    with activate_offline_gpu(capability) as gpu:
        start_engine(replace(cards["gpt2"], dtype="float32"), gpu)
        assert_variants_compile_and_fit(gpu)


def make_product(kind):
    x, weight = torch.empty(2, 4096, 4096, dtype=torch.bfloat16, device="meta")
    rows = torch.empty(1, dtype=torch.int32, device="meta")
    bias = torch.empty(4096, device="meta")
    out = torch.empty(4096, 4096, device="meta")
    return {
        "biased": Product(x, weight, bias, rows, out),
        "accumulated": Product(x, weight, None, rows, out, accumulate=True),
        "gated": Product(x, weight, None, rows, x[:, :2048], is_gated=True),
    }[kind]


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("kind", ["gated", pytest.param("biased", marks=SLOW), pytest.param("accumulated", marks=SLOW)])
def test_every_choice_of_the_autotuner_binds_and_compiles(capability, kind):
    product = make_product(kind)
    with activate_offline_gpu(capability) as gpu:
        tiles = {tile for row_count in ROW_BUCKETS for tile in get_candidate_tiles(row_count, gpu.has_tma)}
        for tile in tiles:
            launch_matmul(gpu, product, tile)
        launch_cublas(gpu, product)
        kernels = gpu.compile_variants()
    assert len(kernels) >= len(tiles)
    if capability == 90:  # elsewhere, the autotuner skips those that do not fit
        assert max(kernel.metadata.shared for kernel in kernels) <= gpu.max_shared_bytes
