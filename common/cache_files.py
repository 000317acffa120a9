"""Files in --cache-dir. Each has its checksum in a second file, so that a damaged one counts as a cache miss.

Both files are replaced atomically. A reader that races with a writer sees at worst a mismatch, and rebuilds the entry.
"""

import logging
import secrets
from pathlib import Path

import xxhash

log = logging.getLogger(__name__)


def compute_checksum(content: bytes | memoryview) -> str:
    """Releases the GIL, and runs at about the speed of memory."""
    return xxhash.xxh3_64_hexdigest(content)


def read_cache_file(file: Path) -> bytes | None:
    """Returns None if `file` or its checksum is missing or unreadable, or if they do not match."""
    try:
        expected_checksum = _get_checksum_file(file).read_bytes()
        content = file.read_bytes()
    except OSError:
        return None
    if compute_checksum(content).encode() != expected_checksum:
        log_damaged_file(file)
        return None
    return content


def write_cache_file(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    _write_atomically(file, content)
    _write_atomically(_get_checksum_file(file), compute_checksum(content).encode())


def log_damaged_file(file: Path) -> None:
    log.warning("cache file %s does not match its checksum; rebuilding it", file)


def _get_checksum_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.xxh3")


def _write_atomically(file: Path, content: bytes) -> None:
    temporary_file = file.with_name(f"{secrets.token_hex(8)}.tmp")
    try:
        temporary_file.write_bytes(content)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
