"""Chooses each matrix product's tiles on the user's GPU, at the first start, and caches the choice."""

import bisect
import contextlib
import hashlib
import itertools
import logging
import math
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch
from filelock import FileLock

from common.kernels.cuda.gpu import Gpu, compile_concurrently
from common.kernels.cuda.matmul_launcher import Product, launch_cublas, launch_matmul
from common.kernels.cuda.tiles import REFERENCE_TILE, ROW_BUCKETS, Tile, get_candidate_tiles, get_default_tile

log = logging.getLogger(__name__)

TileTable = list[Tile | None]  # for each of the first ROW_BUCKETS; None stands for cuBLAS

_DEFAULT_TABLE: TileTable = [get_default_tile(row_count) for row_count in ROW_BUCKETS]
_MIN_TIMED_WEIGHT_BYTES = 4 << 20  # the product of a smaller matrix is bound by latency, whatever its tile
_MAX_OUTPUT_BYTES = 256 << 20  # larger buckets are not timed, as the KV pool has taken most memory
_L2_EVICTION_BYTES = 128 << 20  # timed launches cycle through this many bytes of copies, so that they miss L2
_MIN_COMPARED_ELEMENTS = 1 << 20  # enough for a different rounding to show in a 16-bit result
_MIN_TIMED_LAUNCHES = 4
_TIMED_REPLAYS = 3


