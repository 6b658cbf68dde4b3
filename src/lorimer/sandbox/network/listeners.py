"""A listening socket inside a sandbox's empty network, held from outside.

So a harness can reach only the gateway and any proxy, and nothing of ours runs beside it.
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

LOCAL_PROXY_URL = f"http://127.0.0.1:{PROXY_PORT}"
# A process with threads cannot join a user namespace, so a small one does it and hands the socket back.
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
    ours, theirs = socket.socketpair()
    with ours, theirs:
        helper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-c", _MAKE_SOCKET, str(pid)),
            stdin=theirs.fileno(),
            stderr=asyncio.subprocess.PIPE,
        )
        complaint = (await helper.communicate())[1].decode(errors="replace").strip()
        if helper.returncode:
            cause = complaint.rpartition("\n")[2]
            raise InfrastructureError(f"could not open a port in the sandbox: {cause}")
        listener = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
    # Loopback is that network's only interface, and it may not be up yet.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for a task's next step
    listener.bind(("", port))
    listener.listen()
    return listener


@asynccontextmanager
async def proxy_inside(pid: int, proxy: Proxy) -> AsyncIterator[None]:
    with await listen_inside(pid, PROXY_PORT) as listener:
        async with proxy.serving(listener):
            yield


@asynccontextmanager
async def serving_inside(pid: int, switchboard: "GatewayPort") -> AsyncIterator[None]:
    with await listen_inside(pid, GATEWAY_PORT) as listener:
        async with switchboard.serving(listener):
            yield
