"""The grammar of a JSON Schema accepts valid instances and rejects invalid ones."""

import calendar
import datetime
import enum
import itertools
import json
import operator
import pathlib
import random
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer

from common.grammars.kinds import GrammarError, compile_guide, start_matcher
from common.grammars.schema_tree import encode_json
from common.grammars.string_formats import PATTERN_REPLACEMENTS

BIG = 1234567890123456789
ROUNDED = int(float(BIG))
PRECISE = Decimal("0.12345678901234567891")
VOCABULARY = LLTokenizer("byte")


def filter_texts(guide, texts, kind="json_schema"):
    """Returns the texts that the guide's grammar accepts."""
    grammar, warnings = compile_guide(kind, guide, VOCABULARY, best_effort=False)
    assert warnings == []
    start = start_matcher(VOCABULARY, grammar)

    def is_accepted(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return list(filter(is_accepted, texts))


def assert_matches_validator(schema, instances):
    validator = jsonschema.Draft202012Validator(schema)
    expected = [encode_json(instance) for instance in instances if validator.is_valid(instance)]
    assert 0 < len(expected) < len(instances)
    assert filter_texts(encode_json(schema), map(encode_json, instances)) == expected


@pytest.mark.parametrize("number", [BIG, -BIG, 2**53 + 1, 2**64, 10**30 + 1, PRECISE, Decimal("9007199254740992.5")])
def test_a_constant_keeps_its_value_in_every_kind_of_guide(number):
    schema = encode_json({"const": number})
    candidates = [str(number), str(int(float(number))), repr(float(number)), f"{number}1"]
    structural_tag = f'{{"triggers": ["<"], "structures": [{{"begin": "<", "schema": {schema}, "end": ">"}}]}}'
    lark = f'start: "<" value ">" | "%json {{" | /%json x/  // %json [\nvalue: %json {schema}'
    assert set(filter_texts(schema, candidates)) == {str(number)}
    for kind, guide in ("structural_tag", structural_tag), ("ebnf_grammar", lark):
        assert set(filter_texts(guide, [f"<{text}>" for text in candidates], kind)) == {f"<{number}>"}


VALUES = [BIG, ROUNDED, BIG + 1, PRECISE, 1, "x", None]
ARRAYS = [list(items) for length in range(5) for items in itertools.product([BIG, ROUNDED, "x"], repeat=length)]
OBJECTS = [
    {key: value for key, value in zip("abc", values, strict=True) if value is not None}
    for values in itertools.product([BIG, ROUNDED, "x", 1, None, {"a": BIG}, {"a": ROUNDED}], repeat=3)
]
CONSTANT, STRING = {"const": BIG}, {"type": "string"}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [BIG, PRECISE, "x", None, [BIG, "x"], {"a": BIG}]},
        {"type": "integer", "enum": [BIG, BIG + 1, PRECISE, "x"], "exclusiveMaximum": BIG + 1},
        {"anyOf": [CONSTANT, STRING, {"type": "array", "items": STRING}]},
        {"oneOf": [CONSTANT, {"const": BIG + 1}]},
        {"type": "integer", "allOf": [{"minimum": BIG}, {"maximum": BIG}]},
        {"type": ["integer", "null"], "minimum": BIG},
        {"maximum": PRECISE},
        {"type": "array", "items": CONSTANT},
        {"type": "array", "items": CONSTANT, "minItems": 2, "maxItems": 3},
        {"type": "array", "prefixItems": [STRING, CONSTANT], "items": False, "minItems": 1},
        {"type": "array", "prefixItems": [CONSTANT], "items": STRING, "minItems": 3},
        {"type": "array", "prefixItems": [CONSTANT, STRING, STRING], "maxItems": 2},
        {"type": "object", "properties": {"a": CONSTANT, "b": {"type": "integer"}}},
        {
            "type": "object",
            "properties": {"a": STRING, "b": CONSTANT},
            "required": ["b"],
            "additionalProperties": False,
        },
        {"type": "object", "properties": {"a": False}, "additionalProperties": CONSTANT},
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": CONSTANT},
        {"type": "object", "properties": {"a": CONSTANT, "b": {"$ref": "#"}, "c": {"$ref": "#/properties/a"}}},
        {
            "anyOf": [
                {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"$ref": "#/$defs/id"}}},
                {"type": "object", "properties": {"a": {"type": "number"}, "b": {"$ref": "#/$defs/name"}}},
            ],
            "$defs": {"id": CONSTANT, "name": STRING},
        },
        # As zod emits them: record, record with enum keys, optional never, and unions.
        {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
        {"type": "object", "propertyNames": STRING | {"enum": ["a", "b"]}, "required": ["a", "b"]},
        {"type": "object", "propertyNames": {"anyOf": [STRING | {"const": "a"}, STRING | {"const": "c"}]}},
        {"type": "object", "properties": {"a": {"not": {}}}},
        {"oneOf": [{"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"]} for tag in (1, 2)]},
    ],
    ids=encode_json,
)
def test_the_grammar_agrees_with_a_validator(schema):
    assert_matches_validator(schema, VALUES + ARRAYS + OBJECTS)


def test_whitespace_options_apply_around_an_exact_number():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": CONSTANT}}
    texts = [f'{{"a": 1, "b": {BIG}}}', f'{{\n "a" : 1 ,\n "b":  {BIG}\n}}']
    assert filter_texts(json.dumps(schema), texts) == texts[:1]
    assert filter_texts(json.dumps(schema | {"x-guidance": {"whitespace_flexible": True}}), texts) == texts


