"""This module calls an external model, at an endpoint that is compatible with OpenAI's or Anthropic's.

Here Lorimer is the client, through the makers' own libraries. Those are slow to import, so each function
imports what it needs.
"""

import os
import re
import ssl
from dataclasses import dataclass, replace
from functools import cache
from http import HTTPStatus
from typing import Any

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.core.redaction import redact, register_secret
from lorimer.gateway.apis.content import build_message, read_parts
from lorimer.gateway.apis.parsing import BadRequest, Fields
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, make_text_schema
from lorimer.gateway.external_messages import (
    add_missing_results,
    format_for_anthropic,
    format_for_openai,
)
from lorimer.gateway.formats.base import parse_json
from lorimer.gateway.prompt_images import omit_images
from lorimer.gateway.settings import EndpointConfig

_DEFAULT_RETRIES = 4
_TIMEOUT_SECONDS = 600
# These statuses blame the one request, and not the endpoint or the key.
_REQUEST_ERROR_STATUSES = (400, 403, 413, 422)
# A server that reads text only answers an image with one of these, or with a 500 that names the cause.
_IMAGE_ERROR_STATUSES = (400, 404, 415, 422)
_IMAGE_MESSAGE = re.compile(r"image|multi-?modal|vision", re.IGNORECASE)
# These are the words of OpenAI, Anthropic, vLLM, SGLang and llama.cpp.
_OVERFLOW_MESSAGE = re.compile(
    r"context[ _](length|window|size)|prompt is too long|maximum model length", re.IGNORECASE
)
# In Anthropic's API, input_tokens leaves out the part of the prompt that is cached.
_ANTHROPIC_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class RequestRefused(InfrastructureError):
    """An external model failed on one request. Other requests may well get an answer."""


def is_context_overflow(error: Exception) -> bool:
    """Say whether an external model rejected a request because its prompt was too long."""
    return bool(_OVERFLOW_MESSAGE.search(str(error)))


@dataclass(frozen=True)
class ExternalReply:
    """An ExternalReply is an external model's message, with token counts that are 0 if it gave none.

    `is_cut` says whether a limit on tokens truncated the message. `unseen_images` names the images of the
    request for which the model got only a note.
    """

    message: Message
    input_tokens: int
    output_tokens: int
    is_cut: bool
    unseen_images: frozenset[str] = frozenset()


class ExternalModel:
    """An ExternalModel is a client of one endpoint. Its errors name the config's `section` that set it up."""

    def __init__(self, config: EndpointConfig, section: str, temperature: float = 1.0) -> None:
        self.config = config
        self.section = section
        self.temperature = temperature
        self.takes_images = config.images  # None until the endpoint has shown it

    async def ask(self, request: Request, retries: int = _DEFAULT_RETRIES) -> ExternalReply:
        """Return the model's reply. The libraries retry 408, 409, 429 and 5xx, and heed Retry-After.

        An endpoint reads text only if it refuses images before it has taken any, and answers without them.
        """
        if not any(message.images for message in request.messages):
            return await self._send(request, retries)
        if self.takes_images is False:
            return await self._send_without_images(request, retries)

        try:
            reply = await self._send(request, retries)
        except InfrastructureError as error:
            if not _may_be_about_images(error):
                raise
            if self.takes_images:
                raise RequestRefused(self._explain_image_error(error)) from error
            reply = await self._send_without_images(request, retries)
            self.takes_images = bool(self.takes_images)  # It may have taken another call's meanwhile.
            return reply
        self.takes_images = True
        return reply

    def _explain_image_error(self, error: InfrastructureError) -> str:
        if self.config.images:
            return (
                f"{error}. The request had images; if it reads text only, set {self.section}.images to false"
            )
        return f"{error}. The request had images, which may be too many or too large for it"

    async def _send_without_images(self, request: Request, retries: int) -> ExternalReply:
        names = frozenset(image.name for message in request.messages for image in message.images)
        reply = await self._send(replace(request, messages=list(map(omit_images, request.messages))), retries)
        return replace(reply, unseen_images=names)

    async def _send(self, request: Request, retries: int) -> ExternalReply:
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
            "messages": list(format_for_openai(add_missing_results(request.messages))),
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

        messages = list(add_missing_results(request.messages))
        system_count = next((index for index, message in enumerate(messages) if message.role != "system"), 0)
        arguments: dict[str, Any] = {
            "model": self.config.model,
            "max_tokens": request.max_tokens or self.config.max_tokens,
            "messages": [format_for_anthropic(message) for message in messages[system_count:]],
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


def _may_be_about_images(error: InfrastructureError) -> bool:
    """Say whether an endpoint may have failed on a request because it had images."""
    status = getattr(error.__cause__, "status_code", 0)
    if status == HTTPStatus.INTERNAL_SERVER_ERROR:
        return bool(_IMAGE_MESSAGE.search(str(error.__cause__)))
    return status in _IMAGE_ERROR_STATUSES and not is_context_overflow(error)


def _get_ssl_context() -> ssl.SSLContext:
    """Return a shared TLS context. Each client would load the certificates anew, and block every episode."""
    return _create_ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _create_ssl_context(*_cache_key: str | None) -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


def _format_tool(tool: Tool, schema_field: str) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        schema_field: tool.schema or make_text_schema(),
    }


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
