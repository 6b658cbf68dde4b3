"""This module keeps text from being read as a model's control tokens, with which it could forge a turn."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from lorimer.gateway.conversation import Message, ToolCall, map_strings

# Text is tokenised in separate pieces on each side of this marker, which itself is dropped.
SPLIT = f"cut{uuid.uuid4().hex}"


def compile_any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, and nothing at all if there are none."""
    return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")


def escape(text: str, reserved: re.Pattern[str]) -> str:
    """Split each reserved token after its first character, so that it is tokenised as plain text."""
    return reserved.sub(lambda match: match[0][0] + SPLIT + match[0][1:], text)


def escape_json(value: Any, reserved: re.Pattern[str]) -> Any:
    return map_strings(value, partial(escape, reserved=reserved), keys=True)


def escape_message(message: Message, reserved: re.Pattern[str]) -> Message:
    """Escape each part of a message, so that the format's own control tokens can be put around the parts."""
    calls = tuple(
        ToolCall(escape(call.name, reserved), escape_json(call.arguments, reserved), call.id)
        for call in message.calls
    )
    content = escape(message.content, reserved)
    return replace(message, content=content, calls=calls, reasoning=escape(message.reasoning, reserved))
