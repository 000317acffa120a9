"""Checksums for Triton's compile cache. Triton itself only checks that its files exist."""

import os
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from common.cache_files import read_cache_file, write_cache_file


class _VerifiedCacheManager(FileCacheManager):  # type: ignore[misc]
    """Reports a damaged file as missing, so that Triton compiles it again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        self._is_override = override  # TRITON_KERNEL_OVERRIDE's files are edited by hand

    def has_file(self, filename: str) -> bool:
        file = Path(self.cache_dir, filename)
        return file.exists() if self._is_override else read_cache_file(file) is not None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Returns the paths of one kernel's metadata, intermediate code and binary, if all are intact."""
        group: dict[str, str] | None = super().get_group(filename)
        if group is None or any(read_cache_file(Path(path)) is None for path in group.values()):
            return None
        return group

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """As in the base class, the type of `data` decides its encoding, and `binary` does not."""
        file = Path(self.cache_dir, filename)
        write_cache_file(file, data if isinstance(data, bytes) else str(data).encode())
        return str(file)


def configure_triton_cache(directory: Path) -> None:
    """TRITON_CACHE_DIR and TRITON_CACHE_MANAGER take precedence if they are set."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(directory))
    os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__name__}:{_VerifiedCacheManager.__name__}")
