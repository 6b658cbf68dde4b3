"""The tool format seam, and the reading of values that formats share."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import orjson

from lorimer.gateway.conversation import Tool, ToolCall

Found = tuple[tuple[int, int], ToolCall]
NOT_JSON: Any = object()


class ToolFormat(Protocol):
    @property
    def name(self) -> str:
        """That of vLLM's parser, if it has one."""

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str: ...

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        """Each well-formed call, with the span that it takes. Anything else stays text."""


def read_json(text: str) -> Any:
    """NOT_JSON for anything that could not be sent on inside a response."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return NOT_JSON
    return value if fits_in_a_response(value) else NOT_JSON


def fits_in_a_response(value: Any) -> bool:
    """orjson reads deeper nesting than it writes."""
    try:
        orjson.dumps([[[[[[[[value]]]]]]]])
    except orjson.JSONEncodeError:
        return False
    return True


def read_value(text: str, tool: Tool | None, parameter: str) -> Any:
    """In formats that do not quote strings, only the schema says whether `12` is a number."""
    schema = tool.properties.get(parameter) if tool else None
    kinds = types_of(schema)
    if not kinds or "string" in kinds:
        return text
    value = read_json({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    return text if value is NOT_JSON else value


def types_of(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    if "$ref" in schema:
        return ["object"]
    choices = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in types_of(choice)]
    kinds = schema.get("type")
    return [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if isinstance(kind, str)]


def named(name: str, tools: Sequence[Tool]) -> Tool | None:
    return next((tool for tool in tools if tool.name == name), None)
