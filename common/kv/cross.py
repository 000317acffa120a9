"""Caches the KV of an encoder's output. Each position there depends on all others, so it is found whole or not at all.

It has the shape of the decoder's KV, and takes its pages from the same pool.
"""

from common.kv.pool import PagePool
from common.kv.prefix_index import Key, spell
from common.kv.retention import Keep


def share(pool: PagePool, key: Key, count: int) -> list[int]:
    """All `count` pages, which the caller then holds; or none."""
    found = [pool.index.closest(key, spell([place])) for place in range(count)]
    pages = [page for _, page in found] if all(shared for shared, _ in found) else []
    pool.share(pages)
    return pages


def offer(pool: PagePool, key: Key, pages: list[int], keep: Keep) -> None:
    for place, page in enumerate(pages):
        pool.offer(key, spell([place]), page, keep)
