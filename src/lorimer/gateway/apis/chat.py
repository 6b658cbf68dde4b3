"""This module implements OpenAI's Chat Completions API."""

import time
from collections.abc import Sequence

import orjson
from aiohttp import web

from lorimer.core.http import Json
from lorimer.gateway.apis.base import ApiError, Exchange, Route, WireApi, find_header_keys, make_id
from lorimer.gateway.apis.content import build_message, read_parts
from lorimer.gateway.apis.openai_common import (
    format_arguments,
    format_freeform_input,
    format_openai_error,
    parse_freeform_tool,
    parse_function_tool,
    parse_max_tool_calls,
)
from lorimer.gateway.apis.parsing import Fields, ParseCache
from lorimer.gateway.conversation import Message, Reply, Request, Role, Tool, ToolCall
from lorimer.gateway.recording import ContextFull
from lorimer.inference.engine import MODEL_NAME

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_FINISH_REASONS = {"end": "stop", "stop_sequence": "stop", "tool_calls": "tool_calls", "length": "length"}


class ChatApi(WireApi):
    """ChatApi serves Chat Completions, which most harnesses speak."""

    name = "chat"
    routes = (Route("/v1/chat/completions"),)

    def claims(self, request: web.Request) -> bool:
        return False

    def find_keys(self, request: web.Request) -> Sequence[str]:
        return find_header_keys(request)

    def parse(self, path: str, body: Fields, cache: ParseCache) -> Exchange:
        return _ChatExchange(body, cache)

    def format_error(self, error: ApiError) -> Json:
        return format_openai_error(error)


class _ChatExchange:
    def __init__(self, body: Fields, cache: ParseCache) -> None:
        messages = body.convert_items("messages", _parse_message, cache)
        if not messages:
            raise body.make_error("messages", "expected at least one message")
        if body.get_positive_int("n") not in (None, 1):
            raise body.make_error("n", "a model call gets one reply; open an episode for each sample")
        if body.get("functions", list):
            raise body.make_error("functions", "this older form is not supported; use tools")

        self._freeform_tools: set[str] = set()
        self.request = Request(
            messages,
            tuple(self._parse_tool(tool) for tool in body.iter_children("tools")),
            max_tokens=body.get_positive_int("max_completion_tokens") or body.get_positive_int("max_tokens"),
            stop=body.get_stop_sequences("stop"),
            max_tool_calls=parse_max_tool_calls(body),
        )

        body.ignore_sampling_fields()
        body.ignore("response_format", {"type": "text"})
        body.ignore("logprobs", False)
        body.ignore("logit_bias", {})

        self.is_streamed = bool(body.get("stream", bool))
        self._streams_usage = body.get_child("stream_options").get("include_usage", bool)
        self._envelope = {
            "id": make_id("chatcmpl-"),
            "created": int(time.time()),
            "model": body.get("model", str) or MODEL_NAME,
        }

    def format_reply(self, reply: Reply) -> Json:
        choice = {
            "index": 0,
            "message": self._format_message(reply.message),
            "finish_reason": _FINISH_REASONS[reply.finish],
            "logprobs": None,
        }
        usage = _format_usage(reply)
        return {**self._envelope, "object": "chat.completion", "choices": [choice], "usage": usage}

    def format_stream(self, reply: Reply) -> bytes:
        message = self._format_message(reply.message)
        calls = message.pop("tool_calls", [])

        chunks = [_make_chunk(message)]
        for index, call in enumerate(calls):
            chunks.append(_make_chunk({"tool_calls": [{"index": index, **call}]}))
        chunks.append(_make_chunk({}, _FINISH_REASONS[reply.finish]))
        if self._streams_usage:
            chunks.append({"choices": [], "usage": _format_usage(reply)})

        envelope = {**self._envelope, "object": "chat.completion.chunk"}
        payloads = [orjson.dumps(envelope | chunk) for chunk in chunks]
        return b"".join(b"data: %b\n\n" % payload for payload in [*payloads, b"[DONE]"])

    def format_overflow(self, overflow: ContextFull) -> ApiError:
        message = (
            f"This model's maximum context length is {overflow.limit} tokens. "
            f"However, your messages resulted in {overflow.tokens} tokens."
        )
        return ApiError(400, "context_length_exceeded", message, "messages")

    def _parse_tool(self, tool: Fields) -> Tool:
        if tool.require_choice("type", ("function", "custom")) == "function":
            return parse_function_tool(tool.get_child("function"))
        custom = tool.get_child("custom")
        self._freeform_tools.add(custom.require("name", str))
        return parse_freeform_tool(custom, custom.get_child("format").get_child("grammar"))

    def _format_message(self, message: Message) -> Json:
        has_only_calls = bool(message.calls) and not message.content
        formatted: Json = {"role": "assistant", "content": None if has_only_calls else message.content}
        if message.reasoning:
            formatted["reasoning_content"] = message.reasoning
        if message.calls:
            formatted["tool_calls"] = [self._format_call(call) for call in message.calls]
        return formatted

    def _format_call(self, call: ToolCall) -> Json:
        if call.name in self._freeform_tools:
            custom = {"name": call.name, "input": format_freeform_input(call)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": format_arguments(call)}
        return {"id": call.id, "type": "function", "function": function}


def _parse_message(message: Fields) -> Message:
    role = _ROLES[message.require_choice("role", _ROLES)]
    parts = read_parts(message, "content")
    if role == "assistant":
        return build_message(role, parts, tuple(map(_parse_call, message.iter_children("tool_calls"))))
    if role == "tool":
        return build_message(role, parts, answers=message.require("tool_call_id", str))
    return build_message(role, parts)


def _parse_call(call: Fields) -> ToolCall:
    call_id = call.get("id", str) or ""
    if call.get("type", str) == "custom":
        custom = call.get_child("custom")
        return ToolCall(custom.require("name", str), {"input": custom.require("input", str)}, call_id)
    function = call.get_child("function")
    return ToolCall(function.require("name", str), function.get_arguments("arguments"), call_id)


def _make_chunk(delta: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _format_usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
