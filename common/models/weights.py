"""Reads a checkpoint into the form that the kernels want."""

import zlib
from collections.abc import Iterator
from functools import partial

import torch
from safetensors import safe_open
from torch import Tensor

from common.kernels.interface import Kernels
from common.models.card import ModelCard
from common.models.checkpoint_files import check_files_unchanged
from common.models.names import usual_name
from common.models.parameters import ZEROS, Parameter
from common.models.sharding import WHOLE, Shard, cuts

Weights = dict[str, Tensor]


def packed_weights(
    card: ModelCard, kernels: Kernels, device: torch.device, shard: Shard = WHOLE
) -> Iterator[tuple[str, Tensor]]:
    """One parameter at a time, so that loading needs little more memory than the result. Files are only mapped."""
    readers = [safe_open(file, "pt") for file in card.weight_files]
    stored = {usual_name(name): partial(one.get_tensor, name) for one in readers for name in list(one.keys())}
    for cut in cuts(card.architecture, card.head, shard):
        parameter, parts = cut.own, []
        is_packed = parameter.kind in ("matrix", "gated")
        dtype = kernels.dtype if is_packed else torch.float32
        for name, _, rows in cut.rows():
            if name == ZEROS:
                source = torch.zeros(cut.whole.sources[name])
            elif card.weight_files:
                source = stored[name]().T if parameter.is_transposed else stored[name]()
            else:
                source = _made_up(name, cut.whole, dtype, device)
            parts.append((source[rows, cut.columns] if source.dim() > 1 else source[rows]).to(device, dtype))
        joined = torch.cat(parts)
        if lacking := parameter.shape[0] - len(joined):  # of the vocabulary, in a draft model or the last shard
            joined = torch.nn.functional.pad(joined, (0, 0, 0, lacking))
        if joined.dim() == 3:  # a convolution is a product with three neighbouring rows
            joined = joined.transpose(1, 2).flatten(1)
        yield parameter.name, kernels.pack(joined, parameter.kind == "gated") if is_packed else joined * parameter.scale
    check_files_unchanged(card.weight_file_stamps)


def _made_up(source: str, parameter: Parameter, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(parameter.sources[source], dtype=dtype, device=device)
    torch.manual_seed(zlib.crc32(source.encode()))  # the same on every server
    return tensor.fill_(1) if parameter.kind == "gain" else tensor.normal_(std=0.02)
