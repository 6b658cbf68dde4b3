"""This module implements Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

import orjson
from aiohttp import web

from lorimer.core.http import Json
from lorimer.gateway.apis.base import (
    ApiError,
    Exchange,
    Route,
    WireApi,
    encode_named_events,
    find_header_keys,
    make_id,
)
from lorimer.gateway.apis.content import build_message, read_part, read_parts
from lorimer.gateway.apis.parsing import Fields, ParseCache
from lorimer.gateway.conversation import Message, Reply, Request, Role, Tool, ToolCall
from lorimer.gateway.recording import ContextFull
from lorimer.inference.engine import MODEL_NAME

# Claude Code starts its system prompt with a line that differs from request to request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_STOP_REASONS = {
    "end": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}


class MessagesApi(WireApi):
    """MessagesApi serves the Messages API, which Claude Code speaks."""

    name = "messages"
    routes = (
        Route("/v1/messages"),
        Route("/v1/messages/count_tokens", format_token_count=lambda count: {"input_tokens": count}),
    )

    def claims(self, request: web.Request) -> bool:
        return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers

    def find_keys(self, request: web.Request) -> Sequence[str]:
        return find_header_keys(request)

    def parse(self, path: str, body: Fields, cache: ParseCache) -> Exchange:
        return _MessagesExchange(body, cache)

    def format_error(self, error: ApiError) -> Json:
        error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": error.message}}


class _MessagesExchange:
    def __init__(self, body: Fields, cache: ParseCache) -> None:
        system = _BILLING_LINE.sub("", build_message("system", read_parts(body, "system")).content)
        messages = list(chain.from_iterable(body.convert_items("messages", _parse_message, cache)))
        if not messages:
            raise body.make_error("messages", "expected at least one message")
        if system:
            messages.insert(0, Message("system", system))

        max_tool_calls = _parse_max_tool_calls(body.get_child("tool_choice"))
        self.request = Request(
            messages,
            tuple(_parse_tools(body)),
            max_tokens=body.get_positive_int("max_tokens"),
            stop=body.get_stop_sequences("stop_sequences"),
            max_tool_calls=max_tool_calls,
        )

        body.ignore_sampling_fields()
        body.get_child("output_config").ignore("format")

        self.is_streamed = bool(body.get("stream", bool))
        self._shows_thinking = body.get_child("thinking").get("type", str) not in (None, "disabled")
        self._model = body.get("model", str) or MODEL_NAME

    def format_reply(self, reply: Reply) -> Json:
        return {
            "id": make_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(self._format_blocks(reply.message)),
            "stop_reason": _STOP_REASONS[reply.finish],
            "stop_sequence": reply.stop_sequence,
            # Cached tokens are not reported, because this API would take them out of `input_tokens`.
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def format_stream(self, reply: Reply) -> bytes:
        message = self.format_reply(reply)
        empty_message: Json = message | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": message["usage"] | {"output_tokens": 0},
        }
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}

        events: list[Json] = [{"type": "message_start", "message": empty_message}]
        for index, block in enumerate(message["content"]):
            events += _stream_block(index, block)
        events.append({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        events.append({"type": "message_stop"})
        return encode_named_events(events)

    def format_overflow(self, overflow: ContextFull) -> ApiError:
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.limit - 1} maximum"
        return ApiError(400, "context_length_exceeded", message)

    def _format_blocks(self, message: Message) -> Iterator[Json]:
        if message.reasoning and self._shows_thinking:
            yield {"type": "thinking", "thinking": message.reasoning, "signature": "unsigned"}
        if message.content or not message.calls:
            yield {"type": "text", "text": message.content}
        for call in message.calls:
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _parse_max_tool_calls(tool_choice: Fields) -> int | None:
    tool_choice.ignore("type", "auto", "none")
    allows_only_one = tool_choice.get("disable_parallel_tool_use", bool)
    if tool_choice.get("type", str) == "none":
        return 0
    return 1 if allows_only_one else None


def _parse_tools(body: Fields) -> Iterator[Tool]:
    for tool in body.iter_children("tools"):
        if tool.get("type", str) not in (None, "custom"):
            body.ignored.append("hosted tools")
            continue
        name = tool.require("name", str)
        yield Tool(name, tool.get("description", str) or "", tool.get_object("input_schema"))


def _parse_message(message: Fields) -> list[Message]:
    """Convert one message. This API puts tool results inside a user's message, so it may become several."""
    role = _ROLES[message.require_choice("role", _ROLES)]
    if not isinstance(message.values.get("content"), list):
        return [Message(role, message.require("content", str))]

    parts = []
    calls = []
    messages = []
    for block in message.iter_children("content"):
        block_type = block.require("type", str)
        if block_type == "tool_use":
            name = block.require("name", str)
            calls.append(ToolCall(name, block.get_object("input"), block.require("id", str)))
        elif block_type == "tool_result":
            result = read_parts(block, "content")
            messages.append(build_message("tool", result, answers=block.require("tool_use_id", str)))
        elif block_type not in ("thinking", "redacted_thinking"):
            parts.append(read_part(block))

    if any(parts) or not messages:
        messages.append(build_message(role, parts, tuple(calls) if role == "assistant" else ()))
    return messages


def _stream_block(index: int, block: Json) -> Iterator[Json]:
    """Yield the events that open one content block, fill it and close it."""
    empty_fields: Json
    if block["type"] == "tool_use":
        empty_fields = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
    else:
        empty_fields = {name: "" for name in block if name != "type"}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty_fields]

    yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}
