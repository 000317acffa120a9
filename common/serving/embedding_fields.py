"""Checks the fields that bring embeddings for some of a prompt's tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestError
from common.inputs.keys import Note
from common.inputs.values import Rows
from common.serving.checks import check_count, check_known_fields, check_range
from common.serving.order import Limits
from common.serving.tensors import LARGEST_INPUT, checked_floats
from splitserve.v1 import MultimodalInput, Request

_HASH_VALUES = 8


def brings_embeddings(request: Request) -> bool:
    return (
        request.HasField("p_tuning_config")
        or request.HasField("multimodal_input")
        or request.HasField("multimodal_embedding")
    )


def check_placeholders(request: Request, prompt: list[int], placeholder_ids: list[int]) -> None:
    """Rejects an image or video placeholder token that no item of multimodal_input replaces."""
    if not placeholder_ids:
        return
    is_missing, items = np.isin(prompt, placeholder_ids), request.multimodal_input
    if request.HasField("multimodal_input"):
        for start, stop in _items(items, len(prompt), sum(items.multimodal_lengths)):
            is_missing[start:stop] = False
    if is_missing.any():
        index = int(is_missing.argmax())
        raise RequestError(
            f"prompt token {index} is {prompt[index]}, the model's placeholder for an image or video, and has no "
            "embedding; send one in multimodal_embedding, with its position in multimodal_input"
        )


def check_message_placeholders(request: Request, placeholder_texts: list[str]) -> None:
    """A message cannot write a placeholder token, so the model would answer without its image."""
    for index, message in enumerate(request.messages):
        for placeholder in filter(message.content.__contains__, placeholder_texts):
            raise RequestError(
                f"messages[{index}].content has {placeholder!r}, the model's placeholder for an image or video; "
                "send such a prompt in prompt or input_token_ids, with multimodal_embedding and multimodal_input"
            )


def embeddings_of(request: Request, prompt: list[int], limits: Limits) -> tuple[Rows, list[Note]]:
    """It checks the prompt's ids too. The notes are what the client adds to the cache's keys."""
    tables, notes = _tables(request, limits.hidden_size), list(_extra_ids(request, len(prompt)))
    ids = np.array(prompt, np.int64)
    rows, is_item = ids - limits.vocab_size, np.zeros(len(ids), bool)
    virtual = sum(map(len, tables[:-1] if request.HasField("multimodal_input") else tables))
    if request.HasField("multimodal_input"):
        for start, stop in _items(request.multimodal_input, len(ids), len(tables[-1])):
            is_item[start:stop] = True
        rows[is_item] = virtual + np.arange(len(tables[-1]))
        notes += _hashes(request.multimodal_input)
    for token in np.flatnonzero((ids < 0) | ((rows >= virtual) & ~is_item))[:1].tolist():
        source = f"the vocabulary, and {virtual} rows of embeddings"
        check_range(f"input_token_ids[{token}]", prompt[token], 0, limits.vocab_size + virtual - 1, source=source)
    if virtual and not ((rows >= 0) & ~is_item).any():
        hint = "" if request.HasField("p_tuning_config") else "; or set multimodal_input"
        raise RequestError(
            f"the prompt has no virtual token; ids from {limits.vocab_size} on stand for the embeddings{hint}"
        )
    tokens = np.flatnonzero(rows >= 0)
    used, places = np.unique(rows[tokens], return_inverse=True)
    return Rows(tokens.tolist(), places.tolist(), np.concatenate(tables)[used].tobytes()), notes


def _tables(request: Request, hidden_size: int) -> list[NDArray[np.float32]]:
    given = {}
    if request.HasField("p_tuning_config"):
        check_known_fields("p_tuning_config", request.p_tuning_config)
        given["p_tuning_config.embedding_table"] = request.p_tuning_config.embedding_table
    if request.HasField("multimodal_embedding"):
        given["multimodal_embedding"] = request.multimodal_embedding
    elif request.HasField("multimodal_input"):
        raise RequestError("multimodal_input is set; it needs multimodal_embedding")
    if len(given) > 1 and not request.HasField("multimodal_input"):
        raise RequestError(
            "multimodal_embedding and p_tuning_config are both set; the former then needs multimodal_input"
        )
    return [checked_floats(field, one, ["rows", hidden_size], largest=LARGEST_INPUT) for field, one in given.items()]


def _extra_ids(request: Request, length: int) -> Iterator[Note]:
    if len(extra_ids := request.p_tuning_config.input_token_extra_ids) not in (0, length):
        raise RequestError(
            f"p_tuning_config.input_token_extra_ids has {len(extra_ids)} entries; it must have {length}, as the prompt"
        )
    return ((token, "extra id", extra) for token, extra in enumerate(extra_ids) if extra)


def _items(items: MultimodalInput, length: int, rows: int) -> Iterator[tuple[int, int]]:
    check_known_fields("multimodal_input", items)
    check_count(
        "multimodal_input.multimodal_positions",
        count := len(items.multimodal_positions),
        "entries",
        length,
        may_be_empty=False,
    )
    if len(items.multimodal_lengths) != count or len(items.multimodal_hashes) not in (0, count):
        raise RequestError(
            f"multimodal_input has {count} positions; it must have as many lengths, and as many hashes or none"
        )
    if (total := sum(items.multimodal_lengths)) != rows:
        raise RequestError(
            f"multimodal_input.multimodal_lengths add up to {total}; multimodal_embedding has {rows} rows"
        )
    stop = 0
    for index, (start, size) in enumerate(zip(items.multimodal_positions, items.multimodal_lengths, strict=True)):
        source = "after the item before, and within the prompt"
        check_range(f"multimodal_input.multimodal_positions[{index}]", start, stop, length - 1, source=source)
        check_range(
            f"multimodal_input.multimodal_lengths[{index}]", size, 1, length - start, source="within the prompt"
        )
        yield start, (stop := start + size)


def _hashes(items: MultimodalInput) -> Iterator[Note]:
    for index, (start, given) in enumerate(zip(items.multimodal_positions, items.multimodal_hashes, strict=False)):
        check_known_fields(field := f"multimodal_input.multimodal_hashes[{index}]", given)
        if len(given.values) != _HASH_VALUES:
            raise RequestError(f"{field} has {len(given.values)} values; it must have {_HASH_VALUES}")
        yield start, "hash", list(given.values)
