"""gpt-oss's format, Harmony, in which one reply is a series of messages on channels.

A message is a header, `<|message|>`, a body and an ending. The header names a channel, and for a call also
a recipient. The prompt has already opened the first message.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.formats.base import read_json

END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
FINAL = "<|channel|>final<|message|>"
_START, _MESSAGE = "<|start|>", "<|message|>"
_BOUNDARY = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
_CONTROL_TOKEN = re.compile(r"<\|(?:start|channel|constrain|message)\|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_AUTHOR = re.compile(r"\s*<\|start\|>\s*([^\s<]+)")


class Harmony:
    """Reads and writes whole replies, as ReplyFormat does for models without channels."""

    # vLLM's names for its parsers.
    tool_parser = "openai"
    reasoning_parser = "openai_gptoss"
    end_of_reasoning = END

    def read(
        self, text: str, tools: Sequence[Tool], max_calls: int | None = None, truncated: bool = False
    ) -> Message:
        thoughts: list[str] = []
        words: list[str] = []
        calls: list[ToolCall] = []
        for header, body in _messages(text):
            # gpt-oss also makes calls on the analysis channel, so the recipient alone marks one.
            recipient = _RECIPIENT.search(header)
            channel = _CHANNEL.search(header)
            if recipient and recipient[1] != "assistant":
                call = _call(recipient[1], body) if tools and len(calls) != max_calls else None
                if call:
                    calls.append(call)
                else:
                    words.append(body)
            elif channel and channel[1] == "analysis":
                thoughts.append(body)
            else:
                words.append(body)
        return Message(
            "assistant", _joined(words), tuple(calls), _joined(thoughts), written=text, truncated=truncated
        )

    def write(self, message: Message, tools: Sequence[Tool]) -> str:
        """Write what the model would have sampled before its stop token. It stops at its first call."""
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


def harmony_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Arrange a conversation for gpt-oss's chat template.

    That template shows one call a turn, and labels a result with the latest call's name. So each further
    call of a reply goes just before its own result.
    """
    turns: list[dict[str, Any]] = []
    unanswered: list[ToolCall] = []
    for message in messages:
        if message.role == "assistant" and message.calls:
            unanswered = list(message.calls)
            turns.append(_calling(unanswered[0], _joined([message.reasoning, message.content])))
        elif message.role == "tool" and unanswered:
            call = unanswered.pop(0)
            if turns[-1]["role"] == "tool":
                turns.append(_calling(call, ""))
            turns.append({"role": "tool", "content": message.content})
        elif message.role == "assistant":
            unanswered = []
            turns.append({"role": "assistant", "content": message.content})
        else:
            # The template would drop a late system message, and refuse a result that follows no call.
            role = "system" if message.role == "system" and not turns else "user"
            turns.append({"role": role, "content": message.content})
    return turns


def _messages(text: str) -> Iterator[tuple[str, str]]:
    """Yield each message's header and body, until the model starts to speak for someone else."""
    for message in _BOUNDARY.split(text):
        author = _AUTHOR.match(message)
        if author and author[1] != "assistant":
            return
        header, has_body, body = message.partition(_MESSAGE)
        if has_body:
            yield header, _CONTROL_TOKEN.sub("", body)
        elif not _CONTROL_TOKEN.search(message) and not message.startswith(" to="):
            yield "", message  # words without a header, rather than a header that was cut short


def _call(recipient: str, body: str) -> ToolCall | None:
    name = recipient.removeprefix("functions.")
    arguments = read_json(body)
    return ToolCall(name, arguments) if name and isinstance(arguments, dict) else None


def _calling(call: ToolCall, thinking: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    calls = [{"type": "function", "function": function}]
    return {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": calls}


def _joined(texts: Sequence[str]) -> str:
    return "\n".join(text.strip() for text in texts if text.strip())
