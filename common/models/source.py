"""Finds a model in a folder or on the Hub, and gets its card.

Making a card needs transformers and torch, which take seconds and hundreds of megabytes. So a short-lived process
does it once, and later starts only read the result.
"""

import dataclasses
import hashlib
import itertools
import subprocess
from importlib.metadata import version
from pathlib import Path

import msgspec
from filelock import FileLock

from common.cache_files import read_cache_file
from common.errors import StartupError
from common.models.card import CARD_FILE, TOKENIZER_FILE, Architecture, ModelCard
from common.models.checkpoint_files import get_loader_digest, list_metadata_files, list_weight_names, read_file_stamps
from common.models.fitting import fitted
from common.models.sharding import check_degree
from common.options import Options
from common.processes import start_child

_READER_PACKAGES = "transformers", "tokenizers"


def find_model(options: Options) -> ModelCard:
    """The card of `options.model`, with the dtype, weights, windows and drafter that the options ask for."""
    card = _checkpoint(options)
    if card.head:
        raise StartupError(f"--model {options.model!r} is a drafting head; give it as --drafter, beside its model")
    dtype = card.dtype if options.dtype == "auto" else options.dtype
    card = msgspec.structs.replace(card, architecture=_with_windows(card.architecture, options), dtype=dtype)
    check_degree(card.architecture, options.tensor_parallel)
    if card.architecture.encoder and (options.drafter or options.attention_window):
        flag = "--drafter" if options.drafter else "--attention-window"
        raise StartupError(f"{flag} does not go with a model that has an encoder")
    if not options.drafter:
        return card
    try:
        drafter = _checkpoint(dataclasses.replace(options, model=options.drafter, revision=None))
        return msgspec.structs.replace(card, drafter=fitted(drafter, card))
    except StartupError as error:
        raise StartupError(f"--drafter: {str(error).removeprefix('--model ')}") from error


def _checkpoint(options: Options) -> ModelCard:
    try:
        card = _read_card(options)
    except OSError as error:
        raise StartupError(f"cannot prepare the model in {options.cache_folder} (--cache-dir): {error}") from error
    return msgspec.structs.replace(card, weights_digest="random") if options.random_weights else card


def _with_windows(model: Architecture, options: Options) -> Architecture:
    """A window can only be narrowed. One that no sequence outgrows is none."""
    if (count := len(options.attention_window)) > model.num_layers:
        raise StartupError(f"--attention-window is given {count} times; the model has {model.num_layers} layers")
    pattern = itertools.cycle(options.attention_window or [model.max_positions])
    widths = [min(own or given, given) for own, given in zip(model.windows, pattern, strict=False)]
    windows = [width if width < model.max_positions else None for width in widths]
    if options.sink_tokens and not any(windows):
        raise StartupError("--sink-tokens needs a layer with a window; see --attention-window")
    return msgspec.structs.replace(model, windows=windows, sinks=options.sink_tokens)


def _read_card(options: Options) -> ModelCard:
    options.cache_folder.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(options.model.encode()).hexdigest()[:16]
    with FileLock(options.cache_folder / f"{name}.lock"):  # two servers that start together share one download
        card = _load_cached_card(options)
        if card is None:
            _describe(options)
            card = _load_cached_card(options)
    if card is None:
        raise StartupError(f"the files of {options.model} changed while the model was being loaded; restart the server")
    return card


def _load_cached_card(options: Options) -> ModelCard | None:
    """Returns None if the model is not downloaded, or if its card or tokenizer is missing from the cache or damaged."""
    model_directory = local_folder(options)
    if model_directory is None:
        return None
    card_directory = get_card_directory(model_directory, options)
    encoded_card = read_cache_file(card_directory / CARD_FILE)
    if encoded_card is None:
        return None
    card = msgspec.json.decode(encoded_card, type=ModelCard)
    if card.tokenizer_file is None:
        return card
    tokenizer_file = (card_directory / TOKENIZER_FILE).resolve()  # the cache directory may have been moved
    if read_cache_file(tokenizer_file) is None:
        return None
    return msgspec.structs.replace(card, tokenizer_file=str(tokenizer_file))


def local_folder(options: Options) -> Path | None:
    """For a Hub model, the downloaded snapshot, which is named after its commit."""
    if (folder := Path(options.model).expanduser()).is_dir():
        return folder.resolve()
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(options.model, "config.json", revision=options.revision)
    except ValueError as error:
        raise StartupError(f"--model {options.model!r} is neither a folder nor a Hub name") from error
    return Path(config).parent if isinstance(config, str) else None


def get_card_directory(model_directory: Path, options: Options) -> Path:
    """Changes when any file that is read does, or the code that reads them."""
    files = list_metadata_files(model_directory)
    if not options.random_weights:
        files += (model_directory / name for name in list_weight_names(model_directory))
    package_versions = [version(package) for package in _READER_PACKAGES]
    key = msgspec.json.encode([read_file_stamps(files), get_loader_digest(), package_versions, options.random_weights])
    return options.cache_folder / "cards" / hashlib.sha256(key).hexdigest()[:24]


def _describe(options: Options) -> None:
    argument = msgspec.json.encode(dataclasses.replace(options, token=())).decode()  # anyone can read a command line
    with start_child("common.models.describe", argument, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        complaint = child.stdout.read().decode().strip()
        if child.wait():
            raise StartupError(complaint or f"reading {options.model} failed")
