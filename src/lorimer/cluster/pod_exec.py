"""This module runs a command in one container of a pod, through the API server.

It opens the WebSocket with aiohttp, because the Kubernetes client's own would block a thread per command.
"""

import asyncio
import json
import ssl
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

from lorimer.cluster.api import KubernetesApi
from lorimer.core.errors import InfrastructureError, first_line

# In this protocol, each message's first byte names its stream.
_PROTOCOL = "v4.channel.k8s.io"
_STDOUT = b"\1"
_STATUS = b"\3"


async def exec_in_pod(
    api: KubernetesApi, pod: str, container: str, command: Sequence[str], on_output: Callable[[bytes], bool]
) -> bool:
    """Run the command, and tell whether it succeeded.

    Its output goes to `on_output`, which can stop it by returning False.
    """
    settings = api.settings
    url = f"{settings.host}/api/v1/namespaces/{api.namespace}/pods/{pod}/exec"
    query = [("container", container), ("stdout", "true"), *(("command", word) for word in command)]
    headers = {auth["key"]: auth["value"] for auth in settings.auth_settings().values()}
    try:
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(
                url, params=query, headers=headers, protocols=[_PROTOCOL], ssl=_make_tls_context(settings)
            ) as stream,
        ):
            async for message in stream:
                if message.type != aiohttp.WSMsgType.BINARY:
                    break
                channel = message.data[:1]
                data = message.data[1:]
                if channel == _STDOUT and not on_output(data):
                    return False
                if channel == _STATUS and data:
                    return bool(json.loads(data).get("status") == "Success")
    except (aiohttp.ClientError, OSError) as error:
        if await asyncio.to_thread(_has_stopped, api, pod, container):
            return False  # the agent may have crashed the container, which must not earn it a retry
        raise InfrastructureError(
            f"a command could not be run in a pod's sidecar: {first_line(error)}"
        ) from error
    raise InfrastructureError("the connection to a pod's sidecar broke")


def _has_stopped(api: KubernetesApi, pod: str, container: str) -> bool:
    statuses = api.get("pods", pod)["status"].get("initContainerStatuses", ())
    return any(status["name"] == container and "running" not in status["state"] for status in statuses)


def _make_tls_context(settings: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    return context
