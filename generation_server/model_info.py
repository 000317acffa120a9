"""The answer to GetModelInfo."""

from common.serving.encoder_fields import features_shape
from common.serving.front_end import FrontEnd
from common.serving.hand_off import fingerprint_of
from common.serving.output_fields import HIDDEN_STATES
from common.serving.sampling_fields import resolve_sampling
from splitserve.v1 import ModelInfo, SamplingConfig


def model_info(front_end: FrontEnd) -> ModelInfo:
    card, limits = front_end.card, front_end.validator.limits
    defaults = resolve_sampling(SamplingConfig(), card.defaults, limits)
    defaults.ClearField("seed")
    encoder = card.architecture.encoder
    return ModelInfo(
        model=front_end.options.model,
        vocab_size=limits.vocab_size,
        hidden_size=limits.hidden_size,
        max_seq_len=limits.max_seq_len,
        max_beam_width=limits.max_beam_width,
        max_num_return_sequences=limits.max_sequences,
        end_ids=card.defaults.end_ids,
        default_sampling_config=defaults,
        has_tokenizer=front_end.tokenizer.has_text,
        has_chat_template=card.chat_template is not None,
        logits_post_processor_names=limits.processors,
        additional_model_outputs=[HIDDEN_STATES],
        gather_generation_logits=front_end.options.gather_generation_logits,
        max_output_bytes=limits.max_output_bytes,
        fingerprint=fingerprint_of(card),
        numerics_id=front_end.numerics_id,
        lora_names=front_end.validator.adapters.named,
        max_encoder_len=encoder.max_positions if encoder else 0,
        encoder_input_features_shape=features_shape(encoder),
    )
