"""Writes and reads the KV cache, which is stored as the panels that attention multiplies by.

One head of one page holds its keys, then its values. A key panel has PANEL tokens as columns and the head's
dimensions as depth. A value panel has PANEL dimensions as columns and the page's tokens as depth.
"""

from common.kernels.cpu.panel import PANEL, pairing, panel_index
from common.kernels.cpu.rowwise import normalize
from common.kernels.cpu.shuffles import SIDE, pair_off, pair_up, transpose
from common.kernels.cpu.vectors import (
    LANES,
    Pointer,
    as_floats,
    as_integers,
    compiled,
    convert,
    element_size,
    inlined,
    like,
    load_first,
    present,
    store_first,
)


@inlined
def _move(cached: Pointer, plain: Pointer, cached_index: int, plain_index: int, writing: bool) -> None:
    if writing:
        cached[cached_index] = plain[plain_index]
    else:
        plain[plain_index] = cached[cached_index]


@inlined
def _move_key(keys: Pointer, width: int, offset: int, key: Pointer, size: int, writing: bool) -> None:
    column = keys + offset // PANEL * PANEL * width + panel_index(keys, 0, offset % PANEL)
    if pairing(keys) == 2:
        for pair in range(size // 2):
            _move(as_integers(column), as_integers(key), pair * PANEL, pair, writing)
    else:
        for i in range(size):
            _move(column, key, i * PANEL, i, writing)


@inlined
def _move_value(values: Pointer, page_size: int, offset: int, value: Pointer, size: int, writing: bool) -> None:
    for first in range(0, size, PANEL):
        level = values + first * page_size + panel_index(values, offset, 0)
        for i in range(min(PANEL, size - first)):
            _move(level, value, i * pairing(values), first + i, writing)


@inlined
def _move_keys(keys: Pointer, width: int, offset: int, key: Pointer, size: int, writing: bool) -> None:
    """Of SIDE tokens."""
    columns = as_integers(keys + offset // PANEL * PANEL * width) + offset % PANEL
    words = size // pairing(keys)
    for word in range(0, words, SIDE):
        if writing:
            transpose(columns + word * PANEL, PANEL, as_integers(key) + word, words)
        else:
            transpose(as_integers(key) + word, words, columns + word * PANEL, PANEL)


@inlined
def _move_values(values: Pointer, page_size: int, offset: int, value: Pointer, size: int, writing: bool) -> None:
    for first in range(0, size, PANEL):
        for token in range(0, SIDE, pairing(values)):
            level, plain = values + first * page_size + (offset + token) * PANEL, value + token * size + first
            if pairing(values) == 1:
                convert(level if writing else plain, plain if writing else level, PANEL)
            elif writing:
                pair_up(level, plain, plain + size)
            else:
                pair_off(level, plain, plain + size)


@compiled
def copy_token(
    target: Pointer, to: int, source: Pointer, offset: int, page_size: int, width: int, size: int, spare: Pointer
) -> None:
    """Between two heads' pages."""
    _move_key(source, width, offset, spare, size, False)
    _move_key(target, width, to, spare, size, True)
    _move_value(source + page_size * width, page_size, offset, spare, size, False)
    _move_value(target + page_size * width, page_size, to, spare, size, True)


@compiled
def _rotate(
    head: Pointer, gain: Pointer, epsilon: float, angles: Pointer, spare: Pointer, out: Pointer, size: int
) -> None:
    if present(gain):
        normalize(head, gain, epsilon, spare, size)
        head = spare
    half = size // 2
    for i in range(0, half, LANES):
        left = half - i
        low, high = load_first(head + i, left), load_first(head + half + i, left)
        cos, sin = load_first(angles + i, left), load_first(angles + half + i, left)
        store_first(out + i, low * cos - high * sin, left)
        store_first(out + half + i, high * cos + low * sin, left)


@compiled
def rotate_and_store(
    start: int,
    stop: int,
    kv_head: int,
    scratch: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    kv_heads: int,
    group: int,
    size: int,
    query_gain: Pointer,
    key_gain: Pointer,
    epsilon: float,
    rotary: Pointer,
    positions: Pointer,
    kv_slots: Pointer,
    cache: Pointer,
    page_stride: int,
    page_size: int,
    width: int,
    queries: Pointer,
    query_stride: int,
) -> None:
    spare = as_floats(scratch)
    rounded = like(spare + size, cache)
    for row in range(start, stop):
        heads, angles = qkv + row * qkv_stride, rotary + positions[row] * size
        for head in range(kv_head * group, (kv_head + 1) * group):
            out = queries + row * query_stride + head * size
            _rotate(heads + head * size, query_gain, epsilon, angles, spare, out, size)
        page, offset = divmod(kv_slots[row], page_size)
        keys = cache + page * page_stride + kv_head * 2 * page_size * width
        key = heads + (kv_heads * group + kv_head) * size
        _rotate(key, key_gain, epsilon, angles, spare, rounded, size)
        _move_key(keys, width, offset, rounded, size, True)
        convert(rounded, key + kv_heads * size, size)
        _move_value(keys + page_size * width, page_size, offset, rounded, size, True)


@compiled
def move_frame(
    start: int,
    stop: int,
    layer_head: int,
    scratch: Pointer,
    cache: Pointer,
    page_stride: int,
    page_size: int,
    width: int,
    kv_slots: Pointer,
    frame: Pointer,
    kv_heads: int,
    layers: int,
    tokens: int,
    size: int,
    writing: int,
) -> None:
    """Copies one head of one layer between the cache and a frame [kv heads, layers, 2, tokens, size]."""
    head_layer = layer_head % kv_heads * layers + layer_head // kv_heads
    token, has_words = 0, element_size(cache) * pairing(cache) == 4 and size % PANEL == 0
    while token < tokens:
        page, offset = divmod(kv_slots[token], page_size)
        keys = cache + page * page_stride + layer_head * 2 * page_size * width
        key, count = frame + (head_layer * 2 * tokens + token) * size, 1
        while count < SIDE and token + count < tokens and kv_slots[token + count] == kv_slots[token] + count:
            count += 1
        if has_words and count == SIDE and offset % SIDE == 0:
            _move_keys(keys, width, offset, key, size, writing != 0)
            _move_values(keys + page_size * width, page_size, offset, key + tokens * size, size, writing != 0)
            token += SIDE
        else:
            _move_key(keys, width, offset, key, size, writing != 0)
            _move_value(keys + page_size * width, page_size, offset, key + tokens * size, size, writing != 0)
            token += 1
