"""This module runs a task under bubblewrap when its tests call a process that the agent has left running.

The agent gets one set of namespaces for the whole episode, which is driven like a container. The tests get
another, with the same files and network, but with a /tests and a /logs/verifier of their own.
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
from lorimer.sandbox.bubblewrap.namespaces import NamespaceRunner
from lorimer.sandbox.bubblewrap.process import kill_tree, measure_memory
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.container.environment import SHELL_MB, VOLUMES, ContainerEnvironment, GatewayAccess
from lorimer.sandbox.container.lifecycle import STDIO_SHELL_LOOP, ProcessLifecycle
from lorimer.sandbox.container.shell import Shell
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.listeners import LOCAL_GATEWAY_URL, serve_gateway_inside, serve_proxy_inside
from lorimer.sandbox.protocol import HARNESS_THREADS, PROGRAMS_MOUNT, CommandResult, HarnessRecipe, Verdict
from lorimer.tasks.task import Task

_NS_GET_USERNS = 0xB701  # the ioctl that returns the user namespace which owns a namespace
_TESTS_ONLY_FOLDERS = ("tests", "logs/verifier")
_POLL_SECONDS = 0.2
_SHELL_PROCESSES = 16


class _PersistentEnvironment(ContainerEnvironment):
    """A _PersistentEnvironment runs the agent as a container does, but the tests in their own namespaces."""

    tests_runner: NamespaceRunner
    tests_root: RootFolder

    async def inspect(self, script: str) -> CommandResult:
        """Inspect from the tests' namespaces, since the agent's shell has no right that the agent lacks."""
        return await self.tests_runner.inspect(script, self._step)

    async def verify(self) -> Verdict:
        if self._lifecycle.has_ended.is_set():
            return Verdict(None, f"the sandbox has stopped: {self._lifecycle.explain_end()}")
        return await self.tests_runner.verify(self._step, self.tests_root)


@asynccontextmanager
async def start_persistent(
    task: Task, recipe: HarnessRecipe | None, runner: NamespaceRunner, episode_folder: Path
) -> AsyncIterator[ContainerEnvironment]:
    """Start the agent's long-lived namespaces over the root folder of `runner`."""
    nsenter = shutil.which("nsenter")
    if nsenter is None:
        raise TaskError("its tests call a process, which takes nsenter, from the util-linux package")

    agent_volumes = RootFolder(episode_folder / "own", runner.root.owner)
    tests_root = RootFolder(episode_folder / "private", runner.root.owner)
    agent_volumes.create_empty()
    tests_root.create_empty()
    for folder in _TESTS_ONLY_FOLDERS:
        tests_root.recreate_folder(folder)
    agent_mounts = _prepare_agent_mounts(agent_volumes, recipe)

    config = runner.config
    max_processes = config.processes + _SHELL_PROCESSES
    memory_mb = config.memory_mb + SHELL_MB
    if recipe or task.screen:
        max_processes += HARNESS_THREADS
    if recipe:
        memory_mb += recipe.memory_mb

    async with AsyncExitStack() as stack:
        status_file = stack.enter_context(os.fdopen(os.memfd_create("status"), "rb"))
        process = await asyncio.create_subprocess_exec(
            *runner.build_command_line([*agent_mounts, "--as-pid-1", "--info-fd", str(status_file.fileno())]),
            *("/bin/bash", "-c", f"ulimit -u {max_processes}; {STDIO_SHELL_LOOP}"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            env={},
            pass_fds=[status_file.fileno()],
            start_new_session=True,
        )
        stack.push_async_callback(lambda: asyncio.shield(_kill_and_wait(process)))
        assert process.stdin and process.stdout

        lifecycle = ProcessLifecycle(process, "bubblewrap")
        await lifecycle.wait_until_ready()
        shell = Shell(process.stdout, process.stdin)
        stack.callback(shell.close)
        monitor = asyncio.create_task(_enforce_limits(process, lifecycle, runner, memory_mb << 20))
        stack.callback(monitor.cancel)

        pid = json.loads(os.pread(status_file.fileno(), 4096, 0))["child-pid"]
        network_fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        stack.callback(os.close, network_fd)
        user_fd = fcntl.ioctl(network_fd, _NS_GET_USERNS)
        stack.callback(os.close, user_fd)

        port = GatewayPort()
        gateway = GatewayAccess(port, LOCAL_GATEWAY_URL, partial(serve_gateway_inside, pid, port))
        image = replace(runner.image, copies=[])  # The root folder holds them already.
        environment = _PersistentEnvironment(task, image, config, lifecycle, shell, gateway, runner.proxy)
        if runner.proxy:
            await stack.enter_async_context(serve_proxy_inside(pid, runner.proxy))

        enter_namespaces = [
            nsenter,
            "--preserve-credentials",
            f"--user=/proc/self/fd/{user_fd}",
            f"--net=/proc/self/fd/{network_fd}",
        ]
        tests_options = ["--share-net", "--bind", str(agent_volumes.path / "logs"), "/logs"]
        for folder in _TESTS_ONLY_FOLDERS:
            tests_options += ["--bind", str(tests_root.path / folder), f"/{folder}"]
        environment.tests_runner = runner.join_namespaces(
            enter_namespaces, tests_options, [user_fd, network_fd]
        )
        environment.tests_root = tests_root

        await environment.set_up()
        yield environment


def _prepare_agent_mounts(volumes: RootFolder, recipe: HarnessRecipe | None) -> list[str]:
    """Return bubblewrap's options for the agent's mounts.

    The agent has a mount at each path where the tests have one, so it cannot swap that path for a link.
    """
    options = []
    for path in [*VOLUMES.values(), "/logs/verifier"]:
        options += ["--bind", str(volumes.recreate_folder(path.lstrip("/"))), path]

    programs = recipe.install_programs() if recipe else None
    if programs:
        options += ["--ro-bind", str(programs), PROGRAMS_MOUNT]
    return options


async def _enforce_limits(
    process: Process, lifecycle: ProcessLifecycle, runner: NamespaceRunner, max_memory: int
) -> None:
    """Poll the sandbox's memory and disk, and kill it once either is over its limit."""
    while not lifecycle.kill_reason:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if measure_memory(process.pid, max_memory) > max_memory:
                lifecycle.kill_reason = "out of memory"
            else:
                lifecycle.kill_reason = runner.disk.check()
        except InfrastructureError as error:
            lifecycle.kill_reason = error
    kill_tree(process.pid)


async def _kill_and_wait(process: Process) -> None:
    kill_tree(process.pid)
    await process.communicate()
