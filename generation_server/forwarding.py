"""What a context server is told of a client's request."""

from common.serving.order import Order
from common.serving.prompt_fields import INPUT_FIELDS
from splitserve.v1 import Request, SamplingConfig

_FOR_KV = INPUT_FIELDS | {"priority", "kv_cache_retention_config", "cache_salt", "resume_token_ids"}
_NEVER = {
    *("prompt", "messages", "template_time", "input_token_ids", "sampling_config"),
    *("lora_config", "language_adapter_uid"),
    *("model", "type", "context_phase_params", "request_key", "stop", "max_tokens", "eagle_config"),
}


def forwarded(order: Order, for_first_tokens: bool, with_weights: bool) -> Request:
    """With the prompt as token ids, and with this server's defaults."""
    fields = {field.name: value for field, value in order.request.ListFields()}
    kept = fields.keys() - _NEVER if for_first_tokens else fields.keys() & _FOR_KV
    request = Request(input_token_ids=order.prompt, **{name: fields[name] for name in kept})
    if for_first_tokens:
        request.sampling_config.CopyFrom(order.config)
        request.output_config.normalize_log_probs = order.is_normalized
    else:
        request.MergeFrom(Request(sampling_config=SamplingConfig(temperature=0), end_id=-1))
    if source := order.inputs.source:
        request.encoder_input_token_ids[:] = source.ids
    if adapter := order.adapter:
        request.lora_config.CopyFrom(adapter.reference)
        if with_weights:
            request.lora_config.MergeFromString(adapter.whole)
    return request
