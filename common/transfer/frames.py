"""KV frames on the wire."""

import numpy as np

from common.kv.groups import Span
from common.transfer.layout import FrameLayout
from splitserve.v1 import KvFrame, Range

_EXPONENT_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F800000}  # all set in NaN and infinity


class BadTransfer(Exception):
    """A context server sent what the protocol does not allow."""


def fill_frame(frame: KvFrame, layouts: list[FrameLayout], span: Span, data: bytes = b"") -> None:
    frame.cache_group, frame.tokens.start, frame.tokens.stop = span
    frame.layers.stop, frame.heads.stop = layouts[span.group].layers, layouts[span.group].kv_heads
    frame.data = data


def checked_span(frame: KvFrame, size: int, layouts: list[FrameLayout], missing: list[Span]) -> Span:
    """It must begin one of the `missing` spans. `size` is that of its data."""
    group, start, stop = span = Span(frame.cache_group, frame.tokens.start, frame.tokens.stop)
    if not (wanted := next((one for one in missing if one[:2] == span[:2]), None)):
        raise BadTransfer(f"a frame has tokens [{start}, {stop}) of group {group}, which do not come next")
    layout = layouts[group]
    if (frame.layers, frame.heads) != (Range(stop=layout.layers), Range(stop=layout.kv_heads)):
        raise BadTransfer(f"a frame does not cover layers [0, {layout.layers}) and heads [0, {layout.kv_heads})")
    if not start < stop <= (furthest := min(wanted.stop, start + layout.frame_tokens)):
        raise BadTransfer(f"a frame has tokens [{start}, {stop}); it may have [{start}, {furthest})")
    if size != (stop - start) * layout.token_bytes:
        raise BadTransfer(f"a frame has {size} bytes; its shape needs {(stop - start) * layout.token_bytes}")
    return span


def check_values(data: bytes | memoryview, layout: FrameLayout) -> None:
    """Later requests may share them."""
    # Read with a sign, positive floats are the highest integers; read without, negative ones are.
    exponent, sign = _EXPONENT_BITS[layout.dtype], 1 << 8 * layout.value_bytes - 1
    signed, unsigned = (int(np.frombuffer(data, f"<{kind}{layout.value_bytes}").max()) for kind in "iu")
    if signed >= exponent or unsigned >= sign | exponent:
        raise BadTransfer("a frame holds NaN or infinity")
