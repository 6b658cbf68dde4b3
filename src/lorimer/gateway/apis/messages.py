"""Anthropic's Messages API."""

import re
from collections.abc import Iterator

import orjson

from lorimer.core.http import Json
from lorimer.gateway.apis.base import Fault, named_events, new_id
from lorimer.gateway.apis.fields import Fields, Memo
from lorimer.gateway.conversation import Message, Reply, Request, Role, Tool, ToolCall
from lorimer.gateway.recording import ContextFull
from lorimer.inference.engine import MODEL_NAME

# Claude Code starts its system prompt with a line that differs from request to request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_FINISHES = {
    "end": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class Messages:
    def __init__(self, body: Fields, memo: Memo) -> None:
        system = _BILLING_LINE.sub("", body.text("system"))
        messages = [message for read in body.read_each("messages", _messages, memo) for message in read]
        if not messages:
            raise body.mistake("messages", "expected at least one message")
        choice = body.child("tool_choice")
        choice.ignore("type", "auto", "none")
        one_at_most = 1 if choice.get("disable_parallel_tool_use", bool) else None
        self.request = Request(
            [Message("system", system), *messages] if system else messages,
            tuple(_tools(body)),
            max_tokens=body.count("max_tokens"),
            stop=body.stops("stop_sequences"),
            max_tool_calls=0 if choice.get("type", str) == "none" else one_at_most,
        )
        body.ignore_sampling()
        body.child("output_config").ignore("format")
        self.ignored = body.ignored
        self.streams = bool(body.get("stream", bool))
        self._shows_thinking = body.child("thinking").get("type", str) not in (None, "disabled")
        self._model = body.get("model", str) or MODEL_NAME

    def answer(self, reply: Reply) -> Json:
        """No cached share is reported: here it would have to be taken out of `input_tokens`."""
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(self._blocks(reply.message)),
            "stop_reason": _FINISHES[reply.finish],
            "stop_sequence": reply.stop_sequence,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def stream(self, reply: Reply) -> bytes:
        whole = self.answer(reply)
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = (
            whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        )
        return named_events(
            [
                {"type": "message_start", "message": begun},
                *(event for at, block in enumerate(whole["content"]) for event in _block_events(at, block)),
                {"type": "message_delta", "delta": ending, "usage": whole["usage"]},
                {"type": "message_stop"},
            ]
        )

    def overflow(self, full: ContextFull) -> Fault:
        message = f"prompt is too long: {full.tokens} tokens > {full.limit - 1} maximum"
        return Fault(400, "context_length_exceeded", message)

    @staticmethod
    def error(fault: Fault) -> Json:
        kind = _ERRORS.get(fault.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": fault.message}}

    def _blocks(self, message: Message) -> Iterator[Json]:
        if message.reasoning and self._shows_thinking:
            yield {"type": "thinking", "thinking": message.reasoning, "signature": "unsigned"}
        if message.content or not message.calls:
            yield {"type": "text", "text": message.content}
        for call in message.calls:
            yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _block_events(index: int, block: Json) -> Iterator[Json]:
    empty: Json
    if block["type"] == "tool_use":
        empty = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
    else:
        empty = {name: "" for name in block if name != "type"}
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
    yield {"type": "content_block_start", "index": index, "content_block": block | empty}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def _tools(body: Fields) -> Iterator[Tool]:
    for tool in body.children("tools"):
        if tool.get("type", str) in (None, "custom"):
            yield Tool(tool.need("name", str), tool.get("description", str) or "", tool.tree("input_schema"))
        else:
            body.ignored.append("hosted tools")


def _messages(message: Fields) -> list[Message]:
    """Tool results travel inside a user's message here, and are messages of their own for us."""
    role = _ROLES[message.choice("role", _ROLES)]
    if not isinstance(message.values.get("content"), list):
        return [Message(role, message.need("content", str))]
    texts, calls, messages = [], [], []
    for block in message.children("content"):
        kind = block.need("type", str)
        if kind == "tool_use":
            calls.append(ToolCall(block.need("name", str), block.tree("input"), block.need("id", str)))
        elif kind == "tool_result":
            messages.append(Message("tool", block.text("content"), answers=block.need("tool_use_id", str)))
        elif kind not in ("thinking", "redacted_thinking"):
            texts.append(block.as_text())
    if any(texts) or not messages:
        said = "\n".join(filter(None, texts))
        messages.append(Message(role, said, tuple(calls) if role == "assistant" else ()))
    return messages
