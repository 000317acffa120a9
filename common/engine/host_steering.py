"""The features that need Python between a step's logits and its choices: post-processors and grammars."""

from collections.abc import Callable

from common.decoding.settings import History
from common.engine.guides import Guides
from common.engine.plan import Outputs
from common.engine.processors import Processors
from common.engine.runner import Runner
from common.engine.scheduler import Scheduler
from common.engine.sequence import Phase


class HostSteering:
    def __init__(self, runner: Runner, scheduler: Scheduler, finish_steps: Callable[[], object]) -> None:
        self._seating, self._finish_steps = scheduler.seating, finish_steps
        self.processors = Processors(runner.decoder.logits, runner.state.scores, scheduler.fail)
        self.guides = Guides(runner.card, runner.device, runner.state.masks, scheduler.fail)

    def histories(self, outputs: Outputs) -> list[History]:
        """Of the rows that need the host. It waits for earlier steps, while a GPU works on this one's forward pass."""
        self._finish_steps()
        seated = self._seating.seated
        owners = [seated[draw.slot] for draw in outputs.draws] + [seated[one.slots[0]] for one in outputs.searches]
        rows = [(one, beam) for one in owners for beam in (one.beams.outputs if one.beams else [[]])]
        histories = []
        for row, (sequence, beam) in enumerate(rows):
            job, index = sequence.job, sequence.index
            if job.features.needs_host and sequence.phase is not Phase.ENDED:
                tokens, sampling = sequence.tokens + beam if beam else sequence.tokens, job.sampling.of_sequence(index)
                histories.append(History(row, job.id, index, job.features, job.output_start, tokens, sampling))
        return histories

    def steer(self, histories: list[History]) -> None:
        self.processors.apply(histories)
        self.guides.apply(histories)
