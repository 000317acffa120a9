"""What each family's checkpoints and adapters call their tensors."""

import re
from typing import NamedTuple

from common.models.card import Architecture

HEAD = "lm_head.weight"


class Names(NamedTuple):
    """Of modules. Those after `layer` lie within it."""

    embedding: str
    final_norm: str
    positions: str  # learned ones, or T5's bias
    layer: str
    attention_norm: str
    attention: tuple[str, ...]  # queries, keys and values, or one module for all three; then the output
    mlp_norm: str
    mlp: tuple[str, ...]  # any gate, then the way up and the way down
    cross_norm: str = ""
    cross: tuple[str, ...] = ()


def names_of(model: Architecture, is_encoder: bool = False) -> Names:
    side = "encoder" if is_encoder else "decoder"
    if model.naming == "gpt2":
        attention, mlp = ("attn.c_attn", "attn.c_proj"), ("mlp.c_fc", "mlp.c_proj")
        return Names("wte", "ln_f", "wpe", "h.{}", "ln_1", attention, "ln_2", mlp)
    if model.naming == "t5":
        last = f"layer.{1 if is_encoder else 2}"
        return Names(
            embedding="shared",
            final_norm=f"{side}.final_layer_norm",
            positions=f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
            layer=f"{side}.block.{{}}",
            attention_norm="layer.0.layer_norm",
            attention=_each("layer.0.SelfAttention.{}", "q k v o"),
            mlp_norm=f"{last}.layer_norm",
            mlp=_each(f"{last}.DenseReluDense.{{}}", "wi_0 wi_1 wo" if model.is_gated else "wi wo"),
            cross_norm="layer.1.layer_norm",
            cross=_each("layer.1.EncDecAttention.{}", "q k v o"),
        )
    if model.naming == "whisper":
        return Names(
            embedding="model.decoder.embed_tokens",
            final_norm=f"model.{side}.layer_norm",
            positions=f"model.{side}.embed_positions",
            layer=f"model.{side}.layers.{{}}",
            attention_norm="self_attn_layer_norm",
            attention=_each("self_attn.{}_proj", "q k v out"),
            mlp_norm="final_layer_norm",
            mlp=("fc1", "fc2"),
            cross_norm="encoder_attn_layer_norm",
            cross=_each("encoder_attn.{}_proj", "q k v out"),
        )
    return Names(
        embedding="model.embed_tokens",
        final_norm="model.norm",
        positions="",
        layer="model.layers.{}",
        attention_norm="input_layernorm",
        attention=_each("self_attn.{}_proj", "q k v o"),
        mlp_norm="post_attention_layernorm",
        mlp=_each("mlp.{}_proj", "gate up down"),
    )


def _each(pattern: str, parts: str) -> tuple[str, ...]:
    return tuple(map(pattern.format, parts.split()))


_SPELLINGS = {
    r"^transformer\.": "",
    r"^model\.(text_model|language_model)\.": "model.",
    r"^(en|de)coder\.embed_tokens\.": "shared.",
    r"^proj_out\.": "lm_head.",
}
# Buffers that older checkpoints hold, and vision towers, which run on the client.
_UNUSED = re.compile(
    r"rotary_emb\.|\.attn\.(masked_)?bias$|EncDecAttention\.relative_attention_bias"
    r"|^(model\.)?(visual|vision_model|connector)\."
)


def usual_name(stored: str) -> str | None:
    """As `Names` has it; None for a tensor that no server uses."""
    for pattern, spelling in _SPELLINGS.items():
        stored = re.sub(pattern, spelling, stored)
    return None if _UNUSED.search(stored) else stored
