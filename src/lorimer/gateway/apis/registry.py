"""This module lists the wire APIs, and finds the one that an HTTP request is meant for."""

import re

from aiohttp import web

from lorimer.gateway.apis import chat, gemini, messages, responses
from lorimer.gateway.apis.base import Route, WireApi

# The first API also words the errors for requests that no API claims.
WIRE_APIS: tuple[WireApi, ...] = (
    chat.ChatApi(),
    responses.ResponsesApi(),
    messages.MessagesApi(),
    gemini.GeminiApi(),
)


def match_route(request: web.Request) -> tuple[WireApi, Route | None]:
    """Return the API and the route that serve a request's path.

    If no route matches, return None with the API in whose format the client expects its error.
    """
    for api in WIRE_APIS:
        for route in api.routes:
            if re.fullmatch(route.path, request.path):
                return api, route

    for api in WIRE_APIS:
        if api.claims(request):
            return api, None
    return WIRE_APIS[0], None
