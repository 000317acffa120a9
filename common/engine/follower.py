"""A rank other than the leader. As a module, its arguments are its rank, the number of ranks and where they meet."""

import gc
import os
import signal
import sys

import msgspec
import torch
from msgspec.structs import replace

from common.devices.choice import open_device
from common.engine.frame_copier import FrameCopier
from common.engine.mirroring import CopyFrame, Forward, Instruction, Join, MoveTokens, SetUp
from common.engine.runner import Runner
from common.errors import StartupError
from common.inputs.values import NO_INPUTS, Inputs
from common.logs import start_logging
from common.parallel.collectives import Collectives
from common.parallel.control import Control
from common.processes import when_parent_ends
from common.transfer.ring import Ring


def follow(rank: int, size: int, meeting_place: str | None = None) -> None:
    """It ends with the leader, and so outlasts a signal that asks the server to drain."""
    control = Control(rank, size, meeting_place)
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    [join] = msgspec.msgpack.decode(control.receive(), type=list[Join])
    options, card = join.launch.options, join.launch.card
    start_logging(f"rank {rank}", options)
    torch.set_grad_enabled(False)
    try:
        device = open_device(getattr(torch, card.dtype), options, replace(join.launch.sharing, rank=rank))
        runner = Runner(
            device, replace(card, drafter=None), options, Collectives(control, device, options.deterministic)
        )
        copier = FrameCopier(runner, Ring(os.open(join.ring, os.O_RDWR), card, options))
    except (StartupError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"splitserve rank {rank}: {error}")
    gc.freeze()

    decoder, inputs = msgspec.msgpack.Decoder(list[Instruction]), dict[int, Inputs]()
    while True:
        for instruction in decoder.decode(control.receive()):
            match instruction:
                case SetUp(plan):
                    runner.set_up(plan)
                case Forward(plan, changed):
                    inputs |= changed
                    plan.rows = [row._replace(inputs=inputs.get(row.slot, NO_INPUTS)) for row in plan.rows]
                    runner.forward(plan)
                case MoveTokens(kv_slots, path):
                    runner.move_tokens(kv_slots, path)
                case CopyFrame(group, places, slot, inward):
                    copier.launch(group, places, slot, inward).synchronize()
                    control.check_in()
                case _:
                    runner.change_adapters(instruction)


if __name__ == "__main__":
    when_parent_ends()
    follow(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
