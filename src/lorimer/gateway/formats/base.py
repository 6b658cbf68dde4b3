"""The tool format seam, and the reading of JSON that formats share."""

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
