"""Writes and reads the KV cache. One head of one page is [2 (keys, values), page size, head size]."""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit


@jit
def key_offset(
    page: tl.tensor,
    head: tl.tensor,
    offset: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The token's value lies PAGE_SIZE * SIZE further on."""
    return page.to(tl.int64) * PAGE_STRIDE + (head * 2 * PAGE_SIZE + offset) * SIZE


@jit
def _rotated(
    source: tl.tensor,
    gain: tl.tensor,
    epsilon: float,
    cos: tl.tensor,
    sin: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """source and inside are [heads, BLOCK_HALF], for the first half of each head."""
    half: tl.constexpr = SIZE // 2
    i = tl.arange(0, BLOCK_HALF)[None, :]
    low, high = tl.load(source, inside, other=0).to(tl.float32), tl.load(source + half, inside, other=0).to(tl.float32)
    if gain is not None:
        scale = 1 / tl.sqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + epsilon)
        low = low * scale * tl.load(gain + i, i < half, other=0)
        high = high * scale * tl.load(gain + half + i, i < half, other=0)
    return low * cos - high * sin, high * cos + low * sin


@jit
def rotate_and_store(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: float,
    rotary: tl.tensor,
    positions: tl.tensor,
    kv_slots: tl.tensor,
    rows: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0), tl.program_id(1)
    if chain.takes_part(row < tl.load(rows)):
        half: tl.constexpr = SIZE // 2
        member, i = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
        slot, angles = tl.load(kv_slots + row), rotary + tl.load(positions + row) * SIZE + i
        cos, sin = tl.load(angles, i < half, other=0), tl.load(angles + half, i < half, other=0)
        chain.wait()

        # All loads come before the first store, so that they wait for memory together.
        heads, query = qkv + row * QKV_STRIDE, (kv_head * GROUP + member) * SIZE + i
        key, inside = heads + (KV_HEADS * GROUP + kv_head) * SIZE, (member < GROUP) & (i < half)
        whole = tl.arange(0, 2 * BLOCK_HALF)
        value = tl.load(key + KV_HEADS * SIZE + whole, whole < SIZE)
        query_low, query_high = _rotated(heads + query, query_gain, epsilon, cos, sin, inside, SIZE, BLOCK_HALF)
        key_low, key_high = _rotated(key + i, key_gain, epsilon, cos, sin, i < half, SIZE, BLOCK_HALF)
        cached = cache + key_offset(slot // PAGE_SIZE, kv_head, slot % PAGE_SIZE, PAGE_STRIDE, PAGE_SIZE, SIZE)
        tl.store(queries + row * QUERY_STRIDE + query, query_low, inside)
        tl.store(queries + row * QUERY_STRIDE + query + half, query_high, inside)
        tl.store(cached + i, key_low, i < half)
        tl.store(cached + half + i, key_high, i < half)
        tl.store(cached + PAGE_SIZE * SIZE + whole, value, whole < SIZE)


@jit
def move_frame(
    cache: tl.tensor,
    kv_slots: tl.tensor,
    frame: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    WRITING: tl.constexpr,
) -> None:
    """Copies one token of one head of one layer between the cache and a frame [kv heads, layers, 2, tokens, size]."""
    chain.wait()
    token, tokens, layer, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.program_id(2)
    layer_head, head_layer = layer * tl.num_programs(2) + head, head * tl.num_programs(1) + layer
    slot, kind, i = tl.load(kv_slots + token), tl.arange(0, 2)[:, None], tl.arange(0, BLOCK)[None, :]
    key = cache + key_offset(slot // PAGE_SIZE, layer_head, slot % PAGE_SIZE, PAGE_STRIDE, PAGE_SIZE, SIZE)
    cached = key + kind * PAGE_SIZE * SIZE + i
    framed = frame + ((head_layer * 2 + kind) * tokens + token) * SIZE + i
    if WRITING:
        tl.store(cached, tl.load(framed, i < SIZE), i < SIZE)
    else:
        tl.store(framed, tl.load(cached, i < SIZE), i < SIZE)
