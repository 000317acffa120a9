"""Finds the cached page that continues a prompt best."""

import bisect
import hashlib
from array import array
from collections.abc import Mapping, Sequence

Key = bytes  # a digest of everything before a page that its KV depends on
Spelled = bytes  # a page's tokens
TOKEN_BYTES = 4  # of each, when spelled


def root_key(cache_salt: str, numerics_id: str, inputs: bytes = b"", secret: bytes = b"") -> Key:
    parts = cache_salt.encode(), numerics_id.encode(), inputs, secret
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def marked(key: Key, marks: Mapping[int, bytes], place: int) -> Key:
    """With what the KV of the page at this place depends on beside its tokens."""
    return hashlib.sha512(key + marks[place]).digest()[:32] if place in marks else key  # so no `next_key` equals it


def next_key(key: Key, spelled: Spelled) -> Key:
    return hashlib.sha256(key + spelled).digest()


def spell(tokens: Sequence[int]) -> Spelled:
    return array("i", tokens).tobytes()


def _shared_tokens(one: Spelled, other: Spelled) -> int:
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return (length - (difference.bit_length() + 7) // 8) // TOKEN_BYTES


class PrefixIndex:
    """Indexed pages are never written again. A sequence's last page may be indexed though it is not full."""

    def __init__(self) -> None:
        self._pages: dict[tuple[Key, Spelled], int] = {}
        self._entries: dict[int, tuple[Key, Spelled]] = {}
        self._continuations: dict[Key, list[Spelled]] = {}  # sorted, so the longest partial match is a neighbour

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def closest(self, key: Key, spelled: Spelled) -> tuple[int, int]:
        """How many leading tokens the best page has of these, and that page if there are any."""
        if (page := self._pages.get((key, spelled))) is not None:
            return len(spelled) // TOKEN_BYTES, page
        siblings = self._continuations.get(key, [])
        place = bisect.bisect_left(siblings, spelled)
        neighbours = siblings[max(0, place - 1) : place + 1]
        return max(((_shared_tokens(spelled, held), self._pages[key, held]) for held in neighbours), default=(0, -1))

    def add(self, key: Key, spelled: Spelled, page: int) -> None:
        """Neither the page nor these tokens may be in the index."""
        bisect.insort(self._continuations.setdefault(key, []), spelled)
        self._pages[key, spelled], self._entries[page] = page, (key, spelled)

    def move(self, page: int, target: int) -> None:
        self._entries[target] = entry = self._entries.pop(page)
        self._pages[entry] = target

    def discard(self, page: int) -> None:
        if entry := self._entries.pop(page, None):
            del self._pages[entry]
            siblings = self._continuations[entry[0]]
            del siblings[bisect.bisect_left(siblings, entry[1])]
            if not siblings:
                del self._continuations[entry[0]]
