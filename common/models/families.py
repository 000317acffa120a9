"""Turns a transformers config into our one definition of a model, or refuses it by name."""

from typing import Any

import torch
from msgspec.structs import replace
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from common.errors import StartupError
from common.models.card import ActivationName, Architecture

LLAMAS = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
FAMILIES = {family: f"{name}ForCausalLM" for family, name in LLAMAS.items()} | {
    "gpt2": "GPT2LMHeadModel",
    "t5": "T5ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
    "idefics3": "Idefics3ForConditionalGeneration",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
}
# "dynamic" only departs from "default" beyond max_position_embeddings, which is our sequence limit.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_HEAD_SIZE = 256
_T5_POSITIONS = 4096  # it has no limit of its own


def require(name: str, value: Any, *implemented: Any) -> None:
    if value not in implemented:
        choices = ", ".join(map(repr, implemented))
        raise StartupError(f"config.json: {name} = {value!r} is not implemented (implemented: {choices})")


def check_family(settings: dict[str, Any]) -> None:
    """Runs on the raw config.json, before transformers looks for code to go with it."""
    require("model_type", family := settings.get("model_type"), *FAMILIES)
    for name in settings.get("architectures") or []:
        require("architectures", name, FAMILIES[settings["model_type"]])
    if settings.get("quantization_config"):
        raise StartupError("config.json: quantization_config is not implemented; use an unquantized checkpoint")
    text = settings.get("text_config") or settings
    if family == "idefics3":
        require("text_config.model_type", text.get("model_type", "llama"), *LLAMAS)
    rope_types = (*_ROPE_TYPES, "mrope") if family == "qwen2_vl" else _ROPE_TYPES
    for rope in filter(None, (text.get("rope_scaling"), text.get("rope_parameters"))):
        require("rope_type", rope.get("rope_type", rope.get("type", "default")), *rope_types)
    require("rope_interleaved", text.get("rope_interleaved") or False, False)
    require("is_causal", text.get("is_causal", True), True)


def architecture_of(config: Any) -> Architecture:
    """Of a vision-language model, its text model."""
    if read := {"gpt2": _gpt2, "t5": _t5, "whisper": _whisper}.get(config.model_type):
        model = read(config)
    else:
        model = replace(_llama(config.get_text_config()), tied_embeddings=bool(config.tie_word_embeddings))
        if config.get_text_config() is not config:
            token_ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
            model = replace(model, placeholder_token_ids=[token_id for token_id in token_ids if token_id is not None])
    if model.head_size % 2 or model.head_size > _MAX_HEAD_SIZE:
        raise StartupError(
            f"config.json: head_dim = {model.head_size} is not implemented (even, up to {_MAX_HEAD_SIZE})"
        )
    return model


def _activation(name: str, value: str) -> ActivationName:
    require(name, value, *_ACTIVATIONS)
    return _ACTIVATIONS[value]


def _llama(config: Any) -> Architecture:
    family, rope = config.model_type, config.rope_parameters
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1.0, 1.0)
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("config.json: num_attention_heads is not a multiple of num_key_value_heads")
    sections = list(rope.get("mrope_section", (16, 24, 24))) if family == "qwen2_vl_text" else []
    if sections and (len(sections) != 3 or 2 * sum(sections) != head_size):
        raise StartupError(f"config.json: mrope_section = {sections} is not three parts of {head_size // 2}")

    compute: Any = ROPE_INIT_FUNCTIONS.get(rope["rope_type"], LlamaRotaryEmbedding.compute_default_rope_parameters)
    frequencies, scale = compute(config)
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=_get_max_positions(config),
        norm_epsilon=float(config.rms_norm_eps),
        windows=_windows(config),
        rotary_frequencies=frequencies.tolist(),
        rotary_scale=float(scale),
        qkv_bias=family.startswith("qwen2") or attention_bias,
        attention_output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        activation=_activation("hidden_act", config.hidden_act),
        mrope_sections=sections,
    )


def _get_max_positions(config: Any) -> int:
    """YaRN extends the context by `factor`, whether or not `max_position_embeddings` was raised to match."""
    rope = config.rope_parameters
    is_extended = rope["rope_type"] == "yarn" and rope.get("factor")
    extended_length = rope["factor"] * rope["original_max_position_embeddings"] if is_extended else 0
    return int(max(config.max_position_embeddings, extended_length))


def _unrotated(config: Any, layers: int, heads: int, head_size: int, **rest: Any) -> Architecture:
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=head_size,
        windows=[None] * layers,
        rotary_frequencies=[0.0] * (head_size // 2),
        tied_embeddings=config.tie_word_embeddings,
        naming=config.model_type,
        **rest,
    )


def _like_gpt2(config: Any, layers: int, heads: int, mlp_size: int, positions: int, epsilon: float) -> Architecture:
    return _unrotated(
        config,
        layers,
        heads,
        config.hidden_size // heads,
        mlp_size=mlp_size,
        max_positions=positions,
        norm_epsilon=epsilon,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        activation=_activation("activation_function", config.activation_function),
        is_gated=False,
        layer_norms=True,
        learned_positions=True,
    )


def _gpt2(config: Any) -> Architecture:
    require("scale_attn_weights", config.scale_attn_weights, True)
    for name in "scale_attn_by_inverse_layer_idx", "add_cross_attention":
        require(name, getattr(config, name, False), False)
    mlp_size = config.n_inner or 4 * config.n_embd
    return _like_gpt2(config, config.n_layer, config.n_head, mlp_size, config.n_positions, config.layer_norm_epsilon)


def _whisper(config: Any) -> Architecture:
    require("scale_embedding", config.scale_embedding, False)

    def side(name: str, positions: int) -> Architecture:
        layers, heads, mlp = (getattr(config, f"{name}_{part}") for part in ("layers", "attention_heads", "ffn_dim"))
        return _like_gpt2(config, layers, heads, mlp, positions, epsilon=1e-5)

    encoder, decoder = side("encoder", config.max_source_positions), side("decoder", config.max_target_positions)
    require("encoder_attention_heads", encoder.num_heads, decoder.num_heads)
    return replace(decoder, encoder=replace(encoder, mel_bins=config.num_mel_bins))


def _t5(config: Any) -> Architecture:
    from transformers.models.t5.modeling_t5 import T5Attention

    def side(layers: int, sees_ahead: bool) -> Architecture:
        count, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
        buckets = T5Attention._relative_position_bucket(torch.arange(-reach, reach + 1), sees_ahead, count, reach)
        return _unrotated(
            config,
            layers,
            config.num_heads,
            config.d_kv,
            mlp_size=config.d_ff,
            max_positions=_T5_POSITIONS,
            norm_epsilon=config.layer_norm_epsilon,
            activation=_activation("dense_act_fn", config.dense_act_fn),
            is_gated=config.is_gated_act,
            attention_scale=1.0,
            bucket_count=count,
            distance_buckets=buckets.tolist(),
        )

    scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    return replace(side(config.num_decoder_layers, False), output_scale=scale, encoder=side(config.num_layers, True))


def _windows(config: Any) -> list[int | None]:
    if config.model_type in ("llama", "mistral"):
        window = config.sliding_window if config.model_type == "mistral" else None
        require("layer_types", getattr(config, "layer_types", None), None)
        return [window] * int(config.num_hidden_layers)
    for kind in config.layer_types:
        require("layer_types", kind, "full_attention", "sliding_attention")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
