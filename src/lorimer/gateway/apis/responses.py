"""OpenAI's Responses API, without stored responses: each request carries its whole history."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from lorimer.core.http import Json
from lorimer.gateway.apis.base import Fault, named_events, new_id, openai_error
from lorimer.gateway.apis.fields import Fields, Memo
from lorimer.gateway.apis.openai_tools import (
    arguments_text,
    freeform_text,
    freeform_tool,
    function_tool,
    max_tool_calls,
)
from lorimer.gateway.apis.responses_events import item_events
from lorimer.gateway.conversation import Message, Reply, Request, Role, Tool, ToolCall
from lorimer.gateway.recording import ContextFull
from lorimer.inference.engine import MODEL_NAME

_NOT_STORED = "this server stores no responses; send the whole history as input"


class Responses:
    def __init__(self, body: Fields, memo: Memo) -> None:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if body.values.get(name):
                raise body.mistake(name, _NOT_STORED)
        if not body.values.get("input"):
            raise body.mistake("input", "this field is required")
        instructions = body.text("instructions")
        self._freeform: set[str] = set()
        self._addresses: dict[str, Json] = {}
        self.request = Request(
            [*([Message("system", instructions)] if instructions else []), *_input(body, memo)],
            tuple(self._tools(body, None)),
            max_tokens=body.count("max_output_tokens"),
            max_tool_calls=max_tool_calls(body),
        )
        body.ignore_sampling()
        body.child("text").ignore("format", {"type": "text"})
        self.ignored = body.ignored
        self.streams = bool(body.get("stream", bool))
        self._head: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.get("model", str) or MODEL_NAME,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": self.request.max_tool_calls is None,
            "tool_choice": "none" if self.request.max_tool_calls == 0 else "auto",
            "tools": [],
            "store": False,
        }

    def answer(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        response = self._head | {
            "status": "completed",
            "output": list(self._output(reply.message)),
            "usage": usage,
        }
        if reply.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def stream(self, reply: Reply) -> bytes:
        response = self.answer(reply)
        events = (event for at, item in enumerate(response["output"]) for event in item_events(at, item))
        return self._events(events, response)

    @staticmethod
    def error(fault: Fault) -> Json:
        return openai_error(fault)

    def overflow(self, full: ContextFull) -> Fault | bytes:
        """Codex gives up on any 400. It knows an overflow only as a failed response in the stream."""
        message = f"Your input exceeds the context window of this model: {full.tokens} > {full.limit} tokens."
        if not self.streams:
            return Fault(400, "context_length_exceeded", message, "input")
        error = {"code": "context_length_exceeded", "message": message}
        return self._events([], self._head | {"status": "failed", "error": error})

    def _events(self, middle: Iterable[Json], response: Json) -> bytes:
        events = [
            {"type": "response.created", "response": self._head},
            {"type": "response.in_progress", "response": self._head},
            *middle,
            {"type": f"response.{response['status']}", "response": response},
        ]
        return named_events(event | {"sequence_number": at} for at, event in enumerate(events))

    def _tools(self, holder: Fields, namespace: str | None) -> Iterator[Tool]:
        for entry in holder.children("tools"):
            kind = entry.need("type", str)
            if kind == "namespace" and namespace is None:
                yield from self._tools(entry, entry.need("name", str))
            elif kind in ("function", "custom"):
                tool = (
                    function_tool(entry)
                    if kind == "function"
                    else freeform_tool(entry, entry.child("format"))
                )
                name = _full_name(namespace, tool.name)
                if namespace:
                    self._addresses[name] = {"namespace": namespace, "name": tool.name}
                if kind == "custom":
                    self._freeform.add(name)
                yield replace(tool, name=name)
            else:
                entry.ignored.append("hosted tools")

    def _output(self, message: Message) -> Iterator[Json]:
        if message.reasoning:
            summary = [{"type": "summary_text", "text": message.reasoning}]
            yield {"type": "reasoning", "id": new_id("rs_"), "summary": summary}
        if message.content or not message.calls:
            content = [{"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}]
            yield {
                "type": "message",
                "id": new_id("msg_"),
                "role": "assistant",
                "status": "incomplete" if message.truncated else "completed",
                "content": content,
            }
        for call in message.calls:
            item = {
                "call_id": call.id,
                "status": "completed",
                **self._addresses.get(call.name, {"name": call.name}),
            }
            if call.name in self._freeform:
                yield {"type": "custom_tool_call", "id": new_id("ctc_"), **item, "input": freeform_text(call)}
            else:
                yield {
                    "type": "function_call",
                    "id": new_id("fc_"),
                    **item,
                    "arguments": arguments_text(call),
                }


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _input(body: Fields, memo: Memo) -> list[Message]:
    """One reply comes back as several items, which are joined again."""
    if isinstance(body.values["input"], str):
        return [Message("user", body.values["input"])]
    messages: list[Message] = []
    for role, run in groupby(filter(None, body.read_each("input", _item, memo)), key=lambda one: one.role):
        items = list(run)
        if role == "assistant" and len(items) > 1:
            said = "\n".join(item.content for item in items if item.content)
            items = [Message(role, said, tuple(call for item in items for call in item.calls))]
        messages += items
    if not messages:
        raise body.mistake("input", "expected at least one message")
    return messages


def _item(item: Fields) -> Message | None:
    kind = item.get("type", str) or "message"
    if kind == "message":
        role = item.choice("role", ("system", "developer", "user", "assistant"))
        speaker: Role = "user" if role == "user" else "assistant" if role == "assistant" else "system"
        return Message(speaker, item.text("content"))
    if kind in ("function_call", "custom_tool_call"):
        name = _full_name(item.get("namespace", str), item.need("name", str))
        arguments = (
            item.arguments("arguments") if kind == "function_call" else {"input": item.need("input", str)}
        )
        return Message("assistant", "", (ToolCall(name, arguments, item.need("call_id", str)),))
    if kind in ("function_call_output", "custom_tool_call_output"):
        return Message("tool", item.text("output"), answers=item.get("call_id", str) or "")
    if kind == "reasoning":
        return Message("assistant", "")
    if kind == "item_reference":
        raise item.mistake("type", _NOT_STORED)
    item.ignored.append("input items")
    return None
