"""The files of a checkpoint that are read, and the file metadata that shows whether one has changed."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from common.errors import StartupError

# Glob patterns for all that is read except the weights: at the top level, and in subdirectories.
METADATA_PATTERNS = ["*.json", "*.jinja", "*.model", "*.model.*", "merges.txt", "vocab.txt"]
NESTED_METADATA_PATTERNS = ["additional_chat_templates/*.jinja"]
SINGLE_WEIGHT_FILE = "model.safetensors"
WEIGHT_INDEX_FILE = "model.safetensors.index.json"

# By path: the target of any symbolic link, the size, and the modification and status change times.
FileStamps = dict[str, tuple[str, int, int, int]]


class _WeightIndex(msgspec.Struct):
    weight_map: dict[str, str]


def list_metadata_files(model_directory: Path) -> list[Path]:
    patterns = METADATA_PATTERNS + NESTED_METADATA_PATTERNS
    return sorted({file for pattern in patterns for file in model_directory.glob(pattern)})


def list_weight_names(model_directory: Path) -> list[str]:
    """Returns paths relative to `model_directory`. The files may not have been downloaded yet."""
    index_file = model_directory / WEIGHT_INDEX_FILE
    if (model_directory / SINGLE_WEIGHT_FILE).exists() or not index_file.exists():
        return [SINGLE_WEIGHT_FILE]
    try:
        index = msgspec.json.decode(index_file.read_bytes(), type=_WeightIndex)
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {index_file}, which is damaged or not fully downloaded: {error}") from error
    return sorted(set(index.weight_map.values()))


def read_file_stamps(files: Iterable[Path]) -> FileStamps:
    """Omits missing files, such as a link to a blob that was deleted from the Hub cache."""
    stamps = {}
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            stamps[str(file)] = str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def check_files_unchanged(expected_stamps: FileStamps) -> None:
    """Call it after reading the files, so that new content is never cached or served under an old digest."""
    actual_stamps = read_file_stamps(map(Path, expected_stamps))
    for path, expected_stamp in expected_stamps.items():
        if actual_stamps.get(path) != expected_stamp:
            raise StartupError(f"{path} changed while the model was being loaded; restart the server")


@functools.cache
def get_loader_digest() -> str:
    """Changes with the code that reads checkpoints."""
    source_files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, source_files))).hexdigest()[:12]
