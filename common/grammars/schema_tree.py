"""Traversal of JSON Schemas and resolution of their references. Non-integer numbers are `Decimal`s."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

type SchemaObject = dict[str, Any]
type Schema = SchemaObject | bool

_DEFINITION_KEYWORDS = {"$defs", "definitions"}
_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITION_KEYWORDS}
# Their value is a schema or a list of schemas.
_APPLICATOR_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
BOUND_KEYWORDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_CONSTRAINT_KEYWORDS = (_MAP_KEYWORDS - _DEFINITION_KEYWORDS) | {
    *_APPLICATOR_KEYWORDS,
    *BOUND_KEYWORDS,
    *("$ref", "$dynamicRef", "$recursiveRef", "type", "const", "enum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "dependentRequired", "minProperties", "maxProperties"),
}
JSON_TYPES = "null", "boolean", "number", "string", "array", "object"

_encoder = msgspec.json.Encoder(decimal_format="number")


class NonLocalReferenceError(ValueError):
    """Resolving a `$ref` takes more than a JSON Pointer into the root schema."""


def encode_json(value: object) -> str:
    return _encoder.encode(value).decode()


def get_constraints(schema: Schema) -> SchemaObject:
    """Returns the keywords that affect validation, without annotations and definitions."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"enum": []}
    return {keyword: value for keyword, value in schema.items() if keyword in _CONSTRAINT_KEYWORDS}


def get_types(schema: SchemaObject) -> list[str]:
    types = schema.get("type", JSON_TYPES)
    return [types] if isinstance(types, str) else list(types)


def map_subschemas(schema: SchemaObject, transform: Callable[[SchemaObject], Schema]) -> SchemaObject:
    """Returns a copy of `schema` in which `transform` has replaced each direct, non-boolean subschema."""

    def visit(value: object) -> object:
        if isinstance(value, list):
            return list(map(visit, value))
        return transform(value) if isinstance(value, dict) else value

    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _APPLICATOR_KEYWORDS:
            result[keyword] = visit(value)
        elif keyword in _MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: visit(subschema) for name, subschema in value.items()}
    return result


def walk_schema(schema: Schema) -> Iterator[SchemaObject]:
    """Yields `schema` and all non-boolean schemas nested in it. References are not followed."""
    queue = [schema] if isinstance(schema, dict) else []

    def enqueue(subschema: SchemaObject) -> Schema:
        queue.append(subschema)
        return subschema

    for subschema in queue:
        yield subschema
        map_subschemas(subschema, enqueue)


def resolve_reference(reference: object, root: SchemaObject) -> Schema:
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        raise NonLocalReferenceError(f"$ref {reference!r} is not a JSON Pointer into the schema")
    target: Any = root
    try:
        for segment in unquote(reference).split("/")[1:]:
            target = target[int(segment) if isinstance(target, list) else segment.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        target = None
    if not isinstance(target, dict | bool):
        raise ValueError(f"$ref {reference!r} does not point to a schema")
    return target


def bundle_schema(schema: SchemaObject, root: SchemaObject) -> SchemaObject:
    """Returns `schema` with all parts of `root` that it references, directly or not, copied to its own `$defs`.

    No reference of the result points into a subschema, so subschemas can be restructured.
    """
    names: dict[str, str] = {}
    targets: list[tuple[str, Schema]] = []

    def relocate(subschema: SchemaObject) -> SchemaObject:
        if "$id" in subschema and subschema is not root:
            raise NonLocalReferenceError("a subschema has its own $id")
        kept = {key: value for key, value in subschema.items() if key not in {"$id", *_DEFINITION_KEYWORDS}}
        if "$ref" in kept:
            target = resolve_reference(reference := kept["$ref"], root)
            if reference not in names:
                names[reference] = re.sub("[^A-Za-z0-9]", "", reference.rpartition("/")[2]) + f"_{len(names)}"
                targets.append((names[reference], target))
            kept["$ref"] = f"#/$defs/{names[reference]}"
        return map_subschemas(kept, relocate)

    result = relocate(schema)
    definitions = {}
    for name, target in targets:  # `relocate` appends to the list
        definitions[name] = relocate(target) if isinstance(target, dict) else target
    return result | {"$defs": definitions} if definitions else result


def inline_reference(schema: Schema, root: SchemaObject) -> SchemaObject:
    """Returns the constraints of `schema`, merged with those of its `$ref` target unless a keyword conflicts."""
    constraints = get_constraints(schema)
    if "$ref" not in constraints:
        return constraints
    try:
        target = inline_reference(resolve_reference(constraints["$ref"], root), root)
    except NonLocalReferenceError:
        return constraints
    siblings = {keyword: value for keyword, value in constraints.items() if keyword != "$ref"}
    merged = merge_constraints(siblings, target)
    return constraints if merged is None else merged


def merge_constraints(first: SchemaObject, second: SchemaObject) -> SchemaObject | None:
    """Returns one schema that is equivalent to `allOf: [first, second]`, or None if their keywords interact."""
    if any(first[keyword] != second[keyword] for keyword in first.keys() & second.keys()):
        return None
    for schema, other in (first, second), (second, first):
        if "additionalProperties" in schema and other.keys() & {"properties", "patternProperties"} - schema.keys():
            return None
        if "items" in schema and "prefixItems" in other.keys() - schema.keys():
            return None
    return first | second
