"""Follows a draft for as long as it has the tokens that are drawn."""

import math

from common.decoding.settings import ACCEPTED, CHECK_FIELDS, DRAFT_LENGTH, DRAWN, FIRST_LOGITS, NEW_ROW, SLOT
from common.kernels.cpu.vectors import Pointer, compiled


@compiled
def verify(
    start: int,
    stop: int,
    _: int,
    scratch: Pointer,
    checks: Pointer,
    draft_tokens: Pointer,
    draft_parents: Pointer,
    new_tokens: Pointer,
    accepted_paths: Pointer,
    all_new_tokens: Pointer,
    going_slots: Pointer,
    going_logits: Pointer,
    most: int,
) -> None:
    for row in range(start, stop):
        check, path, own = checks + row * CHECK_FIELDS, accepted_paths + row * most, row * most
        going_slots[row] = going_logits[row] = -1
        if check[NEW_ROW] < 0:
            continue
        new, depth = new_tokens + 4 * check[NEW_ROW], check[DRAWN]
        for field in range(4):
            all_new_tokens[(row * (most + 1) + depth) * 4 + field] = new[field]
        check[NEW_ROW], check[DRAWN], parent = -1, depth + 1, path[depth - 1] if depth else -1
        for node in range(check[DRAFT_LENGTH] if math.isfinite(new[1]) else 0):
            if draft_parents[own + node] == parent and draft_tokens[own + node] == new[0]:
                path[depth], check[ACCEPTED] = node, depth + 1
                if new[3] == 0:
                    check[NEW_ROW], going_slots[row], going_logits[row] = row, check[SLOT], check[FIRST_LOGITS] + node
                break
