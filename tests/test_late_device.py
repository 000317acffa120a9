"""The step loop against devices that complete late: freed pages, reused slots and rewritten buffers would show."""

import pytest

from common.decoding.settings import Sampling, Stopping
from common.engine import messages
from common.engine.messages import Goal, Job
from common.kv.groups import Span
from common.options import Options
from common.speculation.settings import Lookahead, Speculation
from tests.support.engines import Side, assert_late_pair_is_exact
from tests.support.late_device import LateDevice
from tests.support.servers import prompt_of

WINDOWS = {"attention_window": (20, 1024), "sink_tokens": 3}
VARIANTS = [
    {},
    {"kv_host_cache_mib": 2},
    WINDOWS,
    WINDOWS | {"kv_host_cache_mib": 2, "chunking": "equal-progress"},
    {"overlap": False, "gpu_weights_fraction": 0.6, "transfer_buffer_mib": 4},
]


@pytest.mark.parametrize("seed", range(12))
def test_a_pair_of_late_devices_gives_the_same_tokens(tiny, seed):
    variant = VARIANTS[seed % len(VARIANTS) if seed < 9 else seed - 9]
    speculations = [None, Speculation(lookahead=Lookahead(3, 3, 3), insists=True)] if seed % 2 else [None]
    assert_late_pair_is_exact(tiny, seed, variant, speculations, temperature=1)


def test_kv_keeps_moving_during_a_step_that_takes_long(tiny):
    options = Options(model=tiny, lora_device_cache_mib=0, max_num_tokens=300)
    context = Side(device := LateDevice(options, 0), options)
    device.eagerness = 0  # only this test lets it advance
    job = Job(1, prompt_of(900), Sampling(), Stopping(1), "", "", Goal.FIRST_TOKEN, sends=[Span(0, 0, 900)])
    context.commands = [job]
    context.turn()
    device.mark().synchronize()  # the first chunk is done, and the others never will be
    events = []
    for _ in range(10):
        events += context.turn()
        while device.streams[1]:
            device.advance(device.streams[1])
    assert max(event.span.stop for event in events if isinstance(event, messages.Frame)) == 300


@pytest.mark.parametrize(("overlap", "launched"), [(True, 200), (False, 100)])
def test_without_overlap_no_step_is_launched_before_the_last_has_ended(tiny, overlap, launched):
    options = Options(model=tiny, lora_device_cache_mib=0, max_num_tokens=100, overlap=overlap)
    side = Side(device := LateDevice(options, 0), options)
    device.eagerness, side.commands = 0, [Job(1, prompt_of(900), Sampling(), Stopping(1), "", "")]
    for _ in range(5):
        side.turn()
    assert [sequence.scheduled for sequence in side.engine.scheduler.seating.seated.values()] == [launched]
