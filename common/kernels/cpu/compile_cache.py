"""Checksums for Numba's compile cache. Numba itself unpickles and runs whatever its files contain."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from common.cache_files import read_cache_file, write_cache_file


class _VerifiedCacheFile:
    """Replaces Numba's `IndexDataCacheFile`. A file's name contains the digest of its key, so there is no index."""

    def __init__(self, cache_path: str, filename_base: str, source_stamp: object) -> None:
        self._directory = Path(cache_path)
        self._filename_base = filename_base
        self._source_stamp = source_stamp

    def load(self, key: object) -> Any:
        content = read_cache_file(self._get_file(key))
        return None if content is None else pickle.loads(content)

    def save(self, key: object, compile_result: object) -> None:
        write_cache_file(self._get_file(key), serialize.dumps(compile_result))

    def flush(self) -> None:
        for file in self._directory.glob(f"{self._filename_base}.*"):
            file.unlink(missing_ok=True)

    def _get_file(self, key: object) -> Path:
        """`key` has the signature, the target processor and digests of the bytecode."""
        digest = hashlib.sha256(repr((numba.__version__, self._source_stamp, key)).encode()).hexdigest()
        return self._directory / f"{self._filename_base}.{digest[:24]}.nbc"


def configure_numba_cache(directory: Path) -> None:
    """Applies to the functions that are declared with `cache=True` after this call."""
    numba.config.CACHE_DIR = str(directory)
    caching.IndexDataCacheFile = _VerifiedCacheFile
