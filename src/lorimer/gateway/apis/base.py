"""The dialect seam."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import orjson

from lorimer.core.http import Json
from lorimer.gateway.apis.fields import Fields, Memo
from lorimer.gateway.conversation import Reply, Request
from lorimer.gateway.recording import ContextFull


@dataclass(frozen=True)
class Fault:
    """A refusal, before it is put in any API's words."""

    status: int
    code: Literal[
        "invalid_request",
        "invalid_api_key",
        "not_found",
        "request_too_large",
        "context_length_exceeded",
        "budget_exceeded",
        "server_error",
    ]
    message: str
    param: str | None = None


class Exchange(Protocol):
    """One request in one API. The whole reply is known before any of it is sent, streamed or not."""

    request: Request
    streams: bool
    ignored: list[str]

    def __init__(self, body: Fields, memo: Memo) -> None:
        """Raises BadRequest."""

    def answer(self, reply: Reply) -> Json: ...

    def stream(self, reply: Reply) -> bytes: ...

    def overflow(self, full: ContextFull) -> Fault | bytes:
        """A refusal, or a stream, in the very words that make this API's harnesses compact."""

    @staticmethod
    def error(fault: Fault) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (one["type"].encode(), orjson.dumps(one)) for one in events)


def openai_error(fault: Fault) -> Json:
    kind = "server_error" if fault.status >= 500 else "invalid_request_error"
    return {"error": {"message": fault.message, "type": kind, "param": fault.param, "code": fault.code}}
