"""Checks on single fields. A refusal names the field, the value and the limit."""

import math
from collections.abc import Sequence

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from common.errors import RequestError
from splitserve.v1 import Tokens


def check_range(
    field: str, value: float, low: float, high: float = math.inf, *, above: bool = False, source: str = ""
) -> None:
    """`above` excludes `low` itself. `source` says where `high` comes from."""
    if math.isfinite(value) and low <= value <= high and not (above and value == low):
        return
    rules = {
        "finite": not math.isfinite(value),
        f"{'above' if above else 'at least'} {low}": low > -math.inf,
        f"at most {high}": high < math.inf,
    }
    shown = f"{value:.7g}" if isinstance(value, float) else value
    raise RequestError(f"{field} is {shown}; it must be {' and '.join(filter(rules.get, rules))}{_aside(source)}")


def check_count(field: str, count: int, unit: str, limit: int, *, may_be_empty: bool = True, source: str = "") -> None:
    if count > limit:
        raise RequestError(f"{field} has {count} {unit}; the limit is {limit}{_aside(source)}")
    if count == 0 and not may_be_empty:
        raise RequestError(f"{field} is empty: it has 0 {unit}; it must have 1 to {limit}")


def _aside(text: str) -> str:
    return f" ({text})" if text else ""


def check_token_id(field: str, token: int, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise RequestError(f"{field} is {token}; token ids must be in [0, {vocab_size}), the vocabulary")


def check_token_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        index = next(index for index, token in enumerate(ids) if not 0 <= token < vocab_size)
        check_token_id(f"{field}[{index}]", ids[index], vocab_size)


def checked_words(field: str, words: Sequence[Tokens], most: int, longest: int, vocab_size: int) -> list[list[int]]:
    check_count(field, len(words), "words", most)
    for index, word in enumerate(words):
        check_count(f"{field}[{index}].ids", len(word.ids), "tokens", longest, may_be_empty=False)
        check_token_ids(f"{field}[{index}].ids", word.ids, vocab_size)
    return [list(word.ids) for word in words]


def check_known_fields(name: str, message: Message) -> None:
    """A client with a later schema must not believe that what it asked for was done."""
    if len(unknown := UnknownFieldSet(message)):
        raise RequestError(f"{name} has field number {unknown[0].field_number}, which this server does not implement")
