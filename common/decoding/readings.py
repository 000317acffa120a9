"""The layout of what is read off the model at a position. Records pass between processes and servers as bytes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.decoding.settings import Reading


@functools.lru_cache(256)
def record_type(reading: Reading) -> np.dtype[Any]:
    """`log_prob` is that of the next prompt token; or of a drawn token, if normalized. Otherwise it is 0."""
    return np.dtype(
        [
            ("log_prob", "<f4"),
            ("top_ids", "<i4", (reading.top,)),
            ("top_log_probs", "<f4", (reading.top,)),
            ("logits", "<f4", (reading.logits,)),
            ("hidden", "<f4", (reading.hidden,)),
        ]
    )


def record_bytes(reading: Reading | None) -> int:
    return record_type(reading).itemsize if reading else 0


def records(reading: Reading, data: bytes | bytearray | memoryview) -> NDArray[Any]:
    return np.frombuffer(data, record_type(reading))
