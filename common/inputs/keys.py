"""Digests of what a prompt's KV depends on beside its tokens. They are of content, never a client's word."""

import hashlib
import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from common.inputs.values import Inputs, Rows

Note = tuple[int, str, object]  # a token's index, and something that its KV and all later KV depends on


def digest(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def with_keys(inputs: Inputs, notes: list[Note], page_size: int) -> Inputs:
    """`notes` are beside those that follow from the inputs. What precedes a note's page is shared with any prompt."""
    steps = itertools.pairwise([-1, *inputs.positions])
    jumps = [(token, "position", after) for token, (before, after) in enumerate(steps) if after != before + 1]
    notes = [*notes, *jumps, *_of_rows("embedding", inputs.embeddings), *_of_rows("rotation", inputs.rotations)]
    notes.sort(key=lambda note: note[0])
    marks = {page: digest(*own) for page, own in itertools.groupby(notes, lambda note: note[0] // page_size)}
    source = inputs.source
    root = digest(source.digest, source.mask, source.is_skipped) if source else b""
    return replace(inputs, root=root, marks=marks, digest=digest(root, notes) if root or notes else b"")


def with_adapter(inputs: Inputs, number: int, size: int, content: bytes) -> Inputs:
    source = inputs.source and replace(inputs.source, digest=digest(inputs.source.digest, content))
    root, whole = digest(inputs.root, content), digest(inputs.digest, content)
    return replace(inputs, adapter=number, adapter_size=size, source=source, root=root, digest=whole)


def _of_rows(kind: str, own: Rows | None) -> Iterator[Note]:
    if own:
        table, size = memoryview(own.table), len(own.table) // (max(own.rows) + 1)
        digests = [hashlib.sha256(table[start : start + size]).digest() for start in range(0, len(table), size)]
        yield from ((token, kind, digests[row]) for token, row in zip(own.tokens, own.rows, strict=True))
