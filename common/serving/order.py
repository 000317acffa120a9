"""What validation makes of a request, and the limits that it works with."""

from dataclasses import dataclass

from common.decoding.settings import Features, Sampling, Stopping
from common.inputs.values import Inputs
from common.kv.groups import PoolShape
from common.kv.retention import Retention
from common.serving.adapters import Adapter
from splitserve.v1 import Request, SamplingConfig


@dataclass(frozen=True)
class Limits:
    """Of one server."""

    vocab_size: int
    hidden_size: int
    max_seq_len: int
    max_sequences: int
    max_beam_width: int
    pools: list[PoolShape]
    max_output_bytes: int
    processors: list[str]


@dataclass(frozen=True)
class Order:
    """A request that can be served as it stands."""

    request: Request
    prompt: list[int]
    model_prompt: list[int]  # the same, with VIRTUAL for each id beyond the vocabulary
    inputs: Inputs
    adapter: Adapter | None
    resumed: list[int]
    config: SamplingConfig  # with all defaults filled in
    sampling: Sampling
    stopping: Stopping  # its max_tokens counts from the end of `resumed`, and is 0 if nothing is left
    features: Features
    warnings: list[str]
    arrival: float
    output_bytes: int  # the most readings that the call can come to hold
    model_digest: str
    retention: Retention
    rank: float  # its arrival, moved by its priority
    template_time: int | None = None  # the Unix time in the prompt, if the chat template reads the clock

    @property
    def detokenizer_context(self) -> list[int]:
        """The tokens that the output's text continues.

        A chat's reply is a new text, unless a regex or grammar has matched its leading space and so needs it.
        """
        guide = self.request.guided_decoding_params.WhichOneof("guide")
        return [] if self.request.messages and guide not in ("regex", "ebnf_grammar") else self.prompt

    @property
    def known_length(self) -> int:
        return len(self.prompt) + len(self.resumed)

    @property
    def input_bytes(self) -> int:
        """Of a request with tensors. The call keeps all of it, also those rows of a table that it does not use."""
        has_tensors = self.inputs.size or self.request.lora_config.HasField("weights")
        return max(self.inputs.size, self.request.ByteSize()) if has_tensors else 0

    @property
    def is_normalized(self) -> bool:
        return bool(self.features.token_reading and self.features.token_reading.normalized)
