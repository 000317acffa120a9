"""Bounds the calls that a server has open, and what they may hold."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from common.errors import Overloaded, RequestError
from common.options import Options
from common.serving.calls import Stalled
from common.serving.order import Order
from common.serving.wakeup_queue import WakeupQueue
from common.serving.watchdog import Watchdog


class _Allowance:
    def __init__(self, limit: int, complaint: str) -> None:
        self.used, self._limit, self._complaint = 0, limit, complaint

    def take(self, amount: int, together: "Together | None" = None) -> Callable[..., None]:
        """Returns what gives it back. Any amount may be taken alone, or its call could never be served."""
        if together is not None:
            before, together[self] = together[self], together[self] + amount
            if amount and before and together[self] > self._limit:  # no retry would help
                complaint = self._complaint.format(amount=amount, used=before, limit=self._limit)
                raise RequestError(f"prompt is too long a list, as its entries are open together: {complaint}")
        if amount and self.used and self.used + amount > self._limit:
            raise Overloaded(self._complaint.format(amount=amount, used=self.used, limit=self._limit))
        return self.take_anyway(amount)

    def take_anyway(self, amount: int) -> Callable[..., None]:
        self.used += amount

        def give_back(*_: object) -> None:
            self.used -= amount

        return give_back


Together = Counter[_Allowance]  # what the requests of one call have taken


class Admission:
    """A call is refused at once or served to its end. grpc.aio's own limiter is not relied on."""

    def __init__(self, options: Options, watchdog: Watchdog, wakeups: WakeupQueue) -> None:
        self._watchdog, self._wakeups = watchdog, wakeups
        self.requests = _Allowance(
            options.max_requests, "the server has {used} requests open; that is its limit (--max-requests)"
        )
        self.prompt_tokens = _Allowance(
            options.max_prompt_tokens,
            "the prompt has {amount} tokens, and open requests have {used}; "
            "the limit for all is {limit} (--max-prompt-tokens)",
        )
        self.output_bytes = _Allowance(
            options.max_open_output_mib << 20,
            "output_config asks for {amount} bytes, and open requests for {used}; "
            "the limit for all is {limit} (--max-open-output-mib)",
        )
        self.input_bytes = _Allowance(
            options.max_open_input_mib << 20,
            "the request brings {amount} bytes of input, and open requests {used}; "
            "the limit for all is {limit} (--max-open-input-mib)",
        )
        self._call_ended = asyncio.Event()

    @contextlib.contextmanager
    def admitting(self, together: Together | None = None) -> Iterator[Callable[[Order], None]]:
        """Entered before any work is spent on a call. The function takes its order, once that is known."""

        def hold(order: Order) -> None:
            held.callback(self.prompt_tokens.take(order.known_length, together))
            held.callback(self.output_bytes.take(order.output_bytes, together))
            held.callback(self.input_bytes.take(order.input_bytes))
            if order.adapter:
                held.enter_context(order.adapter.in_use())

        self._wakeups.record_arrival()
        if self._watchdog.is_stuck:
            raise RequestError("the server's engine is stuck", "UNAVAILABLE")
        with contextlib.ExitStack() as held:
            held.callback(self._call_ended.set)
            held.callback(self.requests.take(1))
            try:
                yield hold
            except Stalled as stall:
                give_back = self.output_bytes.take_anyway(stall.unsent_bytes)
                stall.call.add_done_callback(give_back)  # type: ignore[arg-type]
                raise

    async def until_idle(self) -> None:
        while self.requests.used:
            self._call_ended.clear()
            await self._call_ended.wait()
