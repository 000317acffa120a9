"""The pools of all cache groups, as one prefix cache."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.kv.groups import Kept, PoolShape, in_tokens
from common.kv.pool import HOLE, PagePool, Reuse
from common.kv.prefix_index import Key, marked, next_key, spell

Tables = list[list[int]]  # a sequence's pages in each group, by their place


@dataclass(frozen=True)
class Match:
    tokens: int
    key: Key  # of what follows the whole pages
    whole_pages: Tables  # with holes only where a window does not reach
    partial_pages: list[int]  # for each group, a page whose first tokens match too; or empty

    def needed(self, kept: list[Kept]) -> Tables:
        return [
            [page if own.has(place) else HOLE for place, page in enumerate(table)]
            for table, own in zip(self.whole_pages, kept, strict=True)
        ]


class KvCache:
    def __init__(self, shapes: list[PoolShape], reuse: Reuse) -> None:
        self.shapes, self.page_size, self._reuse = shapes, shapes[0].page_size, reuse
        self.pools = [PagePool(shape, reuse) for shape in shapes]
        self.has_windows = any(shape.group.window for shape in shapes)
        self.releases = 0  # while this stays the same, no room has come free
        self._in_use: tuple[list[int], int] = [], 0  # pages, and as tokens: it is asked for in every step
        self._leases: OrderedDict[int, Tables] = OrderedDict()  # oldest first

    @property
    def tokens_in_use(self) -> int:
        if (held := [pool.shape.pages - pool.available for pool in self.pools]) != self._in_use[0]:
            self._in_use = held, in_tokens(self.shapes, held)
        return self._in_use[1]

    @property
    def moves(self) -> list[int]:
        """The tokens that have gone to the host so far, and those that have come back."""
        if not self.shapes[0].host_pages:
            return [0, 0]
        counts = [pool.offloaded for pool in self.pools], [pool.onboarded for pool in self.pools]
        return [in_tokens(self.shapes, pages) for pages in counts]

    def kept(self, position: int, offered: int | None = None) -> list[Kept]:
        return [shape.kept(position, offered) for shape in self.shapes]

    def match(
        self, key: Key, tokens: Sequence[int], offered: int | None = None, marks: Mapping[int, bytes] = {}
    ) -> Match:
        """The longest beginning after which each group has all that is `kept`."""
        size, tables = self.page_size, [list[int]() for _ in self.pools]
        best: tuple[int, Key, list[int]] = 0, key, []
        first, last = self.kept(0, offered), self.kept(len(tokens), offered)
        latest_holes = [-1] * len(tables)
        for place in range(len(tokens) // size + 1):
            spelled = spell(tokens[place * size : place * size + size])
            own_key = marked(key, marks, place)
            found = [pool.index.closest(own_key, spelled) for pool in self.pools]
            if (shared := min(found)[0]) < size:
                shared *= self._reuse.is_partial
                kept = self.kept(place * size + shared, offered)
                if all(hole < own.tail for hole, own in zip(latest_holes, kept, strict=True)):
                    best = place * size + shared, key, [page for _, page in found if shared]
                lacking = [group for group, (count, _) in enumerate(found) if count < size]
                if any(place < first[group].head or place >= last[group].tail for group in lacking):
                    break  # no window ever moves past it
                for group in lacking:
                    latest_holes[group] = place
            for table, (count, page) in zip(tables, found, strict=True):
                table.append(page if count == size else HOLE)
            key = next_key(own_key, spelled)
        matched, key, partial_pages = best
        return Match(matched, key, [table[: matched // size] for table in tables], partial_pages)

    def make_room(self, group: int, count: int) -> bool:
        """Whether `count` pages can be taken. Leases give way, or two full pools could wait on each other."""
        pool = self.pools[group]
        if (lacking := count - pool.available) <= 0:
            return True
        if lacking <= sum(len(tables[group]) for tables in self._leases.values()):
            while pool.available < count and self._leases:
                self.end_lease(next(iter(self._leases)))
        return pool.available >= count

    def share(self, tables: Tables) -> Tables:
        """Returns a copy, for the new holder."""
        for pool, table in zip(self.pools, tables, strict=True):
            pool.share(table)
        return [list(table) for table in tables]

    def release(self, tables: Tables) -> None:
        self.releases += 1
        for pool, table in zip(self.pools, tables, strict=True):
            pool.release(table)

    def trim(self, tables: Tables, kept: list[Kept], prompt_length: int) -> None:
        """Gives up the pages that the windows have left. A prompt's stay cached, as other prompts may begin alike."""
        for pool, table, (head, tail) in zip(self.pools, tables, kept, strict=True):
            for place in reversed(range(head, tail)):
                if table[place] == HOLE:
                    break
                pool.shed(table[place], stays_cached=place * self.page_size < prompt_length)
                table[place] = HOLE
                self.releases += 1

    def lease(
        self, owner: int, root: Key, prompt: Sequence[int], marks: Mapping[int, bytes] = {}, held: Sequence[int] = ()
    ) -> None:
        """It takes over the caller's hold on `held`, which are of the first pool."""
        match = self.match(root, prompt, len(prompt), marks)
        tables = match.needed(self.kept(match.tokens, offered=len(prompt)))
        for table, page in zip(tables, match.partial_pages, strict=False):
            table.append(page)
        self._leases[owner] = self.share(tables)
        self._leases[owner][0] += held

    def end_lease(self, owner: int) -> None:
        if tables := self._leases.pop(owner, None):
            self.release(tables)

    def take_copies(self) -> list[tuple[int, int, int]]:
        """(group, target, source), in the order in which they must be made."""
        copies = [(group, *copy) for group, pool in enumerate(self.pools) for copy in pool.copies]
        for pool in self.pools if copies else ():
            pool.copies.clear()
        return copies
