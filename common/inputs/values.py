"""A request's inputs beside its tokens, as plain values that both processes of a server use."""

import msgspec

VIRTUAL = -1  # in a job's prompt, a token that has an embedding and no id


class Rows(msgspec.Struct, frozen=True, weakref=True):
    """A row of a table for some of the prompt's tokens."""

    tokens: list[int]  # in order
    rows: list[int]
    table: bytes  # float32; its last row is used


class Source(msgspec.Struct, frozen=True):
    """What an encoder runs on, and what its decoder sees of that."""

    ids: list[int]
    features: bytes  # float32 [frames, mel bins]
    length: int  # of the encoder's output
    seen: int  # its leading positions that have KV
    digest: bytes  # of all that this KV depends on, with the adapter
    mask: bytes = b""  # bool [decoder positions, seen]; the last row goes on
    is_skipped: bool = False

    def pages(self, page_size: int) -> int:
        """What the encoder makes of unseen positions goes to one spare place."""
        return -(-min(self.length, self.seen + 1) // page_size)


class Inputs(msgspec.Struct, frozen=True, omit_defaults=True):
    adapter: int = 0  # its number in this server, or 0
    adapter_size: int = 0  # in values
    positions: list[int] = []  # of the prompt's tokens and of the next; empty if they count from 0
    embeddings: Rows | None = None
    rotations: Rows | None = None  # in place of those of their positions
    source: Source | None = None
    # Digests of the content: of what all KV depends on; for some pages, of what theirs and all later KV does; of both.
    root: bytes = b""
    marks: dict[int, bytes] = {}
    digest: bytes = b""

    @property
    def size(self) -> int:
        """In bytes, without the adapter."""
        tables = sum(len(own.table) for own in (self.embeddings, self.rotations) if own)
        return tables + (len(self.source.features) + len(self.source.mask) if self.source else 0)


NO_INPUTS = Inputs()
