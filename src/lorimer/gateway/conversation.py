"""This module defines the conversation types that every harness and every wire API is translated to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lorimer.core.images import Image, split_at_images

Role = Literal["system", "user", "assistant", "tool"]
# Why a white-box harness calls the model: to act, or for a plan, a check of its work or a summary.
Purpose = Literal["act", "plan", "check", "summary"]


@dataclass(frozen=True)
class Tool:
    """A Tool is something that the model may call. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: Mapping[str, Any] = field(default_factory=dict)
    example: Mapping[str, Any] | None = None

    @property
    def properties(self) -> Mapping[str, Any]:
        """The schema of each argument, by name."""
        properties = self.schema.get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def required(self) -> list[str]:
        """The names of the required arguments, which are all of them if the schema does not say."""
        names = self.schema.get("required")
        if not isinstance(names, list):
            names = list(self.properties)
        return [str(name) for name in names]

    def with_text(self, change: Callable[[str], str]) -> "Tool":
        """Return a copy with `change` applied to the description and to each string in the schema."""
        return replace(self, description=change(self.description), schema=map_strings(self.schema, change))


@dataclass(slots=True)
class ToolCall:
    """A ToolCall is one call as the model wrote it, so its name and arguments may be anything."""

    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(slots=True)
class Message:
    """A Message is one entry of a conversation: a prompt, a reply of the model or a tool's result."""

    role: Role
    content: str
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    answers: str = ""
    """For a tool's result, this is the id of the call that it answers."""
    written: str | None = None
    """For a recorded reply, this is the whole sampled text, with its calls and reasoning."""
    call_index: int | None = None
    """For a recorded reply, this is the index of its model call within the episode."""
    truncated: bool = False
    """For a reply, this says whether a limit on tokens cut it short."""
    is_side: bool = False
    """In a finished transcript, this says that the message is outside the agent's own conversation."""
    images: tuple[Image, ...] = ()
    """These are the images that `content` refers to. Only a user's message or a tool's result has any."""

    def split_content(self) -> list[str | Image]:
        """Return the content's texts and images, in their order and without empty texts."""
        images_by_name = {image.name: image for image in self.images}
        parts: list[str | Image] = []
        for text, name in split_at_images(self.content, images_by_name):
            if text:
                parts.append(text)
            if name:
                parts.append(images_by_name[name])
        return parts

    def replace_images(self, text: str) -> "Message":
        """Return the message with this text in place of each image."""
        if not self.images:
            return self
        texts = [part if isinstance(part, str) else text for part in self.split_content()]
        return replace(self, content="".join(texts), images=())

    def with_text(self, change: Callable[[str], str]) -> "Message":
        """Return a copy with `change` applied to the content, the reasoning and the calls' strings."""
        calls = tuple(replace(call, arguments=map_strings(call.arguments, change)) for call in self.calls)
        return replace(self, content=change(self.content), calls=calls, reasoning=change(self.reasoning))


@dataclass(frozen=True)
class Request:
    """A Request asks the model for its next message.

    A harness may shorten the reply, but it has no say in how the reply is sampled.
    """

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    max_tool_calls: int | None = None
    purpose: Purpose = "act"
    api: str = ""
    """This is the name of the wire API in which the request came, if it came over HTTP."""


@dataclass(frozen=True)
class Reply:
    """A Reply is the model's message with its token counts.

    `cached_tokens` is how many of the `prompt_tokens` were reused from an earlier call.
    """

    message: Message
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    stop_sequence: str | None = None

    @property
    def finish(self) -> Literal["end", "tool_calls", "length", "stop_sequence"]:
        """Why the reply ended. Truncation comes first, because more calls may have been coming."""
        if self.message.truncated:
            return "length"
        if self.message.calls:
            return "tool_calls"
        return "stop_sequence" if self.stop_sequence else "end"


def find_tool(name: str, tools: Sequence[Tool]) -> Tool | None:
    return next((tool for tool in tools if tool.name == name), None)


def make_text_schema(*parameters: str) -> dict[str, Any]:
    """Return the JSON Schema of a tool whose arguments are all required strings."""
    properties = {name: {"type": "string"} for name in parameters}
    return {"type": "object", "properties": properties, "required": list(parameters)}


def map_strings(value: Any, change: Callable[[str], str], keys: bool = False) -> Any:
    """Apply `change` to each string in a JSON value, and with `keys` to its objects' keys too."""
    if isinstance(value, dict):
        return {change(key) if keys else key: map_strings(item, change, keys) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, keys) for item in value]
    return change(value) if isinstance(value, str) else value
