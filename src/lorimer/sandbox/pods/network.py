"""This module holds a rollout pod's connections: its shell, its proxy, and the label that allows egress."""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus

from lorimer.cluster.api import ForbiddenError, KubernetesApi, NotFoundError
from lorimer.cluster.pool import Pod, PodPool
from lorimer.cluster.stage_pod import format_url
from lorimer.sandbox.container.shell import Shell, build_shell_loop
from lorimer.sandbox.network.proxy import PROXY_PORT, Proxy, ProxyError, read_request
from lorimer.tasks.task import Phase

SHELL_PORT = 24681
CONNECT_SECONDS = 60
# A pod's first process runs this, with the stage's address, its port and a token as arguments.
_CONNECT_TO_STAGE = f"""
until exec 3<>"/dev/tcp/$1/$2"; do ((SECONDS < {CONNECT_SECONDS})) && sleep 1 || exit 2; done
exec 4>&3
printf '%s\\n' "$3" >&4
unset "${{!KUBERNETES_@}}"
"""

_EGRESS_LABEL = "lorimer/egress"
# Kubernetes does not say when a node has applied a NetworkPolicy, so a change of label waits this long.
_POLICY_DELAY_SECONDS = 2.0


class ShellServer:
    """A ShellServer accepts the connection that each pod's shell opens to its stage.

    Commands then do not pass through the API server. Each pod presents a token that works once.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._expected: dict[bytes, asyncio.Future[Shell]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._accept, self._address, SHELL_PORT, backlog=4096)
        try:
            yield
        finally:
            server.close()

    @asynccontextmanager
    async def expect(self) -> AsyncIterator[tuple[list[str], asyncio.Future[Shell]]]:
        """Yield the command for a new pod, and a future for its shell, which is closed at the end."""
        token = secrets.token_hex(24)
        script = build_shell_loop(_CONNECT_TO_STAGE)
        command = ["/bin/bash", "-c", script, "bash", self._address, str(SHELL_PORT), token]
        shell: asyncio.Future[Shell] = asyncio.get_running_loop().create_future()
        self._expected[token.encode()] = shell
        try:
            yield command, shell
        finally:
            self._expected.pop(token.encode(), None)
            if shell.done():
                shell.result().close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        token = b""
        with suppress(TimeoutError, OSError, ValueError):
            token = (await asyncio.wait_for(reader.readline(), CONNECT_SECONDS)).strip()

        shell = self._expected.pop(token, None)
        if shell is None:
            writer.transport.abort()
        else:
            shell.set_result(Shell(reader, writer))


class SharedProxyServer:
    """A SharedProxyServer serves the proxies of all a stage's pods on one port.

    Each pod has a password of its own, which says whose network policy a connection falls under.
    """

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
    def register(self, proxy: Proxy) -> Iterator[str]:
        """Serve one pod's proxy, and yield the URL at which that pod reaches it."""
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
                reason = "it needs the password in http_proxy"
                raise ProxyError(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, reason)
        except ProxyError as error:
            error.send(client)
            client.close()
        else:
            await self._proxies[request.authorization].answer(reader, client, request)


def find_egress_roles(api: KubernetesApi) -> set[str]:
    """Return those of "agent" and "verifier" for which the administrator's NetworkPolicies allow egress."""
    roles = set()
    for role in ("agent", "verifier"):
        with suppress(NotFoundError, ForbiddenError):
            api.get("networkpolicies", f"lorimer-egress-{role}")
            roles.add(role)
    return roles


class EgressLabel:
    """An EgressLabel is the label by which the administrator's NetworkPolicies select a pod.

    A phase gets the network only if its role is among `egress_roles`, and its task allows the network too.
    """

    def __init__(self, pool: PodPool, egress_roles: set[str], role: str, first_phase: Phase) -> None:
        self._pool = pool
        self._egress_roles = egress_roles
        self.labels = self._choose_labels(role, first_phase)

    async def update(self, pod: Pod, role: str, phase: Phase) -> None:
        """Relabel the pod for a new phase, if that phase needs another label."""
        labels = self._choose_labels(role, phase)
        if labels != self.labels:
            await self._pool.label(pod, labels)
            self.labels = labels
            await asyncio.sleep(_POLICY_DELAY_SECONDS)

    def _choose_labels(self, role: str, phase: Phase) -> dict[str, str]:
        has_egress = role in self._egress_roles and phase.network.is_public
        return {_EGRESS_LABEL: role if has_egress else "none"}
