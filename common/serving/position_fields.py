"""Checks the fields that say where a prompt's tokens stand."""

import numpy as np

from common.errors import RequestError
from common.inputs.values import Rows
from common.models.card import Architecture
from common.models.rotation import rotation
from common.serving.checks import check_known_fields, check_range
from common.serving.tensors import LARGEST_INPUT, checked_floats, checked_integers
from splitserve.v1 import MropeConfig, Request

_ROOM = "to leave room within the sequence limit"


def positions_of(request: Request, length: int, model: Architecture, max_seq_len: int) -> tuple[list[int], Rows | None]:
    """As `Inputs` has its positions and rotations."""
    positions, rotations = list[int](), None
    if request.HasField("mrope_config"):
        if request.position_ids or not model.mrope_sections:
            raise RequestError(
                f"mrope_config is set; {'so is position_ids' if model.mrope_sections else 'this model has no M-RoPE'}"
            )
        positions, rotations = _mrope(request.mrope_config, length, model, max_seq_len)
    elif request.position_ids:
        if len(request.position_ids) != length:
            raise RequestError(
                f"position_ids has {len(request.position_ids)} entries; it must have {length}, as the prompt"
            )
        _check_positions("position_ids", positions := list(request.position_ids), max_seq_len)
        positions.append(positions[-1] + 1)
    return [] if positions == list(range(len(positions))) else positions, rotations


def _check_positions(field: str, positions: list[int], max_seq_len: int) -> None:
    for extreme in min(positions), max(positions):
        check_range(f"{field}[{positions.index(extreme)}]", extreme, 0, max_seq_len - 2, source=_ROOM)


def _mrope(config: MropeConfig, length: int, model: Architecture, max_seq_len: int) -> tuple[list[int], Rows | None]:
    check_known_fields("mrope_config", config)
    if config.HasField("position_ids") == config.HasField("mrope_rotary_cos_sin"):
        raise RequestError("mrope_config must have exactly one of position_ids and mrope_rotary_cos_sin")
    if config.HasField("position_ids"):
        axes = checked_integers(field := "mrope_config.position_ids", config.position_ids, [3, length])
        _check_positions(field, axes.ravel().tolist(), max_seq_len)
        tokens = np.flatnonzero((axes != axes[0]).any(0))  # the others are text, and have a plain position
        table = rotation(model, np.repeat(axes[:, tokens], model.mrope_sections, 0).T)
        positions = [*axes[0].tolist(), int(axes.max()) + 1]
    else:
        field, given = "mrope_config.mrope_rotary_cos_sin", config.mrope_rotary_cos_sin
        values = checked_floats(
            field,
            given,
            ["values"] if len(given.shape) == 1 else ["rows", model.head_size // 2, 2],
            largest=LARGEST_INPUT,
        )
        if values.size < length * model.head_size or values.size % model.head_size:
            raise RequestError(
                f"{field} has {values.size} values; it must have {length} or more rows of {model.head_size}"
            )
        table = values.reshape(-1, model.head_size // 2, 2)[:length].transpose(0, 2, 1)
        tokens, positions = np.arange(length), list(range(length + 1))
    if config.HasField("mrope_position_deltas"):
        delta = config.mrope_position_deltas
        check_range("mrope_config.mrope_position_deltas", delta, -length, max_seq_len - 1 - length, source=_ROOM)
        positions[-1] = length + delta
    return positions, Rows(tokens.tolist(), list(range(len(tokens))), table.tobytes()) if len(tokens) else None
