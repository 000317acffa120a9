"""The CUDA path on torch's meta device, where reading any value fails. Triton launches are bound, but not run."""

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.devices.cuda import graph_shapes
from common.devices.host import HostDevice
from common.devices.sharing import Sharing
from common.engine.runner import Runner
from common.kernels.cuda.backend import TritonKernels
from common.options import Options


class OneDevice(TorchDispatchMode):
    """Refuses operands on two devices."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        places = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert len(places) <= 1, f"{operation} mixes {places}"
        return operation(*args, **kwargs or {})


class MetaDevice(HostDevice):
    place = torch.device("meta")
    default_batch_size, default_num_tokens = 48, 2048

    def __init__(self, dtype, gpu):
        self.transfers = []
        super().__init__(TritonKernels(dtype, gpu, deterministic=True), Options(), Sharing())

    def allocate_pool(self, shape):
        return torch.empty(shape, dtype=self.kernels.dtype, device=self.place)

    def allocate_host(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=self.place)

    def recorded_shapes(self, largest):
        return graph_shapes(largest)

    def record(self, calls):
        def replay():
            before = len(self.transfers)
            calls()
            assert len(self.transfers) == before, "a graph cannot hold a copy from or to the host"

        replay()  # as a capture does
        return replay

    def upload(self, target, values):
        assert target.is_meta and target.shape == values.shape and torch.from_numpy(values).dtype == target.dtype
        self.transfers.append("upload")

    def download(self, source):
        self.transfers.append("download")
        return torch.zeros(source.shape, dtype=source.dtype)

    def copy(self, target, source):
        assert target.shape == source.shape

    def staging_for(self, host):
        return torch.empty_like(host, device=self.place)


def make_meta_runner(card, gpu, **options):
    device = MetaDevice(getattr(torch, card.dtype), gpu)
    return Runner(device, replace(card, weight_files=[]), Options(kv_cache_max_tokens=8192, **options))
