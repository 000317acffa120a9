"""Runs an encoder before the step that first needs its output. An input is never cut into chunks."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from common.devices.interface import Device, StepShape
from common.engine.adapter_store import AdapterRuns, AdapterStore
from common.engine.arrays import Arrays
from common.engine.plan import Encoding, kv_slots
from common.engine.recordings import Recordings
from common.kernels.interface import SPAN_FIELDS, Blocks, Tokens
from common.models.batch import Live, bias_offsets
from common.models.card import Architecture
from common.models.encoder import Encoder, EncoderBatch
from common.models.parameters import ENCODER
from common.models.ranks import Ranks
from common.models.weights import Weights

_PER_TOKEN = "ids", "own_slots", "pool_slots", "positions", "lengths", "bias_offsets"
_LARGEST_GRAPH = 256  # tokens


class EncoderRunner:
    def __init__(
        self,
        device: Device,
        model: Architecture,
        weights: Weights,
        adapters: AdapterStore,
        page_size: int,
        max_rank: int,
        ranks: Ranks,
    ) -> None:
        """`start` has to follow."""
        assert model.encoder is not None
        self._device, self._own, self._page_size = device, model.encoder, page_size
        most = self._own.max_positions
        self._pages, self._has_adapters = -(-most // page_size), adapters.size > 0
        self._encoder = Encoder(model, weights, device.kernels, self._pages, page_size, max_rank, ranks)
        self._block_tokens = device.kernels.block_tokens(self._encoder.heads)
        sizes = dict.fromkeys(["tokens", "blocks", "frames"], 1) | dict.fromkeys(_PER_TOKEN, most)
        self._arrays = Arrays(device, sizes | {"spans": SPAN_FIELDS * most})
        self._runs = AdapterRuns(device, adapters, most, self._pages, ENCODER)
        # An input's pages follow each other, so the number of its first is also its row here.
        pages = torch.arange(self._pages, dtype=torch.int32, device=device.place)
        self._page_table = (pages[:, None] + pages).clamp(max=self._pages - 1)

    def start(self, pool: Tensor) -> None:
        most = self._own.max_positions
        largest = StepShape(
            most, min(most, most // self._block_tokens + self._pages), _LARGEST_GRAPH, False, self._has_adapters
        )
        shapes = [shape for shape in self._device.recorded_shapes(largest) if shape.tokens <= most]
        if self._own.mel_bins:  # all inputs have the same length
            shapes = sorted({largest._replace(has_adapters=shape.has_adapters) for shape in shapes})
        self._forwards = Recordings(self._device, shapes, lambda shape: self._encoder.forward(self._batch(shape), pool))

    def run(self, encodings: list[Encoding]) -> Callable[[], list[bytes]]:
        """The function gives the outputs that are to be read, once the device has caught up."""
        outputs = []
        for together in self._passes(encodings):
            self._forwards.run(self._load(together))
            first = 0
            for one in together:
                if one.is_read:
                    outputs.append(self._device.download(self._encoder.output[first : first + one.source.seen]))
                first += one.source.length
        return lambda: [output.float().numpy().tobytes() for output in outputs]

    def _passes(self, encodings: list[Encoding]) -> Iterator[list[Encoding]]:
        together, pages, tokens = list[Encoding](), 0, 0
        for one in encodings:
            own = -(-one.source.length // self._page_size)
            if pages + own > self._pages or tokens + one.source.length > self._own.max_positions:
                yield together
                together, pages, tokens = [], 0, 0
            together, pages, tokens = [*together, one], pages + own, tokens + one.source.length
        yield together

    def _load(self, encodings: list[Encoding]) -> StepShape:
        arrays, page, size = defaultdict[str, list[int]](list), 0, self._page_size
        for one in encodings:
            source, first, length = one.source, len(arrays["positions"]), one.source.length
            arrays["ids"] += (~token for token in source.ids)
            arrays["own_slots"] += range(page * size, page * size + length)
            in_pool = kv_slots(one.pages, size, 0, min(length, source.seen + 1))
            arrays["pool_slots"] += in_pool + in_pool[-1:] * (length - len(in_pool))
            arrays["positions"] += range(length)
            arrays["lengths"] += [length] * length
            arrays["bias_offsets"] += bias_offsets(0, length, self._own.max_positions)
            for token in range(first, first + length, self._block_tokens):
                arrays["spans"] += token, min(self._block_tokens, first + length - token), page, token, -1
            page -= -length // size
            if source.features:
                features = self._encoder.features
                self._device.upload(
                    features, np.frombuffer(bytearray(source.features), np.float32).reshape(features.shape)
                )
        tokens, blocks = len(arrays["positions"]), len(arrays["spans"]) // SPAN_FIELDS
        self._arrays.upload(tokens=[tokens], blocks=[blocks], frames=[2 * tokens], **arrays)
        if has_adapters := any(one.adapter for one in encodings):
            self._runs.load((one.adapter, one.source.length) for one in encodings)
        return StepShape(tokens, blocks, 0, False, has_adapters)

    def _batch(self, shape: StepShape) -> EncoderBatch:
        view, rows = self._arrays.view, self._arrays.view("tokens")
        ids, own_slots, pool_slots, positions, lengths, distances = (view(name, shape.tokens) for name in _PER_TOKEN)
        blocks = Blocks(view("blocks"), view("spans", SPAN_FIELDS * shape.blocks).view(-1, SPAN_FIELDS))
        return EncoderBatch(
            self._page_table,
            Tokens(rows, ids, own_slots, positions, lengths),
            Tokens(rows, ids, pool_slots, positions, lengths),
            Live(rows, blocks, self._runs.of(shape.tokens) if shape.has_adapters else None),
            distances,
            view("frames"),
        )
