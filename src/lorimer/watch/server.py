"""This module serves the page, and drives the follower that keeps its data up to date.

Transcripts are private. So the server answers only requests that name this machine, which defeats DNS
rebinding, and lets no other site read, frame or time its answers.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from aiohttp import web

from lorimer.core.errors import Damaged, LorimerError
from lorimer.core.images import get_media_type
from lorimer.store.images import fetch_image_file
from lorimer.watch.reading.follower import Follower
from lorimer.watch.views.address import Address
from lorimer.watch.views.pages import Pages

# Any port is allowed, because a tunnel such as `ssh -L` may use another one than the server.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    # Charts place their labels by style attributes, which can neither run nor fetch anything here.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; "
        "connect-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def create_application(follower: Follower) -> web.Application:
    pages = Pages(follower)

    def serve_text(text: str, content_type: str) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            return web.Response(text=text, content_type=content_type)

        return handle

    async def serve_status(_: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(pages.render_status))

    async def serve_view(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(pages.render_view, Address(request.query)))

    async def serve_image(request: web.Request) -> web.Response:
        """Serve only a file that has an image's name and matches it. The name also gives its type."""
        name = request.match_info["name"]
        try:
            data = await asyncio.to_thread(fetch_image_file, follower.store, name)
        except Damaged:
            return web.Response(status=404, text="This image is missing or damaged.")
        except (LorimerError, OSError):
            return web.Response(status=503, text="The store did not give this image.")
        return web.Response(body=data, content_type=get_media_type(name))

    application = web.Application(middlewares=[_keep_private])
    application.router.add_get("/", serve_text(pages.render_shell(), "text/html"))
    application.router.add_get("/style.css", serve_text(pages.render_style(), "text/css"))
    application.router.add_get("/script.js", serve_text(pages.join_script(), "text/javascript"))
    application.router.add_get("/status", serve_status)
    application.router.add_get("/view", serve_view)
    application.router.add_get("/images/{name}", serve_image)
    return application


async def follow(follower: Follower) -> None:
    """Keep the index up to date until this is cancelled."""
    while True:
        await asyncio.sleep(await asyncio.to_thread(follower.take_turn))


@web.middleware
async def _keep_private(request: web.Request, handler: Handler) -> web.StreamResponse:
    is_from_another_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    response: web.StreamResponse
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        text = "This page opens only as localhost or 127.0.0.1. From another machine, use ssh -L."
        response = web.Response(status=403, text=text)
    elif is_from_another_site and request.path != "/":
        response = web.Response(status=403, text="Another site may link to this page, but not read its data.")
    else:
        response = await handler(request)
    response.headers.update(_HEADERS)
    return response
