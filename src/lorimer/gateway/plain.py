"""The gateway as a plain endpoint: one key, no episodes, and nothing recorded."""

import secrets

from aiohttp import web

from lorimer.core.http import json_response
from lorimer.gateway.api import Switchboard
from lorimer.gateway.core import Gateway


def plain_application(gateway: Gateway, key: str, model: str) -> web.Application:
    switchboard = Switchboard()
    switchboard.admit(key, lambda: gateway.open_episode(secrets.randbits(63)))

    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ready"})

    async def models(request: web.Request) -> web.Response:
        return json_response(
            {
                "object": "list",
                "data": [{"id": model, "object": "model", "created": 0, "owned_by": "lorimer"}],
            }
        )

    application = switchboard.application()
    application.router.add_get("/health", health)
    application.router.add_get("/v1/models", models)
    return application
