"""Compiles a JSON Schema whose numbers llguidance would round.

Only the subschemas that contain such a number become Lark rules. All others stay `%json` for llguidance to compile.
"""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from llguidance import regex_to_lark

from common.grammars.exact_numbers import (
    build_bound_regex,
    build_number_regex,
    format_number,
    is_exact_in_llguidance,
)
from common.grammars.schema_rewriting import get_type_name
from common.grammars.schema_tree import (
    BOUND_KEYWORDS,
    Schema,
    SchemaObject,
    bundle_schema,
    encode_json,
    get_constraints,
    get_types,
    inline_reference,
    merge_constraints,
    resolve_reference,
    walk_schema,
)

_COMPARISONS = dict(zip(BOUND_KEYWORDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))
_KEYWORDS_BY_TYPE = {
    "null": set(),
    "boolean": set(),
    "integer": set(BOUND_KEYWORDS),
    "number": set(BOUND_KEYWORDS),
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "required"},
}
_SUPPORTED_KEYWORDS = {"type", "multipleOf"}.union(*_KEYWORDS_BY_TYPE.values())
# Without \u and \/, each key has one spelling, so an additional property cannot alias a declared one.
_KEY_REGEX = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*"/'
_EMPTY = '""'


def has_inexact_number(schema: Schema) -> bool:
    return not all(
        is_exact_in_llguidance(subschema.get(keyword))
        for subschema in walk_schema(schema)
        for keyword in ("const", "enum", *BOUND_KEYWORDS)
    )


