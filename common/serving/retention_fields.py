"""Checks kv_cache_retention_config, and gives it the engine's form."""

import math

from common.errors import RequestError
from common.kv.retention import USUAL, Keep, Retention
from common.serving.checks import check_count, check_known_fields, check_range
from splitserve.v1 import KvCacheRetentionConfig, Request, TokenRangeRetentionConfig

MAX_RANGES = 256
_FIELD = "kv_cache_retention_config"


def retention_of(request: Request, prompt_length: int) -> Retention:
    if not request.HasField("kv_cache_retention_config"):
        return Retention()
    check_known_fields(_FIELD, config := request.kv_cache_retention_config)
    check_count(
        f"{_FIELD}.token_range_retention_configs", len(config.token_range_retention_configs), "ranges", MAX_RANGES
    )
    changes: dict[float, Keep] = {}
    end: float = 0
    for index, entry in sorted(enumerate(config.token_range_retention_configs), key=lambda pair: pair[1].token_start):
        check_known_fields(name := f"{_FIELD}.token_range_retention_configs[{index}]", entry)
        check_range(f"{name}.token_start", entry.token_start, 0)
        if entry.token_start < end:
            raise RequestError(f"{name}.token_start is {entry.token_start}, which lies within another range")
        end = entry.token_end if entry.HasField("token_end") else math.inf
        if end <= entry.token_start:
            raise RequestError(f"{name}.token_end is {end}; it must be above token_start, {entry.token_start}")
        changes[entry.token_start], changes[end] = _keep(name, entry, "priority", "duration_ms"), USUAL
    steps = {int(start): keep for start, keep in changes.items() if start < prompt_length}
    steps[prompt_length] = _keep(_FIELD, config, "decode_retention_priority", "decode_duration_ms")
    return Retention(list(steps), list(steps.values()))


def _keep(name: str, message: KvCacheRetentionConfig | TokenRangeRetentionConfig, priority: str, duration: str) -> Keep:
    given = {field.name: value for field, value in message.ListFields()}
    check_range(f"{name}.{priority}", level := given.get(priority, USUAL.priority), 0, 100)
    return Keep(level, given.get(duration, math.inf) / 1000)
