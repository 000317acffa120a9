"""Passes over a row of logits, for the kernels that choose and rank tokens. Nothing is sorted.

Many programs first sum up a row, chunk by chunk. The one that then chooses reads only the chunks that matter.
"""

import triton.language as tl

from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit

BLOCK, CHUNK = tl.constexpr(4096), tl.constexpr(128)  # tokens
CHUNKS_IN_BLOCK = tl.constexpr(BLOCK.value // CHUNK.value)
LOWEST = tl.constexpr(-3e38)


@jit
def below_if(condition: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Not written with `&`: the interpreter cannot make a mask of a scalar condition and a vector."""
    return tokens < tl.where(condition, VOCABULARY, 0)


@jit
def load_either(
    logits: tl.tensor, scores: tl.tensor, steered: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Scores if `steered`, else logits: the two may differ in type. Without scores, always logits."""
    if scores is None:
        values = tl.load(logits + tokens, tokens < VOCABULARY, other=float("-inf")).to(tl.float32)
    else:
        values = tl.where(
            steered,
            tl.load(scores + tokens, below_if(steered, tokens, VOCABULARY), other=float("-inf")).to(tl.float32),
            tl.load(logits + tokens, tokens < tl.where(steered, 0, VOCABULARY), other=float("-inf")).to(tl.float32),
        )
    return values


@jit
def own_chunks() -> tuple[tl.tensor, tl.tensor]:
    """Of a program that sums up one block of a row; and their tokens, [chunks, CHUNK]."""
    chunks = tl.program_id(1) * CHUNKS_IN_BLOCK + tl.arange(0, CHUNKS_IN_BLOCK)
    return chunks, chunks[:, None] * CHUNK + tl.arange(0, CHUNK)


@jit
def sum_up(values: tl.tensor, sharpness: tl.tensor, target: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    """Stores each chunk's maximum, and CHUNKS further on its weight relative to that. Returns the log-weights."""
    maxima = tl.max(tl.where(values > float("-inf"), values, float("-inf")), 1)
    relative = (values - tl.where(maxima > float("-inf"), maxima, 0)[:, None]) * sharpness
    tl.store(target, maxima)
    tl.store(target + CHUNKS, tl.sum(tl.exp(relative), 1))
    return relative


@jit
def summarize(
    logits: tl.tensor,
    rows: tl.tensor,
    summaries: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """summaries is [rows, 2, CHUNKS]."""
    row = tl.program_id(0).to(tl.int64)
    if chain.has_row(rows):
        chunks, tokens = own_chunks()
        values = load_either(logits + row * STRIDE, None, False, tokens, VOCABULARY)
        sum_up(values, 1.0, summaries + row * 2 * CHUNKS + chunks, CHUNKS)


@jit
def read_summary(
    summary: tl.tensor, sharpness: tl.tensor, CHUNKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The chunks' maxima, the top one, and the row's weight relative to it: NaN if a value is, or the top infinite."""
    maxima, weights = tl.load(summary + tl.arange(0, CHUNKS)), tl.load(summary + CHUNKS + tl.arange(0, CHUNKS))
    top = tl.max(maxima)
    return maxima, top, tl.sum(weights * tl.exp((maxima - top) * sharpness))


@jit
def _as_float(ordered: tl.tensor) -> tl.tensor:
    """Of a float's bits in sign and magnitude, which keeps their order."""
    magnitude = tl.abs(ordered).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -magnitude, magnitude)


@jit
def _as_ordered(value: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(value).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(value < 0, -magnitude, magnitude)


@jit
def weight_from(
    values: tl.tensor, count: tl.tensor, floor: tl.tensor, top: tl.tensor, sharpness: tl.tensor
) -> tl.tensor:
    """What the values at or above the floor weigh. With a sharpness of 0, that is their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(values + i, i < count, other=top)
        total += tl.where((i < count) & (value >= floor), tl.exp((value - top) * sharpness), 0)
    return tl.sum(total)


@jit
def floor_reaching(
    target: tl.tensor,
    maxima: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
) -> tl.tensor:
    """Raises the floor until no fewer values would weigh `target`; or without values, until that many maxima remain."""
    low, high = _as_ordered(floor), _as_ordered(top) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        if values is None:
            weight = tl.sum((maxima >= _as_float(middle)).to(tl.float32))
        else:
            weight = weight_from(values, count, _as_float(middle), top, sharpness)
        low, high = tl.where(weight >= target, middle, low), tl.where(weight > target, high, middle)
    return _as_float(low)


@jit
def floor_below_best(best: tl.tensor, maxima: tl.tensor, top: tl.tensor) -> tl.tensor:
    """At least the `best` highest values reach it, and seldom many more."""
    return floor_reaching(best, maxima, None, 0, tl.full((), LOWEST, tl.float32), top, 0)


@jit
def keep_from(
    floor: tl.tensor,
    logits: tl.tensor,
    scores: tl.tensor,
    steered: tl.tensor,
    maxima: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Stores the values that reach the floor, in order of id, and returns their number. ids has CHUNKS to spare."""
    listed, matters = ids + VOCABULARY, (maxima >= floor).to(tl.int32)
    tl.store(listed + tl.cumsum(matters) - 1, tl.arange(0, CHUNKS), matters != 0)
    tl.debug_barrier()  # other threads of this program read what each has stored
    chunks, count, i = tl.sum(matters), tl.full((), 0, tl.int32), tl.arange(0, BLOCK)
    for first in range(0, chunks, CHUNKS_IN_BLOCK):
        token = tl.load(listed + first + i // CHUNK, first + i // CHUNK < chunks, other=CHUNKS) * CHUNK + i % CHUNK
        value = load_either(logits, scores, steered, token, VOCABULARY)
        kept = value >= floor
        place = count + tl.cumsum(kept.to(tl.int32)) - 1
        tl.store(values + place, value, kept)
        tl.store(ids + place, token, kept)
        count += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return count
