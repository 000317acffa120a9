"""The CPU, running the Numba kernels."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from common.devices.host import HostDevice
from common.devices.interface import StepShape
from common.devices.sharing import Cores, Sharing
from common.kernels.cpu.backend import CpuKernels
from common.kernels.cpu.program import keep_compiled_code_in, source_digest
from common.kernels.cpu.team import Team
from common.models.card import ModelCard
from common.models.checkpoint_files import get_loader_digest
from common.models.sharding import WHOLE, Shard
from common.models.weight_cache import load_cached_weights
from common.models.weights import Weights, packed_weights
from common.options import Options
from common.resources import usable_cores
from common.speculation.worth import Costs


class CpuDevice(HostDevice):
    kernels: CpuKernels

    def __init__(self, dtype: torch.dtype, options: Options, sharing: Sharing) -> None:
        keep_compiled_code_in(options.cache_folder / "kernels")
        torch.set_num_threads(1)  # its pool would compete with the kernels' threads
        threads = options.threads or usable_cores()
        own = sharing.own_threads(threads)
        if options.tensor_parallel > 1:  # ranks wait for each other, so one gains nothing by borrowing
            threads = own = max(1, own // options.tensor_parallel)
        self._threads = own
        self.cores = Cores(options.token_gap_ms / 1000, threads / own, *sharing.signals())
        super().__init__(CpuKernels(dtype, Team(own, threads - own, self.cores.neighbour)), options, sharing)
        if self.kernels.operand_dtype == torch.bfloat16:  # arithmetic is then at least twice as fast
            self.draft_costs = Costs(step=10, checking=1, busy=24)

    def __str__(self) -> str:
        return f"cpu with {self._threads} thread{'s' * (self._threads > 1)}"

    def load_weights(self, card: ModelCard, shard: Shard = WHOLE) -> Weights:
        if not card.weight_files:
            return super().load_weights(card, shard)
        shape = replace(card.architecture, windows=[None] * card.architecture.num_layers, sinks=0)
        model = f"{card.weights_digest[:24]}-{shape.digest[:8]}-{card.dtype}-{shard.rank}-of-{shard.size}"
        file = self._options.cache_folder / "weights" / model / f"{source_digest()}-{get_loader_digest()}.bin"
        weights = load_cached_weights(file, lambda: packed_weights(card, self.kernels, self.place, shard))
        self._mapped_bytes += sum(tensor.nbytes for tensor in weights.values())
        return weights

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return sorted({largest._replace(has_adapters=False), largest})  # kernels skip rows that are not live

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self.kernels.record(calls)
