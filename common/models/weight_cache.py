"""Packed weights on disk. All servers on a machine map the same file, and so share one copy in memory."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from filelock import FileLock
from torch import Tensor

from common.cache_files import compute_checksum, log_damaged_file, read_cache_file, write_cache_file
from common.errors import StartupError
from common.models.weights import Weights
from common.resources import advise_huge_pages, usable_cores

_ALIGNMENT = 64
_CHUNK_BYTES = 32 << 20  # each chunk has its own checksum, so that threads can verify a large tensor together


class _TensorEntry(msgspec.Struct):
    name: str
    start: int
    stop: int
    dtype: str
    shape: list[int]


class _Index(msgspec.Struct):
    file_bytes: int
    tensors: list[_TensorEntry]
    checksums: list[str]  # of each chunk of each tensor


def load_cached_weights(file: Path, pack_weights: Callable[[], Iterator[tuple[str, Tensor]]]) -> Weights:
    """Maps `file`, after writing the result of `pack_weights` to it if it is missing or damaged.

    Other files in its directory are taken to be older layouts of the same weights, and removed.
    """
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.parent.with_suffix(".lock")):
            weights = _map_verified_weights(file)
            if weights is None:
                for outdated_file in file.parent.iterdir():
                    outdated_file.unlink()  # never overwritten: a running server may have it mapped
                _write_weights(file, pack_weights())
                weights = _map_verified_weights(file)
    except OSError as error:
        raise StartupError(f"cannot cache the packed weights in {file} (--cache-dir): {error}") from error
    if weights is None:
        raise StartupError(f"{file} (--cache-dir) does not match its checksums directly after it was written")
    return weights


def _map_verified_weights(file: Path) -> Weights | None:
    encoded_index = read_cache_file(file.with_suffix(".json"))
    if encoded_index is None or not file.exists():
        return None
    index = msgspec.json.decode(encoded_index, type=_Index)
    with file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size != index.file_bytes:
            log_damaged_file(file)
            return None
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    advise_huge_pages(memory)  # before the checksums fault the pages in
    if _compute_checksums([memoryview(memory)[entry.start : entry.stop] for entry in index.tensors]) != index.checksums:
        log_damaged_file(file)
        return None
    with warnings.catch_warnings(action="ignore"):  # torch warns that it has no read-only tensors
        file_tensor = torch.frombuffer(memory, dtype=torch.uint8)
    return {
        entry.name: file_tensor[entry.start : entry.stop].view(getattr(torch, entry.dtype)).view(entry.shape)
        for entry in index.tensors
    }


def _write_weights(file: Path, weights: Iterator[tuple[str, Tensor]]) -> None:
    entries, checksums = [], []
    with file.open("wb") as stream:
        for name, tensor in weights:
            content = tensor.view(torch.uint8).flatten().numpy().data
            start = stream.tell()
            stream.write(content)
            dtype = str(tensor.dtype).removeprefix("torch.")
            entries.append(_TensorEntry(name, start, stream.tell(), dtype, list(tensor.shape)))
            checksums += _compute_checksums([content])
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
        index = _Index(stream.tell(), entries, checksums)
        stream.flush()
        os.fsync(stream.fileno())  # only clean pages can be dropped
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # to be read back into huge pages
    write_cache_file(file.with_suffix(".json"), msgspec.json.encode(index))


def _compute_checksums(buffers: list[memoryview]) -> list[str]:
    chunks = [
        buffer[start : start + _CHUNK_BYTES] for buffer in buffers for start in range(0, len(buffer), _CHUNK_BYTES)
    ]
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(compute_checksum, chunks))
