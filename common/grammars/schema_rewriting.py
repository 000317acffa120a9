"""Rewrites JSON Schema keywords that llguidance lacks into equivalent ones that it enforces."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from common.grammars.exact_numbers import is_supported_divisor
from common.grammars.schema_tree import (
    SchemaObject,
    encode_json,
    get_types,
    inline_reference,
    map_subschemas,
)
from common.grammars.string_formats import (
    FORMAT_PATTERNS,
    LLGUIDANCE_FORMATS,
    PATTERN_REPLACEMENTS,
    UNCONSTRAINED_FORMATS,
)

_MAX_DISCRIMINATOR_DEPTH = 3
# Escapes and character classes are matched first, so that their content is not mistaken for a group.
_PATTERN_TOKEN = re.compile(r"(?P<unsupported>\(\?<?[=!]|\\[1-9bBk])|\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def get_type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "number")


class SchemaRewriter:
    """`report_unenforced` is called with each constraint that is dropped. It may raise."""

    def __init__(self, root: SchemaObject, report_unenforced: Callable[[str], None]) -> None:
        self._root = root
        self._report_unenforced = report_unenforced

    def rewrite_schema(self, schema: SchemaObject) -> SchemaObject:
        if schema.get("not") is True or schema.get("not") == {}:
            return {"enum": []}
        schema = dict(schema)
        if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        self._rewrite_numeric_keywords(schema)
        self._rewrite_pattern(schema)
        self._rewrite_format(schema)
        if "propertyNames" in schema:
            self._rewrite_property_names(schema)
        if "oneOf" in schema and "anyOf" not in schema and self._are_branches_disjoint(schema):
            schema = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()}
        return map_subschemas(schema, self.rewrite_schema)

    def _rewrite_numeric_keywords(self, schema: SchemaObject) -> None:
        for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
            if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:  # draft 4
                schema[flag] = schema.pop(bound)
        if "multipleOf" in schema and not is_supported_divisor(schema["multipleOf"]):
            self._report_unenforced(f"multipleOf {encode_json(schema.pop('multipleOf'))}")

    def _rewrite_pattern(self, schema: SchemaObject) -> None:
        if not isinstance(pattern := schema.get("pattern"), str):
            return
        if pattern in PATTERN_REPLACEMENTS:
            del schema["pattern"]
            _add_constraints(schema, PATTERN_REPLACEMENTS[pattern])
        elif any(token["unsupported"] for token in _PATTERN_TOKEN.finditer(pattern)):
            del schema["pattern"]
            self._report_unenforced(f"pattern {pattern[:40]!r} (lookaround, word boundary or backreference)")

    def _rewrite_format(self, schema: SchemaObject) -> None:
        if not isinstance(name := schema.get("format"), str) or name in LLGUIDANCE_FORMATS:
            return
        # Generators such as zod define a format, under a name of their own or a standard one, by its pattern.
        is_defined_by_pattern = "pattern" in schema and (name not in FORMAT_PATTERNS or name.startswith("base64"))
        if is_defined_by_pattern or name in UNCONSTRAINED_FORMATS:
            del schema["format"]
        elif name in FORMAT_PATTERNS:
            del schema["format"]
            _add_constraints(schema, {"pattern": FORMAT_PATTERNS[name]})

    def _rewrite_property_names(self, schema: SchemaObject) -> None:
        """Leaves the keyword in `schema`, for llguidance to report, if it has no equivalent."""
        key_schema = inline_reference(schema["propertyNames"], self._root)
        value_schema = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        if key_schema in ({}, {"type": "string"}):
            del schema["propertyNames"]
        elif "patternProperties" in schema:
            return
        elif (values := self._list_values(key_schema, is_exact=True)) is not None:
            # Pydantic describes the keys of a dict[IntEnum, ...] as integers.
            names = dict.fromkeys(value if isinstance(value, str) else encode_json(value) for value in values)
            allowed = {name: subschema for name, subschema in properties.items() if name in names}
            schema["properties"] = allowed | {name: value_schema for name in names if name not in allowed}
            schema["additionalProperties"] = False
            del schema["propertyNames"]
        elif not properties and (pattern := _get_key_pattern(key_schema)):
            schema["patternProperties"] = {pattern: value_schema}
            schema["additionalProperties"] = False
            del schema["propertyNames"]

    def _list_values(self, schema: SchemaObject, is_exact: bool = False) -> list[Any] | None:
        """Returns the values of an enumeration, or None. Unless `is_exact`, sibling keywords may exclude some."""
        if is_exact and len(schema.keys() - {"type"}) != 1:
            return None
        if "const" in schema:
            return [schema["const"]]
        if "enum" in schema:
            return list(schema["enum"])
        if "anyOf" not in schema:
            return None
        values = []
        for branch in schema["anyOf"]:
            if (branch_values := self._list_values(inline_reference(branch, self._root), is_exact)) is None:
                return None
            values += branch_values
        return values

    def _are_branches_disjoint(self, schema: SchemaObject) -> bool:
        inherited = {"type": schema["type"]} if "type" in schema else {}
        branches = [inherited | inline_reference(branch, self._root) for branch in schema["oneOf"]]
        return all(self._are_disjoint(first, second) for first, second in itertools.combinations(branches, 2))

    def _are_disjoint(self, first: SchemaObject, second: SchemaObject, depth: int = 0) -> bool:
        """Returns True only if types, enumerations or a discriminator prove that no value matches both."""
        common_types = self._get_possible_types(first) & self._get_possible_types(second)
        if not common_types:
            return True
        first_values, second_values = self._list_values(first), self._list_values(second)
        if first_values is not None and second_values is not None:
            return not any(value in second_values for value in first_values)
        if common_types != {"object"} or depth == _MAX_DISCRIMINATOR_DEPTH:
            return False
        return any(
            self._are_disjoint(self._get_property(first, name), self._get_property(second, name), depth + 1)
            for name in (*first.get("required", ()), *second.get("required", ()))
        )

    def _get_possible_types(self, schema: SchemaObject) -> set[str]:
        if (values := self._list_values(schema)) is not None:
            return set(map(get_type_name, values))
        return {"number" if name == "integer" else name for name in get_types(schema)}

    def _get_property(self, schema: SchemaObject, name: str) -> SchemaObject:
        default = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        return inline_reference(schema.get("properties", {}).get(name, default), self._root)


def _add_constraints(schema: SchemaObject, constraints: Any) -> None:
    for keyword, value in constraints.items():
        if schema.setdefault(keyword, value) != value:
            schema["allOf"] = [*schema.get("allOf", ()), {keyword: value}]


def _get_key_pattern(key_schema: SchemaObject) -> str | None:
    """Returns one pattern that is equivalent to a `propertyNames` schema, or None."""
    keywords = key_schema.keys() - {"type"}
    if "string" not in get_types(key_schema):
        return None
    if keywords in ({"pattern"}, {"pattern", "format"}):  # the pattern defines the format
        pattern: str = key_schema["pattern"]
        return None if any(token["unsupported"] for token in _PATTERN_TOKEN.finditer(pattern)) else pattern
    if keywords == {"format"}:
        return "^" if key_schema["format"] in UNCONSTRAINED_FORMATS else FORMAT_PATTERNS.get(key_schema["format"])
    if keywords <= {"minLength", "maxLength"}:
        max_length = int(key_schema["maxLength"]) if "maxLength" in key_schema else ""
        return f"^(?s:.{{{int(key_schema.get('minLength', 0))},{max_length}}})$"
    return None
