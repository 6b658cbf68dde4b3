"""This module writes a conversation in OpenAI's and in Anthropic's format, for an external model."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import orjson

from lorimer.core.http import Json
from lorimer.core.images import Image
from lorimer.gateway.conversation import Message

_MOVED_IMAGE = "[an image, which follows the tool results]"


def add_missing_results(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages, with a placeholder result after each tool call that has none.

    Both APIs reject a call without a result. A harness leaves one when it had asked only for a plan.
    """
    answered_ids = {message.answers for message in messages}
    for message in messages:
        yield message
        for call in message.calls:
            if call.id not in answered_ids:
                yield Message("tool", "not run", answers=call.id)


def format_for_openai(messages: Iterable[Message]) -> Iterator[Json]:
    """Yield the messages. A tool's result cannot hold an image in this API, so a user's message brings it.

    That message waits for the last result of a reply, because nothing may come between those.
    """
    for are_results, neighbours in groupby(messages, lambda message: message.role == "tool"):
        moved_parts: list[Json] = []
        for message in neighbours:
            if are_results and message.images:
                images = [part for part in message.split_content() if isinstance(part, Image)]
                heading = f"From the result of the tool call {message.answers}:"
                moved_parts.append(_format_openai_part(heading))
                moved_parts += map(_format_openai_part, images)
                yield _format_openai_message(message.replace_images(_MOVED_IMAGE))
            else:
                yield _format_openai_message(message)
        if moved_parts:
            yield {"role": "user", "content": moved_parts}


def format_for_anthropic(message: Message) -> Json:
    """Format one message. The API itself joins neighbouring messages of one role, but rejects empty text."""
    parts = [part for part in message.split_content() if isinstance(part, Image) or part.strip()]
    blocks = list(map(_format_anthropic_part, parts))
    if message.role == "tool":
        content = blocks if message.images else message.content
        blocks = [{"type": "tool_result", "tool_use_id": message.answers, "content": content}]
    for call in message.calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    role = "assistant" if message.role == "assistant" else "user"
    return {"role": role, "content": blocks or "(nothing)"}


def _format_openai_message(message: Message) -> Json:
    formatted: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.images:
        formatted["content"] = list(map(_format_openai_part, message.split_content()))
    if message.role == "tool":
        formatted["tool_call_id"] = message.answers
    if message.calls:
        formatted["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": orjson.dumps(call.arguments).decode()},
            }
            for call in message.calls
        ]
    return formatted


def _format_openai_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.encode_data_url()}}


def _format_anthropic_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.encode_base64()}
    return {"type": "image", "source": source}
