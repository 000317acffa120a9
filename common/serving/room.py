"""How much output can follow a prompt, within the sequence limit and the KV pool."""

import bisect

from common.errors import RequestError
from common.inputs.values import Inputs
from common.serving.order import Limits
from splitserve.v1 import SamplingConfig


def room_after(
    length: int, inputs: Inputs, config: SamplingConfig | None, limits: Limits, scheduler: str
) -> tuple[int, str]:
    """In tokens, and what sets that. `config` is of a request that decodes here."""
    # What must fit the pool together, as none can be preempted alone.
    width, field, kind = config.beam_width if config else 1, "beam_width", "beams"
    if config and width == 1 and scheduler != "max-utilization":
        width, field, kind = config.num_return_sequences, "num_return_sequences", f"sequences under {scheduler}"
    pools, source = limits.pools, inputs.source
    cross = source.pages(pools[0].page_size) if source else 0

    def overflows(output: int, width: int = width) -> bool:
        return any(pool.most_pages(length, output, width) + cross > pool.pages for pool in pools)

    room = limits.max_seq_len - max([length, *inputs.positions[-1:]])
    if (width == 1 and not cross) or not overflows(room):
        return room, f"the sequence limit of {limits.max_seq_len}"
    if source and overflows(1, 1):
        raise RequestError(
            f"the encoder's {source.seen} positions and the decoder's {length} do not fit the KV pool of "
            f"{pools[0].pages * pools[0].page_size} tokens together"
        )
    if overflows(1):
        most = bisect.bisect(range(1, width), False, key=lambda fewer: overflows(1, fewer))
        raise RequestError(
            f"sampling_config.{field} is {width}; beside this prompt, the KV pool has room for {most} {kind}"
        )
    room = bisect.bisect(range(1, room), False, key=overflows)
    return room, f"{width} {kind} into the KV pool" if width > 1 else "the KV pool"
