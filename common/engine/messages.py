"""What a server's two processes say to each other."""

import enum

import msgspec

from common.decoding.settings import PLAIN, Candidate, Features, Hypothesis, Sampling, Stopping
from common.devices.sharing import Sharing
from common.inputs.adapter import Update
from common.inputs.values import Inputs
from common.kv.groups import PoolShape, Span
from common.kv.retention import Retention
from common.models.card import ModelCard
from common.options import Options


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Launch(Message):
    """The front end's first message."""

    options: Options
    card: ModelCard
    sharing: Sharing


class Goal(enum.Enum):
    WHOLE_OUTPUT = enum.auto()
    FIRST_TOKEN = enum.auto()
    KV_ONLY = enum.auto()


class Job(Message):
    id: int
    prompt: list[int]  # with any resumed output
    sampling: Sampling
    stopping: Stopping  # its max_tokens counts from there
    cache_salt: str
    numerics_id: str  # of whoever is expected to compute the prompt's KV
    goal: Goal = Goal.WHOLE_OUTPUT
    receives_kv: bool = False  # once admitted, wait for frames and then for Proceed
    sends: list[Span] | None = None  # the parts of the prompt's KV to export
    leased: bool = False  # keep the prompt's KV under a lease until EndLease
    features: Features = PLAIN
    rank: float = 0  # lower ones are admitted first and preempted last
    retention: Retention = Retention()
    cache_secret: bytes = b""  # only jobs with the same one share KV
    inputs: Inputs | None = None

    @property
    def output_start(self) -> int:
        return len(self.prompt) - self.features.resumed


class Proceed(Message):
    """No more frames will come. The engine computes whatever is missing."""

    id: int
    held: int  # leading tokens for which no KV is missing
    first_tokens: list[Candidate] | None  # one for each sequence, or a search's candidates
    cacheable: bool  # the frames came from the expected numerics
    drafts: list[int] = []  # for the tokens after the first


class AddAdapter(Message):
    adapter: int
    updates: list[Update]


class DropAdapter(Message):
    """No job has it any more."""

    adapter: int


class Cancel(Message):
    id: int


class EndSequence(Message):
    """One of a job's sequences has met a stop string."""

    id: int
    index: int


class EndLease(Message):
    id: int


class Frame(Message):
    """A ring slot holds the KV of these tokens. The reader answers with SlotFree."""

    id: int
    slot: int
    span: Span


class SlotFree(Message):
    slot: int


class FrameSent(Message):
    """A frame has left the server, so its job may export another."""

    id: int


class Ping(Message):
    """The engine sends it back once a step completes, or at once if none is under way."""


class Ready(Message):
    device: str
    numerics_id: str
    max_seq_len: int
    pools: list[PoolShape]
    max_batch_size: int
    max_num_tokens: int
    processors: list[str]


class Refused(Message):
    """The engine cannot start."""

    reason: str


class Admitted(Message):
    id: int
    reused: int
    step: int
    missing: list[Span]  # the KV to receive, if the job is to
    can_go_on: bool  # without all of that; if not, it would be admitted anew


class Preempted(Message):
    id: int


class PromptReadings(Message):
    """The encoder's output, or the records of the next prompt positions."""

    id: int
    data: bytes


class NewToken(Message):
    id: int
    token: int
    log_prob: float
    cum_log_prob: float
    finish: int
    index: int  # of the sequence
    reading: bytes  # empty if none was asked for, or the token was given
    step: int
    pages_taken: int  # by the whole job so far
    drafted: int = 0  # tokens that the step has checked; on its first token only
    is_accepted: bool = False  # it was among those, so any next token comes from the same step


class FirstDrafts(Message):
    """For the tokens after a first token, which follows."""

    id: int
    tokens: list[int]


class NewBeams(Message):
    """One step of a search. After a preemption, the steps come again from the first."""

    id: int
    made: int  # the length of the live beams' outputs
    live: list[Hypothesis]
    finished: list[Hypothesis]  # the whole pool
    is_over: bool
    candidates: list[Candidate]  # if only the first token is wanted
    readings: list[bytes]  # one for each parent
    step: int
    pages_taken: int


class Failed(Message):
    """A sequence has ended in an error. That fails its request, unless a stop string had ended it before."""

    id: int
    index: int
    status: str
    message: str


class Load(Message):
    kv_tokens_in_use: int
    running: int
    waiting: int
    offloaded: int = 0  # tokens since the start
    onboarded: int = 0


Command = (
    Launch
    | AddAdapter
    | DropAdapter
    | Job
    | Proceed
    | Cancel
    | EndSequence
    | EndLease
    | Frame
    | SlotFree
    | FrameSent
    | Ping
)
JobEvent = Admitted | Preempted | PromptReadings | FirstDrafts | NewToken | NewBeams | Failed | Frame
Event = Ready | Refused | SlotFree | Ping | Load | JobEvent
