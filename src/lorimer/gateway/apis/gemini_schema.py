"""This module converts the Gemini API's own kind of schema, a subset of OpenAPI's, to JSON Schema.

The model then reads a tool's description in the same words, whichever API its harness speaks.
"""

from typing import Any

from pydantic.alias_generators import to_camel

# These are 64-bit integers, which Google's JSON writes as strings.
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_GOOGLES_OWN_KEYS = {"nullable", "propertyOrdering"}


def convert_schema(schema: Any) -> Any:
    """Return a schema as JSON Schema. Whatever is malformed in it is left as it is."""
    if not isinstance(schema, dict):
        return schema
    fields = {to_camel(key) if "_" in key else key: value for key, value in schema.items()}
    converted = {
        key: _convert_value(key, value) for key, value in fields.items() if key not in _GOOGLES_OWN_KEYS
    }
    if fields.get("nullable") and isinstance(converted.get("type"), str):
        converted["type"] = [converted["type"], "null"]
    return converted


def _convert_value(key: str, value: Any) -> Any:
    if key == "type" and isinstance(value, str):
        return value.lower()
    if key == "properties" and isinstance(value, dict):
        return {name: convert_schema(child) for name, child in value.items()}
    if key == "anyOf" and isinstance(value, list):
        return [convert_schema(child) for child in value]
    if key == "items":
        return convert_schema(value)
    if key in _COUNTS and isinstance(value, str) and value.isdecimal():
        return int(value)
    return value
