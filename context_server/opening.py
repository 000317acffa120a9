"""What a context server makes of a prompt, beside its KV."""

from common.decoding.settings import Candidate
from common.engine.messages import Failed, FirstDrafts, Job, NewBeams, NewToken, PromptReadings
from common.errors import RequestError
from common.serving.engine_client import Update


class Opening:
    """The first tokens of a job, and the readings of its prompt and of those tokens."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.first_tokens: list[Candidate] = []
        self.drafts: list[int] = []
        self.readings = bytearray()
        self.is_whole = False

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self.readings) + (self.job.inputs.size if self.job.inputs else 0)

    def add(self, update: Update) -> None:
        """The engine reports the prompt first, and then the sequences in order."""
        match update:
            case Failed():
                raise RequestError(update.message, update.status)
            case PromptReadings():
                self.readings += update.data
            case FirstDrafts():
                self.drafts = update.tokens
            case NewToken():
                self.first_tokens.append(Candidate(update.token, update.log_prob))
                self.readings += update.reading
                self.is_whole = len(self.first_tokens) == self.job.features.sequences
            case NewBeams():
                self.first_tokens, self.is_whole = update.candidates, True
                self.readings += update.readings[0]

    def serves(self, job: Job) -> bool:
        """Whether the other job would come to the same."""
        own = self.job
        same_input = own.prompt == job.prompt and own.cache_salt == job.cache_salt and own.inputs == job.inputs
        return same_input and own.sampling == job.sampling and own.features == job.features
