"""This module calls an external model, at an endpoint that is compatible with OpenAI's or Anthropic's.

Here Lorimer is the client, through the makers' own libraries. Those are slow to import, so each function
imports what it needs.
"""

import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import orjson

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.core.redaction import redact, register_secret
from lorimer.gateway.apis.content import build_message, read_parts
from lorimer.gateway.apis.parsing import BadRequest, Fields
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, make_text_schema
from lorimer.gateway.formats.base import parse_json
from lorimer.gateway.settings import EndpointConfig

_DEFAULT_RETRIES = 4
_TIMEOUT_SECONDS = 600
# These statuses blame the one request, and not the endpoint or the key.
_REQUEST_ERROR_STATUSES = (400, 403, 413, 422)
# In Anthropic's API, input_tokens leaves out the part of the prompt that is cached.
_ANTHROPIC_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class RequestRefused(InfrastructureError):
    """An external model failed on one request. Other requests may well get an answer."""


@dataclass(frozen=True)
class ExternalReply:
    """An ExternalReply is an external model's message, with token counts that are 0 if it gave none.

    `is_cut` says whether a limit on tokens truncated the message.
    """

    message: Message
    input_tokens: int
    output_tokens: int
    is_cut: bool


@dataclass(frozen=True)
class ExternalModel:
    """An ExternalModel is a client of one endpoint. Its errors name the config's `section` that set it up."""

    config: EndpointConfig
    section: str
    temperature: float = 1.0

    async def ask(self, request: Request, retries: int = _DEFAULT_RETRIES) -> ExternalReply:
        """Return the model's reply. The libraries retry 408, 409, 429 and 5xx, and heed Retry-After."""
        import anthropic
        import openai

        client_options = {"api_key": self._read_key(), "max_retries": retries, "timeout": _TIMEOUT_SECONDS}
        try:
            if self.config.api == "anthropic":
                return await self._ask_anthropic(request, client_options)
            return await self._ask_openai(request, client_options)
        except (openai.APIError, anthropic.APIError, BadRequest) as error:
            cause = redact(first_line(error))[:300]
            message = f"{self.section}: the model at {self.config.url} failed: {cause}"
            timed_out = isinstance(error, openai.APITimeoutError | anthropic.APITimeoutError)
            was_malformed = isinstance(error, BadRequest)
            if timed_out or was_malformed or getattr(error, "status_code", 0) in _REQUEST_ERROR_STATUSES:
                raise RequestRefused(message) from error
            raise InfrastructureError(message) from error

    def _read_key(self) -> str:
        variable = self.config.api_key_env
        if not variable:
            # Given None, the libraries would send the user's key for OpenAI's or Anthropic's own servers.
            return "none"
        if not os.environ.get(variable):
            raise InputError(f"{self.section}: the key's environment variable {variable} is not set")
        register_secret(variable)  # An endpoint's error may quote the key.
        return os.environ[variable]

    def _build_sampling_fields(self, request: Request, stop_field: str) -> dict[str, Any]:
        """Return the sampling fields that differ from their defaults. Some models reject them outright."""
        fields: dict[str, Any] = {}
        if self.temperature != 1:
            fields["temperature"] = self.temperature
        if request.stop:
            fields[stop_field] = list(request.stop)
        return fields

    async def _ask_openai(self, request: Request, client_options: dict[str, Any]) -> ExternalReply:
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        arguments: dict[str, Any] = {
            "model": self.config.model,
            "max_completion_tokens": request.max_tokens or self.config.max_tokens,
            "messages": [_format_for_openai(message) for message in _add_missing_results(request.messages)],
            "extra_body": self._build_sampling_fields(request, "stop"),
        }
        if request.tools:
            functions = [_format_tool(tool, "parameters") for tool in request.tools]
            arguments["tools"] = [{"type": "function", "function": function} for function in functions]

        http_client = DefaultAsyncHttpxClient(verify=_get_ssl_context())
        async with AsyncOpenAI(base_url=self.config.url, http_client=http_client, **client_options) as client:
            response = await client.chat.completions.with_raw_response.create(**arguments)
        return _parse_openai_reply(Fields.parse(response.http_response.content))

    async def _ask_anthropic(self, request: Request, client_options: dict[str, Any]) -> ExternalReply:
        from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

        messages = list(_add_missing_results(request.messages))
        system_count = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
        arguments: dict[str, Any] = {
            "model": self.config.model,
            "max_tokens": request.max_tokens or self.config.max_tokens,
            "messages": [_format_for_anthropic(message) for message in messages[system_count:]],
            "extra_body": self._build_sampling_fields(request, "stop_sequences"),
        }
        if system_count:
            arguments["system"] = "\n".join(message.content for message in messages[:system_count])
        if request.tools:
            arguments["tools"] = [_format_tool(tool, "input_schema") for tool in request.tools]

        url = self.config.url.rstrip("/").removesuffix("/v1")
        http_client = DefaultAsyncHttpxClient(verify=_get_ssl_context())
        async with AsyncAnthropic(base_url=url, http_client=http_client, **client_options) as client:
            response = await client.messages.with_raw_response.create(**arguments)
        return _parse_anthropic_reply(Fields.parse(response.http_response.content))


