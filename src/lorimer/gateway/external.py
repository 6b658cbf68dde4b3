"""Asking someone else's model, at an OpenAI- or Anthropic-compatible endpoint."""

import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.core.redaction import redact
from lorimer.gateway.apis.fields import BadRequest, Fields
from lorimer.gateway.apis.openai_tools import arguments_text
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, make_text_schema
from lorimer.gateway.formats.base import read_json
from lorimer.gateway.settings import EndpointConfig

_RETRIES = 4
_REPLY_SECONDS = 600
_ABOUT_THE_REQUEST = (400, 403, 413, 422)
_Json = dict[str, Any]


class RequestRefused(InfrastructureError):
    """Other requests may well get an answer."""


@dataclass(frozen=True)
class ExternalReply:
    """Counts are 0 if the endpoint gave none."""

    message: Message
    input_tokens: int
    output_tokens: int
    is_cut: bool


@dataclass(frozen=True)
class ExternalModel:
    """`section` is where its settings are. The clients retry 408, 409, 429 and 5xx, and heed Retry-After."""

    config: EndpointConfig
    section: str
    temperature: float = 1.0

    async def ask(self, request: Request, retries: int = _RETRIES) -> ExternalReply:
        import anthropic
        import openai

        ask = self._ask_anthropic if self.config.api == "anthropic" else self._ask_openai
        try:
            return await ask(
                request, {"api_key": self._key(), "max_retries": retries, "timeout": _REPLY_SECONDS}
            )
        except (openai.APIError, anthropic.APIError, BadRequest) as error:
            is_odd = isinstance(error, BadRequest | openai.APITimeoutError | anthropic.APITimeoutError)
            kind = (
                RequestRefused
                if is_odd or getattr(error, "status_code", 0) in _ABOUT_THE_REQUEST
                else InfrastructureError
            )
            said = redact(first_line(error))
            raise kind(f"{self.section}: the model at {self.config.url} failed: {said[:300]}") from error

    def _key(self) -> str:
        """Never None: the clients would fall back on the user's key for their own makers' servers."""
        name = self.config.api_key_env
        if name and not os.environ.get(name):
            raise InputError(f"{self.section}: the key's environment variable {name} is not set")
        return os.environ[name] if name else "none"

    def _sampling(self, request: Request, stop_field: str) -> _Json:
        """Defaults are left unsaid, because some models refuse these fields."""
        fields: _Json = {} if self.temperature == 1 else {"temperature": self.temperature}
        return {"extra_body": fields | ({stop_field: list(request.stop)} if request.stop else {})}

    async def _ask_openai(self, request: Request, connection: _Json) -> ExternalReply:
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient

        asked = self._sampling(request, "stop")
        asked["messages"] = [_for_openai(message) for message in _answered(request.messages)]
        if request.tools:
            asked["tools"] = [
                {"type": "function", "function": _described(tool, "parameters")} for tool in request.tools
            ]
        http = DefaultAsyncHttpxClient(verify=_authorities())
        async with AsyncOpenAI(base_url=self.config.url, http_client=http, **connection) as client:
            raw = await client.chat.completions.with_raw_response.create(
                model=self.config.model,
                max_completion_tokens=request.max_tokens or self.config.max_tokens,
                **asked,
            )
        answer = Fields.parse(raw.http_response.content)
        choice = next(answer.children("choices"), None)
        if choice is None:
            raise BadRequest("choices", "its answer has none")
        said = choice.child("message")
        functions = [call.child("function") for call in said.children("tool_calls")]
        is_cut = choice.get("finish_reason", str) == "length"
        if is_cut and functions and not _has_whole_arguments(functions[-1]):
            functions.pop()
        calls = tuple(ToolCall(one.need("name", str), one.arguments("arguments")) for one in functions)
        reasoning = said.get("reasoning_content", str) or said.get("reasoning", str) or ""
        return ExternalReply(
            Message("assistant", said.text("content"), calls, reasoning, truncated=is_cut),
            *_counts(answer, "prompt_tokens", "completion_tokens"),
            is_cut,
        )

    async def _ask_anthropic(self, request: Request, connection: _Json) -> ExternalReply:
        from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

        messages = list(_answered(request.messages))
        leading = next((at for at, one in enumerate(messages) if one.role != "system"), 0)
        asked = self._sampling(request, "stop_sequences")
        asked["messages"] = [_for_anthropic(message) for message in messages[leading:]]
        if leading:
            asked["system"] = "\n".join(message.content for message in messages[:leading])
        if request.tools:
            asked["tools"] = [_described(tool, "input_schema") for tool in request.tools]
        url = self.config.url.rstrip("/").removesuffix("/v1")
        http = DefaultAsyncHttpxClient(verify=_authorities())
        async with AsyncAnthropic(base_url=url, http_client=http, **connection) as client:
            raw = await client.messages.with_raw_response.create(
                model=self.config.model, max_tokens=request.max_tokens or self.config.max_tokens, **asked
            )
        answer = Fields.parse(raw.http_response.content)
        answer.need("content", list)
        blocks = [(block.need("type", str), block) for block in answer.children("content")]
        is_cut = answer.get("stop_reason", str) in ("max_tokens", "model_context_window_exceeded")
        if is_cut and blocks and blocks[-1][0] == "tool_use":
            blocks.pop()  # its input is valid JSON, but holds only what had been written
        message = Message(
            "assistant",
            "\n".join(block.need("text", str) for kind, block in blocks if kind == "text"),
            tuple(
                ToolCall(one.need("name", str), one.tree("input"))
                for kind, one in blocks
                if kind == "tool_use"
            ),
            "\n".join(block.need("thinking", str) for kind, block in blocks if kind == "thinking"),
            truncated=is_cut,
        )
        return ExternalReply(message, *_counts(answer, "input_tokens", "output_tokens"), is_cut)


