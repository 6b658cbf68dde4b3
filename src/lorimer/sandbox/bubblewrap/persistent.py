"""Bubblewrap for a task whose tests call a process that the agent has left running.

The agent gets one set of namespaces for the whole episode. The tests get another, with the same files and
network, but with a /tests and a /logs/verifier of their own.
"""

import asyncio
import fcntl
import json
import os
import shutil
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.bubblewrap.namespaces import Namespaces
from lorimer.sandbox.bubblewrap.process import kill_tree, memory_used
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.container.environment import OWN_FOLDERS, SHELL_MB, ContainerSandbox, Reach
from lorimer.sandbox.container.lifecycle import LOOP, ProcessLife
from lorimer.sandbox.container.shell import Shell
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.listeners import proxy_inside, serving_inside
from lorimer.sandbox.protocol import (
    GATEWAY_PORT,
    HARNESS_THREADS,
    PROGRAMS_MOUNT,
    CommandResult,
    HarnessRecipe,
    Verdict,
)
from lorimer.tasks.task import Task

_NS_GET_USERNS = 0xB701
_TESTS_OWN = ("tests", "logs/verifier")
_WATCH_SECONDS = 0.2
_SHELL_PROCESSES = 16


class _Lasting(ContainerSandbox):
    tests: Namespaces
    private: RootFolder

    async def inspect(self, script: str) -> CommandResult:
        """Not in the agent's own first process, which has no right that the agent lacks."""
        return await self.tests.inspect(script, self._step)

    async def verify(self) -> Verdict:
        if self._life.is_over.is_set():
            return Verdict(None, f"the sandbox has stopped: {self._life.wreck()}")
        return await self.tests.verify(self._step, self.private)


@asynccontextmanager
async def lasting(
    task: Task, recipe: HarnessRecipe | None, plain: Namespaces, holder: Path
) -> AsyncIterator[ContainerSandbox]:
    """Each place where the tests have a mount is one of the agent's too, who so cannot swap it for a link."""
    if (nsenter := shutil.which("nsenter")) is None:
        raise TaskError("its tests call a process, which takes nsenter, from the util-linux package")
    own, private = (RootFolder(holder / name, plain.root.owner) for name in ("own", "private"))
    for folder in (own, private):
        folder.make()
    for place in _TESTS_OWN:
        private.renew(place)
    places = [*OWN_FOLDERS.values(), "/logs/verifier"]
    mounts = [word for place in places for word in ("--bind", str(own.renew(place[1:])), place)]
    if recipe and (programs := recipe.install_programs()):
        mounts += ["--ro-bind", str(programs), PROGRAMS_MOUNT]
    limits = plain.limits
    processes = limits.processes + _SHELL_PROCESSES + (HARNESS_THREADS if recipe else 0)
    async with AsyncExitStack() as stack:
        status = stack.enter_context(os.fdopen(os.memfd_create("status"), "rb"))
        process = await asyncio.create_subprocess_exec(
            *plain.arguments([*mounts, "--as-pid-1", "--info-fd", str(status.fileno())]),
            *("/bin/bash", "-c", f"ulimit -u {processes}; {LOOP}"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            env={},
            pass_fds=[status.fileno()],
            start_new_session=True,
        )
        stack.push_async_callback(lambda: asyncio.shield(_end(process)))
        assert process.stdin and process.stdout
        await (life := ProcessLife(process, "bubblewrap")).wait_until_ready()
        stack.callback((shell := Shell(process.stdout, process.stdin)).hang_up)
        memory = (limits.memory_mb + (recipe.memory_mb if recipe else 0) + SHELL_MB) << 20
        stack.callback(asyncio.create_task(_watch(process, life, plain, memory)).cancel)

        pid, switchboard = json.loads(os.pread(status.fileno(), 4096, 0))["child-pid"], GatewayPort()
        stack.callback(os.close, network := os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))
        stack.callback(os.close, users := fcntl.ioctl(network, _NS_GET_USERNS))
        gateway = Reach(
            switchboard, f"http://127.0.0.1:{GATEWAY_PORT}", partial(serving_inside, pid, switchboard)
        )
        sandbox = _Lasting(task, replace(plain.image, copies=[]), limits, life, shell, gateway, plain.proxy)
        if plain.proxy:
            await stack.enter_async_context(proxy_inside(pid, plain.proxy))
        enter = [
            nsenter,
            "--preserve-credentials",
            f"--user=/proc/self/fd/{users}",
            f"--net=/proc/self/fd/{network}",
        ]
        options = ["--share-net", "--bind", str(own.path / "logs"), "/logs"]
        options += [
            word for place in _TESTS_OWN for word in ("--bind", str(private.path / place), f"/{place}")
        ]
        sandbox.tests, sandbox.private = plain.beside(enter, options, [users, network]), private
        await sandbox.furnish()
        yield sandbox


async def _watch(process: Process, life: ProcessLife, plain: Namespaces, memory: int) -> None:
    while not life.cause:
        await asyncio.sleep(_WATCH_SECONDS)
        try:
            life.cause = "out of memory" if memory_used(process.pid, memory) > memory else plain.disk.look()
        except InfrastructureError as error:
            life.cause = error
    kill_tree(process.pid)


async def _end(process: Process) -> None:
    kill_tree(process.pid)
    await process.communicate()
