"""Prepares each `%json` schema of a Lark grammar, so that llguidance enforces it exactly or reports what it cannot."""

import json
import re
from typing import NoReturn

from common.grammars.exact_numbers import parse_decimal
from common.grammars.schema_rewriting import SchemaRewriter
from common.grammars.schema_to_lark import ExactSchemaCompiler, has_inexact_number
from common.grammars.schema_tree import (
    NonLocalReferenceError,
    SchemaObject,
    bundle_schema,
    encode_json,
    get_constraints,
)

# Strings, comments and regexes are matched so that a "%json" inside one is skipped.
_LARK_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*+"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])++/|<[^<>\s]+>|(?P<directive>%json\b\s*)', re.DOTALL
)
# llguidance's errors and warnings for what it cannot enforce, and the constraint that each is about.
_LLGUIDANCE_MESSAGES = {
    r"Unimplemented keys: \[(.*?)\]": r"\1",
    r"Unknown format: (\S*)": r'format "\1"',
    r"oneOf (constraints are not|not fully) supported": "oneOf with branches that may overlap",
    r"min/maxProperties only supported": "minProperties or maxProperties with optional properties",
}


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_schema_decoder = json.JSONDecoder(parse_float=parse_decimal, parse_constant=_reject_constant)


def find_unenforced_constraint(llguidance_message: str) -> str | None:
    for pattern, template in _LLGUIDANCE_MESSAGES.items():
        if match := re.search(pattern, llguidance_message):
            return match.expand(template)
    return None


def format_refusal(constraint: str) -> str:
    return (
        f"{constraint[:150]} cannot be enforced; remove it from the schema, "
        "or set best_effort (over HTTP, strict: false) to skip it with a warning"
    )


def prepare_schemas(grammar: str, best_effort: bool, unenforced: list[str]) -> str:
    """Returns the grammar with its schemas replaced. Appends the dropped constraints to `unenforced`."""
    parts = []
    copied_end = position = 0
    while token := _LARK_TOKEN.search(grammar, position):
        position = token.end()
        if token["directive"]:
            schema, position = _schema_decoder.raw_decode(grammar, position)
            if isinstance(schema, dict):
                parts += [grammar[copied_end : token.start()], _prepare_schema(schema, best_effort, unenforced)]
                copied_end = position
    return "".join(parts) + grammar[copied_end:]


def _prepare_schema(schema: SchemaObject, best_effort: bool, unenforced: list[str]) -> str:
    def report_unenforced(constraint: str) -> None:
        is_coerced = options.get("coerce_one_of") and constraint.startswith("oneOf")
        if not (options.get("lenient") or is_coerced):
            raise ValueError(format_refusal(constraint))
        unenforced.append(constraint)

    for wrapper_key in "schema", "json_schema":
        if isinstance(schema.get(wrapper_key), dict) and not get_constraints(schema):
            raise ValueError(f"the schema is wrapped in an object; pass the value of its {wrapper_key!r} key")
    try:
        options = schema.get("x-guidance", {}) | ({"lenient": True} if best_effort else {})
        try:
            schema = bundle_schema(schema, schema)
        except NonLocalReferenceError as error:  # llguidance resolves $anchor and $id itself
            if has_inexact_number(schema):
                raise ValueError(f"a number of more than 15 digits cannot be enforced, because {error}") from None
        schema = SchemaRewriter(schema, report_unenforced).rewrite_schema(schema) | {"x-guidance": options}
        if has_inexact_number(schema):
            return ExactSchemaCompiler(schema, report_unenforced).compile_grammar()
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"a keyword of the schema has a value of the wrong type: {error}") from error
    return f"%json {encode_json(schema)}"
