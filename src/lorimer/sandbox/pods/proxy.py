"""The stage's proxy for its rollout pods. A pod's token says whose policy a connection falls under."""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus

from lorimer.cluster.stage_pod import format_url
from lorimer.sandbox.network.proxy import PROXY_PORT, Proxy, Refusal, read_request


class StageProxy:
    def __init__(self, address: str) -> None:
        self._address = address
        self._proxies: dict[str, Proxy] = {}  # by the Proxy-Authorization header that leads to each

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._answer, self._address, PROXY_PORT)
        try:
            yield
        finally:
            server.close()

    @contextmanager
    def admitting(self, proxy: Proxy) -> Iterator[str]:
        """Yield the URL by which one pod reaches its proxy."""
        credentials = f"lorimer:{secrets.token_hex(16)}"
        authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self._proxies[authorization] = proxy
        try:
            yield format_url(self._address, PROXY_PORT).replace("://", f"://{credentials}@")
        finally:
            del self._proxies[authorization]
            proxy.close()

    async def _answer(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            request = await read_request(reader)
            if request.authorization not in self._proxies:
                raise Refusal(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, "it needs the password in http_proxy")
        except Refusal as refusal:
            refusal.send(client)
            client.close()
        else:
            await self._proxies[request.authorization].answer(reader, client, request)
