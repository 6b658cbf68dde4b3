"""This module parses and writes Harmony, the format in which gpt-oss replies.

One reply is a series of messages. Each is a header, `<|message|>`, a body and an ending. The header names a
channel, and for a tool call also a recipient. The prompt has already opened the first message.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.formats.base import parse_json

END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
FINAL = "<|channel|>final<|message|>"
_START = "<|start|>"
_MESSAGE = "<|message|>"
_BOUNDARY = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
_CONTROL_TOKEN = re.compile(r"<\|(?:start|channel|constrain|message)\|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_AUTHOR = re.compile(r"\s*<\|start\|>\s*([^\s<]+)")


class Harmony:
    """This class reads and writes whole replies, as ReplyFormat does for models without channels."""

    # These are the names of vLLM's parsers.
    tool_parser = "openai"
    reasoning_parser = "openai_gptoss"
    end_of_reasoning = END

    def read(
        self, text: str, tools: Sequence[Tool], max_calls: int | None = None, truncated: bool = False
    ) -> Message:
        """Parse a sampled reply. The body of any call beyond `max_calls` stays in its content as text."""
        thoughts: list[str] = []
        texts: list[str] = []
        calls: list[ToolCall] = []
        for header, body in _split_messages(text):
            # gpt-oss also makes calls on the analysis channel, so the recipient alone marks one.
            recipient = _RECIPIENT.search(header)
            channel = _CHANNEL.search(header)
            if recipient and recipient[1] != "assistant":
                may_call = bool(tools) and len(calls) != max_calls
                call = _parse_call(recipient[1], body) if may_call else None
                if call:
                    calls.append(call)
                else:
                    texts.append(body)
            elif channel and channel[1] == "analysis":
                thoughts.append(body)
            else:
                texts.append(body)
        return Message(
            "assistant",
            _join_lines(texts),
            tuple(calls),
            _join_lines(thoughts),
            written=text,
            truncated=truncated,
        )

    def write(self, message: Message, tools: Sequence[Tool]) -> str:
        """Return the text that the model would have sampled for a message. It stops at its first call."""
        parts = [f"<|channel|>analysis{_MESSAGE}{message.reasoning}"] if message.reasoning else []
        if message.calls:
            call = message.calls[0]
            if message.content:
                parts.append(f"<|channel|>commentary{_MESSAGE}{message.content}")
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            parts.append(f" to=functions.{call.name}<|channel|>commentary json{_MESSAGE}{arguments}")
        else:
            parts.append(FINAL + message.content)
        return f"{END}{_START}assistant".join(parts)


def build_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Arrange a conversation for gpt-oss's chat template.

    That template shows one call a turn, and labels a result with the latest call's name. So each further
    call of a reply goes just before its own result.
    """
    turns: list[dict[str, Any]] = []
    unanswered: list[ToolCall] = []
    for message in messages:
        if message.role == "assistant" and message.calls:
            unanswered = list(message.calls)
            turns.append(_make_call_turn(unanswered[0], _join_lines([message.reasoning, message.content])))
        elif message.role == "tool" and unanswered:
            call = unanswered.pop(0)
            if turns[-1]["role"] == "tool":
                turns.append(_make_call_turn(call, ""))
            turns.append({"role": "tool", "content": message.content})
        elif message.role == "assistant":
            unanswered = []
            turns.append({"role": "assistant", "content": message.content})
        else:
            # The template would drop a late system message, and refuse a result that follows no call.
            role = "system" if message.role == "system" and not turns else "user"
            turns.append({"role": role, "content": message.content})
    return turns


def _split_messages(text: str) -> Iterator[tuple[str, str]]:
    """Yield each message's header and body, until the model starts to speak for someone else."""
    for message in _BOUNDARY.split(text):
        author = _AUTHOR.match(message)
        if author and author[1] != "assistant":
            return
        header, has_body, body = message.partition(_MESSAGE)
        if has_body:
            yield header, _CONTROL_TOKEN.sub("", body)
        elif not _CONTROL_TOKEN.search(message) and not message.startswith(" to="):
            yield "", message  # This is text without a header, and not a header that was cut short.


def _parse_call(recipient: str, body: str) -> ToolCall | None:
    name = recipient.removeprefix("functions.")
    arguments = parse_json(body)
    return ToolCall(name, arguments) if name and isinstance(arguments, dict) else None


def _make_call_turn(call: ToolCall, thinking: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": calls}


def _join_lines(texts: Sequence[str]) -> str:
    return "\n".join(text.strip() for text in texts if text.strip())
