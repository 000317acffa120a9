"""An NVIDIA GPU, running the Triton kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from common.devices.host import host_tensor
from common.devices.interface import Marker, StepShape
from common.devices.sharing import Cores, Sharing
from common.errors import StartupError
from common.kernels.cuda.backend import TritonKernels
from common.kernels.cuda.compile_cache import configure_triton_cache
from common.kernels.cuda.gpu import Gpu
from common.kernels.interface import Kernels
from common.models.card import ModelCard
from common.models.sharding import WHOLE, Shard
from common.models.weights import Weights, packed_weights
from common.options import Options
from common.speculation.worth import Costs

_LARGEST_TREE_STEP = 128  # tokens of a graph for drafts with branches
_MAX_GRAPH_TOKENS = 4096  # the kernels of a longer step take longer than their launches
_MAX_PREFILL_OUTPUTS = 16  # a prompt's size has a graph for this many rows of logits, and one for a full batch
_RUNTIME_BYTES = 2 << 30  # that a process needs beside its pool: the context, cuBLAS, graphs, a step's temporaries


def graph_shapes(largest: StepShape, most_graphs: int | None = None) -> list[StepShape]:
    """A step is padded to the next size. The Triton kernels skip the padding, but cuBLAS and NCCL process it.

    Up to a full batch, every token may be a sequence of its own. Longer steps have prompts, which need fewer blocks.
    """
    max_batch = min(largest.tokens, largest.outputs)
    max_tokens = min(largest.tokens, _MAX_GRAPH_TOKENS)
    batch_buckets = 1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, max_batch, 64)
    prompt_buckets = 128, 256, 384, *range(512, 2048, 256), *range(2048, max_tokens, 512), max_tokens
    batch_sizes = [size for size in batch_buckets if size < max_batch] + [max_batch]
    prompt_sizes = [size for size in prompt_buckets if max_batch < size <= max_tokens]
    if most_graphs:  # decodes gain the most, so they come first
        count = min(most_graphs, len(batch_sizes))
        batch_sizes = [batch_sizes[len(batch_sizes) * part // count - 1] for part in range(1, count + 1)]
        prompt_sizes = prompt_sizes[: most_graphs - count]
    shapes = [
        StepShape(size, min(size, largest.blocks), min(size, largest.outputs), has_detours=False)
        for size in batch_sizes + prompt_sizes
    ]
    variants = [shape._replace(has_adapters=True) for shape in shapes[::-2] if largest.has_adapters]
    prompt_shapes = shapes[len(batch_sizes) :]
    variants += (shape._replace(outputs=min(shape.outputs, _MAX_PREFILL_OUTPUTS)) for shape in prompt_shapes)
    if largest.has_detours:
        variants += (shape._replace(has_detours=True) for shape in shapes if shape.tokens <= _LARGEST_TREE_STEP)
    return sorted({*shapes, *variants})


def choose_gpu(gpus: int, ids: tuple[int, ...], sharing: Sharing, ranks: int = 1) -> tuple[int, int]:
    """Ours, and how many of the machine's servers use it."""
    ids = ids or tuple(range(gpus))
    if max(ids) >= gpus:
        raise StartupError(f"--device-id is {max(ids)}; torch finds {gpus} GPUs, which are numbered from 0")
    chosen = [ids[place % len(ids)] for place in range(sharing.servers * ranks)]
    own = chosen[sharing.index * ranks :][:ranks]
    if len(set(own)) < ranks:
        raise StartupError(f"--tensor-parallel {ranks} needs a GPU for each rank; this server has {sorted(set(own))}")
    return own[sharing.rank], chosen.count(own[sharing.rank])


def _pinned(host: Tensor) -> Tensor:
    """torch's own pinned memory is rounded up to a power of two."""
    try:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    except RuntimeError as error:
        hint = "see --kv-host-cache-mib and --gpu-weights-fraction"
        raise StartupError(f"cannot pin {host.nbytes >> 20} MiB of host memory ({error}); {hint}") from error
    return host


class CudaDevice:
    steps_ahead = 1
    cores: Cores | None = None
    default_batch_size = 256
    default_num_tokens = 4096
    draft_costs = Costs(step=100, checking=30, busy=24)
    warm_up_steps: tuple[tuple[int, int], ...] = ((1, 1), (1, 2), (1, 16), (1, 2048), (48, 1))

    def __init__(self, dtype: torch.dtype, options: Options, sharing: Sharing) -> None:
        gpus = torch.cuda.device_count()
        gpu_index, self._servers_on_gpu = choose_gpu(gpus, options.device_id, sharing, options.tensor_parallel)
        self.place = torch.device("cuda", gpu_index)
        torch.cuda.set_device(self.place)
        torch.set_num_threads(options.threads or torch.get_num_threads())
        configure_triton_cache(options.cache_folder / "triton")
        gpu = Gpu.from_device(self.place)
        if gpu.capability < 80:
            raise StartupError(f"{gpu.name} is older than compute capability 8.0; use --device cpu")
        self.kernels: Kernels = TritonKernels(dtype, gpu, options.deterministic, options.cache_folder / "tiles")
        self._options = options
        self._copies = torch.cuda.Stream()
        self._graph_memory = torch.cuda.graph_pool_handle()

    def __str__(self) -> str:
        return str(self.place)

    def load_weights(self, card: ModelCard, shard: Shard = WHOLE) -> Weights:
        return dict(packed_weights(card, self.kernels, self.place, shard))

    def pool_bytes(self, whole_context: int) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        # A server that starts beside us may not have taken its share yet.
        our_share = total // self._servers_on_gpu - torch.cuda.memory_reserved() - _RUNTIME_BYTES
        return int(min(free, our_share) * (self._options.kv_cache_memory_fraction or 0.9))

    def allocate_pool(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self.kernels.dtype, device=self.place)

    def allocate_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return _pinned(host_tensor(shape, dtype))

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return graph_shapes(largest, self._options.cuda_graph_count)

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        calls()  # compiles and tunes the kernels, which must happen neither during a capture nor in a request
        if not self._options.cuda_graphs:
            return calls
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_memory):
            calls()
        return graph.replay

    # torch's pinned allocator hands a buffer out again only after the copies that use it have completed.

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def download(self, source: Tensor) -> Tensor:
        return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source, non_blocking=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def staging_for(self, host: Tensor) -> Tensor:
        return torch.empty_like(_pinned(host), device=self.place)

    def mark(self) -> Marker:
        event = torch.cuda.Event()
        event.record()
        return event

    def copy_stream(self, after: Marker) -> AbstractContextManager[object]:
        self._copies.wait_event(cast(torch.cuda.Event, after))
        return torch.cuda.stream(self._copies)
