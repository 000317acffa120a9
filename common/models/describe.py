"""Downloads a model, checks it and writes its card. Runs as a process of its own; a refusal goes to stdout."""

import contextlib
import glob
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

import msgspec
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from common.cache_files import write_cache_file
from common.errors import StartupError
from common.inputs.floats import SAFETENSORS_DTYPES
from common.models import checkpoint_files, head_formats
from common.models.card import CARD_FILE, TOKENIZER_FILE, Architecture, Head, ModelCard
from common.models.defaults import read_defaults
from common.models.families import architecture_of, check_family
from common.models.names import HEAD, names_of, usual_name
from common.models.parameters import EAGLE_MASK, EAGLE_OFFSETS, ZEROS, parameters
from common.models.source import get_card_directory, local_folder
from common.models.tokenizer_loader import LoadedTokenizer, load_tokenizer
from common.options import Options
from common.processes import when_parent_ends
from common.resources import usable_cores

_JSON_FILES = "config", "generation_config", "tokenizer", "tokenizer_config"


def describe(options: Options) -> None:
    # The small files come first: a refusal should not cost a download of weights.
    model_directory = _download_files(options, checkpoint_files.METADATA_PATTERNS, ignore_pattern="*/*")
    if not (model_directory / "config.json").exists():
        raise StartupError(f"{options.model} has no config.json")
    _download_files(options, checkpoint_files.NESTED_METADATA_PATTERNS)
    metadata_stamps = checkpoint_files.read_file_stamps(checkpoint_files.list_metadata_files(model_directory))
    for file in filter(Path.exists, (model_directory / f"{name}.json" for name in _JSON_FILES)):
        with _naming(file):  # the libraries that read them later would not
            msgspec.convert(json.loads(file.read_bytes()), dict)
    settings, head = json.loads((model_directory / "config.json").read_bytes()), None
    if head_formats.is_head(settings):
        config, architecture, head = head_formats.read(settings)
    else:
        check_family(settings)
        architecture = architecture_of(config := AutoConfig.from_pretrained(model_directory))
    tokenizer = LoadedTokenizer() if head else load_tokenizer(model_directory)
    defaults = read_defaults(model_directory, config, architecture, tokenizer.end_id)

    weight_files = [] if options.random_weights else _download_weights(model_directory, options)
    weight_file_stamps = checkpoint_files.read_file_stamps(weight_files)
    if not options.random_weights:
        architecture, head = _check_tensors(architecture, head, weight_files)
    with ThreadPoolExecutor(usable_cores()) as threads:
        weights_digest = _digest(sorted(threads.map(_compute_file_digest, weight_files)))

    card_directory = get_card_directory(model_directory, options).resolve()
    checkpoint_files.check_files_unchanged(metadata_stamps | weight_file_stamps)
    if tokenizer.serialized:
        write_cache_file(card_directory / TOKENIZER_FILE, tokenizer.serialized.encode())
    dtype = str(config.dtype).removeprefix("torch.")
    card = ModelCard(
        architecture=architecture,
        dtype=dtype if dtype in SAFETENSORS_DTYPES.values() else "float32",
        weight_files=[str(file) for file in weight_files],
        weight_file_stamps=weight_file_stamps,
        weights_digest=weights_digest,
        tokenizer_file=str(card_directory / TOKENIZER_FILE) if tokenizer.serialized else None,
        tokenizer_digest=_digest([tokenizer.serialized, tokenizer.chat_template]),
        chat_template=tokenizer.chat_template,
        special_tokens=tokenizer.special_tokens,
        defaults=defaults,
        head=head,
    )
    write_cache_file(card_directory / CARD_FILE, msgspec.json.encode(card))


@contextlib.contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.ValidationError, SafetensorError) as error:
        raise StartupError(f"cannot read {file}, which is damaged or not fully downloaded: {error}") from error


