"""What the services of either role work with."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from common.engine.messages import Cancel, Goal, Job
from common.models.card import ModelCard
from common.options import Options
from common.serving.admission import Admission
from common.serving.calls import Call, handling
from common.serving.engine_client import EngineClient, Inbox, Interrupted
from common.serving.grammar_trial import GrammarTrials
from common.serving.interruptions import Interruption, Interruptions
from common.serving.metrics import Metrics
from common.serving.order import Order
from common.serving.progress import Progress
from common.serving.results import Output
from common.serving.tenants import scope_to_tenant
from common.serving.tokenizer import Tokenizer
from common.serving.validation import Validator
from common.serving.watchdog import Watchdog
from common.transfer.nixl_agent import Agent
from splitserve.v1 import CancelRequest, CancelResponse


@dataclass(frozen=True)
class FrontEnd:
    options: Options
    card: ModelCard
    address: str
    numerics_id: str
    engine: EngineClient
    watchdog: Watchdog
    tokenizer: Tokenizer
    validator: Validator
    grammars: GrammarTrials
    admission: Admission
    metrics: Metrics
    interruptions: Interruptions = field(default_factory=Interruptions)

    async def start_nixl(self, is_read_from: bool) -> Agent | None:
        if self.options.kv_transport != "nixl":
            return None
        return await asyncio.to_thread(Agent, self.engine.ring.memory, self.options.host, is_read_from)

    def job_for(self, order: Order, goal: Goal) -> Job:
        return Job(
            id=next(self.engine.job_ids),
            prompt=order.model_prompt + order.resumed,
            sampling=order.sampling,
            stopping=order.stopping,
            cache_salt=scope_to_tenant(order.request.cache_salt),
            numerics_id=self.numerics_id,
            goal=goal,
            features=order.features,
            rank=order.rank,
            retention=order.retention,
            cache_secret=b"" if self.options.kv_cache_reuse else secrets.token_bytes(16),
            inputs=order.inputs if order.inputs.digest else None,
        )

    def progress_for(self, order: Order) -> Progress:
        return Progress(order, self.options.tokens_per_page, self.metrics)

    def output_for(self, job: Job, order: Order) -> Output:
        return Output(job.id, order, self.tokenizer, self.progress_for(order), self.metrics, self.engine.send)

    async def add_grammar(self, job: Job, order: Order) -> None:
        """The one check that may have to wait in line, so it is not part of validation."""
        if guide := job.features.guide:
            grammar, warnings = await self.grammars.compile_grammar(order.request.guided_decoding_params)
            order.warnings.extend(warnings)
            job.features = replace(job.features, guide=replace(guide, grammar=grammar))

    @contextlib.asynccontextmanager
    async def running(self, job: Job, order: Order, interruption: Interruption) -> AsyncIterator[Inbox]:
        def interrupt(reason: int) -> None:
            self.engine.send(Cancel(job.id))  # now, since the handler may be waiting for its client
            inbox.put(Interrupted(reason))

        if job.features.guide:
            async with interruption.abandoning():
                await self.add_grammar(job, order)
        submitted = contextlib.nullcontext(Inbox()) if interruption.reason else self.engine.running(job)
        with submitted as inbox, interruption.telling(interrupt):
            yield inbox

    async def cancel(self, request: CancelRequest, call: Call) -> CancelResponse:
        async with handling("Cancel", call, self.metrics):
            return CancelResponse(cancelled=self.interruptions.cancel(request.request_key))
