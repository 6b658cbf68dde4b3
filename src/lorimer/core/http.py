"""What the gateway and the model server both need of HTTP."""

import hashlib
from typing import Any

import orjson
from aiohttp import web

Json = dict[str, Any]

LARGEST_BODY = 32 << 20


def json_response(document: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")


def bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