def _download_files(options: Options, patterns: list[str], ignore_pattern: str | None = None) -> Path:
    """Returns the model directory. In the Hub client's patterns, `*` also matches a slash."""
    folder = local_folder(options)
    if folder and Path(options.model).expanduser().is_dir():
        return folder
    revision = folder.name if folder else options.revision  # the branch may have moved since the first download
    try:
        return Path(
            snapshot_download(options.model, revision=revision, allow_patterns=patterns, ignore_patterns=ignore_pattern)
        )
    except Exception as error:  # the Hub client raises its own errors, its HTTP library's and the system's
        raise StartupError(f"{options.model!r} is not a folder, and the Hub did not supply it: {error}") from error


def _download_weights(model_directory: Path, options: Options) -> list[Path]:
    single_file, index_file = checkpoint_files.SINGLE_WEIGHT_FILE, checkpoint_files.WEIGHT_INDEX_FILE
    _download_files(options, [single_file])  # if it exists, it takes precedence over an index
    if not any((model_directory / name).exists() for name in (single_file, index_file)):
        raise StartupError(f"{model_directory} has neither {single_file} nor {index_file}")
    names = checkpoint_files.list_weight_names(model_directory)
    if names != [single_file]:
        _download_files(options, [glob.escape(name) for name in names])
    return [model_directory / name for name in names]


def _check_tensors(
    architecture: Architecture, head: Head | None, files: list[Path]
) -> tuple[Architecture, Head | None]:
    """Kernels check no bounds, so every shape is checked here. A tensor that we would not use is a refusal too."""
    readers = []
    for file in files:
        with _naming(file):
            readers.append(safe_open(file, "pt"))
    found = {usual: (reader, name) for reader in readers for name in list(reader.keys()) if (usual := usual_name(name))}

    def values(name: str) -> torch.Tensor:
        reader, stored = found[name]
        return cast(torch.Tensor, reader.get_tensor(stored))

    embedding = f"{names_of(architecture).embedding}.weight"
    if architecture.tied_embeddings and HEAD in found and embedding in found:
        if torch.equal(values(HEAD), values(embedding)):
            del found[HEAD]
        else:  # as transformers does
            architecture = msgspec.structs.replace(architecture, tied_embeddings=False)
    if head and head.kind == "eagle3":
        head = head_formats.as_stored(head, found)
        head_formats.check_offsets(values(EAGLE_OFFSETS) if EAGLE_OFFSETS in found else None, head, architecture)
        found = {name: place for name, place in found.items() if name not in (EAGLE_OFFSETS, EAGLE_MASK)}
    for parameter in parameters(architecture, head):
        for name in sorted(parameter.sources.keys() - {ZEROS}):
            if name not in found:
                raise StartupError(f"the checkpoint lacks the tensor {name}")
            reader, stored = found.pop(name)
            tensor, shape = reader.get_slice(stored), list(parameter.sources[name])
            if parameter.is_transposed:
                shape.reverse()
            if tensor.get_shape() != shape:
                raise StartupError(f"{stored} has the shape {tensor.get_shape()}, but config.json implies {shape}")
            if tensor.get_dtype() not in SAFETENSORS_DTYPES:
                raise StartupError(f"{name} has the type {tensor.get_dtype()}, which is not implemented")
    if found:
        raise StartupError(f"the checkpoint has a tensor that is not implemented: {min(found)}")
    return architecture, head


def _compute_file_digest(file: Path) -> str:
    """A blob in the Hub cache is named after its SHA-256, but keeps that name if it is overwritten."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _digest(parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


if __name__ == "__main__":
    when_parent_ends()
    # It warns of each pattern that matches no file, and most models lack some of the optional ones.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)
    wanted = msgspec.json.decode(sys.argv[1], type=Options)
    try:
        describe(wanted)
    except (StartupError, OSError, ValueError, SafetensorError) as refusal:
        complaint = str(refusal) if isinstance(refusal, StartupError) else f"cannot read {wanted.model}: {refusal}"
        with contextlib.suppress(BrokenPipeError):  # the server has ended meanwhile
            os.write(sys.stdout.fileno(), complaint.encode(errors="replace"))
        sys.exit(1)
