"""This module defines the protocol that a wire API implements, and helpers that several APIs share."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import orjson
from aiohttp import web

from lorimer.core.http import Json, get_bearer_token
from lorimer.gateway.apis.parsing import Fields, ParseCache
from lorimer.gateway.conversation import Reply, Request
from lorimer.gateway.recording import ContextFull

ErrorCode = Literal[
    "invalid_request",
    "invalid_api_key",
    "not_found",
    "request_too_large",
    "context_length_exceeded",
    "budget_exceeded",
    "server_error",
]


@dataclass(frozen=True)
class ApiError:
    """An ApiError describes an error response, before it is put in any API's format.

    `param` is the path of the request's field that is at fault, if there is one.
    """

    status: int
    code: ErrorCode
    message: str
    param: str | None = None


@dataclass(frozen=True)
class Route:
    """A Route is a POST endpoint. `path` is a regular expression that the whole URL path must match.

    A route with `format_token_count` samples nothing. It answers with the length of the prompt instead.
    """

    path: str
    format_token_count: Callable[[int], Json] | None = None


class Exchange(Protocol):
    """An Exchange holds one parsed request, and formats the response to it.

    The whole reply is known before any of it is sent, whether it is streamed or not.
    """

    request: Request
    is_streamed: bool

    def format_reply(self, reply: Reply) -> Json:
        """Return the body of a response that is not streamed."""

    def format_stream(self, reply: Reply) -> bytes:
        """Return all the server-sent events of a streamed response."""

    def format_overflow(self, overflow: ContextFull) -> ApiError | bytes:
        """Return the error or the stream that makes this API's harnesses compact their history.

        Harnesses match its exact words.
        """


class WireApi(Protocol):
    """A WireApi holds all that the gateway knows about one HTTP API for calling a model."""

    name: str
    routes: Sequence[Route]

    def claims(self, request: web.Request) -> bool:
        """Say whether a request that matches no route comes from a client of this API."""

    def find_keys(self, request: web.Request) -> Sequence[str]:
        """Return each value in the request that may be the client's API key."""

    def parse(self, path: str, body: Fields, cache: ParseCache) -> Exchange:
        """Translate a request, or raise BadRequest. Note in `body.ignored` what will not be honoured."""

    def format_error(self, error: ApiError) -> Json:
        """Return the body of an error response."""


def find_header_keys(request: web.Request) -> tuple[str, str]:
    """Return the keys in the two usual headers, which OpenAI's and Anthropic's clients use."""
    return request.headers.get("x-api-key", ""), get_bearer_token(request)


def make_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def encode_named_events(events: Iterable[Json]) -> bytes:
    """Encode server-sent events, each named after its `type` field."""
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event)) for event in events
    )
