"""Carries out plans on the device. A plain step never waits for it."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from common.decoding.state import DecoderState
from common.devices.interface import Device, StepShape
from common.engine.adapter_store import AdapterStore
from common.engine.budget import WorkModel
from common.engine.choosing import Chooser, Pending
from common.engine.crossing import Crossing
from common.engine.drafting import Drafter
from common.engine.encoding import EncoderRunner
from common.engine.extras import Extras
from common.engine.inputs import StepInputs
from common.engine.kv_store import KvStore, largest_pools
from common.engine.messages import AddAdapter, DropAdapter
from common.engine.mirroring import Followers
from common.engine.plan import Outcome, Outputs, Plan
from common.engine.recordings import Recordings
from common.engine.verifying import Host
from common.errors import StartupError
from common.kv.groups import PoolShape
from common.models.batch import Sizes
from common.models.card import ModelCard
from common.models.decoder import Decoder
from common.models.ranks import ALONE, Ranks
from common.models.sharding import Shard
from common.models.streaming import StreamedWeights
from common.models.weights import Weights, packed_weights
from common.options import Options

_UNCHUNKED_TOKENS = 8192
_LEAST_PROBES = 64  # prompt positions that a step can take readings at, however small the batch


class Runner:
    def __init__(self, device: Device, card: ModelCard, options: Options, ranks: Ranks = ALONE) -> None:
        """Every rank has one. Only the leader's embeds, chooses tokens and drafts."""
        model, kernels, shard = card.architecture, device.kernels, ranks.shard
        self.shard = shard
        self.followers: Followers | None = None  # who repeat what this one is asked
        self.device, self.card, self.page_size = device, card, options.tokens_per_page
        self.work_model = WorkModel.of(model)
        self.max_batch_size = options.max_batch_size or device.default_batch_size
        usual_tokens = _UNCHUNKED_TOKENS if options.chunking == "off" else device.default_num_tokens
        self.max_num_tokens = options.max_num_tokens or usual_tokens
        pools = largest_pools(replace(card, architecture=shard.of(model)), options, self.max_num_tokens)
        longest = _longest_sequence(model.max_positions, options, pools, self.max_batch_size)
        self.max_probes = min(max(_LEAST_PROBES, self.max_batch_size), self.max_num_tokens)
        self.max_outputs = self.max_batch_size + max(self.max_probes, options.max_draft_tokens)
        sizes, head = Sizes(self.max_num_tokens, self.max_outputs, longest), card.drafter and card.drafter.head

        weights, fetch = _load_weights(device, card, options.gpu_weights_fraction, shard)
        taps, rank, slots = head.taps if head else (), options.max_lora_rank, self.max_batch_size
        self.decoder = Decoder(
            model, weights, kernels, sizes, taps=taps, fetch_weights=fetch, max_rank=rank, ranks=ranks
        )
        self.adapters = AdapterStore(device, model, options.lora_device_cache_mib, slots, shard)
        extras = Extras(
            device, model, sizes, self.decoder.rotary, self.adapters, slots, options.prompt_table_offloading
        )
        self.encoder = (
            EncoderRunner(device, model, weights, self.adapters, self.page_size, rank, ranks) if model.encoder else None
        )
        self._crossing = Crossing(device, model.encoder, sizes, slots, self.page_size) if model.encoder else None
        self.drafter = Drafter(device, card, weights["embedding"], sizes, self.page_size) if card.drafter else None
        self.state = DecoderState(device, self.max_batch_size, longest, model.vocab_size, options.max_beam_width)
        table_shape = self.max_batch_size, math.ceil(longest / self.page_size)
        self._page_tables = [torch.zeros(table_shape, dtype=torch.int32, device=device.place) for _ in pools]
        block_tokens = kernels.block_tokens(self.decoder.heads)
        self._inputs = StepInputs(
            device,
            sizes,
            block_tokens,
            self.page_size,
            self.state.ids,
            self._page_tables,
            bool(head),
            extras,
            self._crossing,
        )
        self.kv = KvStore(device, options, pools, self.max_batch_size, longest, ranks)
        self.max_seq_len = min(longest, *(pool.longest for pool in self.kv.shapes))

        self._record(options.max_beam_width)

    def _record(self, max_beam_width: int) -> None:
        """Forward and sampler are recorded apart, so that other work on the logits can come between them."""
        device = self.device
        shapes = device.recorded_shapes(self._inputs.largest._replace(has_adapters=self.adapters.size > 0))
        self.chooser = Chooser(device, self.decoder, self.state, self._inputs, max_beam_width, shapes)
        if self.drafter:
            self.drafter.start(self.state, self._page_tables, self.kv.caches)
        if self.encoder:
            self.encoder.start(self.kv.caches[0])
        self._forwards = Recordings(device, shapes, self._forward)

    def _forward(self, shape: StepShape) -> None:
        self.decoder.forward(batch := self._inputs.batch(shape), self.kv.caches)
        if self.drafter:
            self.drafter.keep_up(self.decoder.tapped, batch)

    def change_adapters(self, command: AddAdapter | DropAdapter) -> None:
        if self.followers:
            self.followers.tell(command)
        if isinstance(command, AddAdapter):
            self.adapters.add(command.adapter, command.updates)
        else:
            self.adapters.drop(command.adapter)

    def set_up(self, plan: Plan) -> None:
        if self.followers:
            self.followers.set_up(plan)
        self.adapters.load(plan.adapter_loads)
        for seat in plan.seats:
            self.state.seat(seat)
            if self._crossing and seat.cross_pages:
                self._crossing.seat(seat.slot, seat.cross_pages)
        self.kv.copy_pages(plan.page_copies)
        for group, slot, first, pages in plan.new_pages:
            self.device.upload(self._page_tables[group][slot, first : first + len(pages)], np.array(pages, np.int32))

    def forward(self, plan: Plan) -> Callable[[], list[bytes]] | None:
        """Returns what gives the encoder's outputs, if that has run."""
        if self.followers:
            self.followers.forward(plan)
        encoded = self.encoder.run(plan.outputs.encodings) if self.encoder and plan.outputs.encodings else None
        self._forwards.run(self._inputs.load(plan))
        return encoded

    def step(self, plan: Plan, host: Host | None = None) -> Pending:
        encoded = self.forward(plan)
        pending = self.chooser.choose(plan.outputs, host)
        return dataclasses.replace(pending, encoder_outputs=encoded) if encoded else pending

    def keep_accepted(self, outputs: Outputs, outcome: Outcome) -> None:
        """Before anything else touches the pages of a step that had drafts."""
        for check, verdict in zip(outputs.checks, outcome.verdicts, strict=True):
            if verdict.path != list(range(len(verdict.path))):
                self.move_tokens(check.kv_slots, verdict.path)

    def move_tokens(self, kv_slots: list[list[int]], path: list[int]) -> None:
        if self.followers:
            self.followers.move_tokens(kv_slots, path)
        self.kv.move_tokens(kv_slots, path)


def _longest_sequence(of_model: int, options: Options, pools: list[PoolShape], slots: int) -> int:
    if (options.max_seq_len or 0) > of_model:
        raise StartupError(f"--max-seq-len is {options.max_seq_len}; the model's limit is {of_model}")
    longest = min(options.max_seq_len or of_model, *(pool.longest for pool in pools))
    if slots * longest >= 1 << 31:
        raise StartupError(f"--max-batch-size times --max-seq-len ({longest}) must stay below 2**31")
    return longest


def _load_weights(
    device: Device, card: ModelCard, fraction: float, shard: Shard
) -> tuple[Weights, Callable[[int], None]]:
    """And what to call before each layer."""
    if fraction == 1:
        return device.load_weights(card, shard), lambda _: None
    packed = packed_weights(card, device.kernels, device.place, shard)
    resident = int(fraction * card.architecture.num_layers)

    def to_host(tensor: Tensor) -> Tensor:
        device.copy(on_host := device.allocate_host(tuple(tensor.shape), tensor.dtype), tensor)
        return on_host

    streamed = StreamedWeights(packed, resident, to_host, device.copy)
    return streamed.weights, streamed.fetch
