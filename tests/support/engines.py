"""Engines in the test's own process, with the test as their front end."""

import dataclasses
import functools
import random
import time
from collections import defaultdict

import pytest
import torch
from msgspec.structs import replace

from common.decoding.settings import Features, Guide, Reading, Sampling, Search, Steering, Stopping
from common.devices.choice import open_device
from common.devices.sharing import Sharing
from common.engine import messages
from common.engine.engine import Engine
from common.engine.messages import Goal, Job
from common.engine.runner import Runner
from common.grammars.kinds import grammar_of
from common.kv.groups import without
from common.models.source import find_model
from common.options import Options
from common.transfer.ring import Ring, create_ring
from context_server.opening import Opening
from tests.support.late_device import LateDevice
from tests.support.servers import prompt_of


class Side:
    def __init__(self, device, options):
        card = find_model(options)
        self.commands, self.events, self.ring = [], [], Ring(create_ring(), card, options)
        self.engine = Engine(Runner(device, card, options), self.ring, options, self.events.extend)

    def turn(self):
        commands, self.commands = self.commands, []
        self.active = self.engine.turn(commands)
        if not self.active and self.engine.patience:  # a grammar is being compiled
            self.active = True
            time.sleep(self.engine.patience)
        events, self.events[:] = self.events[:], []
        return events


FEATURES = [
    Features(),
    Features(sequences=3, steering=Steering(1.5, no_repeat_ngram_size=2)),
    Features(search=Search(3, [2, 3], 27)),
    Features(sequences=2, guide=Guide(grammar_of("regex", "[a-z]+ [0-9]+", None), 9)),
    Features(token_reading=Reading(top=3, hidden=72, normalized=True), prompt_reading=Reading(top=1, logits=333)),
]


def varied_job(temperature, speculations, index, **fields):
    """Prompts share their beginnings, so that pages are shared and copied. Outputs end at random."""
    draw = random.Random(index)
    prompt = prompt_of(90)[: draw.randint(1, 90)] + prompt_of(draw.randint(0, 20), index)
    features = FEATURES[index % 9 % 5]
    if not features.search and fields.get("goal") is not Goal.FIRST_TOKEN:
        features = replace(features, speculation=draw.choice(speculations))
    draw = random.Random(-index)
    stopping = Stopping(draw.randint(1, 32 if features.search else 70), list(range(8)))
    return Job(index, prompt, Sampling(temperature, seed=index), stopping, "", "", features=features, **fields)


def note(outputs, event):
    """By job, and then by what must not depend on timing. A preempted search repeats its steps."""
    match event:
        case messages.NewToken():
            outputs[event.id][event.index].append((event.token, event.log_prob, event.cum_log_prob, event.finish))
            outputs[event.id]["readings"] += event.reading
        case messages.NewBeams():
            outputs[event.id][0][event.made - 1 :] = [(event.live, event.finished, event.is_over)]
        case messages.PromptReadings():
            outputs[event.id]["readings"] += event.data
        case messages.Failed():
            pytest.fail(event.message)


def no_outputs():
    return defaultdict(lambda: defaultdict(list, readings=b""))


JOBS = 24


@functools.cache
def undisturbed(model, window, sinks, temperature):
    options = Options(model, device="cpu", threads=1, speculation=False, attention_window=window, sink_tokens=sinks)
    side, outputs = Side(open_device(torch.float32, options, Sharing()), options), no_outputs()
    side.commands = [varied_job(temperature, [None], index) for index in range(JOBS)]
    while side.commands or side.active:
        for event in side.turn():
            note(outputs, event)
    return outputs


def assert_late_pair_is_exact(model, seed, settings, speculations, temperature):
    """This plays both front ends, and cancels some jobs at random moments."""
    options = Options(model=model, kv_cache_max_tokens=320, tokens_per_page=32, max_num_tokens=40, max_batch_size=5)
    options = dataclasses.replace(options, lora_device_cache_mib=0, **settings)  # a late device fills its pools
    make_job, accepted = functools.partial(varied_job, temperature, speculations), 0
    expected = undisturbed(model, options.attention_window, options.sink_tokens, temperature)
    context, generation = Side(LateDevice(options, seed), options), Side(LateDevice(options, -seed), options)
    chance, outputs, cancelled, frames = random.Random(seed), no_outputs(), set(), []
    free_slots, missing, openings = list(range(generation.ring.slots)), {}, {}
    generation.commands = [make_job(index, receives_kv=index % 4 > 0) for index in range(JOBS)]

    for _ in range(500_000):
        for event in generation.turn():
            match event:
                case messages.Admitted() if event.id % 4:
                    missing[event.id] = event.missing
                    context.commands.append(make_job(event.id, goal=Goal.FIRST_TOKEN, sends=event.missing))
                    openings[event.id] = Opening(context.commands[-1])
                case messages.SlotFree():
                    free_slots.append(event.slot)
                case _:
                    note(outputs, event)
                    accepted += isinstance(event, messages.NewToken) and event.is_accepted
        for event in context.turn():
            match event:
                case messages.Frame():
                    frames.append(event)
                case messages.NewToken() | messages.NewBeams() | messages.PromptReadings() | messages.FirstDrafts():
                    openings[event.id].add(event)
        while frames and free_slots:
            frame, target = frames.pop(0), free_slots.pop()
            data = context.ring.memory[context.ring.part(frame.slot, frame.span)]
            generation.ring.memory[generation.ring.part(target, frame.span)] = data
            generation.commands.append(messages.Frame(frame.id, target, frame.span))
            context.commands += [messages.SlotFree(frame.slot), messages.FrameSent(frame.id)]
            missing[frame.id] = without(missing[frame.id], frame.span)
        for job in [job for job, opening in openings.items() if opening.is_whole and not missing[job]]:
            outputs[job]["readings"] += (opening := openings.pop(job)).readings
            generation.commands.append(
                messages.Proceed(job, len(make_job(job).prompt), opening.first_tokens, True, opening.drafts)
            )
        seated = [job for job, family in generation.engine.scheduler.seating.families.items() if family.was_admitted]
        if seated and len(cancelled) < 8 and chance.random() < (0.3 if generation.commands else 0.01):
            cancelled.add(job := chance.choice(seated))
            for side in context, generation:
                side.commands.append(messages.Cancel(job))
        if not any(side.active or side.commands for side in (context, generation)):
            break

    for job in range(JOBS):
        for part, whole in expected[job].items():
            assert outputs[job][part] == (whole[: len(outputs[job][part])] if job in cancelled else whole)
    for load in (side.engine.scheduler.seating.load for side in (context, generation)):
        assert (load.kv_tokens_in_use, load.running, load.waiting) == (0, 0, 0)
        assert bool(load.offloaded) == bool(options.kv_host_cache_mib)
    assert accepted or temperature == 1
    assert sorted(free_slots) == list(range(generation.ring.slots))
