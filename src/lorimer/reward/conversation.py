"""This module reads the agent's conversation and its final answer from an episode's transcript."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lorimer.core.images import split_at_images
from lorimer.core.records.texts import ToolUse, TranscriptMessage

# A tool with one of these words in its name hands in an answer, like final_answer or StructuredOutput.
_FINISH_WORDS = {"answer", "completion", "done", "final", "finish", "respond", "structured", "submit"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")


def build_messages(
    transcript: Sequence[TranscriptMessage], image_urls: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """Return these messages in the format of OpenAI's Chat Completions. `image_urls` is keyed by name."""
    return [_convert_message(message, image_urls or {}) for message in transcript]


def select_main_conversation(transcript: Sequence[TranscriptMessage]) -> list[TranscriptMessage]:
    """Return the transcript without its side calls, such as those for a title or of a sub-agent."""
    messages = [message for message in transcript if not message.is_side]
    if len(messages) == len(transcript):
        return messages

    # If a side call carried the task first, the transcript has it before the agent's own system prompt.
    roles = [message.role for message in messages]
    opening = roles.index("assistant") if "assistant" in roles else len(roles)
    return [*sorted(messages[:opening], key=lambda message: message.role != "system"), *messages[opening:]]


def find_final_answer(transcript: Sequence[TranscriptMessage], ending: str = "finished") -> str:
    """Return what the agent's last reply says or hands to a finish tool, or "" if it gave no answer."""
    replies = [message for message in transcript if message.role == "assistant" and not message.is_side]
    was_stopped = ending.startswith("out of ") or ending == "context full"
    if not replies or was_stopped or replies[-1].truncated:
        return ""

    reply = replies[-1]
    # An external model may leave its reasoning in the text.
    text = reply.text.rpartition("</think>")[2].partition("<think>")[0].strip()
    if not reply.tool_calls:
        return text
    call = reply.tool_calls[-1]
    if _FINISH_WORDS.isdisjoint(word.lower() for word in _WORD.findall(call.name)):
        return ""
    return _read_handed_in(call) if call.arguments else text


def _read_handed_in(call: ToolUse) -> str:
    answer: Any = call.arguments
    if len(answer) == 1:
        (answer,) = answer.values()
    elif "answer" in answer:
        answer = answer["answer"]
    return answer.strip() if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _convert_content(message: TranscriptMessage, image_urls: Mapping[str, str]) -> str | list[dict[str, Any]]:
    names = image_urls.keys() & message.images
    if not names:
        return message.text
    parts: list[dict[str, Any]] = []
    for text, name in split_at_images(message.text, names):
        if text:
            parts.append({"type": "text", "text": text})
        if name:
            parts.append({"type": "image_url", "image_url": {"url": image_urls[name]}})
    return parts


def _convert_message(message: TranscriptMessage, image_urls: Mapping[str, str]) -> dict[str, Any]:
    converted: dict[str, Any] = {"role": message.role, "content": _convert_content(message, image_urls)}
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