@pytest.mark.parametrize("bound", [BIG, -BIG, 2**63 - 1, -(2**63), 10**20, PRECISE, -PRECISE, Decimal("3.4028e38")])
def test_a_bound_is_exact(bound):
    comparisons = {
        "minimum": operator.ge,
        "exclusiveMinimum": operator.gt,
        "maximum": operator.le,
        "exclusiveMaximum": operator.lt,
    }
    text = f"{Decimal(bound):f}"
    mutations = {text[:index] + digit + text[index + 1 :] for index in range(2, len(text)) for digit in "0459"}
    prefixes = {text[:length] for length in range(2, len(text) + 1)}
    texts = [*mutations, *prefixes, f"{text}0", f"{text}1", "0", "1", "-1", "0.5", "-0.5"]
    texts = [text for text in texts if text.lstrip("-")[:2] not in ("00", "04", "05", "09") and text[-1] != "."]
    texts = [text for text in texts if Decimal(text) or text == "0"]
    for (keyword, compare), type_name in itertools.product(comparisons.items(), ("integer", "number")):
        expected = [
            text for text in texts if compare(Decimal(text), bound) and (type_name == "number" or "." not in text)
        ]
        assert filter_texts(encode_json({"type": type_name, keyword: bound}), texts) == expected


@pytest.mark.parametrize(
    ("schema", "constraint"),
    [
        ({"type": "array", "uniqueItems": True}, '"uniqueItems"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf with branches that may overlap"),
        ({"type": "string", "format": "zoneinfo"}, 'format "zoneinfo"'),
        ({"type": "string", "pattern": "a(?!b)"}, "pattern 'a(?!b)' (lookaround, word boundary or backreference)"),
        ({"type": "number", "multipleOf": 0.07}, "multipleOf 0.07"),
        ({"type": "integer", "multipleOf": BIG}, f"multipleOf {BIG}"),
        ({"type": "integer", "minimum": BIG, "multipleOf": 2}, "multipleOf around a number of more than 15 digits"),
    ],
)
def test_an_unenforceable_constraint_is_an_error_or_a_warning(schema, constraint):
    with pytest.raises(GrammarError) as error:
        compile_guide("json_schema", json.dumps(schema), VOCABULARY, best_effort=False)
    assert str(error.value).startswith(
        f"{constraint} cannot be enforced; remove it from the schema, or set best_effort"
    )
    _, warnings = compile_guide("json_schema", json.dumps(schema), VOCABULARY, best_effort=True)
    assert warnings == [f"JSON Schema: {constraint} is not enforced"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('{"name": "city", "schema": {"type": "string"}}', "pass the value of its 'schema' key"),
        (f'{{"type": "integer", "exclusiveMinimum": {BIG}, "exclusiveMaximum": {BIG + 1}}}', "no value satisfies"),
        ('{"const": 1e999999999}', "more than 400 digits"),
        ('{"$ref": "#/$defs/missing"}', "does not point to a schema"),
        ('{"propertyNames": {"enum": 5}}', "wrong type"),
    ],
)
def test_an_invalid_schema_is_refused(schema, message):
    with pytest.raises(GrammarError, match=message):
        compile_guide("json_schema", schema, VOCABULARY, best_effort=True)


def test_29_february_needs_a_leap_year():
    years = [*range(1895, 1905), *range(1995, 2030), 4, 100, 400, 2400]
    for name, suffix in ("date", ""), ("date-time", "T23:59:59Z"):
        texts = {f'"{year:04}-02-29{suffix}"': year for year in years}
        accepted = filter_texts(json.dumps({"type": "string", "format": name}), texts)
        assert [texts[text] for text in accepted] == list(filter(calendar.isleap, years))


@pytest.mark.parametrize("pattern", PATTERN_REPLACEMENTS)
def test_a_known_pattern_with_lookaround_is_enforced(pattern):
    instances = [
        "P1Y2DT3S",
        "P2W",
        "P",
        "PT",
        "P1W2D",
        "a.b@c.de",
        ".a@c.de",
        "a..b@c.de",
        "a.b",
        "-a",
        "-1.5",
        ".",
        "",
    ]
    assert_matches_validator({"type": "string", "pattern": pattern}, instances)


class Color(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = BIG


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    level: Level


def sample_text(start, generator):
    """Returns a random sentence of the grammar, in printable ASCII."""
    matcher, text = start.deep_copy(), ""
    while not matcher.is_accepting() or generator.random() < 0.9:
        bias = matcher.compute_logit_bias()
        allowed = [chr(byte) for byte in range(32, 127) if bias[byte]]
        if not allowed and matcher.is_accepting():
            break
        character = generator.choices(allowed, [10 if option in '"}' else 1 for option in allowed])[0]
        assert matcher.consume_token(ord(character))
        text += character
    return text


@pytest.mark.parametrize(
    "annotation",
    [
        *(pydantic.UUID4, pydantic.UUID7, pathlib.Path, bytes, pydantic.SecretStr, pydantic.Base64Bytes),
        *(datetime.date, datetime.time, datetime.datetime, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
        *(dict[key, bool] for key in (Color, Level, Literal["x", "y"], uuid.UUID, datetime.date)),
        dict[Annotated[str, pydantic.Field(max_length=3)], bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[int, pydantic.Field(ge=2**63 - 3, lt=2**63)],
    ],
    ids=str,
)
def test_pydantic_accepts_what_the_grammar_of_its_schema_generates(annotation):
    adapter, generator = pydantic.TypeAdapter(annotation), random.Random(0)
    grammar, _ = compile_guide("json_schema", json.dumps(adapter.json_schema()), VOCABULARY, best_effort=False)
    start = start_matcher(VOCABULARY, grammar)
    texts = {sample_text(start, generator) for _ in range(20)}
    assert len(texts) > 1
    for text in texts:
        adapter.validate_json(text)
