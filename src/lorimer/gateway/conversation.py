"""The one conversation type that every harness and every API speaks to the gateway."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
Purpose = Literal["act", "plan", "check", "summary"]


@dataclass(frozen=True)
class Tool:
    """`schema` is a JSON Schema of the arguments."""

    name: str
    description: str
    schema: Mapping[str, Any] = field(default_factory=dict)
    example: Mapping[str, Any] | None = None

    @property
    def properties(self) -> Mapping[str, Any]:
        properties = self.schema.get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def required(self) -> list[str]:
        """A schema that does not say which arguments are required is taken to need them all."""
        names = self.schema.get("required")
        return [str(name) for name in (names if isinstance(names, list) else self.properties)]

    def with_text(self, change: Callable[[str], str]) -> "Tool":
        """Apply `change` to the description and to each string in the schema."""
        return replace(self, description=change(self.description), schema=map_strings(self.schema, change))


def map_strings(value: Any, change: Callable[[str], str], keys: bool = False) -> Any:
    """Apply `change` to each string in a JSON value, and with `keys` to its objects' keys too."""
    if isinstance(value, dict):
        return {change(key) if keys else key: map_strings(item, change, keys) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, keys) for item in value]
    return change(value) if isinstance(value, str) else value


def make_text_schema(*parameters: str) -> dict[str, Any]:
    properties = {name: {"type": "string"} for name in parameters}
    return {"type": "object", "properties": properties, "required": list(parameters)}


@dataclass(slots=True)
class ToolCall:
    """A model may give any name and any arguments."""

    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(slots=True)
class Message:
    role: Role
    content: str
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    answers: str = ""  # on a tool's result: the id of the call
    # On a recorded reply: its whole text, calls and reasoning included, and its place among the calls.
    written: str | None = None
    call_index: int | None = None
    truncated: bool = False  # on a reply: a limit on tokens cut it short

    def with_text(self, change: Callable[[str], str]) -> "Message":
        """Apply `change` to the content, the reasoning and each string in the calls' arguments."""
        calls = tuple(replace(call, arguments=map_strings(call.arguments, change)) for call in self.calls)
        return replace(self, content=change(self.content), calls=calls, reasoning=change(self.reasoning))


@dataclass(frozen=True)
class Request:
    """A harness may shorten a reply. It has no say in how the reply is sampled."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    max_tool_calls: int | None = None
    purpose: Purpose = "act"
    api: str = ""  # the API in which it came


@dataclass(frozen=True)
class Reply:
    """`cached_tokens` of the `prompt_tokens` were taken over from an earlier call."""

    message: Message
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    stop_sequence: str | None = None

    @property
    def finish(self) -> Literal["end", "tool_calls", "length", "stop_sequence"]:
        """Say why the reply ended. Truncation comes first, because more calls may have been coming."""
        if self.message.truncated:
            return "length"
        if self.message.calls:
            return "tool_calls"
        return "stop_sequence" if self.stop_sequence else "end"


def find_tool(name: str, tools: Sequence[Tool]) -> Tool | None:
    return next((tool for tool in tools if tool.name == name), None)
