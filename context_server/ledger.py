"""What a context server tells generation servers of its load and its cache."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator

from common.engine.messages import Job
from common.transfer.blocks import BLOCK_TOKENS, MAX_BLOCKS_IN_STATUS, PromptBlocks, RecentBlocks
from splitserve.v1 import ContextStatus


class Ledger:
    def __init__(self, pool_tokens: int) -> None:
        self.backlog = 0
        self._recent = RecentBlocks(pool_tokens // BLOCK_TOKENS)
        self._latest: deque[int] = deque(maxlen=MAX_BLOCKS_IN_STATUS)  # newest first
        self._blocks_run = 0

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        prompt = PromptBlocks.of(job)
        work = self._recent.work_for(prompt)
        self._recent.add(reversed(prompt.digests))
        self._latest.extendleft(reversed(prompt.digests))
        self._blocks_run += len(prompt.digests)
        self.backlog += work
        try:
            yield
        finally:
            self.backlog -= work

    def status(self, blocks_known: int) -> ContextStatus:
        news = list(itertools.islice(self._latest, max(0, self._blocks_run - blocks_known)))
        return ContextStatus(
            backlog=self.backlog,
            capacity_blocks=self._recent.capacity,
            blocks_run=self._blocks_run,
            new_blocks=news[::-1],
        )
