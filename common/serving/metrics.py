"""What a server shows at /metrics. No label ever holds a client's text."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from common.engine.messages import Load

# From a GPU's decode step to a long wait, about 1.6 times apart.
_SECONDS = [round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.counter = counter = partial(Counter, namespace="splitserve", registry=self.registry)
        self.gauge = gauge = partial(Gauge, namespace="splitserve", registry=self.registry)
        histogram = partial(Histogram, namespace="splitserve", registry=self.registry, buckets=_SECONDS)
        self.request_time = histogram("request_seconds", "From a call's arrival to its end.", ["method"])
        self.queue_time = histogram("queue_seconds", "From arrival until a request has its slot and pages.")
        self.prefill_time = histogram("prefill_seconds", "From then until its prompt is done.")
        self.first_token_time = histogram("time_to_first_token_seconds", "From arrival until the prompt is done.")
        self.token_gap = histogram("inter_token_seconds", "Between two tokens of a sequence.")
        self.transfer_time = histogram("kv_transfer_seconds", "From a prompt's first frame of KV to its last.")
        self.requests = counter("requests", "Calls that have ended.", ["method", "status"])
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, by where this server got their KV.", ["source"])
        self.generated_tokens = counter("generated_tokens", "Tokens returned to clients.")
        self.draft_tokens = counter("draft_tokens", "Guessed tokens that were checked.")
        self.accepted_draft_tokens = counter("accepted_draft_tokens", "Those that became output.")
        self.preemptions = counter("preemptions", "Times that a sequence gave up its pages to older ones.")
        self._offloaded = counter("kv_offloaded_tokens", "Cached KV that has moved to the host.")
        self._onboarded = counter("kv_onboarded_tokens", "Cached KV that has come back from there.")
        self.kv_bytes = counter("kv_transfer_bytes", "KV sent or received.")
        self.kv_capacity = gauge("kv_tokens_capacity", "The size of the KV pool.")
        self._kv_in_use = gauge("kv_tokens_in_use", "KV held by requests or leases, in whole pages; not merely cached.")
        self.requests_open = gauge("requests_open", "Admitted calls that have not ended.")
        self.prompt_tokens_open = gauge("prompt_tokens_open", "The prompt tokens of those calls.")
        self.output_bytes_open = gauge("output_bytes_open", "The logits and the like that they may come to hold.")
        self._running = gauge("sequences_running", "Sequences and beams that hold a slot.")
        self._waiting = gauge("sequences_waiting", "Sequences that wait for a slot or pages.")
        for source in "reused", "transferred", "computed":
            self.prompt_tokens.labels(source)

    def show_load(self, load: Load, before: Load) -> None:
        if load.offloaded:
            self._offloaded.inc(load.offloaded - before.offloaded)
            self._onboarded.inc(load.onboarded - before.onboarded)
        self._kv_in_use.set(load.kv_tokens_in_use)
        self._running.set(load.running)
        self._waiting.set(load.waiting)
