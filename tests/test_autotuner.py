"""What the autotuner chooses and caches, given timings and results. test_cuda_tiles.py has it time real kernels."""

from types import SimpleNamespace

import pytest
import torch

from common.kernels.cuda import autotuner
from common.kernels.cuda.autotuner import Autotuner
from common.kernels.cuda.gpu import INTERPRETER
from common.kernels.cuda.matmul_launcher import Product
from common.kernels.cuda.tiles import REFERENCE_TILE, get_candidate_tiles

DEFAULT_TILE, INEXACT_TILE, OVERSIZED_TILE, EXACT_TILE, *_ = get_candidate_tiles(16, has_tma=True)
CUBLAS = None


@pytest.fixture
def simulation(monkeypatch):
    """Launches are only listed. Their times come from `seconds`."""
    simulation = SimpleNamespace(launches=[], inexact_tiles={INEXACT_TILE})
    simulation.seconds = {OVERSIZED_TILE: 1, INEXACT_TILE: 2, CUBLAS: 3, EXACT_TILE: 4}

    def launch_matmul(gpu, product, tile=CUBLAS, compile_only=False):
        if not compile_only:
            simulation.launches.append(tile)
            product.out[-1, -1] = tile in simulation.inexact_tiles
        return SimpleNamespace(metadata=SimpleNamespace(shared=gpu.max_shared_bytes + (tile == OVERSIZED_TILE)))

    def time_on_gpu(launch_kernels):
        launch_kernels()
        return simulation.seconds.get(simulation.launches[-1], 9)

    monkeypatch.setattr(autotuner, "launch_matmul", launch_matmul)
    monkeypatch.setattr(autotuner, "launch_cublas", launch_matmul)
    monkeypatch.setattr(autotuner, "_time_on_gpu", time_on_gpu)
    monkeypatch.setattr(autotuner, "_MIN_TIMED_WEIGHT_BYTES", 1 << 10)
    monkeypatch.setattr(autotuner, "_L2_EVICTION_BYTES", 1 << 12)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return simulation


def launch_first_product(simulation, directory, deterministic=True, width=64):
    """Returns the tiles that a new server launches, up to its first product."""
    simulation.launches.clear()
    x, weight = torch.ones(3, 16, dtype=torch.bfloat16), torch.ones(width, 16, dtype=torch.bfloat16)
    product = Product(x, weight, None, torch.tensor([3], dtype=torch.int32), torch.zeros(3, width))
    Autotuner(INTERPRETER, deterministic, directory).multiply(product)
    return simulation.launches


def test_the_fastest_tile_that_fits_and_is_exact_is_chosen(simulation, tmp_path):
    assert launch_first_product(simulation, tmp_path)[-1] == EXACT_TILE
    assert not {CUBLAS, OVERSIZED_TILE} & set(simulation.launches)


def test_without_determinism_any_tile_or_cublas_may_be_chosen(simulation, tmp_path):
    assert launch_first_product(simulation, tmp_path / "first", deterministic=False)[-1] == INEXACT_TILE
    simulation.seconds[CUBLAS] = 0
    assert launch_first_product(simulation, tmp_path / "second", deterministic=False)[-1] is CUBLAS


def test_the_default_tile_of_a_small_matrix_is_checked_too(simulation, tmp_path):
    assert launch_first_product(simulation, tmp_path / "first", width=16)[-1] == DEFAULT_TILE
    simulation.inexact_tiles.add(DEFAULT_TILE)
    assert launch_first_product(simulation, tmp_path / "second", width=16)[-1] == REFERENCE_TILE


@pytest.mark.parametrize("damage", [b"", b"[[[16,", b"[[], 0]", b"[[null], 1]", b"\xff"])
def test_the_choice_is_cached_and_a_damaged_cache_is_rebuilt(simulation, tmp_path, damage):
    launch_first_product(simulation, tmp_path)
    assert launch_first_product(simulation, tmp_path) == [EXACT_TILE]
    [file] = tmp_path.glob("*.json")
    file.write_bytes(damage)
    assert launch_first_product(simulation, tmp_path)[-1] == EXACT_TILE
    assert launch_first_product(simulation, tmp_path) == [EXACT_TILE]
