"""This module routes model calls that arrive over HTTP to the sessions of their episodes.

An episode's key opens that episode's session and no other. The router knows no API's format: it leaves
that to the `WireApi` whose route the request matches.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lorimer.core.errors import LorimerError
from lorimer.core.http import MAX_BODY_BYTES, hash_key, json_response
from lorimer.core.redaction import mask_secrets
from lorimer.gateway.apis.base import ApiError, Exchange, Route, WireApi
from lorimer.gateway.apis.parsing import BadRequest, ParseCache
from lorimer.gateway.apis.registry import match_route
from lorimer.gateway.conversation import Request
from lorimer.gateway.recording import BudgetSpent, ContextFull, EpisodeEnded, Recording
from lorimer.gateway.renderer import TemplateRefusal

_UNKNOWN_EPISODE_KEY = ApiError(
    401, "invalid_api_key", "this key belongs to no open episode; a key expires when its episode ends"
)
_WRONG_SHARED_KEY = ApiError(401, "invalid_api_key", "the key is wrong; send LORIMER_API_KEY as the key")


@dataclass(frozen=True)
class Session:
    """A Session is an open episode at the gateway.

    `on_body` is called with each request's body, `on_call` for each model call that could be parsed, and
    `on_error` for each request that fails. The values of `secrets` are masked before the model reads them,
    so that no stored text or token holds one.
    """

    recording: Recording
    on_call: Callable[[], None] = lambda: None
    on_error: Callable[[Exception, ApiError], None] = lambda error, api_error: None
    on_body: Callable[[bytes], None] = lambda body: None
    secrets: Mapping[str, str] = field(default_factory=dict)
    parse_cache: ParseCache = field(default_factory=ParseCache)


class Router:
    """A Router is an aiohttp handler that answers each model call from the session that its key opens."""

    def __init__(self) -> None:
        self._sessions: dict[bytes, Session] = {}
        self._shared_keys: dict[bytes, Callable[[], Recording]] = {}

    def open_session(self, session: Session) -> str:
        """Start to accept calls for a session, and return its new key."""
        key = f"lorimer-{secrets.token_hex(24)}"
        self._sessions[hash_key(key)] = session
        return key

    def close_session(self, key: str) -> None:
        """Revoke a session's key, and end its recording."""
        self._sessions.pop(hash_key(key)).recording.end()

    def add_shared_key(self, key: str, open_episode: Callable[[], Recording]) -> None:
        """Accept a key that has no session. Each call with it stands alone, as at any plain endpoint."""
        self._shared_keys[hash_key(key)] = open_episode

    async def __call__(self, request: web.Request) -> web.StreamResponse:
        """Answer a request for any path. An error is answered in the format of the client's API."""
        try:
            return await self._route(request)
        except Exception as error:
            return make_error_response(request, describe_error(request, error))

    async def _route(self, request: web.Request) -> web.Response:
        api, route = match_route(request)
        if route is None:
            raise web.HTTPNotFound
        if request.method != "POST":
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])

        key_hashes = [hash_key(key) for key in api.find_keys(request)]
        for key_hash in key_hashes:
            if key_hash in self._sessions:
                return await _answer(request, api, route, self._sessions[key_hash])

        for key_hash in key_hashes:
            if key_hash in self._shared_keys:
                recording = self._shared_keys[key_hash]()
                try:
                    return await _answer(request, api, route, Session(recording))
                finally:
                    recording.end()

        return make_error_response(request, _WRONG_SHARED_KEY if self._shared_keys else _UNKNOWN_EPISODE_KEY)


async def _answer(request: web.Request, api: WireApi, route: Route, session: Session) -> web.Response:
    """Parse a request of a session, and answer it with a reply, a token count or an error."""
    try:
        session.on_body(b"")  # A body that never arrives whole counts as empty.
        data = await read_body(request)
        session.on_body(data)

        body = session.parse_cache.parse_body(data)
        parse = partial(api.parse, request.path, body, session.parse_cache)
        # Decoding images would hold up every other episode.
        exchange = await asyncio.to_thread(parse) if b"image/" in data else parse()
        if route.format_token_count:
            token_count = await session.recording.count_tokens(exchange.request)
            return json_response(route.format_token_count(token_count))

        session.on_call()
        return await _complete(request, api, exchange, session, body.ignored)
    except Exception as error:
        api_error = describe_error(request, error)
        session.on_error(error, api_error)
        return make_error_response(request, api_error)


async def _complete(
    request: web.Request, api: WireApi, exchange: Exchange, session: Session, ignored: list[str]
) -> web.Response:
    """Get the model's reply, and format it as the client asked."""
    if exchange.request.messages[-1].role == "assistant":
        raise BadRequest(None, "the conversation ends with an assistant's message, which cannot be continued")

    model_request = replace(_mask_request(exchange.request, session.secrets), api=api.name)
    try:
        reply = await session.recording.complete(model_request)
    except ContextFull as overflow:
        session.on_error(overflow, ApiError(400, "context_length_exceeded", str(overflow)))
        formatted = exchange.format_overflow(overflow)
        if isinstance(formatted, ApiError):
            return make_error_response(request, formatted)
        return _make_stream_response(formatted)

    if exchange.is_streamed:
        response = _make_stream_response(exchange.format_stream(reply))
    else:
        response = json_response(exchange.format_reply(reply))
    if session.recording.unseen_images and any(message.images for message in model_request.messages):
        ignored.append("image")
    if ignored:
        response.headers["x-lorimer-ignored"] = ", ".join(sorted(set(ignored)))
    return response


def _mask_request(request: Request, secrets: Mapping[str, str]) -> Request:
    if not secrets:
        return request
    mask = partial(mask_secrets, secrets=secrets)
    messages = [message.with_text(mask) for message in request.messages]
    tools = tuple(tool.with_text(mask) for tool in request.tools)
    return replace(request, messages=messages, tools=tools)


async def read_body(request: web.Request) -> bytes:
    """Return a request's body. One that announces too large a size is rejected before it is read."""
    announced_size = request.content_length or 0
    if announced_size > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, announced_size)
    try:
        return await request.read()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise BadRequest(None, "the body was cut short or wrongly encoded") from error


def describe_error(request: web.Request, error: Exception) -> ApiError:
    """Return what the client is told about an exception. An unexpected one is also logged."""
    match error:
        case BadRequest():
            return ApiError(400, "invalid_request", str(error), error.param)
        case TemplateRefusal():
            return ApiError(400, "invalid_request", str(error))
        case BudgetSpent():
            return ApiError(400, "budget_exceeded", f"this episode is {error}")
        case EpisodeEnded():
            return _UNKNOWN_EPISODE_KEY
        case web.HTTPRequestEntityTooLarge():
            return ApiError(
                413, "request_too_large", f"a request may take {MAX_BODY_BYTES >> 20} MiB at most"
            )
        case web.HTTPException():
            return ApiError(error.status, "not_found", f"there is no {request.method} {request.path[:200]}")
        case LorimerError():
            return ApiError(500, "server_error", str(error))
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(500, "server_error", f"the gateway failed: {error!r}")


def make_error_response(request: web.Request, error: ApiError) -> web.Response:
    """Return an error response in the format of the client's API."""
    api, _ = match_route(request)
    response = json_response(api.format_error(error), error.status)
    response.headers["x-should-retry"] = "true" if error.status >= 500 else "false"
    return response


def _make_stream_response(events: bytes) -> web.Response:
    """Send all events in one piece, because a harness keeps the fragments of a cut stream in its history."""
    return web.Response(body=events, content_type="text/event-stream", headers={"cache-control": "no-cache"})
