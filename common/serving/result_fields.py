"""The rules for which tokens, log-probs and tensors a Result holds."""

from typing import Any

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from msgspec.structs import replace
from numpy.typing import NDArray

from common.decoding.readings import record_bytes, records
from common.decoding.settings import Reading
from common.inputs.values import VIRTUAL
from common.serving.order import Order
from common.serving.output_fields import HIDDEN_STATES
from common.serving.tensors import fill_tensor
from common.serving.transcript import Excerpt
from splitserve.v1 import FinishReason, Result, TopLogProbs


def add_beams(result: Result, order: Order, excerpts: list[Excerpt]) -> None:
    request, config = order.request, order.request.output_config
    with_input = not request.streaming and not config.exclude_input_from_output
    for excerpt in excerpts:
        beam = result.beams.add(
            output_token_ids=order.prompt + order.resumed + excerpt.tokens if with_input else excerpt.tokens,
            text=excerpt.text,
        )
        if config.return_log_probs:
            beam.log_probs.extend(excerpt.log_probs)
            beam.cum_log_prob = excerpt.cum_log_prob
        if excerpt.score is not None:
            beam.score, beam.cum_log_prob = excerpt.score, excerpt.cum_log_prob
        if excerpt.finish:
            beam.finish_reason = FinishReason.ValueType(excerpt.finish)
        if excerpt.stop_text is not None:
            beam.stop_text = excerpt.stop_text
        elif excerpt.stop_word is not None:
            beam.stop_word_index = excerpt.stop_word
    if reading := order.features.token_reading:
        _add_token_outputs(result, order, reading, excerpts)
    if request.HasField("pad_id"):
        rows = [np.array(beam.output_token_ids, np.int32) for beam in result.beams]
        fill_tensor(result.padded_token_ids, _stacked(rows, request.pad_id))


def _add_token_outputs(result: Result, order: Order, reading: Reading, excerpts: list[Excerpt]) -> None:
    head = replace(reading, logits=0, hidden=0)  # a record begins with these, and only they are ever sent again
    size = record_bytes(head)
    for beam, excerpt in zip(result.beams, excerpts, strict=True):
        table = records(head, b"".join(data[:size] for data in excerpt.readings))
        if reading.normalized:
            beam.log_probs[:] = table["log_prob"].tolist()
        if reading.top:
            _add_top(beam.top_log_probs, table)
    if reading == head:
        return
    streams = order.request.streaming and not order.features.search
    tables = [
        records(reading, b"".join(one.readings[len(one.tokens) - one.new_tokens if streams else 0 :]))
        for one in excerpts
    ]

    def tensor(name: str) -> NDArray[Any]:
        return np.asarray(tables[0][name][:, None]) if streams else _stacked([table[name] for table in tables], 0)

    if reading.logits:
        fill_tensor(result.generation_logits, tensor("logits"))
    if reading.hidden:
        fill_tensor(result.additional_outputs.add(name=f"generation_{HIDDEN_STATES}").output, tensor("hidden"))


def add_prompt_outputs(result: Result, order: Order, data: bytearray) -> None:
    config, start = order.request.output_config, order.features.encoder_reading
    if start and (source := order.inputs.source):
        fill_tensor(result.encoder_output, np.frombuffer(data, np.float32, start // 4).reshape(source.seen, -1))
    if not (reading := order.features.prompt_reading):
        return
    table = records(reading, memoryview(data)[start:])
    if config.HasField("prompt_log_probs"):
        is_virtual = np.array(order.model_prompt[1:]) == VIRTUAL
        result.prompt_log_probs.extend(np.where(is_virtual, np.nan, table["log_prob"][:-1]).tolist())
    if config.prompt_log_probs:
        _add_top(result.prompt_top_log_probs, table[:-1])
    if config.return_context_logits:
        fill_tensor(result.context_logits, table["logits"])
    if table["hidden"].size:
        fill_tensor(result.additional_outputs.add(name=f"context_{HIDDEN_STATES}").output, table["hidden"])
        result.additional_outputs.sort(key=lambda output: output.name)


def _add_top(field: "RepeatedCompositeFieldContainer[TopLogProbs]", table: NDArray[Any]) -> None:
    for ids, log_probs in zip(table["top_ids"].tolist(), table["top_log_probs"].tolist(), strict=True):
        field.add(token_ids=ids, log_probs=log_probs)


def _stacked(rows: list[NDArray[Any]], filler: int) -> NDArray[Any]:
    stacked = np.full((len(rows), max(map(len, rows)), *rows[0].shape[1:]), filler, rows[0].dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
