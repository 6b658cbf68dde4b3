"""This module holds the HTTP helpers that Lorimer's servers share."""

import hashlib
from typing import Any

import orjson
from aiohttp import web

Json = dict[str, Any]

MAX_BODY_BYTES = 32 << 20


def json_response(document: Json, status: int = 200) -> web.Response:
    """Return what aiohttp's function of this name does, but encoded by the faster orjson."""
    return web.Response(body=orjson.dumps(document), status=status, content_type="application/json")


def get_bearer_token(request: web.Request) -> str:
    """Return the token in the Authorization header, or an empty string if there is none."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def hash_key(key: str) -> bytes:
    """Hash a secret key, so that the time taken to look it up or compare it says nothing about the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
