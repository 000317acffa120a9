"""Takes in what has come of a step: it moves the sequences on, and tells the front end."""

import itertools
import math

from common.engine.messages import Event, Failed, Goal, NewBeams, NewToken, PromptReadings
from common.engine.plan import Outcome, Outputs, SearchOutcome, Verdict
from common.engine.scheduler import Scheduler
from common.engine.sequence import Phase, Sequence

_NOT_FINITE = "INTERNAL", "the model's logits are not finite; if it runs in float16, try bfloat16"
_NO_TOKEN = (
    "INVALID_ARGUMENT",
    "no token can come next: together, bad_words, no_repeat_ngram_size, min_tokens, the logits post-processor and "
    "guided_decoding_params (which allows end_id only at the end) ban them all",
)


class Intake:
    def __init__(self, scheduler: Scheduler, events: list[Event]) -> None:
        self._scheduler, self._seating, self._events = scheduler, scheduler.seating, events

    def finish(self, outputs: Outputs, outcome: Outcome) -> None:
        seated, drawn, chosen = self._seating.seated, len(outputs.draws), len(outputs.draws) + len(outputs.beams)
        readings = outcome.readings or [b""] * chosen
        read = [one for one in outputs.encodings if one.is_read]
        for encoding, data in zip(read, outcome.encoder_outputs, strict=True):
            self._events.append(PromptReadings(seated[encoding.slot].job.id, data))
        for probe, data in zip(outputs.probes, readings[chosen:], strict=True):
            self._events.append(PromptReadings(seated[probe.slot].job.id, data))
        checked = {
            check.draw: (len(check.draft), verdict)
            for check, verdict in zip(outputs.checks, outcome.verdicts, strict=True)
        }
        gained: dict[int, int] = {}
        for row, draw in enumerate(outputs.draws):
            new_token, reading = outcome.new_tokens[row], readings[row]
            sequence = seated[draw.slot]
            sequence.unseen -= 1
            if row in checked:
                gained[draw.slot] = self._accept_draft(sequence, new_token, reading, outputs.step, *checked[row])
            else:
                self._accept_token(sequence, new_token, reading, outputs.step)
        for search, beams in zip(outputs.searches, outcome.searches, strict=True):
            of_parents = readings[drawn + search.first :][: search.live]
            self._accept_beams(seated[search.slots[0]], beams, of_parents, outputs.step)
        for slot, settled in outputs.holds:
            sequence = seated[slot]
            sequence.settled = max(sequence.settled, settled + gained.get(slot, 0))
            if sequence.job.goal is Goal.KV_ONLY and settled == len(sequence.tokens):
                sequence.phase = Phase.ENDED
            self._seating.note_settled(sequence)
            self._seating.let_go(sequence)

    def _accept_draft(
        self, sequence: Sequence, first: list[float], reading: bytes, step: int, drafted: int, verdict: Verdict
    ) -> int:
        """Returns how many of its tokens have become KV of the sequence."""
        before, readings = len(sequence.tokens), itertools.chain([reading], verdict.readings, itertools.repeat(b""))
        for depth, new_token in enumerate([first, *verdict.new_tokens]):
            self._accept_token(
                sequence, new_token, next(readings), step, 0 if depth else drafted, depth < len(verdict.path)
            )
        sequence.scheduled += (gained := max(0, len(sequence.tokens) - before - 1))
        return gained

    def _accept_token(
        self,
        sequence: Sequence,
        new_token: list[float],
        reading: bytes,
        step: int,
        drafted: int = 0,
        is_accepted: bool = False,
    ) -> None:
        if sequence.phase is Phase.ENDED:
            return  # a surplus step: it was launched before the host saw the end
        token, log_prob, sequence.cum_log_prob, finish = new_token
        if not math.isfinite(log_prob):
            self._give_up(sequence, is_broken=math.isnan(log_prob))
            return
        job, pages = sequence.job, sequence.family.pages_taken
        sequence.tokens.append(int(token))
        chosen = int(token), log_prob, sequence.cum_log_prob, int(finish)
        self._events.append(NewToken(job.id, *chosen, sequence.index, reading, step, pages, drafted, is_accepted))
        if finish or job.goal is Goal.FIRST_TOKEN:
            sequence.phase = Phase.ENDED

    def _accept_beams(self, sequence: Sequence, outcome: SearchOutcome, readings: list[bytes], step: int) -> None:
        job, beams = sequence.job, sequence.beams
        if sequence.phase is Phase.ENDED or beams is None:
            return
        if outcome.is_broken or not (outcome.live or outcome.finished):
            self._give_up(sequence, outcome.is_broken)
            return
        made, pages = len(beams.outputs[0]) + 1, sequence.family.pages_taken
        news = outcome.live, outcome.finished, outcome.is_over, outcome.candidates
        self._events.append(NewBeams(job.id, made, *news, readings, step, pages))
        if outcome.is_over or job.goal is Goal.FIRST_TOKEN:
            sequence.phase = Phase.ENDED
        else:
            self._seating.move_beams(sequence, beams, outcome.live)

    def _give_up(self, sequence: Sequence, is_broken: bool) -> None:
        for member in sequence.family.members.values():
            member.cacheable &= not is_broken
        self._scheduler.fail(Failed(sequence.job.id, sequence.index, *(_NOT_FINITE if is_broken else _NO_TOKEN)))
