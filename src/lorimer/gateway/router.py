"""The model routes, over HTTP. An episode's key opens that episode and no other."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lorimer.core.errors import LorimerError
from lorimer.core.http import LARGEST_BODY, bearer_token, digest, json_response
from lorimer.core.redaction import mask_secrets
from lorimer.gateway.apis.base import Exchange, Fault
from lorimer.gateway.apis.bodies import BodyReader
from lorimer.gateway.apis.chat import Chat
from lorimer.gateway.apis.fields import BadRequest, Memo
from lorimer.gateway.apis.messages import Messages
from lorimer.gateway.apis.responses import Responses
from lorimer.gateway.conversation import Request
from lorimer.gateway.recording import BudgetSpent, ContextFull, EpisodeEnded, Recording
from lorimer.gateway.template import TemplateRefusal

_NO_KEY = Fault(401, "invalid_api_key", "this key opens no episode; a key dies when its episode ends")
_WRONG_KEY = Fault(401, "invalid_api_key", "send LORIMER_API_KEY as the key")
_ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": Messages,
}


@dataclass(frozen=True)
class Session:
    """An open episode. `on_call` hears of each model call as it arrives, and `on_refusal` of each refused.

    The values of `secrets` are masked before the model reads them, so that no stored text or token holds one.
    """

    recording: Recording
    on_call: Callable[[], None] = lambda: None
    on_refusal: Callable[[Exception, Fault], None] = lambda error, fault: None
    on_body: Callable[[bytes], None] = lambda body: None
    secrets: Mapping[str, str] = field(default_factory=dict)
    bodies: BodyReader = field(default_factory=BodyReader)
    memo: Memo = field(default_factory=dict)


class Router:
    """Keys are looked up by their hash, so the time that takes says nothing about them."""

    def __init__(self) -> None:
        self._lines: dict[bytes, Session] = {}
        self._standing: dict[bytes, Callable[[], Recording]] = {}

    def admit(self, key: str, open_episode: Callable[[], Recording]) -> None:
        """With this key, each call stands alone, as at any plain endpoint."""
        self._standing[digest(key)] = open_episode

    def connect(self, line: Session) -> str:
        key = f"lorimer-{secrets.token_hex(24)}"
        self._lines[digest(key)] = line
        return key

    def disconnect(self, key: str) -> None:
        self._lines.pop(digest(key)).recording.end()

    def application(self) -> web.Application:
        application = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors_in_dialect])
        for path in _ROUTES:
            application.router.add_post(path, self._handle)
        return application

    async def __call__(self, request: web.Request) -> web.StreamResponse:
        """Answer a request for any path. This is an aiohttp handler."""
        if request.path not in _ROUTES:
            return refuse(request, _fault(request, web.HTTPNotFound()))
        if request.method != "POST":
            return refuse(request, _fault(request, web.HTTPMethodNotAllowed(request.method, ["POST"])))
        return await _errors_in_dialect(request, self._handle)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        keys = (request.headers.get("x-api-key", ""), bearer_token(request))
        line = self._lines.get(digest(keys[0])) or self._lines.get(digest(keys[1]))
        if line is not None:
            return await self._answer(request, line)
        if (
            open_episode := self._standing.get(digest(keys[0])) or self._standing.get(digest(keys[1]))
        ) is None:
            return refuse(request, _WRONG_KEY if self._standing else _NO_KEY)
        line = Session(open_episode())
        try:
            return await self._answer(request, line)
        finally:
            line.recording.end()

    async def _answer(self, request: web.Request, line: Session) -> web.StreamResponse:
        try:
            line.on_body(b"")  # until it has arrived whole
            line.on_body(body := await body_of(request))
            exchange = _ROUTES[request.path](line.bodies.read(body), line.memo)
            if request.path.endswith("/count_tokens"):
                return json_response({"input_tokens": await line.recording.count_tokens(exchange.request)})
            line.on_call()
            return await _converse(request, exchange, line)
        except Exception as error:
            line.on_refusal(error, fault := _fault(request, error))
            return refuse(request, fault)


async def _converse(request: web.Request, exchange: Exchange, line: Session) -> web.Response:
    if exchange.request.messages[-1].role == "assistant":
        raise BadRequest(None, "the conversation ends with an assistant's message, which cannot be continued")
    try:
        reply = await line.recording.complete(
            replace(_masked(exchange.request, line.secrets), api=type(exchange).__name__.lower())
        )
    except ContextFull as full:
        line.on_refusal(full, Fault(400, "context_length_exceeded", str(full)))
        overflow = exchange.overflow(full)
        return refuse(request, overflow) if isinstance(overflow, Fault) else _event_stream(overflow)
    response = (
        _event_stream(exchange.stream(reply)) if exchange.streams else json_response(exchange.answer(reply))
    )
    if exchange.ignored:
        response.headers["x-lorimer-ignored"] = ", ".join(sorted(set(exchange.ignored)))
    return response


def _masked(request: Request, secrets: Mapping[str, str]) -> Request:
    if not secrets:
        return request
    masked = partial(mask_secrets, secrets=secrets)
    messages = [message.with_text(masked) for message in request.messages]
    tools = tuple(tool.with_text(masked) for tool in request.tools)
    return replace(request, messages=messages, tools=tools)


@web.middleware
async def _errors_in_dialect(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        return refuse(request, _fault(request, error))


def _fault(request: web.Request, error: Exception) -> Fault:
    match error:
        case BadRequest():
            return Fault(400, "invalid_request", str(error), error.param)
        case TemplateRefusal():
            return Fault(400, "invalid_request", str(error))
        case BudgetSpent():
            return Fault(400, "budget_exceeded", f"this episode is {error}")
        case EpisodeEnded():
            return _NO_KEY
        case web.HTTPRequestEntityTooLarge():
            return Fault(413, "request_too_large", f"a request may take {LARGEST_BODY >> 20} MiB at most")
        case web.HTTPException():
            return Fault(error.status, "not_found", f"there is no {request.method} {request.path[:200]}")
        case LorimerError():
            return Fault(500, "server_error", str(error))
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return Fault(500, "server_error", f"the gateway failed: {error!r}")


async def body_of(request: web.Request) -> bytes:
    if (request.content_length or 0) > LARGEST_BODY:
        raise web.HTTPRequestEntityTooLarge(LARGEST_BODY, request.content_length or 0)
    try:
        return await request.read()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError) as error:
        raise BadRequest(None, "the body was cut short or wrongly encoded") from error


def refuse(request: web.Request, fault: Fault) -> web.Response:
    anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
    dialect = _ROUTES.get(request.path, Messages if anthropic else Chat)
    response = json_response(dialect.error(fault), fault.status)
    response.headers["x-should-retry"] = "true" if fault.status >= 500 else "false"
    return response


def _event_stream(events: bytes) -> web.Response:
    """In one piece: a harness puts the fragments of a cut stream into its history."""
    return web.Response(body=events, content_type="text/event-stream", headers={"cache-control": "no-cache"})