def _get_ssl_context() -> ssl.SSLContext:
    """Return a shared TLS context. Each client would load the certificates anew, and block every episode."""
    return _create_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _create_ssl_context(*_cache_key: str | None) -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


def _add_missing_results(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages, with a placeholder result after each tool call that has none.

    Both APIs reject a call without a result. A harness leaves one when it had asked only for a plan.
    """
    answered_ids = {message.answers for message in messages}
    for message in messages:
        yield message
        for call in message.calls:
            if call.id not in answered_ids:
                yield Message("tool", "not run", answers=call.id)


def _format_tool(tool: Tool, schema_field: str) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        schema_field: tool.schema or make_text_schema(),
    }


def _format_for_openai(message: Message) -> dict[str, Any]:
    formatted: dict[str, Any] = {"role": message.role, "content": message.content}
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


def _format_for_anthropic(message: Message) -> dict[str, Any]:
    """Format one message. The API itself joins neighbouring messages of one role, but rejects empty text."""
    blocks: list[dict[str, Any]] = []
    if message.role == "tool":
        blocks.append({"type": "tool_result", "tool_use_id": message.answers, "content": message.content})
    else:
        if message.content.strip():
            blocks.append({"type": "text", "text": message.content})
        for call in message.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    role = "assistant" if message.role == "assistant" else "user"
    return {"role": role, "content": blocks or "(nothing)"}


def _parse_openai_reply(body: Fields) -> ExternalReply:
    choice = next(body.iter_children("choices"), None)
    if choice is None:
        raise BadRequest("choices", "its answer has none")
    reply = choice.get_child("message")
    is_cut = choice.get("finish_reason", str) == "length"

    functions = [call.get_child("function") for call in reply.iter_children("tool_calls")]
    if is_cut and functions and not _has_complete_arguments(functions[-1]):
        functions.pop()
    calls = tuple(
        ToolCall(function.require("name", str), function.get_arguments("arguments")) for function in functions
    )

    reasoning = reply.get("reasoning_content", str) or reply.get("reasoning", str) or ""
    text = build_message("assistant", read_parts(reply, "content")).content
    message = Message("assistant", text, calls, reasoning, truncated=is_cut)
    return ExternalReply(
        message, _get_usage(body, "prompt_tokens"), _get_usage(body, "completion_tokens"), is_cut
    )


def _parse_anthropic_reply(body: Fields) -> ExternalReply:
    body.require("content", list)
    blocks = list(body.iter_children("content"))
    is_cut = body.get("stop_reason", str) in ("max_tokens", "model_context_window_exceeded")
    if is_cut and blocks and blocks[-1].require("type", str) == "tool_use":
        blocks.pop()  # Its input is valid JSON, but holds only what had been written before the cut.

    texts = []
    calls = []
    thoughts = []
    for block in blocks:
        block_type = block.require("type", str)
        if block_type == "text":
            texts.append(block.require("text", str))
        elif block_type == "tool_use":
            calls.append(ToolCall(block.require("name", str), block.get_object("input")))
        elif block_type == "thinking":
            thoughts.append(block.require("thinking", str))

    message = Message("assistant", "\n".join(texts), tuple(calls), "\n".join(thoughts), truncated=is_cut)
    input_tokens = sum(_get_usage(body, name) for name in _ANTHROPIC_INPUT_COUNTS)
    return ExternalReply(message, input_tokens, _get_usage(body, "output_tokens"), is_cut)


def _has_complete_arguments(function: Fields) -> bool:
    arguments = function.values.get("arguments")
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    return isinstance(arguments, dict)


def _get_usage(body: Fields, name: str) -> int:
    return body.get_child("usage").get(name, int) or 0