class Autotuner:
    """Launches products. With `deterministic`, only with tiles that gave the reference tile's bits on this GPU."""

    def __init__(self, gpu: Gpu, deterministic: bool, cache_directory: Path | None) -> None:
        """Without `cache_directory`, it uses the default tiles, and runs nothing to check or time them."""
        self._gpu = gpu
        self._deterministic = deterministic
        self._cache_directory = cache_directory
        self._tables: dict[tuple[object, ...], TileTable] = {}

    def multiply(self, product: Product) -> None:
        """The first product of each kind must come outside of a graph capture."""
        key = _get_product_key(product)
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = self._get_table(key, product)
        self._launch_product(product, table[min(bisect.bisect_left(ROW_BUCKETS, len(product.x)), len(table) - 1)])

    def _launch_product(self, product: Product, tile: Tile | None) -> None:
        if tile is None:
            launch_cublas(self._gpu, product)
        else:
            launch_matmul(self._gpu, product, tile)

    def _get_table(self, key: tuple[object, ...], product: Product) -> TileTable:
        if self._cache_directory is None:
            return _DEFAULT_TABLE
        table = self._load_or_tune(self._cache_directory, key, product)
        compile_tiles(self._gpu, product, set(filter(None, table)))  # so that no request waits for a bucket's kernel
        return table

    def _load_or_tune(self, directory: Path, key: tuple[object, ...], product: Product) -> TileTable:
        file = directory / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
        directory.mkdir(parents=True, exist_ok=True)
        # Holding the lock while a collective is pending would deadlock with a rank that has yet to launch it.
        torch.cuda.synchronize()
        with FileLock(directory / "lock"):  # servers that start together would disturb each other's timing
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                table, checksum = msgspec.json.decode(file.read_bytes(), type=tuple[TileTable, int])
                if checksum == _compute_checksum(table):
                    return table
            start_time = time.monotonic()
            table = self._tune(product)
            file.write_bytes(msgspec.json.encode((table, _compute_checksum(table))))
        log.info("chose tiles for a %d x %d matrix in %.1f s", *product.weight.shape, time.monotonic() - start_time)
        return table

    def _tune(self, product: Product) -> TileTable:
        weight = product.weight
        if weight.itemsize > 2 or weight.nbytes < _MIN_TIMED_WEIGHT_BYTES or not _has_aligned_rows(product):
            usable = self._select_usable(product, set(filter(None, _DEFAULT_TABLE)))
            return [tile if tile in usable else REFERENCE_TILE for tile in _DEFAULT_TABLE]

        row_bytes = product.out.stride(0) * product.out.itemsize
        buckets = [row_count for row_count in ROW_BUCKETS if row_count * row_bytes <= _MAX_OUTPUT_BYTES]
        candidates = [get_candidate_tiles(row_count, self._gpu.has_tma) for row_count in buckets]
        usable = self._select_usable(product, set(itertools.chain(*candidates)))
        copy_count = math.ceil(_L2_EVICTION_BYTES / weight.nbytes)
        weights = [weight, *(_allocate_like(weight, len(weight)).copy_(weight) for _ in range(copy_count - 1))]
        table = TileTable()
        for row_count, tiles in zip(buckets, candidates, strict=True):
            choices: TileTable = [tile for tile in tiles if tile in usable] or [REFERENCE_TILE]
            if not self._deterministic:
                choices.append(None)
            sample = _make_sample(product, row_count)
            samples = [sample._replace(weight=copy) for copy in weights] * math.ceil(_MIN_TIMED_LAUNCHES / copy_count)
            seconds = {tile: _time_on_gpu(partial(self._launch_all, samples, tile)) for tile in choices}
            log.debug("%d rows x %d x %d: %s", row_count, *weight.shape, seconds)
            table.append(min(seconds, key=seconds.__getitem__))
        return table

    def _launch_all(self, products: list[Product], tile: Tile | None) -> None:
        for product in products:
            self._launch_product(product, tile)

    def _select_usable(self, product: Product, tiles: set[Tile]) -> set[Tile]:
        tiles = compile_tiles(self._gpu, product, tiles | {REFERENCE_TILE})
        if not self._deterministic:
            return tiles
        # More rows than the largest tile has, and a multiple of none.
        sample = _make_sample(product, max(257, _MIN_COMPARED_ELEMENTS // product.out.shape[1] | 1))
        residual = sample.out.clone()

        def compute_result(tile: Tile) -> torch.Tensor:
            sample.out.copy_(residual)
            self._launch_product(sample, tile)
            return sample.out.nan_to_num()  # a copy, in which NaN equals NaN

        expected = compute_result(REFERENCE_TILE)
        exact_tiles = {tile for tile in tiles if torch.equal(compute_result(tile), expected)}
        for tile in tiles - exact_tiles:
            log.info("%s rounds differently from the reference tile on this GPU, and is not used", tile)
        return exact_tiles


def compile_tiles(gpu: Gpu, product: Product, tiles: set[Tile]) -> set[Tile]:
    """Returns those that fit in shared memory."""
    kernels = compile_concurrently([partial(launch_matmul, gpu, product, tile) for tile in tiles])
    return {tile for tile, kernel in zip(tiles, kernels, strict=True) if kernel.metadata.shared <= gpu.max_shared_bytes}


def _compute_checksum(table: TileTable) -> int:
    """A damaged file must not select a tile that was never compared with the reference."""
    return zlib.crc32(msgspec.json.encode(table))


def _get_product_key(product: Product) -> tuple[object, ...]:
    """All that decides which variant of the kernel runs, and how fast, except for the number of rows."""
    layout = product.x.stride(0), product.out.stride(0), product.out.dtype, _has_aligned_rows(product)
    return *product.weight.shape, *layout, product.bias is not None, product.accumulate, product.is_gated


def _has_aligned_rows(product: Product) -> bool:
    """As TMA needs them. The input rows of a convolution overlap."""
    x = product.x
    return x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0 and x.stride(0) >= x.shape[1]


def _allocate_like(matrix: torch.Tensor, row_count: int) -> torch.Tensor:
    """Returns random values with the columns and row stride of `matrix`."""
    stride, column_count = matrix.stride(0), matrix.shape[1]
    storage = matrix.new_empty(row_count * stride + column_count).normal_()
    return storage.as_strided((row_count, column_count), (stride, 1))


def _make_sample(product: Product, row_count: int) -> Product:
    return product._replace(
        x=_allocate_like(product.x, row_count),
        rows=torch.full_like(product.rows, row_count),
        out=_allocate_like(product.out, row_count),
    )


def _time_on_gpu(launch_kernels: Callable[[], None]) -> float:
    """Returns the least seconds that a graph of these launches takes."""
    launch_kernels()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_kernels()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_REPLAYS + 1)]
    for event in events:  # the first replay is not timed
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(events)) / 1000
