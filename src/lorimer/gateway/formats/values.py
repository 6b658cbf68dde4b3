"""This module parses an argument in a format that does not quote strings.

In such a format `12` may be text or a number, so the tool's schema has to decide.
"""

import ast
import json
import warnings
from typing import Any

from lorimer.gateway.conversation import Tool
from lorimer.gateway.formats.base import NOT_JSON, parse_json
from lorimer.gateway.formats.schemas import (
    Schema,
    get_type_name,
    is_listed,
    is_valid,
    list_types,
    reduce_argument_schema,
)

# Chat templates print these with Python's `str`, so models learn to write them that way.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_MAX_PYTHON_LITERAL_LENGTH = 100_000


def parse_argument(text: str, tool: Tool | None, parameter: str) -> Any:
    """Return the text itself or the value that it spells, whichever the parameter's schema asks for."""
    schema = reduce_argument_schema(tool.schema, parameter) if tool else {}
    types = list_types(schema)
    if set(types) <= {"string"} or is_listed(text, schema):
        return text
    value = _parse_literal(text.strip())
    if value is NOT_JSON:
        return text

    wants_integer = "integer" in types and "number" not in types
    if wants_integer and isinstance(value, float) and value.is_integer():
        value = parse_json(str(int(value)))
    return value if _prefers_value(value, text, schema) else text


def _prefers_value(value: Any, text: str, schema: Schema) -> bool:
    """Say whether the schema is better met by the parsed value than by the text that spells it."""
    types = list_types(schema)
    if not is_valid(text, schema):
        # If both are invalid, the tool should still get the type that it asked for, and say what is wrong.
        return is_valid(value, schema) or "string" not in types
    if not is_valid(value, schema) or isinstance(value, str):
        return False
    if get_type_name(value) in ("integer", "number"):
        # A version such as 1.10 would lose a digit.
        allows_numbers = "integer" in types or "number" in types
        return allows_numbers and json.dumps(value) == text.strip()
    return get_type_name(value) in types


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal. Return NOT_JSON for anything else."""
    if text in _PYTHON_CONSTANTS:
        return _PYTHON_CONSTANTS[text]
    value = parse_json(text)
    if value is not NOT_JSON:
        return value
    if not text.startswith(("[", "{")) or len(text) > _MAX_PYTHON_LITERAL_LENGTH:
        return NOT_JSON
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escapes in strings.
            return parse_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return NOT_JSON
