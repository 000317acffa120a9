"""Ends calls early, with the tokens made so far: on Cancel, and once their allotted time has passed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from common.decoding.settings import Finish
from common.serving.checks import check_count
from common.serving.tenants import scope_to_tenant
from common.serving.validation import MAX_KEY_CHARACTERS
from splitserve.v1 import Request


class Interruption:
    """Of one call. It never cancels the call's task, which may be in the middle of a write."""

    def __init__(self) -> None:
        self.reason: Finish | None = None
        self._listeners: list[Callable[[Finish], None]] = []

    def fire(self, reason: Finish) -> None:
        if self.reason is None:
            self.reason = reason
            for listener in self._listeners:
                listener(reason)

    @contextlib.contextmanager
    def telling(self, listener: Callable[[Finish], None]) -> Iterator[None]:
        """At once, if it has fired already."""
        if self.reason is not None:
            listener(self.reason)
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextlib.asynccontextmanager
    async def abandoning(self) -> AsyncIterator[None]:
        """The block is left when it fires."""
        scope = asyncio.timeout(None)
        try:
            async with scope:
                with self.telling(lambda _: scope.reschedule(0)):
                    yield
        except TimeoutError:
            if not scope.expired():
                raise


class Interruptions:
    def __init__(self) -> None:
        self._by_key: dict[str, set[Interruption]] = {}

    @contextlib.contextmanager
    def watching(self, request: Request) -> Iterator[Interruption]:
        interruption, key = Interruption(), scope_to_tenant(request.request_key)
        with contextlib.ExitStack() as cleanup:
            if milliseconds := request.allotted_time_ms:
                timer = asyncio.get_running_loop().call_later(milliseconds / 1000, interruption.fire, Finish.TIMED_OUT)
                cleanup.callback(timer.cancel)
            if request.request_key:
                self._by_key.setdefault(key, set()).add(interruption)
                cleanup.callback(self._forget, key, interruption)
            yield interruption

    def cancel(self, key: str) -> int:
        check_count("request_key", len(key), "characters", MAX_KEY_CHARACTERS, may_be_empty=False)
        calls = [call for call in self._by_key.get(scope_to_tenant(key), ()) if call.reason is None]
        for interruption in calls:
            interruption.fire(Finish.CANCELLED)
        return len(calls)

    def _forget(self, key: str, interruption: Interruption) -> None:
        self._by_key[key].remove(interruption)
        if not self._by_key[key]:
            del self._by_key[key]