class ExactSchemaCompiler:
    """`root` is a result of `bundle_schema`. `report_unenforced` is called with each constraint that is dropped.

    The `_compile_*` methods return a Lark expression, or None if no value satisfies the schema.
    """

    def __init__(self, root: SchemaObject, report_unenforced: Callable[[str], None]) -> None:
        self._root = root
        self._options = root.get("x-guidance", {})
        self._report_unenforced = report_unenforced
        self._lines: list[str] = []
        self._reference_rules: dict[str, str | None] = {}

    def compile_grammar(self) -> str:
        """Returns a nested grammar, which can stand wherever `%json` can."""
        if (start := self._compile_schema(self._root)) is None:
            raise ValueError("no value satisfies the schema")
        options = self._options
        whitespace = options.get("whitespace_pattern") or r"[ \t\r\n]+" * options.get("whitespace_flexible", True)
        padding = f"/{regex_to_lark(whitespace, '')}/?" if whitespace else ""
        terminals = [
            f"COMMA: {padding} /{regex_to_lark(options.get('item_separator', ','), '')}/ {padding}",
            f"COLON: {padding} /{regex_to_lark(options.get('key_separator', ':'), '')}/ {padding}",
            f'BEGIN_OBJECT: "{{" {padding}',
            f'END_OBJECT: {padding} "}}"',
            f'BEGIN_ARRAY: "[" {padding}',
            f'END_ARRAY: {padding} "]"',
        ]
        return "\n".join(["%lark {", f"start: {start}", *self._lines, *terminals, "}"])

    def _define_symbol(self, prefix: str, body: str) -> str:
        name = f"{prefix}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _define_choice(self, options: list[str | None]) -> str | None:
        return self._define_symbol("choice", " | ".join(filter(None, options))) if any(options) else None

    def _report_keyword(self, keyword: str) -> None:
        self._report_unenforced(f"{keyword} around a number of more than 15 digits")

    def _compile_schema(self, schema: Schema) -> str | None:
        constraints = get_constraints(schema)
        if constraints.get("enum") == []:
            return None
        bundled = bundle_schema(constraints, self._root)
        if not has_inexact_number(bundled):
            return self._define_symbol("json", f"%json {encode_json(bundled | {'x-guidance': self._options})}")
        if constraints.keys() == {"$ref"}:
            return self._compile_reference(constraints["$ref"])
        constraints = inline_reference(constraints, self._root)
        if "allOf" in constraints:
            for branch in constraints.pop("allOf"):
                constraints = self._merge_branch(constraints, branch, "allOf")
            return self._compile_schema(constraints)
        for keyword in "anyOf", "oneOf":
            if keyword in constraints:
                if keyword == "oneOf":
                    self._report_unenforced("oneOf with branches that may overlap")
                branches = constraints.pop(keyword)
                if constraints:
                    branches = [self._merge_branch(constraints, branch, keyword) for branch in branches]
                return self._define_choice([self._compile_schema(branch) for branch in branches])
        if "const" in constraints or "enum" in constraints:
            return self._compile_enumeration(constraints)
        for keyword in sorted(constraints.keys() - _SUPPORTED_KEYWORDS):
            self._report_keyword(keyword)
        return self._define_choice([self._compile_type(name, constraints) for name in get_types(constraints)])

    def _merge_branch(self, constraints: SchemaObject, branch: Schema, keyword: str) -> SchemaObject:
        branch_constraints = inline_reference(branch, self._root)
        if (merged := merge_constraints(constraints, branch_constraints)) is None:
            self._report_keyword(f"{keyword} that repeats a keyword")
            return constraints | branch_constraints
        return merged

    def _compile_reference(self, reference: str) -> str | None:
        if reference not in self._reference_rules:
            name = self._reference_rules[reference] = f"reference_{len(self._reference_rules)}"
            if body := self._compile_schema(resolve_reference(reference, self._root)):
                self._lines.append(f"{name}: {body}")
            else:
                self._reference_rules[reference] = None
        return self._reference_rules[reference]

    def _compile_enumeration(self, schema: SchemaObject) -> str | None:
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if "const" in schema:
            values = [schema["const"]] if schema["const"] in values else []
        for keyword in sorted(schema.keys() - {"const", "enum", "type", "multipleOf", *BOUND_KEYWORDS}):
            self._report_keyword(keyword)
        literals = [self._format_literal(value) for value in values if _satisfies_schema(value, schema)]
        return self._define_symbol("ENUM", " | ".join(literals)) if literals else None

    def _format_literal(self, value: Any) -> str:
        if isinstance(value, list):
            return f"BEGIN_ARRAY {' COMMA '.join(map(self._format_literal, value))} END_ARRAY"
        if isinstance(value, dict):
            members = [f"{self._format_literal(key)} COLON {self._format_literal(item)}" for key, item in value.items()]
            return f"BEGIN_OBJECT {' COMMA '.join(members)} END_OBJECT"
        text = format_number(value) if get_type_name(value) == "number" else encode_json(value)
        return encode_json(text).replace("\x7f", r"\u007f")

    def _compile_type(self, type_name: str, schema: SchemaObject) -> str | None:
        if type_name not in _KEYWORDS_BY_TYPE:
            raise ValueError(f"type {type_name!r} is not a JSON Schema type")
        is_numeric = type_name in ("integer", "number")
        keywords = _KEYWORDS_BY_TYPE[type_name] | ({"multipleOf"} if is_numeric else set())
        schema = {"type": type_name} | {keyword: value for keyword, value in schema.items() if keyword in keywords}
        if not has_inexact_number(bundle_schema(schema, self._root)):
            return self._compile_schema(schema)
        if is_numeric:
            return self._compile_range(schema)
        return self._compile_array(schema) if type_name == "array" else self._compile_object(schema)

    def _compile_range(self, schema: SchemaObject) -> str | None:
        if "multipleOf" in schema:
            self._report_keyword("multipleOf")
        bounds = {keyword: schema[keyword] for keyword in BOUND_KEYWORDS if keyword in schema}
        regexes = [build_number_regex(is_integer=schema["type"] == "integer")]
        regexes += [build_bound_regex(keyword, bound) for keyword, bound in bounds.items()]
        if _is_range_empty(schema):
            return None
        return self._define_symbol("RANGE", " & ".join(f"/{regex}/" for regex in regexes))

    def _compile_array(self, schema: SchemaObject) -> str | None:
        prefix_schemas, item_schema = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(item_schema, list):  # before draft 2020-12
            prefix_schemas, item_schema = item_schema, schema.get("additionalItems", True)
        min_count = int(schema.get("minItems", 0))
        max_count = int(schema["maxItems"]) if "maxItems" in schema else None
        if max_count is not None and max_count < min_count:
            return None
        # The first item has no comma, so it is part of the prefix even without prefixItems.
        prefix = [self._compile_schema(subschema) for subschema in prefix_schemas[:max_count]]
        item = self._compile_schema(item_schema)
        prefix = (prefix or [item])[:max_count]
        suffix: str | None = "" if min_count <= len(prefix) else None
        if item and max_count != len(prefix):
            max_repeats = "" if max_count is None else max_count - len(prefix)
            suffix = f"(COMMA {item}){{{max(min_count - len(prefix), 0)},{max_repeats}}}"
        for index, element in reversed(list(enumerate(prefix))):
            if element is None or suffix is None:
                suffix = None if index < min_count else ""
            else:
                suffix = self._define_symbol("items", f"{'COMMA' if index else ''} {element} {suffix}")
                suffix += "" if index < min_count else "?"
        return None if suffix is None else self._define_symbol("array", f"BEGIN_ARRAY {suffix} END_ARRAY")

    def _compile_object(self, schema: SchemaObject) -> str | None:
        required = schema.get("required", [])
        additional_schema = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {name: additional_schema for name in required if name not in properties}
        key = _KEY_REGEX + "".join(f" & ~{self._format_literal(name)}" for name in properties)
        key = self._define_symbol("KEY", key)
        if patterns := schema.get("patternProperties"):
            if len(patterns) == 1 and not properties and additional_schema is False:
                [(pattern, additional_schema)] = patterns.items()
                key = self._compile_schema({"type": "string", "pattern": pattern}) or key
            else:
                self._report_keyword("patternProperties")

        # The members from one property to the end: after an earlier member, and as the object's first.
        after_member, as_first = "", ""
        if value := self._compile_schema(additional_schema):
            after_member = f"(COMMA {key} COLON {value})*"
            as_first = f"({key} COLON {value} {after_member})?"
        for name, subschema in reversed(properties.items()):
            if (value := self._compile_schema(subschema)) is None:
                if name in required:
                    return None
                continue
            member = f"{self._format_literal(name)} COLON {value}"
            if name in required:
                as_first = self._define_symbol("members", f"{member} {after_member}")
                after_member = f"COMMA {as_first}"
            else:
                as_first = self._define_symbol("members", f"{member} {after_member} | {as_first or _EMPTY}")
                after_member = self._define_symbol("members", f"(COMMA {member})? {after_member}")
        return self._define_symbol("object", f"BEGIN_OBJECT {as_first} END_OBJECT")


def _is_range_empty(schema: SchemaObject) -> bool:
    lower_bounds = [schema[keyword] for keyword in ("minimum", "exclusiveMinimum") if keyword in schema]
    upper_bounds = [schema[keyword] for keyword in ("maximum", "exclusiveMaximum") if keyword in schema]
    if not (lower_bounds and upper_bounds):
        return False
    lower, upper = max(lower_bounds), min(upper_bounds)
    if schema["type"] == "number" and lower < upper:
        return False
    bounds_only = {keyword: value for keyword, value in schema.items() if keyword != "multipleOf"}
    return not any(_satisfies_schema(value, bounds_only) for value in (lower, math.floor(lower) + 1))


def _satisfies_schema(value: Any, schema: SchemaObject) -> bool:
    """Checks `type`, the bounds and `multipleOf`."""
    types = get_types(schema)
    if (type_name := get_type_name(value)) != "number":
        return type_name in types
    number = Fraction(Decimal(format_number(value)))
    if "number" not in types and not ("integer" in types and number.denominator == 1):
        return False
    if schema.get("multipleOf") and number % Fraction(schema["multipleOf"]):
        return False
    return all(compare(value, schema[keyword]) for keyword, compare in _COMPARISONS.items() if keyword in schema)
