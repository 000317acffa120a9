"""Stale and damaged entries of --cache-dir are detected and rebuilt."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numba
import pytest
import torch
import triton
import triton.language as tl
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save

from common.errors import StartupError
from common.kernels.cpu.program import keep_compiled_code_in
from common.kernels.cuda.compile_cache import configure_triton_cache
from common.kernels.cuda.gpu import Gpu
from common.models import describe, weight_cache
from common.models.weights import packed_weights
from tests.support.checkpoints import make_checkpoint
from tests.support.loading import load_card, update_json_file
from tests.support.offline_gpu import activate_offline_gpu
from tests.support.servers import Server, answer, cold_request

COMMIT = "a" * 40
TEMPLATE_FILES = "chat_template.jinja", "additional_chat_templates/default.jinja"


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def empty_file(file):
    file.write_bytes(b"")


def zero_bytes(file):
    size = file.stat().st_size
    with file.open("r+b") as stream:
        stream.seek(size // 2)
        stream.write(bytes(min(size // 4, 16 << 10)))


def change_digit(file):
    """A JSON file stays valid."""
    content = file.read_bytes()
    assert b"1" in content
    file.write_bytes(content.replace(b"1", b"2", 1))


FILE_FAULTS = truncate_file, empty_file, zero_bytes, change_digit, Path.unlink


def list_files(directory):
    return [file for file in directory.rglob("*") if file.is_file()]


def overwrite_weights(file):
    """Keeps the file's size, and writes through a symbolic link."""
    file.write_bytes(save({name: -tensor for name, tensor in load_file(file).items()}, {"format": "pt"}))


def rename_weights_to_shard(model_directory, shard_name):
    shard = model_directory / shard_name
    shard.parent.mkdir(exist_ok=True)
    (model_directory / "model.safetensors").rename(shard)
    index = {"weight_map": dict.fromkeys(load_file(shard), shard_name)}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return shard


