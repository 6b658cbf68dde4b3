"""This module defines the protocol of a tool format, and the JSON parsing that the formats share."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import orjson

from lorimer.gateway.conversation import Tool, ToolCall

NOT_JSON: Any = object()


class CallMatch(NamedTuple):
    """A CallMatch is a tool call together with the span of a reply's text that it takes."""

    start: int
    end: int
    call: ToolCall


class ToolFormat(Protocol):
    """A ToolFormat is one way of writing tool calls as text."""

    @property
    def name(self) -> str:
        """The name of vLLM's parser for this format, if vLLM has one."""

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        """Return the text with which a model would make this call."""

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        """Yield each well-formed call in a reply. Anything else stays text."""


def parse_json(text: str) -> Any:
    """Parse JSON text. Return NOT_JSON if it is invalid, or could not be sent on inside a response."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return NOT_JSON
    return value if is_serializable(value) else NOT_JSON


def is_serializable(value: Any) -> bool:
    """Say whether a value can be written inside a response. orjson reads deeper nesting than it writes."""
    try:
        orjson.dumps([[[[[[[[value]]]]]]]])  # A response nests the value up to this deep.
    except orjson.JSONEncodeError:
        return False
    return True
