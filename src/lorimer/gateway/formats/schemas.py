"""This module works out what a tool's JSON Schema says about the value of one argument.

A schema comes from a harness or an MCP server, so it may be malformed, circular or very large. It is first
reduced to a small one without references, and nothing that it names is ever fetched.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.jsonschema import DRAFT202012

Schema = dict[str, Any]

_MAX_SUBSCHEMAS = 200
_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LENGTH_BOUNDS = ("minLength", "maxLength")
# These keywords apply to one type only, so they imply that type where a schema names none.
_KEYWORDS_BY_TYPE = {
    "number": (*_NUMBER_BOUNDS, "multipleOf"),
    "array": ("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "required"),
}


def reduce_argument_schema(tool_schema: Mapping[str, Any], name: str) -> Schema:
    """Return the reduced schema of the argument `name`. It is empty if the tool says nothing of it."""
    return _Reducer(tool_schema).reduce_property(tool_schema, name)


def reduce_schema(schema: Any, tool_schema: Mapping[str, Any]) -> Schema:
    """Return the reduced form of a schema that lies within `tool_schema`."""
    return _Reducer(tool_schema).reduce_value(schema)


def resolve_reference(schema: Any, tool_schema: Mapping[str, Any]) -> Any:
    """Return the schema that `schema` refers to, or itself if it refers to none."""
    return _Reducer(tool_schema).follow_reference(schema) or schema


def list_types(schema: Schema) -> list[str]:
    """List the types that a reduced schema names anywhere, or implies by its listed values."""
    types: list[str] = []
    for part in _iter_parts(schema):
        types += part.get("type", [])
        types += [get_type_name(value) for value in part.get("enum", [])]
    return list(dict.fromkeys(types))


def is_listed(value: str, schema: Schema) -> bool:
    """Say whether an `enum` or `const` of a reduced schema holds this string."""
    return any(value in part.get("enum", []) for part in _iter_parts(schema))


def is_valid(value: Any, schema: Schema) -> bool:
    """Check a value against a reduced schema, which ignores what an array or an object holds."""
    return bool(_Validator(schema).is_valid(value))


def get_type_name(value: Any) -> str:
    """Return JSON Schema's name for the type of a value."""
    return _TYPE_NAMES[type(value)]


def _iter_parts(schema: Schema) -> Iterator[Schema]:
    """Yield a reduced schema, and each of its subschemas that can allow a value."""
    yield schema
    branches = [schema[keyword] for keyword in ("then", "else") if keyword in schema]
    for part in (*schema.get("allOf", []), *schema.get("anyOf", []), *branches):
        yield from _iter_parts(part)


class _Reducer:
    """A reducer follows references, and keeps only the keywords that can tell a string from another type."""

    def __init__(self, tool_schema: Mapping[str, Any]) -> None:
        self._tool_schema = tool_schema
        self._subschemas_left = _MAX_SUBSCHEMAS

    def follow_reference(self, schema: Any) -> Any:
        """Return the schema that `schema` refers to, or None if it has no reference that resolves."""
        reference = schema.get("$ref", schema.get("$dynamicRef")) if isinstance(schema, dict) else None
        if not isinstance(reference, str):
            return None
        try:
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self._tool_schema))
            return resolver.lookup(reference).contents
        except Exception:  # The library expects a valid schema, and fails in many ways on others.
            return None

    def reduce_property(self, schema: Any, name: str) -> Schema:
        """Combine all that the schema of an object says about its property `name`."""
        if not self._may_visit(schema):
            return {}
        properties = _as_dict(schema.get("properties"))
        declared = [properties[name]] if name in properties else []
        for pattern, subschema in _as_dict(schema.get("patternProperties")).items():
            if _matches(pattern, name):
                declared.append(subschema)
        if not declared and isinstance(schema.get("additionalProperties"), dict):
            declared.append(schema["additionalProperties"])

        parts = [self.reduce_value(subschema) for subschema in declared]
        for subschema in (self.follow_reference(schema), *_as_list(schema.get("allOf"))):
            parts.append(self.reduce_property(subschema, name))
        branches = [*_as_list(schema.get("anyOf")), *_as_list(schema.get("oneOf"))]
        branches += [schema.get("then"), schema.get("else")]
        choices = [self.reduce_property(branch, name) for branch in branches]
        if any(choices):
            parts.append({"anyOf": [choice for choice in choices if choice]})
        return {"allOf": parts} if any(parts) else {}

    def reduce_value(self, schema: Any) -> Schema:
        """Reduce the schema of one value."""
        if not self._may_visit(schema):
            return {}
        result = _copy_simple_keywords(schema)
        parts = [
            self.reduce_value(part)
            for part in (self.follow_reference(schema), *_as_list(schema.get("allOf")))
        ]
        for keyword in ("anyOf", "oneOf"):
            # Choices that differ only in what they hold are alike once reduced, so oneOf becomes anyOf.
            if _as_list(schema.get(keyword)):
                parts.append({"anyOf": [self.reduce_value(choice) for choice in schema[keyword]]})
        if any(parts):
            result["allOf"] = parts

        for keyword in ("not", "if", "then", "else"):
            if isinstance(schema.get(keyword), dict):
                result[keyword] = self.reduce_value(schema[keyword])
        if "$ref" in schema and self.follow_reference(schema) is None:
            result.setdefault("type", ["object"])  # Most definitions are of objects.
        if schema.get("nullable") is True:  # This is OpenAPI's keyword, which many tools use.
            return {"anyOf": [result, {"type": ["null"]}]}
        return result

    def _may_visit(self, schema: Any) -> bool:
        """Count one more subschema, and say whether it is well formed and within the limit."""
        if not isinstance(schema, dict):
            return False
        self._subschemas_left -= 1
        return self._subschemas_left >= 0


def _copy_simple_keywords(schema: Schema) -> Schema:
    """Copy the well-formed keywords that hold no subschema."""
    result: Schema = {}
    if "const" in schema:
        result["enum"] = [schema["const"]]
    elif _as_list(schema.get("enum")):
        result["enum"] = schema["enum"]

    declared = _as_list(schema.get("type")) or [schema.get("type")]
    types = [name for name in declared if name in _TYPE_NAMES.values()]
    combines_others = any(keyword in schema for keyword in ("anyOf", "oneOf", "allOf", "$ref"))
    if not types and not combines_others and "enum" not in result:
        types = [name for name, keywords in _KEYWORDS_BY_TYPE.items() if schema.keys() & keywords]
    if types:
        result["type"] = types

    for keyword in (*_NUMBER_BOUNDS, *_LENGTH_BOUNDS):
        if type(schema.get(keyword)) in (int, float):
            result[keyword] = schema[keyword]
    if isinstance(schema.get("pattern"), str):
        result["pattern"] = schema["pattern"]
    return result


def _matches(pattern: str, text: str) -> bool | None:
    """Say whether a pattern occurs in a text, or return None for a pattern that is not supported.

    This uses pydantic's engine, which searches in linear time. Python's `re` does not promise that.
    """
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)
    except SchemaError:
        return None


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield ValidationError("the value does not match the pattern")


_Validator = validators.extend(Draft202012Validator, {"pattern": _check_pattern})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_dict(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
