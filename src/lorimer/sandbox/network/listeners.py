"""This module opens a listening socket inside a local sandbox's empty network, and holds it from outside.

A harness can then reach only the gateway and any proxy, and none of Lorimer's code runs beside it.
"""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.network.proxy import PROXY_PORT, Proxy
from lorimer.sandbox.protocol import GATEWAY_PORT

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

LOCAL_GATEWAY_URL = f"http://127.0.0.1:{GATEWAY_PORT}"
LOCAL_PROXY_URL = f"http://127.0.0.1:{PROXY_PORT}"

# A process with threads cannot join a user namespace, so this small one does it and hands the socket back.
_MAKE_SOCKET = """
import _socket, ctypes, fcntl, os, sys
NS_GET_USERNS = 0xB701
network = os.open(f"/proc/{sys.argv[1]}/ns/net", os.O_RDONLY)
libc = ctypes.CDLL(None, use_errno=True)
for namespace in (fcntl.ioctl(network, NS_GET_USERNS), network):
    is_ours = os.fstat(namespace).st_ino == os.stat("/proc/self/ns/user").st_ino
    if not is_ours and libc.setns(namespace, 0):
        sys.exit(os.strerror(ctypes.get_errno()))
made = _socket.socket()
rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, made.fileno().to_bytes(4, sys.byteorder))
_socket.socket(fileno=0).sendmsg([b"."], [rights])
"""


async def listen_inside(pid: int, port: int) -> socket.socket:
    """Return a socket that listens on a port in the network namespace of the process `pid`."""
    parent_end, helper_end = socket.socketpair()
    with parent_end, helper_end:
        helper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-c", _MAKE_SOCKET, str(pid)),
            stdin=helper_end.fileno(),
            stderr=asyncio.subprocess.PIPE,
        )
        _, errors = await helper.communicate()
        if helper.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise InfrastructureError(f"could not open a port in the sandbox: {cause}")
        _, descriptors, _, _ = socket.recv_fds(parent_end, 1, 1)
        listener = socket.socket(fileno=descriptors[0])

    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A task's next step binds it again.
    # Loopback is that network's only interface, but it may not be up yet, so this binds to every address.
    listener.bind(("", port))
    listener.listen()
    return listener


@asynccontextmanager
async def serve_proxy_inside(pid: int, proxy: Proxy) -> AsyncIterator[None]:
    with await listen_inside(pid, PROXY_PORT) as listener:
        async with proxy.serving(listener):
            yield


@asynccontextmanager
async def serve_gateway_inside(pid: int, gateway_port: "GatewayPort") -> AsyncIterator[None]:
    with await listen_inside(pid, GATEWAY_PORT) as listener:
        async with gateway_port.serving(listener):
            yield
