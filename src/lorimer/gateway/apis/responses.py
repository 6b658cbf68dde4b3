"""This module implements OpenAI's Responses API.

No response is stored, so each request must carry its whole history.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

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

_NOT_STORED = "this server stores no responses; send the whole history as input"
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
# For each type of output item: the field that is streamed, and the name of the events that stream it.
_STREAMED_FIELDS = {
    "message": ("content", "output_text"),
    "reasoning": ("summary", "reasoning_summary_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class ResponsesApi(WireApi):
    """ResponsesApi serves the Responses API, which Codex speaks."""

    name = "responses"
    routes = (Route("/v1/responses"),)

    def claims(self, request: web.Request) -> bool:
        return False

    def find_keys(self, request: web.Request) -> Sequence[str]:
        return find_header_keys(request)

    def parse(self, path: str, body: Fields, cache: ParseCache) -> Exchange:
        return _ResponsesExchange(body, cache)

    def format_error(self, error: ApiError) -> Json:
        return format_openai_error(error)


class _ResponsesExchange:
    def __init__(self, body: Fields, cache: ParseCache) -> None:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if body.values.get(name):
                raise body.make_error(name, _NOT_STORED)
        if not body.values.get("input"):
            raise body.make_error("input", "this field is required")

        instructions = build_message("system", read_parts(body, "instructions"))
        messages = _parse_input(body, cache)
        if instructions.content:
            messages.insert(0, instructions)

        self._freeform_tools: set[str] = set()
        # The model sees one flat name for a tool in a namespace. This maps it back to its two parts.
        self._namespaced_tools: dict[str, Json] = {}
        self.request = Request(
            messages,
            tuple(self._parse_tools(body, namespace=None)),
            max_tokens=body.get_positive_int("max_output_tokens"),
            max_tool_calls=parse_max_tool_calls(body),
        )

        body.ignore_sampling_fields()
        body.get_child("text").ignore("format", {"type": "text"})

        self.is_streamed = bool(body.get("stream", bool))
        self._empty_response: Json = {
            "id": make_id("resp_"),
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

    def format_reply(self, reply: Reply) -> Json:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        output = list(self._format_items(reply.message))
        response = self._empty_response | {"status": "completed", "output": output, "usage": usage}
        if reply.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def format_stream(self, reply: Reply) -> bytes:
        response = self.format_reply(reply)
        item_events: list[Json] = []
        for index, item in enumerate(response["output"]):
            item_events += _stream_item(index, item)
        return self._encode_stream(item_events, response)

    def format_overflow(self, overflow: ContextFull) -> ApiError | bytes:
        message = (
            "Your input exceeds the context window of this model: "
            f"{overflow.tokens} > {overflow.limit} tokens."
        )
        if not self.is_streamed:
            return ApiError(400, "context_length_exceeded", message, "input")

        # Codex gives up on any 400. It recognises an overflow only as a failed response in the stream.
        error = {"code": "context_length_exceeded", "message": message}
        return self._encode_stream([], self._empty_response | {"status": "failed", "error": error})

    def _encode_stream(self, item_events: Iterable[Json], response: Json) -> bytes:
        events = [
            {"type": "response.created", "response": self._empty_response},
            {"type": "response.in_progress", "response": self._empty_response},
            *item_events,
            {"type": f"response.{response['status']}", "response": response},
        ]
        return encode_named_events(event | {"sequence_number": index} for index, event in enumerate(events))

    def _parse_tools(self, parent: Fields, namespace: str | None) -> Iterator[Tool]:
        for entry in parent.iter_children("tools"):
            tool_type = entry.require("type", str)
            if tool_type == "namespace" and namespace is None:
                yield from self._parse_tools(entry, entry.require("name", str))
            elif tool_type == "function":
                yield self._flatten_name(parse_function_tool(entry), namespace)
            elif tool_type == "custom":
                tool = self._flatten_name(parse_freeform_tool(entry, entry.get_child("format")), namespace)
                self._freeform_tools.add(tool.name)
                yield tool
            else:
                entry.ignored.append("hosted tools")

    def _flatten_name(self, tool: Tool, namespace: str | None) -> Tool:
        """Return the tool under the name that the model sees, and remember how to split that name."""
        if not namespace:
            return tool
        flat_name = _join_name(namespace, tool.name)
        self._namespaced_tools[flat_name] = {"namespace": namespace, "name": tool.name}
        return replace(tool, name=flat_name)

    def _format_items(self, message: Message) -> Iterator[Json]:
        if message.reasoning:
            summary = [{"type": "summary_text", "text": message.reasoning}]
            yield {"type": "reasoning", "id": make_id("rs_"), "summary": summary}
        if message.content or not message.calls:
            content = [{"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}]
            yield {
                "type": "message",
                "id": make_id("msg_"),
                "role": "assistant",
                "status": "incomplete" if message.truncated else "completed",
                "content": content,
            }
        for call in message.calls:
            yield self._format_call(call)

    def _format_call(self, call: ToolCall) -> Json:
        name_fields = self._namespaced_tools.get(call.name, {"name": call.name})
        common = {"call_id": call.id, "status": "completed", **name_fields}
        if call.name in self._freeform_tools:
            text = format_freeform_input(call)
            return {"type": "custom_tool_call", "id": make_id("ctc_"), **common, "input": text}
        return {"type": "function_call", "id": make_id("fc_"), **common, "arguments": format_arguments(call)}


def _join_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _parse_input(body: Fields, cache: ParseCache) -> list[Message]:
    """Convert the input to messages. One reply comes back as several items, which are joined again."""
    if isinstance(body.values["input"], str):
        return [Message("user", body.values["input"])]

    items = filter(None, body.convert_items("input", _parse_item, cache))
    messages: list[Message] = []
    for role, group in groupby(items, key=lambda item: item.role):
        neighbours = list(group)
        if role == "assistant" and len(neighbours) > 1:
            content = "\n".join(item.content for item in neighbours if item.content)
            calls = tuple(call for item in neighbours for call in item.calls)
            messages.append(Message(role, content, calls))
        else:
            messages += neighbours

    if not messages:
        raise body.make_error("input", "expected at least one message")
    return messages


def _parse_item(item: Fields) -> Message | None:
    """Convert one input item, or return None for a type of item that is ignored."""
    item_type = item.get("type", str) or "message"
    if item_type == "message":
        return build_message(_ROLES[item.require_choice("role", _ROLES)], read_parts(item, "content"))
    if item_type in ("function_call", "custom_tool_call"):
        name = _join_name(item.get("namespace", str), item.require("name", str))
        if item_type == "function_call":
            arguments = item.get_arguments("arguments")
        else:
            arguments = {"input": item.require("input", str)}
        return Message("assistant", "", (ToolCall(name, arguments, item.require("call_id", str)),))
    if item_type in ("function_call_output", "custom_tool_call_output"):
        return build_message("tool", read_parts(item, "output"), answers=item.get("call_id", str) or "")
    if item_type == "reasoning":
        return Message("assistant", "")
    if item_type == "item_reference":
        raise item.make_error("type", _NOT_STORED)

    item.ignored.append("input items")
    return None


def _stream_item(index: int, item: Json) -> Iterator[Json]:
    """Yield the events that stream one output item.

    The official client needs every one of them. Codex reads only `output_item.done`.
    """
    field, event_name = _STREAMED_FIELDS[item["type"]]
    value = item[field]
    location = {"item_id": item["id"], "output_index": index}
    empty_item = item | {field: "" if isinstance(value, str) else [], "status": "in_progress"}

    yield {"type": "response.output_item.added", "output_index": index, "item": empty_item}
    if isinstance(value, str):
        yield {"type": f"response.{event_name}.delta", **location, "delta": value}
        yield {"type": f"response.{event_name}.done", **location, "name": item["name"], field: value}
    else:
        (part,) = value
        part_name = "content_part" if field == "content" else "reasoning_summary_part"
        location[f"{field}_index"] = 0
        yield {"type": f"response.{part_name}.added", **location, "part": part | {"text": ""}}
        yield {"type": f"response.{event_name}.delta", **location, "delta": part["text"], "logprobs": []}
        yield {"type": f"response.{event_name}.done", **location, "text": part["text"], "logprobs": []}
        yield {"type": f"response.{part_name}.done", **location, "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
