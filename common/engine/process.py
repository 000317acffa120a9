"""The engine process. Its arguments are two inherited descriptors: the socket to the front end, and the ring."""

import contextlib
import gc
import signal
import socket
import sys

from common.engine.link import EngineLink
from common.engine.messages import Launch, Ready, Refused
from common.errors import StartupError
from common.logs import start_logging
from common.processes import when_parent_ends
from common.transfer.ring import Ring


def run(link: EngineLink, ring_descriptor: int) -> None:
    gc.disable()  # start-up makes millions of objects and hardly any garbage
    import torch

    from common.engine.engine import Engine
    from common.engine.leader import start_runner
    from common.engine.warm_up import warm_up

    while not (commands := link.receive()):
        link.wait()
    [launch] = commands
    assert isinstance(launch, Launch)
    start_logging("engine", launch.options)
    torch.set_grad_enabled(False)
    try:
        runner = start_runner(launch, ring_descriptor)
        engine = Engine(runner, Ring(ring_descriptor, launch.card, launch.options), launch.options, link.send)
        warm_up(runner, engine.mover)
    except (StartupError, OSError, torch.OutOfMemoryError) as error:
        link.send([Refused(str(error))])
        return
    gc.freeze()  # a full collection over torch and the compilers would stall every stream
    gc.enable()

    limits = runner.max_seq_len, runner.kv.shapes, runner.max_batch_size, runner.max_num_tokens
    place, numerics_id = str(runner.device), runner.device.kernels.numerics_id
    if (ranks := runner.shard.size) > 1:
        place, numerics_id = f"{ranks} ranks, the first on {place}", f"{numerics_id}-{ranks}-ranks"
    link.send([Ready(place, numerics_id, *limits, engine.steering.processors.names)])
    pacer = engine.pacer
    while True:
        if not engine.turn(link.receive()):
            link.wait(engine.patience, [pacer.neighbour] if pacer.rest and pacer.neighbour is not None else [])


if __name__ == "__main__":
    # systemd sends it to all of a server's processes, and a drain needs us.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    when_parent_ends()
    with contextlib.suppress(ConnectionError):
        run(EngineLink(socket.socket(fileno=int(sys.argv[1]))), int(sys.argv[2]))
