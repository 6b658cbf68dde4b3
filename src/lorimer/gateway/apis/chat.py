"""OpenAI's Chat Completions API."""

import time

import orjson

from lorimer.core.http import Json
from lorimer.gateway.apis.base import Fault, new_id, openai_error
from lorimer.gateway.apis.fields import Fields, Memo
from lorimer.gateway.apis.openai_tools import (
    arguments_text,
    freeform_text,
    freeform_tool,
    function_tool,
    max_tool_calls,
)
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
_FINISHES = {"end": "stop", "stop_sequence": "stop", "tool_calls": "tool_calls", "length": "length"}


class Chat:
    def __init__(self, body: Fields, memo: Memo) -> None:
        messages = body.read_each("messages", _message, memo)
        if not messages:
            raise body.mistake("messages", "expected at least one message")
        if body.count("n") not in (None, 1):
            raise body.mistake("n", "an episode takes one reply to a call; open an episode for each sample")
        if body.get("functions", list):
            raise body.mistake("functions", "this older form is not supported; use tools")
        self._freeform: set[str] = set()
        self.request = Request(
            messages,
            tuple(self._tool(one) for one in body.children("tools")),
            max_tokens=body.count("max_completion_tokens") or body.count("max_tokens"),
            stop=body.stops("stop"),
            max_tool_calls=max_tool_calls(body),
        )
        body.ignore_sampling()
        body.ignore("response_format", {"type": "text"})
        body.ignore("logprobs", False)
        body.ignore("logit_bias", {})
        self.ignored = body.ignored
        self.streams = bool(body.get("stream", bool))
        self._streams_usage = body.child("stream_options").get("include_usage", bool)
        self._head = {
            "id": new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": body.get("model", str) or MODEL_NAME,
        }

    def answer(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": self._said(reply.message), "finish_reason": _FINISHES[reply.finish]}
        choices = [choice | {"logprobs": None}]
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": _usage(reply)}

    def stream(self, reply: Reply) -> bytes:
        said = self._said(reply.message)
        calls = [{"tool_calls": [{"index": at, **one}]} for at, one in enumerate(said.pop("tool_calls", []))]
        steps = [*((delta, None) for delta in [said, *calls]), ({}, _FINISHES[reply.finish])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in steps
        ]
        if self._streams_usage:
            chunks.append({"choices": [], "usage": _usage(reply)})
        head = {**self._head, "object": "chat.completion.chunk"}
        return b"".join(
            b"data: %b\n\n" % data for data in [*(orjson.dumps(head | one) for one in chunks), b"[DONE]"]
        )

    @staticmethod
    def error(fault: Fault) -> Json:
        return openai_error(fault)

    def overflow(self, full: ContextFull) -> Fault:
        message = (
            f"This model's maximum context length is {full.limit} tokens. "
            f"However, your messages resulted in {full.tokens} tokens."
        )
        return Fault(400, "context_length_exceeded", message, "messages")

    def _tool(self, tool: Fields) -> Tool:
        if tool.choice("type", ("function", "custom")) == "function":
            return function_tool(tool.child("function"))
        custom = tool.child("custom")
        self._freeform.add(custom.need("name", str))
        return freeform_tool(custom, custom.child("format").child("grammar"))

    def _said(self, message: Message) -> Json:
        said: Json = {"role": "assistant", "content": message.content or (None if message.calls else "")}
        if message.reasoning:
            said["reasoning_content"] = message.reasoning
        if message.calls:
            said["tool_calls"] = [self._call(call) for call in message.calls]
        return said

    def _call(self, call: ToolCall) -> Json:
        if call.name in self._freeform:
            return {
                "id": call.id,
                "type": "custom",
                "custom": {"name": call.name, "input": freeform_text(call)},
            }
        function = {"name": call.name, "arguments": arguments_text(call)}
        return {"id": call.id, "type": "function", "function": function}


def _message(message: Fields) -> Message:
    role, content = _ROLES[message.choice("role", _ROLES)], message.text("content")
    if role == "assistant":
        return Message(role, content, tuple(map(_echoed_call, message.children("tool_calls"))))
    return Message(role, content, answers=message.need("tool_call_id", str) if role == "tool" else "")


def _echoed_call(call: Fields) -> ToolCall:
    call_id = call.get("id", str) or ""
    if call.get("type", str) == "custom":
        custom = call.child("custom")
        return ToolCall(custom.need("name", str), {"input": custom.need("input", str)}, call_id)
    function = call.child("function")
    return ToolCall(function.need("name", str), function.arguments("arguments"), call_id)


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
