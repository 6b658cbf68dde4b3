"""This module reads the agent's conversation and its final answer from an episode's transcript."""

import json
from collections.abc import Sequence
from typing import Any

from lorimer.core.records import TranscriptMessage


def build_messages(transcript: Sequence[TranscriptMessage]) -> list[dict[str, Any]]:
    """Return the conversation in the format of OpenAI's Chat Completions."""
    return [_convert_message(message) for message in transcript]


def find_final_answer(transcript: Sequence[TranscriptMessage]) -> str:
    """Return the text of the agent's last reply, or "" if that reply is no answer."""
    replies = [message for message in transcript if message.role == "assistant"]
    if not replies or replies[-1].truncated or replies[-1].tool_calls:
        return ""
    return replies[-1].text.strip()


def _convert_message(message: TranscriptMessage) -> dict[str, Any]:
    converted: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.role == "tool":
        converted["tool_call_id"] = message.answers
    if message.reasoning:
        converted["reasoning_content"] = message.reasoning
    if message.tool_calls:
        converted["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    return converted
