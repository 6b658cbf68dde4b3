"""This module implements Google's Gemini API."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import orjson
from aiohttp import web
from pydantic.alias_generators import to_snake

from lorimer.core.http import Json, get_bearer_token
from lorimer.gateway.apis.base import ApiError, Exchange, Route, WireApi, make_id
from lorimer.gateway.apis.content import (
    NOT_FETCHED,
    Part,
    build_message,
    omit_image,
    omit_media,
    read_inline_image,
)
from lorimer.gateway.apis.gemini_schema import convert_schema
from lorimer.gateway.apis.parsing import Fields, ParseCache
from lorimer.gateway.conversation import Message, Reply, Request, Role, Tool, ToolCall
from lorimer.gateway.recording import ContextFull

_MODEL_PATH = "/v1(?:alpha|beta)?/models/.+"
_KEY_HEADER = "x-goog-api-key"
_ROLES: dict[str, Role] = {"user": "user", "model": "assistant", "function": "user", "tool": "user"}
_ERROR_STATUSES = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 405: "NOT_FOUND", 500: "INTERNAL"}
_IGNORED_SETTINGS = (
    "temperature",
    "topP",
    "topK",
    "seed",
    "frequencyPenalty",
    "presencePenalty",
    "responseSchema",
    "responseJsonSchema",
)
# Clients wrap a tool's plain text in an object with one of these keys.
_RESULT_KEYS = ("output", "result", "content")

_to_snake_case = functools.cache(to_snake)


class GeminiApi(WireApi):
    """GeminiApi serves `generateContent` and its relatives, which gemini-cli speaks."""

    name = "gemini"
    routes = (
        Route(f"{_MODEL_PATH}:generateContent"),
        Route(f"{_MODEL_PATH}:streamGenerateContent"),
        Route(f"{_MODEL_PATH}:countTokens", format_token_count=lambda count: {"totalTokens": count}),
    )

    def claims(self, request: web.Request) -> bool:
        return request.path.startswith(("/v1alpha/", "/v1beta/")) or _KEY_HEADER in request.headers

    def find_keys(self, request: web.Request) -> Sequence[str]:
        return request.headers.get(_KEY_HEADER, ""), request.query.get("key", ""), get_bearer_token(request)

    def parse(self, path: str, body: Fields, cache: ParseCache) -> Exchange:
        # To count the tokens of a system prompt and tools too, a client nests the whole request.
        nested = body.get_child(_spell(body, "generateContentRequest"))
        return _GeminiExchange(path, nested if nested.values else body, cache)

    def format_error(self, error: ApiError) -> Json:
        status = _ERROR_STATUSES.get(error.status, "INVALID_ARGUMENT")
        return {"error": {"code": error.status, "message": error.message, "status": status}}


class _GeminiExchange:
    def __init__(self, path: str, body: Fields, cache: ParseCache) -> None:
        cache_field = _spell(body, "cachedContent")
        if body.get(cache_field, str):
            raise body.make_error(cache_field, "nothing is stored here, so send the whole conversation")
        settings = body.get_child(_spell(body, "generationConfig"))
        count_field = _spell(settings, "candidateCount")
        if settings.get_positive_int(count_field) not in (None, 1):
            raise settings.make_error(count_field, "only one reply is sampled for each request")

        contents = body.convert_items("contents", _parse_content, cache)
        messages = list(_link_results_to_calls(chain.from_iterable(contents)))
        if not messages:
            raise body.make_error("contents", "expected at least one message")
        instruction = body.get_child(_spell(body, "systemInstruction"))
        system = build_message("system", _read_parts(instruction.iter_children("parts")))
        if system.content:
            messages.insert(0, system)

        self.request = Request(
            messages,
            tuple(_parse_tools(body)),
            max_tokens=settings.get_positive_int(_spell(settings, "maxOutputTokens")),
            stop=settings.get_stop_sequences(_spell(settings, "stopSequences")),
            max_tool_calls=_parse_max_tool_calls(body.get_child(_spell(body, "toolConfig"))),
        )

        for name in _IGNORED_SETTINGS:
            settings.ignore(_spell(settings, name))
        settings.ignore(_spell(settings, "responseMimeType"), "text/plain")

        model_path, _, method = path.rpartition(":")
        thinking = settings.get_child(_spell(settings, "thinkingConfig"))
        self.is_streamed = method == "streamGenerateContent"
        self._shows_thinking = bool(thinking.get(_spell(thinking, "includeThoughts"), bool))
        self._model = model_path.partition("/models/")[2]

    def format_reply(self, reply: Reply) -> Json:
        candidate = {
            "index": 0,
            "content": {"role": "model", "parts": list(self._format_parts(reply.message))},
            "finishReason": "MAX_TOKENS" if reply.finish == "length" else "STOP",
        }
        usage = {
            "promptTokenCount": reply.prompt_tokens,
            "cachedContentTokenCount": reply.cached_tokens,
            "candidatesTokenCount": reply.completion_tokens - reply.reasoning_tokens,
            "thoughtsTokenCount": reply.reasoning_tokens,
            "totalTokenCount": reply.prompt_tokens + reply.completion_tokens,
        }
        return {
            "responseId": make_id(""),
            "modelVersion": self._model,
            "candidates": [candidate],
            "usageMetadata": usage,
        }

    def format_stream(self, reply: Reply) -> bytes:
        """Each event of this API's streams is a response, so the whole reply is one event."""
        return b"data: %b\n\n" % orjson.dumps(self.format_reply(reply))

    def format_overflow(self, overflow: ContextFull) -> ApiError:
        message = (
            f"The input token count ({overflow.tokens}) exceeds the maximum number of tokens allowed "
            f"({overflow.limit - 1})."
        )
        return ApiError(400, "context_length_exceeded", message)

    def _format_parts(self, message: Message) -> Iterator[Json]:
        if message.reasoning and self._shows_thinking:
            yield {"text": message.reasoning, "thought": True}
        if message.content or not message.calls:
            yield {"text": message.content}
        for call in message.calls:
            yield {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}


