"""The tensors behind the page pools."""

import math

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from common.devices.interface import Device
from common.errors import StartupError
from common.kv.groups import Group, PoolShape, fit_pools, groups_of, in_tokens
from common.models.card import ModelCard
from common.models.ranks import Ranks
from common.options import Options
from common.speculation.settings import MAX_DRAFT_TOKENS

_MOST_TOKENS = 1 << 24
_FIRST_SLOT = 4  # of a slot buffer. Their count comes before, and Triton specialises on multiples of 16 bytes


def largest_pools(card: ModelCard, options: Options, chunk: int) -> list[PoolShape]:
    """If memory allows."""
    pages = math.ceil((options.kv_cache_max_tokens or _MOST_TOKENS) / options.tokens_per_page)
    return [
        PoolShape(group, pages, options.tokens_per_page, chunk)
        for group in groups_of(card)
        if group.holds != "cross_kv"
    ]


class KvStore:
    def __init__(
        self, device: Device, options: Options, largest: list[PoolShape], slots: int, longest: int, ranks: Ranks
    ) -> None:
        """It takes the memory that is left, so make it last."""
        self._device, size, dtype = device, options.tokens_per_page, device.kernels.dtype
        pages = [self._page_shape(one.group, size) for one in largest]
        token_bytes = sum(map(math.prod, pages)) * dtype.itemsize // size
        whole_context = in_tokens(largest, [shape.most_pages(longest, 0) for shape in largest]) * token_bytes
        shapes = fit_pools(largest, slots, device.pool_bytes(whole_context) // token_bytes)
        host_pages = (options.kv_host_cache_mib << 20) // (ranks.shard.size * token_bytes * size)
        shared = [shape for shape in shapes if shape.group.holds == "kv"]  # they come first; a drafter is the leader's
        host_pages, *counts = ranks.least([host_pages, *(shape.pages for shape in shared)])
        shapes[: len(shared)] = (replace(shape, pages=count) for shape, count in zip(shared, counts, strict=True))
        if not shapes[0].pages:
            raise StartupError(f"no memory is left for KV: a page takes {token_bytes * size} bytes")
        if options.kv_host_cache_mib and not host_pages:
            raise StartupError(f"--kv-host-cache-mib holds no page: one takes {token_bytes * size} bytes")
        self.shapes = [replace(shape, host_pages=host_pages) for shape in shapes]
        self.caches = [device.allocate_pool((one.pages, *page)) for one, page in zip(shapes, pages, strict=True)]
        self._on_host = [
            device.allocate_host((host_pages, *cache.shape[1:]), dtype) for cache in self.caches if host_pages
        ]
        self.pages_copied = device.mark()  # KV transfers must not overtake a copy between pages
        self._moving = torch.empty(
            MAX_DRAFT_TOKENS * max(one.group.token_values for one in shapes), dtype=dtype, device=device.place
        )
        self._moving_slots = self.slot_buffer(MAX_DRAFT_TOKENS)

    def _page_shape(self, group: Group, size: int) -> tuple[int, ...]:
        if group.holds == "hidden_states":
            return size, group.token_values
        return len(group.layers), group.kv_heads, 2, size, self._device.kernels.cache_width(group.head_size)

    def slot_buffer(self, tokens: int) -> Tensor:
        """For `copy_frame`. Each stream needs its own."""
        return torch.zeros(_FIRST_SLOT + tokens, dtype=torch.int32, device=self._device.place)

    def copy_frame(self, group: int, kv_slots: list[int], buffer: Tensor, values: Tensor, inward: bool) -> None:
        """Between these places in the pool and the first of `values`, as [kv heads, layers, 2, tokens, size]."""
        own, cache, kernels, count = self.shapes[group].group, self.caches[group], self._device.kernels, len(kv_slots)
        frame = values[: count * own.token_values].view(own.kv_heads, len(own.layers), 2, count, own.head_size)
        self._device.upload(buffer[: _FIRST_SLOT + count], np.array([count] * _FIRST_SLOT + kv_slots, np.int32))
        rows, slots = buffer[:1], buffer[_FIRST_SLOT : _FIRST_SLOT + count]
        if own.holds != "hidden_states":
            (kernels.write_kv if inward else kernels.read_kv)(cache, slots, frame)
            return
        for cached, framed in zip(cache.flatten(0, 1).chunk(2, 1), frame[0, 0], strict=True):
            if inward:
                kernels.copy_rows(framed, None, rows, cached, slots)
            else:
                kernels.copy_rows(cached, slots, rows, framed)

    def move_tokens(self, kv_slots: list[list[int]], path: list[int]) -> None:
        """Of a draft's tokens, in each group: those of the accepted path become the first."""
        for group, slots in enumerate(kv_slots):
            self.copy_frame(group, [slots[node] for node in path], self._moving_slots, self._moving, inward=False)
            self.copy_frame(group, slots[: len(path)], self._moving_slots, self._moving, inward=True)
        self.pages_copied = self._device.mark()

    def copy_pages(self, copies: list[tuple[int, int, int]]) -> None:
        for group, target, source in copies:
            self._device.copy(self._page(group, target), self._page(group, source))
        if copies:
            self.pages_copied = self._device.mark()

    def _page(self, group: int, page: int) -> Tensor:
        on_device = self.shapes[group].pages
        return self.caches[group][page] if page < on_device else self._on_host[group][page - on_device]