@pytest.fixture
def model_directory(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.fixture
def hub_snapshot(model_directory, tmp_path, monkeypatch):
    """The snapshot of `some/model`, which a mock of the Hub client downloads from `model_directory`."""
    repository = tmp_path / "hub" / "models--some--model"
    snapshot = repository / "snapshots" / COMMIT

    def download_snapshot(_, revision, **patterns):
        names = [str(file.relative_to(model_directory)) for file in list_files(model_directory)]
        for name in filter_repo_objects(names, **patterns):
            if not (snapshot / name).exists():
                content = (model_directory / name).read_bytes()
                blob = repository / "blobs" / hashlib.sha256(content).hexdigest()
                blob.write_bytes(content)
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                (snapshot / name).unlink(missing_ok=True)
                (snapshot / name).symlink_to(blob)
        return snapshot

    for name in "refs", "blobs":
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(describe, "snapshot_download", download_snapshot)
    return snapshot


@pytest.mark.parametrize("shard_name", ["pytorch_model-00001-of-00001.safetensors", "shards/part[0].weights"])
@pytest.mark.parametrize("role", ["model", "drafter"])
def test_an_overwritten_shard_changes_the_digest(tiny, model_directory, tmp_path, shard_name, role):
    def load_digest():
        if role == "drafter":
            return load_card(tiny, tmp_path, drafter=str(model_directory)).drafter.weights_digest
        return load_card(model_directory, tmp_path).weights_digest

    shard = rename_weights_to_shard(model_directory, shard_name)
    original_digest = load_digest()
    overwrite_weights(shard)
    assert load_digest() != original_digest


@pytest.mark.parametrize("template_name", TEMPLATE_FILES)
def test_an_edited_chat_template_is_read_again(model_directory, tmp_path, template_name):
    template_file = model_directory / template_name
    template_file.parent.mkdir(exist_ok=True)
    for template in "first", "second":
        template_file.write_text(template)
        assert load_card(model_directory, tmp_path).chat_template == template


def test_a_hub_download_has_each_file_that_is_read_and_no_other(model_directory, hub_snapshot, tmp_path):
    rename_weights_to_shard(model_directory, "shards/part[0].weights")
    (model_directory / "additional_chat_templates").mkdir()
    (model_directory / "chat_template.jinja").rename(model_directory / TEMPLATE_FILES[1])
    expected_names = {file.relative_to(model_directory) for file in list_files(model_directory)}
    for unused_name in "model.fp16.safetensors", "shards/config.json":
        (model_directory / unused_name).write_text("unused")
    assert load_card("some/model", tmp_path).chat_template == (model_directory / TEMPLATE_FILES[1]).read_text()
    assert {file.relative_to(hub_snapshot) for file in list_files(hub_snapshot)} == expected_names


def test_an_overwritten_hub_blob_changes_the_digest_and_a_deleted_one_is_downloaded(hub_snapshot, tmp_path):
    original_digest = load_card("some/model", tmp_path).weights_digest
    overwrite_weights(hub_snapshot / "model.safetensors")
    assert load_card("some/model", tmp_path).weights_digest != original_digest
    (hub_snapshot / "model.safetensors").resolve().unlink()
    assert load_card("some/model", tmp_path).weights_digest == original_digest


def test_a_file_that_changes_while_it_is_read_is_not_cached(model_directory, tmp_path):
    def edit_config(file):
        update_json_file(model_directory / "config.json", rms_norm_eps=0.25)
        return "digest"

    with (
        mock.patch.object(describe, "_compute_file_digest", edit_config),
        pytest.raises(StartupError, match=r"config\.json changed while"),
    ):
        load_card(model_directory, tmp_path)
    card = load_card(model_directory, tmp_path)
    assert card.architecture.norm_epsilon == 0.25

    overwrite_weights(model_directory / "model.safetensors")
    with pytest.raises(StartupError, match=r"model\.safetensors changed while"):
        dict(packed_weights(card, mock.Mock(dtype=torch.float32), torch.device("cpu")))


@pytest.mark.parametrize("name", ["card.json", "tokenizer.json", "card.json.xxh3"])
def test_a_damaged_card_or_tokenizer_is_rebuilt(tiny, tmp_path, name):
    expected_card = load_card(tiny, tmp_path)
    tokenizer_file = Path(expected_card.tokenizer_file)
    expected_tokenizer = tokenizer_file.read_bytes()
    for damage_file in [empty_file] if name.endswith(".xxh3") else FILE_FAULTS:
        damage_file(tokenizer_file.with_name(name))
        assert load_card(tiny, tmp_path) == expected_card
        assert tokenizer_file.read_bytes() == expected_tokenizer


def test_a_moved_cache_directory_is_used_without_a_rebuild(tiny, tmp_path):
    load_card(tiny, tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    with mock.patch.object(describe, "describe", side_effect=AssertionError):
        assert Path(load_card(tiny, tmp_path / "new").tokenizer_file).exists()


@pytest.mark.parametrize("suffix", [".bin", ".json"])
@pytest.mark.parametrize("damage_file", FILE_FAULTS)
def test_damaged_weights_are_rebuilt_once_by_concurrent_starts(tmp_path, monkeypatch, suffix, damage_file):
    monkeypatch.setattr(weight_cache, "_CHUNK_BYTES", 4096)
    expected = {"matrix": torch.arange(1.0, 30001).view(100, 300), "bias": torch.ones(7, dtype=torch.bfloat16)}
    file = tmp_path / "model" / "layout.bin"
    pack_weights = mock.Mock(side_effect=lambda: iter(expected.items()))
    weight_cache.load_cached_weights(file, pack_weights)
    damage_file(file.with_suffix(suffix))
    with ThreadPoolExecutor(3) as threads:
        for actual in threads.map(weight_cache.load_cached_weights, [file] * 3, [pack_weights] * 3):
            torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert pack_weights.call_count == 2


def test_a_rebuild_does_not_write_to_the_file_that_another_server_has_mapped(tmp_path):
    file = tmp_path / "model" / "layout.bin"
    mapped_weights = weight_cache.load_cached_weights(file, lambda: iter([("bias", torch.ones(9))]))
    empty_file(file.with_suffix(".json"))
    rebuilt_weights = weight_cache.load_cached_weights(file, lambda: iter([("bias", torch.zeros(9))]))
    assert (mapped_weights["bias"].sum(), rebuilt_weights["bias"].sum()) == (9, 0)


def increment_on_cpu(value):
    return value + 1


def test_a_damaged_numba_kernel_is_compiled_again(tmp_path, monkeypatch):
    def count_cache_hits():
        kernel = numba.cfunc("int64(int64)", cache=True)(increment_on_cpu)
        assert kernel.ctypes(41) == 42
        return kernel.cache_hits

    monkeypatch.setattr(numba.config, "CACHE_DIR", "")  # restores it afterwards
    keep_compiled_code_in(tmp_path)
    assert count_cache_hits() == 0
    for damage_file in FILE_FAULTS:
        [file] = tmp_path.rglob("*.nbc")
        damage_file(file)
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def increment_on_gpu(values):
    tl.store(values, tl.load(values) + 1)


def test_a_damaged_triton_kernel_is_compiled_again(tmp_path, monkeypatch):
    cache_hits = []

    def compile_kernel():
        kernel = triton.JITFunction(increment_on_gpu)  # a new one has nothing cached in memory
        return Gpu.launch(gpu, kernel, (1,), torch.empty(1, device="meta"), compile_only=True).asm["cubin"]

    for variable in "TRITON_CACHE_DIR", "TRITON_CACHE_MANAGER":
        monkeypatch.setenv(variable, "")  # restores it afterwards
        monkeypatch.delenv(variable)
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: cache_hits.append(cache_hit))
    configure_triton_cache(tmp_path)
    with activate_offline_gpu(90) as gpu:
        expected_binary = compile_kernel()
        for pattern, damage_file in ("*.cubin", change_digit), ("incr*.json", truncate_file), ("__grp__*n", zero_bytes):
            [file] = tmp_path.rglob(pattern)
            damage_file(file)
            cache_hits.clear()
            assert [compile_kernel(), compile_kernel()] == [expected_binary] * 2
            assert cache_hits == [False, True]


@pytest.mark.slow
@pytest.mark.timeout(900)  # it compiles all kernels
def test_a_pair_rebuilds_a_damaged_cache_and_reads_an_overwritten_shard(tmp_path):
    def generate_output():
        with Server("serve", str(model_directory), cache_dir=cache_directory) as pair:
            return answer(pair.generate(cold_request(20))), pair.model_info().fingerprint

    model_directory, cache_directory = Path(make_checkpoint(tmp_path / "model")), tmp_path / "cache"
    shard = rename_weights_to_shard(model_directory, "pytorch_model-00001-of-00001.safetensors")
    expected_output, expected_fingerprint = generate_output()
    for pattern, damage_file in ("*.bin", zero_bytes), ("team*.nbc", truncate_file), ("card.json", empty_file):
        damage_file(next(cache_directory.rglob(pattern)))
    assert generate_output() == (expected_output, expected_fingerprint)

    overwrite_weights(shard)
    output, fingerprint = generate_output()
    assert output != expected_output
    assert fingerprint.weights != expected_fingerprint.weights

    with Server("serve", str(model_directory), cache_dir=cache_directory) as pair:
        shutil.rmtree(cache_directory)
        result = pair.generate(cold_request(20, json_schema={"const": {"a": 1}}, max_tokens=30))
    assert json.loads(result.beams[0].text) == {"a": 1}
