"""Paged attention.

The softmax is kept up to date over segments of SEGMENT keys, at fixed positions in the sequence. Keys that a token
does not see weigh exactly 0, and a segment of them changes nothing. So a token's result is the same in any block
of tokens, and for any page size.
"""

from common.kernels.cpu.paged_kv import copy_token
from common.kernels.cpu.panel import PANEL, multiply
from common.kernels.cpu.vectors import (
    LANES,
    LOWEST,
    Pointer,
    Vector,
    as_floats,
    compiled,
    convert,
    element_size,
    exp2,
    f32,
    first_lanes,
    inlined,
    lane_max,
    lane_sum,
    like,
    load,
    load_first,
    maximum,
    present,
    splat,
    store,
    store_first,
    where,
)
from common.kernels.interface import SPAN_FIELDS
from common.speculation.settings import MAX_DRAFT_TOKENS

SEGMENT = 256
BLOCK_ROWS = 24  # tokens times group: a segment of their scores stays in L1


def scratch_floats(rows: int, page_size: int, width: int) -> int:
    return rows * (2 * SEGMENT + 2 * width + 2 * LANES) + (MAX_DRAFT_TOKENS + 2 * page_size) * 2 * width


@compiled
def _straighten(
    detour: Pointer,
    end: int,
    keys: Pointer,
    pages: Pointer,
    page_stride: int,
    page_size: int,
    width: int,
    size: int,
    copies: Pointer,
    spare: Pointer,
) -> None:
    """Copies one head's pages from the detour's on, with the tokens of the detour where they seem to be."""
    first_page, head_size = detour[0] // page_size, 2 * page_size * width
    for page in range(first_page, (end - 1) // page_size + 1):
        convert(copies + (page - first_page) * head_size, keys + pages[page] * page_stride, head_size)
    for position in range(detour[0], end):
        real = detour[1 + position - detour[0]]
        if real != position:
            target = copies + (position // page_size - first_page) * head_size
            source = keys + pages[real // page_size] * page_stride
            copy_token(target, position % page_size, source, real % page_size, page_size, width, size, spare)


@inlined
def _visible(vector: Vector, key: int, sinks: int, first: int, stop: int, otherwise: float) -> Vector:
    past = where(first_lanes(stop - key), vector, otherwise)
    return where(first_lanes(first - key), where(first_lanes(sinks - key), past, otherwise), past)


@inlined
def _weigh(
    scores: Pointer,
    count: int,
    sinks: int,
    first: int,
    stop: int,
    scale: float,
    running: Pointer,
    mixed: Pointer,
    width: int,
    weights: Pointer,
) -> None:
    """Turns one row's scores of keys [0, sinks) and [first, stop) into weights, and rescales the earlier sums.

    `running` is two vectors: the highest score so far in every lane, and the lane sums of the weights so far.
    """
    whole = stop // LANES * LANES if first <= 0 and stop > 0 else 0  # keys that need no mask
    whole = min(whole, count // LANES * LANES)
    highest = before = load(running)
    for key in range(0, whole, LANES):
        highest = maximum(load(scores + key), highest)
    for key in range(whole, count, LANES):
        highest = maximum(_visible(load(scores + key), key, sinks, first, stop, LOWEST), highest)
    peak = splat(lane_max(highest))
    fade = exp2((before - peak) * scale)
    total = load(running + LANES) * fade
    for key in range(0, whole, LANES):
        weight = exp2((load(scores + key) - peak) * scale)
        total += weight
        store(weights + key, weight)
    for key in range(whole, count, LANES):
        weight = _visible(exp2((load(scores + key) - peak) * scale), key, sinks, first, stop, 0.0)
        total += weight
        store(weights + key, weight)
    store(running, peak)
    store(running + LANES, total)
    for i in range(0, width, LANES):
        store(mixed + i, load(mixed + i) * fade)


@compiled
def attend(
    block: int,
    _: int,
    kv_head: int,
    scratch: Pointer,
    queries: Pointer,
    query_stride: int,
    group: int,
    size: int,
    cache: Pointer,
    page_stride: int,
    page_size: int,
    width: int,
    page_table: Pointer,
    table_stride: int,
    spans: Pointer,
    detours: Pointer,
    num_blocks: Pointer,
    lengths: Pointer,
    window: int,
    sinks: int,
    skips_first: int,
    scale: float,
    bias: Pointer,
    bias_stride: int,
    bias_offsets: Pointer,
    out: Pointer,
    out_stride: int,
) -> None:
    span = spans + SPAN_FIELDS * block
    token, rows, pages, out_row = span[0], span[1] * group, page_table + span[2] * table_stride, span[3]
    scores = as_floats(scratch)  # [rows, SEGMENT]
    mixed = scores + rows * SEGMENT  # [rows, width]
    running = mixed + rows * width  # [rows, 2 * LANES]
    weights = like(running + rows * 2 * LANES, queries)  # [rows, SEGMENT]
    asking = weights + rows * SEGMENT  # [rows, width]
    end, keys = lengths[token + span[1] - 1], cache + kv_head * 2 * page_size * width
    copies, first_copy = like(asking + rows * width, cache), end
    if span[4] >= 0:
        detour, first_copy = detours + span[4], detours[span[4]] // page_size
        _straighten(detour, end, keys, pages, page_stride, page_size, width, size, copies, like(scores, cache))

    def keys_of(page: int) -> Pointer:
        if page >= first_copy:
            return copies + (page - first_copy) * 2 * page_size * width
        return keys + pages[page] * page_stride

    def first_after(segment: int) -> Pointer:
        """The keys that this thread most likely reads after a segment."""
        if segment + SEGMENT < end:
            return keys + pages[(segment + SEGMENT) // page_size] * page_stride
        if block + 1 < num_blocks[0]:
            return keys + page_table[span[SPAN_FIELDS + 2] * table_stride] * page_stride
        return keys

    for row in range(rows):
        head = kv_head * group + row % group
        convert(asking + row * width, queries + (token + row // group) * query_stride + head * size, size)
        store(running + row * 2 * LANES, LOWEST)
        store(running + row * 2 * LANES + LANES, 0.0)
        for i in range(0, width, LANES):
            store(mixed + row * width + i, 0.0)

    level = PANEL * element_size(cache)
    oldest = max(0, lengths[token] - window)
    in_window = oldest // SEGMENT * SEGMENT
    for turn in range(in_window - SEGMENT if sinks and in_window else in_window, end, SEGMENT):
        segment = turn if turn >= in_window else 0  # the sinks lie in the first
        count = min(SEGMENT, end - segment)
        # Each panel is multiplied while the next is fetched. Fetching from further ahead is slower.
        for key in range(0, count, PANEL):
            if sinks <= segment + key <= oldest - PANEL:
                continue
            page, offset = divmod(segment + key, page_size)
            panel = keys_of(page) + offset * width
            if key + PANEL < count:
                ahead = panel + PANEL * width if offset + PANEL < page_size else keys_of(page + 1)
            else:
                ahead = keys_of(segment // page_size) + page_size * width
            multiply(rows, asking, width, panel, size, scores + key, SEGMENT, False, ahead, level)
        for row in range(rows):
            stop = lengths[token + row // group] - segment
            at = row * SEGMENT
            if present(bias) and bias_offsets[token + row // group] >= 0:
                own = (
                    bias + (kv_head * group + row % group) * bias_stride + bias_offsets[token + row // group] + segment
                )
                for key in range(0, count, LANES):
                    store(scores + at + key, load(scores + at + key) + load_first(own + key, count - key))
            _weigh(
                scores + at,
                count,
                sinks - segment,
                max(stop - window, skips_first - segment),
                stop,
                scale,
                running + row * 2 * LANES,
                mixed + row * width,
                width,
                weights + at,
            )
        for key in range(0, count, page_size):
            if sinks <= segment + key <= oldest - page_size:
                continue
            page = (segment + key) // page_size
            depth, values = min(page_size, count - key), keys_of(page) + page_size * width
            following = keys_of(page + 1) + page_size * width if key + page_size < count else first_after(segment)
            for i in range(0, width, PANEL):
                panel = values + i * page_size
                ahead = panel + PANEL * page_size if i + PANEL < width else following
                multiply(rows, weights + key, SEGMENT, panel, depth, mixed + i, width, True, ahead, level)
    for row in range(rows):
        share = f32(1) / lane_sum(load(running + row * 2 * LANES + LANES))
        target = out + (out_row + row // group) * out_stride + (kv_head * group + row % group) * size
        for i in range(0, size, LANES):
            store_first(target + i, load(mixed + row * width + i) * share, size - i)
