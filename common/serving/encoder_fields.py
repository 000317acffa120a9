"""Checks the fields for a model with an encoder."""

from collections.abc import Sequence

from common.errors import RequestError
from common.inputs.keys import digest
from common.inputs.values import Source
from common.models.card import Architecture
from common.serving.checks import check_count, check_range, check_token_ids
from common.serving.tensors import LARGEST_INPUT, checked_floats, checked_integers
from splitserve.v1 import Request

ENCODER_FIELDS = (
    "encoder_input_token_ids",
    "encoder_input_features",
    "encoder_output_length",
    "cross_attention_mask",
    "skip_cross_attn_blocks",
)
PROMPT_FIELDS = "position_ids", "mrope_config", "p_tuning_config", "multimodal_input", "multimodal_embedding"


def features_shape(encoder: Architecture | None) -> list[int]:
    return [2 * encoder.max_positions, encoder.mel_bins] if encoder and encoder.mel_bins else []


def check_fields_suit(given: set[str], encoder: Architecture | None) -> None:
    """`given` are the request's fields that are set."""
    if not encoder:
        for field in sorted(given.intersection(ENCODER_FIELDS)):
            raise RequestError(f"{field} is set; this model has no encoder")
        return
    forms = ["encoder_input_features"] if encoder.mel_bins else ["encoder_input_token_ids", "prompt"]
    unsuited = {*PROMPT_FIELDS, "messages", "prompt", *ENCODER_FIELDS[:2]}.difference(forms)
    for field in sorted(given & unsuited):
        raise RequestError(f"{field} is set; this model has an encoder, which takes {' or '.join(forms)}")
    if len(own := given.intersection(forms)) != 1:
        raise RequestError(
            f"{'both are' if own else 'nothing is'} set of what this model's encoder takes: {' or '.join(forms)}"
        )


def source_of(request: Request, ids: Sequence[int], encoder: Architecture) -> Source:
    """`ids` are the encoder's, whichever field they came from."""
    if shape := features_shape(encoder):
        features = checked_floats(
            "encoder_input_features", request.encoder_input_features, [*shape], largest=LARGEST_INPUT
        ).tobytes()
        length = encoder.max_positions
    else:
        field, features, length = "prompt" if request.HasField("prompt") else "encoder_input_token_ids", b"", len(ids)
        check_count(field, length, "tokens", encoder.max_positions, may_be_empty=False, source="the encoder's")
        check_token_ids(field, ids, encoder.vocab_size)
    seen = request.encoder_output_length if request.HasField("encoder_output_length") else length
    check_range("encoder_output_length", seen, 1, length, source="what the encoder makes of this input")
    content = digest(list(ids), features, seen)
    return Source(list(ids), features, length, seen, content, _mask(request, seen), request.skip_cross_attn_blocks)


def _mask(request: Request, seen: int) -> bytes:
    if not request.HasField("cross_attention_mask"):
        return b""
    given = request.cross_attention_mask
    mask = checked_integers(
        "cross_attention_mask", given, [seen] if len(given.shape) == 1 else ["rows", seen], allows_bool=True
    )
    mask = mask.reshape(-1, seen) != 0
    if not (sees := mask.any(1)).all():
        raise RequestError(f"row {sees.argmin()} of cross_attention_mask hides everything; see skip_cross_attn_blocks")
    return b"" if mask.all() else mask.tobytes()
