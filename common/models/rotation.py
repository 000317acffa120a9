"""The angles of the rotary embedding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.models.card import Architecture


def rotation(model: Architecture, positions: NDArray[Any]) -> NDArray[np.float32]:
    """From [tokens, 1], or a position for each frequency, to [tokens, cos + sin].

    Angles are rounded to float32, as they were when the model was trained.
    """
    angles = (positions.astype(np.float32) * np.array(model.rotary_frequencies, np.float32)).astype(np.float64)
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * model.rotary_scale, np.float32)
