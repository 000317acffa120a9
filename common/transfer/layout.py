"""The shape of KV outside a device: in the ring between a server's processes, and on the wire."""

from dataclasses import dataclass

from common.inputs.floats import FLOAT_BYTES
from common.kv.groups import groups_of
from common.models.card import ModelCard

_FRAME_BYTES = 1 << 20


@dataclass(frozen=True)
class FrameLayout:
    """A frame holds all layers and heads of one cache group, for a few tokens."""

    layers: int
    kv_heads: int
    head_size: int
    dtype: str

    @property
    def value_bytes(self) -> int:
        return FLOAT_BYTES[self.dtype]

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_size * self.value_bytes

    @property
    def frame_tokens(self) -> int:
        """A power of two, so that frames and pages share their edges."""
        return 1 << max(0, (_FRAME_BYTES // self.token_bytes).bit_length() - 1)

    @property
    def frame_bytes(self) -> int:
        return self.frame_tokens * self.token_bytes


def frame_layouts(card: ModelCard) -> list[FrameLayout]:
    return [FrameLayout(len(one.layers), one.kv_heads, one.head_size, card.dtype) for one in groups_of(card)]
