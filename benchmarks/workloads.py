"""The four workloads, and the most that a machine could make of each."""

from dataclasses import dataclass
from statistics import mean

from common.models.card import Architecture


@dataclass(frozen=True)
class Workload:
    input_tokens: tuple[int, ...]  # which take turns
    output_tokens: int
    streams: int | None  # None: Poisson arrivals, and the figure is requests a second instead of output tokens
    requests: int

    def scaled(self, factor: float) -> "Workload":
        lengths = tuple(round(length * factor) for length in self.input_tokens)
        return Workload(lengths, round(self.output_tokens * factor), self.streams, self.requests)


WORKLOADS = {
    "goodput": Workload((256, 256, 256, 1024), 128, None, 100),
    "batch": Workload((128,), 128, 32, 64),
    "single": Workload((128,), 128, 1, 8),
    "long": Workload((2048,), 32, 4, 8),
}


@dataclass(frozen=True)
class Machine:
    name: str
    bytes_per_second: float
    flops_per_second: float


class Costs:
    """What a model needs by arithmetic alone, in 16-bit weights and KV."""

    def __init__(self, model: Architecture) -> None:
        self._body, self._head, self._flops_per_key = model.layer_weights, model.head_weights, 2 * model.key_products
        self._bytes_per_key = 4 * model.num_layers * model.num_kv_heads * model.head_size

    def prefill_flops(self, tokens: float) -> float:
        return 2 * self._body * tokens + 2 * self._head + self._flops_per_key * tokens * tokens / 2

    def decode_flops(self, context: float) -> float:
        return 2 * (self._body + self._head) + self._flops_per_key * context

    def decode_bytes(self, sequences: int, context: float) -> float:
        return 2 * (self._body + self._head) + self._bytes_per_key * sequences * context

    def limit(self, workload: Workload, machine: Machine) -> float:
        """Prefill at the arithmetic rate; each decode step at that rate or at memory's, whichever is slower."""
        steps, context = workload.output_tokens - 1, mean(workload.input_tokens) + workload.output_tokens / 2
        prefill = mean(map(self.prefill_flops, workload.input_tokens)) / machine.flops_per_second
        step = self.decode_flops(context) / machine.flops_per_second
        if workload.streams is None:
            return 1 / (prefill + steps * step)
        step = max(step, self.decode_bytes(workload.streams, context) / workload.streams / machine.bytes_per_second)
        return workload.output_tokens / (prefill + steps * step)
