"""Keeps the device's recordings of some work, one for each shape of step."""

from collections.abc import Callable
from functools import partial

from common.devices.interface import Device, StepShape


class Recordings:
    def __init__(self, device: Device, shapes: list[StepShape], work: Callable[[StepShape], None]) -> None:
        """No row may be live. The largest is recorded first, so that the smaller ones find its memory."""
        self._work = work
        self._replays = [(shape, device.record(partial(work, shape))) for shape in reversed(shapes)][::-1]

    def run(self, step: StepShape) -> None:
        for shape, replay in self._replays:
            if shape.fits(step):
                return replay()
        return self._work(step._replace(outputs=max(1, step.outputs)))
