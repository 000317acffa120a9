"""A guess at which prompts a context server has cached. It steers the choice of server, and nothing else."""

import functools
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from common.engine.messages import Job
from common.kv.prefix_index import root_key

BLOCK_TOKENS = 64
MAX_BLOCKS_IN_STATUS = 8192  # 64 KiB
_CACHED_TOKENS_PER_COMPUTED = 16  # roughly how much cheaper it is only to send a token's KV


class PromptBlocks:
    def __init__(self, root: bytes, tokens: Sequence[int]) -> None:
        self._root, self._tokens, self.length = root, tokens, len(tokens)

    @classmethod
    def of(cls, job: Job) -> "PromptBlocks":
        return cls(root_key(job.cache_salt, "", job.inputs.digest if job.inputs else b""), job.prompt)

    @functools.cached_property
    def digests(self) -> list[int]:
        """One for each whole block, of all that precedes its end."""
        tokens, running, digests = memoryview(array("i", self._tokens)), hashlib.sha256(self._root), []
        for stop in range(BLOCK_TOKENS, self.length + 1, BLOCK_TOKENS):
            running.update(tokens[stop - BLOCK_TOKENS : stop])
            digests.append(int.from_bytes(running.digest()[:8]))
        return digests


class RecentBlocks:
    """Forgets the least recently used, as the pool does."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, digests: Iterable[int]) -> None:
        """Give a prompt's last block first, so that its beginning is kept longest."""
        for digest in digests:
            self._blocks[digest] = None
            self._blocks.move_to_end(digest)
        while len(self._blocks) > self.capacity:
            self._blocks.popitem(last=False)

    def tokens_of(self, prompt: PromptBlocks) -> int:
        known = next(
            (at for at, digest in enumerate(prompt.digests) if digest not in self._blocks), len(prompt.digests)
        )
        return known * BLOCK_TOKENS

    def work_for(self, prompt: PromptBlocks) -> int:
        """In tokens to compute."""
        cached = self.tokens_of(prompt)
        return prompt.length - cached + cached // _CACHED_TOKENS_PER_COMPUTED
