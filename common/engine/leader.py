"""Starts the runner of a server's first rank, and any others."""

import dataclasses

import torch
from msgspec.structs import replace

from common.devices.choice import open_device
from common.engine.messages import Launch
from common.engine.mirroring import Followers, Join
from common.engine.runner import Runner
from common.kv.groups import layer_groups
from common.parallel.collectives import Collectives
from common.parallel.control import Control, path_of


def start_runner(launch: Launch, ring_descriptor: int) -> Runner:
    options, card = launch.options, launch.card
    device = open_device(getattr(torch, card.dtype), options, launch.sharing)
    if options.tensor_parallel == 1:
        return Runner(device, card, options)
    control = Control.lead(options.tensor_parallel, "common.engine.follower")
    control.send([Join(replace(launch, options=dataclasses.replace(options, token=())), path_of(ring_descriptor))])
    runner = Runner(device, card, options, Collectives(control, device, options.deterministic))
    runner.followers = Followers(control, len(layer_groups(card.architecture)))
    return runner
