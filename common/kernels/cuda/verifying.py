"""Follows a draft for as long as it has the tokens that are drawn."""

import triton.language as tl

from common.decoding import settings
from common.kernels.cuda import chain
from common.kernels.cuda.jit import jit

_SLOT = tl.constexpr(settings.SLOT)
_DRAFT_LENGTH = tl.constexpr(settings.DRAFT_LENGTH)
_FIRST_LOGITS = tl.constexpr(settings.FIRST_LOGITS)
_NEW_ROW = tl.constexpr(settings.NEW_ROW)
_DRAWN = tl.constexpr(settings.DRAWN)
_ACCEPTED = tl.constexpr(settings.ACCEPTED)
_CHECK_FIELDS = tl.constexpr(settings.CHECK_FIELDS)


@jit
def verify(
    rows: tl.tensor,
    checks: tl.tensor,
    draft_tokens: tl.tensor,
    draft_parents: tl.tensor,
    new_tokens: tl.tensor,
    accepted_paths: tl.tensor,
    all_new_tokens: tl.tensor,
    going_slots: tl.tensor,
    going_logits: tl.tensor,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    check, path = checks + row * _CHECK_FIELDS, accepted_paths + row * MOST
    new_row = tl.load(check + _NEW_ROW, chain.has_row(rows), other=-1)
    if new_row >= 0:
        new, depth, field = new_tokens + 4 * new_row, tl.load(check + _DRAWN), tl.arange(0, 4)
        parent, nodes = tl.load(path + depth - 1, depth > 0, other=-1), tl.arange(0, LANES)
        drafted = nodes < tl.where(tl.abs(tl.load(new + 1)) < float("inf"), tl.load(check + _DRAFT_LENGTH), 0)
        follows = tl.load(draft_parents + row * MOST + nodes, drafted, other=-2) == parent
        is_drawn = tl.load(draft_tokens + row * MOST + nodes, drafted, other=-1) == tl.load(new).to(tl.int32)
        node = tl.min(tl.where(follows & is_drawn, nodes, LANES))
        goes_on = (node < LANES) & (tl.load(new + 3) == 0)

        tl.debug_barrier()  # every thread has read the old state
        tl.store(all_new_tokens + (row * (MOST + 1) + depth) * 4 + field, tl.load(new + field))
        tl.store(path + depth, node, node < LANES)
        tl.store(check + _DRAWN, depth + 1)
        tl.store(check + _ACCEPTED, depth + 1, node < LANES)
        tl.store(check + _NEW_ROW, tl.where(goes_on, row, -1))
        tl.store(going_slots + row, tl.where(goes_on, tl.load(check + _SLOT), -1))
        tl.store(going_logits + row, tl.where(goes_on, tl.load(check + _FIRST_LOGITS) + node, -1))
