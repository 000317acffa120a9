"""The parameters of a model and of the drafting heads, and the checkpoint tensors that each is made of."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from common.models.card import Architecture, Head
from common.models.names import HEAD, Names, names_of

ENCODER = "encoder."  # begins the names of all that runs with the encoder
ZEROS = "zeros"  # a source that no checkpoint holds
# Of EAGLE-3. The last two map between its vocabulary and the model's: an offset for each id, and a mask.
EAGLE_EMBEDDING, EAGLE_OFFSETS, EAGLE_MASK = "embed_tokens.weight", "d2t", "t2d"

Sources = dict[str, tuple[int, ...]]  # the names and shapes of a checkpoint's tensors


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["matrix", "gated", "gain", "bias", "table"]  # the last three are float32, and not packed
    sources: Sources  # joined along their first dimension
    is_transposed: bool = False  # in the checkpoint
    scale: float = 1.0
    sections: int = 1  # of equal size in each source: 3 if one holds queries, keys and values

    @property
    def is_in_layer(self) -> bool:
        return self.name.removeprefix(ENCODER)[0].isdigit()

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(shape[0] for shape in self.sources.values()), *min(self.sources.values())[1:]


def parameters(model: Architecture, head: Head | None = None) -> Iterator[Parameter]:
    if head is None:
        return _of_model(model)
    return _of_eagle(model, head) if head.kind == "eagle3" else _of_redrafter(model, head)


def _of_model(model: Architecture) -> Iterator[Parameter]:
    names, shape = names_of(model), (model.vocab_size, model.hidden_size)
    yield Parameter("embedding", "matrix", {f"{names.embedding}.weight": shape})
    yield from _of_stack(model, names, "")
    if not model.tied_embeddings:
        yield Parameter("head", "matrix", {HEAD: shape})
    if encoder := model.encoder:
        for number, inputs in ((1, encoder.mel_bins), (2, encoder.hidden_size)) if encoder.mel_bins else ():
            name, source = f"{ENCODER}convolution_{number}", f"model.encoder.conv{number}"
            yield Parameter(name, "matrix", {f"{source}.weight": (encoder.hidden_size, inputs, 3)})
            yield Parameter(f"{name}.bias", "bias", {f"{source}.bias": (encoder.hidden_size,)})
        yield from _of_stack(encoder, names_of(encoder, is_encoder=True), ENCODER)


def _of_stack(model: Architecture, names: Names, prefix: str) -> Iterator[Parameter]:
    table = f"{names.positions}.weight"
    if model.learned_positions:
        yield Parameter(f"{prefix}positions", "table", {table: (model.max_positions, model.hidden_size)})
    if model.bucket_count:
        yield Parameter(f"{prefix}buckets", "table", {table: (model.bucket_count, model.num_heads)})
    for index in range(model.num_layers):
        yield from _of_layer(model, names, f"{prefix}{index}", names.layer.format(index), model.hidden_size)
    yield from _norm(model, f"{prefix}final_norm", names.final_norm, model.output_scale)


def _of_layer(model: Architecture, names: Names, own: str, layer: str, attention_inputs: int) -> Iterator[Parameter]:
    hidden, mlp = model.hidden_size, model.mlp_size
    queries, kv = model.num_heads * model.head_size, model.num_kv_heads * model.head_size

    def linear(
        name: str, modules: tuple[str, ...], inputs: int, outputs: list[int], has_bias: bool
    ) -> Iterator[Parameter]:
        parts = dict(zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True))
        sections, is_transposed = len(outputs) // len(modules), model.naming == "gpt2"
        weights: Sources = {f"{layer}.{module}.weight": (rows, inputs) for module, rows in parts.items()}
        is_gated = model.is_gated and name.endswith(".up")
        yield Parameter(name, "gated" if is_gated else "matrix", weights, is_transposed, sections=sections)
        if has_bias:
            biases: Sources = {}
            for module, rows in parts.items():
                is_lacking = model.naming == "whisper" and module.endswith(".k_proj")
                biases[ZEROS if is_lacking else f"{layer}.{module}.bias"] = (rows,)
            yield Parameter(f"{name}.bias", "bias", biases, sections=sections)

    yield from _norm(model, f"{own}.attention_norm", f"{layer}.{names.attention_norm}")
    yield from _norm(model, f"{own}.mlp_norm", f"{layer}.{names.mlp_norm}")
    for name in ("query", "key") if model.head_norms else ():
        yield Parameter(f"{own}.{name}_norm", "gain", {f"{layer}.self_attn.{name[0]}_norm.weight": (model.head_size,)})
    yield from linear(f"{own}.qkv", names.attention[:-1], attention_inputs, [queries, kv, kv], model.qkv_bias)
    yield from linear(f"{own}.attention_output", names.attention[-1:], queries, [hidden], model.attention_output_bias)
    if model.encoder:
        yield from _norm(model, f"{own}.cross_norm", f"{layer}.{names.cross_norm}")
        yield from linear(f"{own}.cross_query", names.cross[:1], hidden, [queries], model.qkv_bias)
        yield from linear(f"{ENCODER}{own}.cross_kv", names.cross[1:3], hidden, [kv, kv], model.qkv_bias)
        yield from linear(f"{own}.cross_output", names.cross[3:], queries, [hidden], model.attention_output_bias)
    yield from linear(f"{own}.up", names.mlp[:-1], hidden, [mlp] * (1 + model.is_gated), model.mlp_bias)
    yield from linear(f"{own}.down", names.mlp[-1:], mlp, [hidden], model.mlp_bias)


def _norm(model: Architecture, name: str, module: str, scale: float = 1.0) -> Iterator[Parameter]:
    yield Parameter(name, "gain", {f"{module}.weight": (model.hidden_size,)}, scale=scale)
    if model.layer_norms:
        yield Parameter(f"{name}.bias", "bias", {f"{module}.bias": (model.hidden_size,)})


def _of_eagle(model: Architecture, head: Head) -> Iterator[Parameter]:
    hidden = model.hidden_size
    if head.has_embedding:
        yield Parameter("embedding", "matrix", {EAGLE_EMBEDDING: (model.vocab_size, hidden)})
    yield Parameter("fusion", "matrix", {"fc.weight": (hidden, 3 * hidden)})
    yield Parameter("hidden_norm", "gain", {f"{head.layer_name}.hidden_norm.weight": (hidden,)})
    yield from _of_layer(model, names_of(model), "0", head.layer_name, 2 * hidden)
    yield Parameter("final_norm", "gain", {"norm.weight": (hidden,)})
    yield Parameter("head", "matrix", {HEAD: (head.vocab_size, hidden)})


def _of_redrafter(model: Architecture, head: Head) -> Iterator[Parameter]:
    hidden, exit_size = model.hidden_size, model.mlp_size
    biased = {"recurrence": ("rnn_u", hidden, hidden)}
    if exit_size != 2 * hidden:
        biased["entry"] = "input_proj", exit_size, 2 * hidden
    biased |= {f"block_{block}": (f"lm_head.{block}.linear", exit_size, exit_size) for block in range(head.blocks)}
    yield Parameter("input", "matrix", {"rnn_w.weight": (hidden, hidden)})
    for name, (source, outputs, inputs) in biased.items():
        yield Parameter(name, "matrix", {f"{source}.weight": (outputs, inputs)})
        yield Parameter(f"{name}.bias", "bias", {f"{source}.bias": (outputs,)})
    yield Parameter("head", "matrix", {f"lm_head.{head.blocks}.weight": (head.vocab_size, exit_size)})
