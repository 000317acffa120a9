"""Keeps some layers' weights on the host, and brings each layer's to the device just before it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

from common.models.weights import Weights


class StreamedWeights:
    """The streamed layers take turns in one layer's worth of device memory. Copies and kernels share a stream, which
    orders them and lets a CUDA graph hold both."""

    def __init__(
        self,
        packed: Iterable[tuple[str, Tensor]],
        resident_layers: int,
        to_host: Callable[[Tensor], Tensor],
        copy: Callable[[Tensor, Tensor], None],
    ) -> None:
        self.weights: Weights = {}
        self._copy, buffers = copy, Weights()
        self._uploads: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, tensor in packed:
            layer, _, part = name.partition(".")
            if layer.isdigit() and int(layer) >= resident_layers and tensor.dim() > 1:
                self.weights[name] = buffers.setdefault(part, tensor)
                self._uploads[int(layer)].append((buffers[part], to_host(tensor)))
            else:
                self.weights[name] = tensor

    def fetch(self, layer: int) -> None:
        for buffer, on_host in self._uploads.get(layer, ()):
            self._copy(buffer, on_host)
