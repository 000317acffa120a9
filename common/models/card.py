"""All that the servers need to know of a checkpoint, apart from its weights and its tokenizer's tables."""

import hashlib
import math
from typing import Literal

import msgspec

from common.models.checkpoint_files import FileStamps

CARD_FILE = "card.json"
TOKENIZER_FILE = "tokenizer.json"

ActivationName = Literal["silu", "relu", "gelu", "gelu_tanh"]

# For a request and a model's defaults alike: the lowest value, the highest, and whether the lowest is excluded.
SAMPLING_RANGES: dict[str, tuple[float, float, bool]] = {
    "temperature": (0, math.inf, False),
    "top_k": (0, math.inf, False),
    "top_p": (0, 1, True),
    "min_p": (0, 1, False),
    "top_p_decay": (0, 1, True),
    "top_p_min": (0, 1, True),
    "min_tokens": (0, math.inf, False),
    "repetition_penalty": (0, math.inf, True),
    "presence_penalty": (-math.inf, math.inf, False),
    "frequency_penalty": (-math.inf, math.inf, False),
    "no_repeat_ngram_size": (0, 64, False),
    "length_penalty": (0, 5, False),  # a length to a higher power would overflow
    "early_stopping": (0, math.inf, False),
    "beam_search_diversity_rate": (0, math.inf, False),
}


class Architecture(msgspec.Struct, frozen=True):
    """One stack of layers that covers every family's decoder, and their encoders."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float
    windows: list[int | None]  # for each layer, how many tokens attention sees; None is all
    rotary_frequencies: list[float]  # all 0 for a model that tells positions in another way
    rotary_scale: float = 1.0
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    tied_embeddings: bool = False
    sinks: int = 0  # leading tokens that layers with a window see beside it
    naming: Literal["llama", "gpt2", "t5", "whisper"] = "llama"  # of its checkpoint's tensors
    activation: ActivationName = "silu"
    is_gated: bool = True
    layer_norms: bool = False  # and not RMS norms
    learned_positions: bool = False
    attention_scale: float | None = None  # unless it is 1 / sqrt(head size)
    output_scale: float = 1.0  # of what goes into the head
    # T5's position bias: how many rows it has, and the row for each key from n places before its query to n after.
    bucket_count: int = 0
    distance_buckets: list[int] = []
    mrope_sections: list[int] = []  # how many frequencies follow time, height and width
    mel_bins: int = 0  # of an encoder that takes features and no tokens. It makes a position of every two frames
    encoder: "Architecture | None" = None
    placeholder_token_ids: list[int] = []  # image and video tokens, which a request must replace with embeddings

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def layer_weights(self) -> int:
        """Of the linear layers that every token passes."""
        per_hidden = 2 * (self.num_heads + self.num_kv_heads) * self.head_size + (2 + self.is_gated) * self.mlp_size
        return self.num_layers * self.hidden_size * per_hidden

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def key_products(self) -> int:
        """The multiplications with which one token attends to another."""
        return 2 * self.num_layers * self.num_heads * self.head_size

    @property
    def digest(self) -> str:
        # The last bit of a frequency depends on the processor that computed it.
        frequencies = [f"{frequency:.2e}" for frequency in self.rotary_frequencies]
        stable = msgspec.structs.replace(self, rotary_frequencies=[])
        return hashlib.sha256(msgspec.json.encode([stable, frequencies])).hexdigest()


class GenerationDefaults(msgspec.Struct, frozen=True):
    """From generation_config.json."""

    end_ids: list[int]
    do_sample: bool
    sampling: dict[str, int | float]  # by field of SamplingConfig
    not_applied: list[str]  # settings of the file that the servers do not implement
    start_id: int | None = None  # the whole prompt of an encoder's decoder, unless a request has one
    banned: list[int] = []
    banned_first: list[int] = []


class Head(msgspec.Struct, frozen=True):
    """A drafter that reads the model's hidden states. ReDrafter's exit size is its architecture's `mlp_size`."""

    kind: Literal["eagle3", "redrafter"]
    vocab_size: int  # of its logits
    taps: list[int] = []  # the model's layers whose input it reads; one past the last is the input of the model's head
    has_embedding: bool = False
    layer_name: str = ""  # in EAGLE-3's checkpoint
    normed_residual: bool = False
    blocks: int = 0  # ReDrafter's residual ones


class ModelCard(msgspec.Struct, frozen=True):
    architecture: Architecture
    dtype: str
    weight_files: list[str]
    weight_file_stamps: FileStamps  # from when `weights_digest` was computed
    weights_digest: str
    tokenizer_file: str | None
    tokenizer_digest: str
    chat_template: str | None
    special_tokens: dict[str, str]  # variables of the chat template
    defaults: GenerationDefaults
    head: Head | None = None  # if it is one, and no model of its own
    drafter: "ModelCard | None" = None