def _spell(fields: Fields, name: str) -> str:
    """Return a field's name as this object spells it. Google takes camelCase and snake_case alike."""
    return name if name in fields.values else _to_snake_case(name)


def _parse_max_tool_calls(tool_config: Fields) -> int | None:
    calling = tool_config.get_child(_spell(tool_config, "functionCallingConfig"))
    calling.ignore("mode", "AUTO", "NONE", "MODE_UNSPECIFIED")
    calling.ignore(_spell(calling, "allowedFunctionNames"), [])
    return 0 if calling.get("mode", str) == "NONE" else None


def _parse_tools(body: Fields) -> Iterator[Tool]:
    for tool in body.iter_children("tools"):
        declarations_field = _spell(tool, "functionDeclarations")
        if tool.values.keys() - {declarations_field}:
            body.ignored.append("hosted tools")
        for declaration in tool.iter_children(declarations_field):
            json_schema = declaration.get_object(_spell(declaration, "parametersJsonSchema"))
            schema = json_schema or convert_schema(declaration.get_object("parameters"))
            yield Tool(declaration.require("name", str), declaration.get("description", str) or "", schema)


def _parse_content(content: Fields) -> list[Message]:
    """Convert one turn. This API puts tool results inside a user's turn, so it may become several."""
    role = _ROLES[content.require_choice("role", _ROLES)] if content.get("role", str) else "user"

    other_parts = []
    calls = []
    messages = []
    for part in content.iter_children("parts"):
        call = part.get_child(_spell(part, "functionCall"))
        result = part.get_child(_spell(part, "functionResponse"))
        if call.values:
            calls.append(
                ToolCall(call.require("name", str), call.get_object("args"), call.get("id", str) or "")
            )
        elif result.values:
            messages.append(_parse_result(result))
        else:
            other_parts.append(part)

    message = build_message(role, _read_parts(other_parts), tuple(calls) if role == "assistant" else ())
    if message.content or not messages:
        messages.append(message)
    return messages


def _parse_result(result: Fields) -> Message:
    """Convert a tool's result. If it has no id, its tool's name stands in, for `_link_results_to_calls`."""
    response = result.get_object("response")
    text = orjson.dumps(response).decode()
    for key in _RESULT_KEYS:
        if response.keys() == {key} and isinstance(response[key], str):
            text = response[key]

    parts = [text, *_read_parts(result.iter_children("parts"))]
    return build_message("tool", parts, answers=result.get("id", str) or result.require("name", str))


def _link_results_to_calls(messages: Iterable[Message]) -> Iterator[Message]:
    """Give each result that has no id that of the first unanswered call of its tool."""
    unanswered: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            unanswered = list(message.calls)
            yield message
            continue

        with_its_id = [call for call in unanswered if call.id == message.answers]
        with_its_name = [call for call in unanswered if call.name == message.answers]
        if with_its_id:
            unanswered.remove(with_its_id[0])
        elif with_its_name:
            unanswered.remove(with_its_name[0])
            message = replace(message, answers=with_its_name[0].id)
        yield message


def _read_parts(parts: Iterable[Fields]) -> Iterator[Part]:
    return (_read_part(part) for part in parts if not part.get("thought", bool))


def _read_part(part: Fields) -> Part:
    """Return a part's text or image, or a note for the model if it holds other media."""
    inline = part.get_child(_spell(part, "inlineData"))
    media = inline if inline.values else part.get_child(_spell(part, "fileData"))
    if not media.values:
        return part.get("text", str) or ""

    kind, _, _ = (media.get(_spell(media, "mimeType"), str) or "").partition("/")
    if kind != "image":
        return omit_media(part, "audio" if kind == "audio" else "file")
    if inline.values:
        return read_inline_image(part, inline.require("data", str))
    return omit_image(part, NOT_FETCHED)
