"""A device that runs behind the host, as a GPU does: two streams, each done in order, but late and at random."""

import contextlib
import random
from collections import deque

import torch

from common.devices.host import HostDevice
from common.devices.sharing import Sharing
from common.kernels.cpu.backend import CpuKernels
from common.kernels.cpu.program import keep_compiled_code_in
from common.kernels.cpu.team import Team


class LateMarker:
    def __init__(self, device, stream):
        self.device, self.stream, self.reached = device, stream, False

    def query(self):
        while self.device.chance.random() < self.device.eagerness and any(self.device.streams):
            self.device.advance(self.device.chance.choice([stream for stream in self.device.streams if stream]))
        return self.reached

    def synchronize(self):
        while not self.reached:
            self.device.advance(self.stream)


class LateDevice(HostDevice):
    steps_ahead = 1

    def __init__(self, options, seed):
        keep_compiled_code_in(options.cache_folder / "kernels")
        super().__init__(CpuKernels(torch.float32, self), options, Sharing())
        self.chance, self.streams, self._team = random.Random(seed), (deque(), deque()), Team(1)
        self.eagerness = self.chance.choice([0.2, 0.6, 0.9])
        self._stream = self.streams[0]

    def advance(self, stream):
        stream.popleft()()

    def run(self, program):
        self._stream.append(lambda: self._team.run(program))

    def allocate_pool(self, shape):
        return torch.full(shape, torch.nan)

    def recorded_shapes(self, largest):
        return [largest] * (self._options.gpu_weights_fraction == 1)  # a CPU program cannot hold copies

    def record(self, calls):
        return self.kernels.record(calls)

    def upload(self, target, values):
        self.copy(target, torch.from_numpy(values.copy()))

    def download(self, source):
        self.copy(target := torch.full_like(source, torch.nan if source.is_floating_point() else 1 << 30), source)
        return target

    def copy(self, target, source):
        self._stream.append(lambda: target.copy_(source))

    def staging_for(self, host):
        return torch.empty_like(host)

    def mark(self):
        marker = LateMarker(self, self._stream)
        self._stream.append(lambda: setattr(marker, "reached", True))
        return marker

    @contextlib.contextmanager
    def copy_stream(self, after):
        self._stream = self.streams[1]
        self._stream.append(after.synchronize)
        yield
        self._stream = self.streams[0]