def _authorities() -> ssl.SSLContext:
    return _read_authorities(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _read_authorities(*_places: str | None) -> ssl.SSLContext:
    """Each client would read them anew, and hold up every episode meanwhile."""
    import httpx2

    return httpx2.create_ssl_context()


def _has_whole_arguments(function: Fields) -> bool:
    arguments = function.values.get("arguments")
    return isinstance(read_json(arguments) if isinstance(arguments, str) else arguments, dict)


def _counts(answer: Fields, read: str, written: str) -> tuple[int, int]:
    usage = Fields(answer.get("usage", dict) or {})
    return usage.get(read, int) or 0, usage.get(written, int) or 0


def _answered(messages: list[Message]) -> Iterator[Message]:
    """Both APIs refuse a call without a result, which a harness leaves when it had asked for a plan."""
    answered = {message.answers for message in messages}
    for message in messages:
        yield message
        yield from (
            Message("tool", "not run", answers=call.id) for call in message.calls if call.id not in answered
        )


def _described(tool: Tool, schema_field: str) -> _Json:
    return {
        "name": tool.name,
        "description": tool.description,
        schema_field: tool.schema or make_text_schema(),
    }


def _for_openai(message: Message) -> _Json:
    said: _Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        said["tool_call_id"] = message.answers
    if message.calls:
        said["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_text(call)},
            }
            for call in message.calls
        ]
    return said


def _for_anthropic(message: Message) -> _Json:
    """The API joins neighbouring messages of one role, and refuses empty text."""
    blocks: list[_Json]
    if message.role == "tool":
        blocks = [{"type": "tool_result", "tool_use_id": message.answers, "content": message.content}]
    else:
        blocks = [{"type": "text", "text": message.content}] if message.content.strip() else []
        blocks += [
            {"type": "tool_use", "id": one.id, "name": one.name, "input": one.arguments}
            for one in message.calls
        ]
    role = "assistant" if message.role == "assistant" else "user"
    return {"role": role, "content": blocks or "(nothing)"}
