"""The one conversation type that every harness speaks to the gateway."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: tuple[str, ...] = ()
    example: tuple[str, ...] = ()


@dataclass(frozen=True)
class ToolCall:
    """Arguments are in the order of the tool's parameters. A model may give too few, or any name."""

    name: str
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Message:
    """An assistant's `content` is its whole reply, including the text that its `call` was read from."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    call: ToolCall | None = None
