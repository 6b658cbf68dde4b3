"""One Podman or Docker container for each episode, on this machine."""

import asyncio
import socket
import subprocess
import uuid
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.commands import limits_for, refuse_gpus
from lorimer.sandbox.container.cli import LocalBuilder, ask
from lorimer.sandbox.container.environment import SHELL_MB, ContainerSandbox, Reach, own_folders
from lorimer.sandbox.container.images import ImageCache
from lorimer.sandbox.container.lifecycle import LOOP, START_SECONDS, ProcessLife
from lorimer.sandbox.container.shell import Shell
from lorimer.sandbox.container.sidecars import Sidecars
from lorimer.sandbox.disk import DiskWatch
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.listeners import LOCAL_PROXY_URL, listen_inside
from lorimer.sandbox.network.proxy import PROXY_PORT, proxy_for, proxy_variables
from lorimer.sandbox.protocol import GATEWAY_PORT, HARNESS_THREADS, PROGRAMS_MOUNT, HarnessRecipe
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Task

_STOP_SECONDS, _WATCH_SECONDS = 20, 0.5
_SHELL_PROCESSES = 8


class Containers:
    def __init__(self, program: str, limits: SandboxConfig) -> None:
        self._program, self._limits = program, limits
        self._images = ImageCache(LocalBuilder(program), limits.mirrors)
        self._layers: str | None = None
        self._asking = asyncio.Lock()

    async def prepare(self, task: Task) -> None:
        refuse_gpus(task)
        await self._images.of(task)
        await self._images.of_sidecars(task)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[ContainerSandbox]:
        refuse_gpus(task)
        image = await self._images.of(task)
        name = f"lorimer-{uuid.uuid4().hex}"
        sidecars = Sidecars(self._program, name, await self._images.of_sidecars(task), task.compose.volumes)
        limits = limits_for(task, self._limits)
        granted = NetworkPolicy(limits.network, tuple(limits.allowed_hosts))
        proxy = None if _has_own_network(task, limits) else proxy_for(task, granted)
        proxy_env = proxy_variables(LOCAL_PROXY_URL, task.compose.host_names) if proxy else {}
        image = replace(image, env=image.env | proxy_env)
        options = [f"--name={name}", *_options(task, recipe, limits), *sidecars.volume_options("main")]
        if self._program == "podman":
            options.append("--http-proxy=false")  # The address of the host's proxy may hold a password.
        process = await asyncio.create_subprocess_exec(
            *(self._program, "run", "--rm", "--interactive", *options),
            *("--entrypoint=/bin/bash", image.base, "-c", LOOP),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        assert process.stdin and process.stdout
        life, shell = ProcessLife(process, self._program), None
        watching = asyncio.create_task(self._watch_disk(name, life, limits.disk_mb << 20))
        try:
            await life.wait_until_ready()
            shell, switchboard = Shell(process.stdout, process.stdin), GatewayPort()
            gateway = Reach(
                switchboard, f"http://127.0.0.1:{GATEWAY_PORT}", partial(self._serving, name, switchboard)
            )
            sandbox = ContainerSandbox(task, image, limits, life, shell, gateway, proxy, sidecars.execute)
            async with AsyncExitStack() as stack:
                if proxy:
                    stack.callback(proxy.close)
                    listener = await self._listen(name, PROXY_PORT, "a list of allowed hosts")
                    await stack.enter_async_context(proxy.serving(listener))
                await stack.enter_async_context(sidecars.running(limits.memory_mb, proxy_env))
                await sandbox.furnish()
                yield sandbox
        finally:
            watching.cancel()
            shell.hang_up() if shell else process.stdin.close()
            await asyncio.shield(self._remove(name, process, sidecars))

    async def _watch_disk(self, name: str, life: ProcessLife, limit: int) -> None:
        def size() -> float:
            words = [self._program, "inspect", "--size", "--format", "{{.SizeRw}}", name]
            said = subprocess.run(words, capture_output=True, text=True, check=False).stdout.strip()
            return int(said) if said.isdecimal() else 0

        async with self._asking:
            if self._layers is None:
                field = "{{.Store.GraphRoot}}" if self._program == "podman" else "{{.DockerRootDir}}"
                self._layers = (
                    (await ask(self._program, "info", "--format", field, seconds=START_SECONDS))[1]
                    .strip()
                    .rpartition("\n")[2]
                )
        with suppress(OSError):  # the layers are on another machine
            watch = DiskWatch(Path(self._layers), limit, size)
            while not life.cause:
                await asyncio.sleep(_WATCH_SECONDS)
                try:
                    life.cause = await asyncio.to_thread(watch.look)
                except InfrastructureError as error:
                    life.cause = error
            await ask(self._program, "kill", name, seconds=_STOP_SECONDS)

    @asynccontextmanager
    async def _serving(self, name: str, switchboard: GatewayPort) -> AsyncIterator[None]:
        with await self._listen(name, GATEWAY_PORT, "a black-box harness") as listener:
            async with switchboard.serving(listener):
                yield

    async def _listen(self, name: str, port: int, wanted_by: str) -> socket.socket:
        _, said = await ask(
            self._program, "inspect", "--format", "{{.State.Pid}}", name, seconds=START_SECONDS
        )
        try:
            return await listen_inside(int(said.split()[-1]), port)
        except (InfrastructureError, ValueError, IndexError) as error:
            needs = f"{wanted_by} needs a container of the same user, as under Podman"
            raise InfrastructureError(f"{error}; {needs}") from error

    async def _remove(self, name: str, process: Process, sidecars: Sidecars) -> None:
        try:
            await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            await ask(self._program, "kill", name, seconds=_STOP_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        await sidecars.remove_what_is_left()


def _has_own_network(task: Task, limits: SandboxConfig) -> bool:
    """A container's network is fixed as it starts, so one that is ever restricted goes through the proxy."""
    return limits.network and all(policy.is_public for policy in task.network_policies)


def _options(task: Task, recipe: HarnessRecipe | None, limits: SandboxConfig) -> list[str]:
    memory = limits.memory_mb + (recipe.memory_mb if recipe else 0) + SHELL_MB
    processes = limits.processes + _SHELL_PROCESSES + (HARNESS_THREADS if recipe else 0)
    options = ["--pull=never", "--log-driver=none", "--hostname=sandbox", "--security-opt=no-new-privileges"]
    options += ["--cap-drop=NET_RAW", f"--memory={memory}m", f"--pids-limit={processes}"]
    options += [f"--tmpfs={folder}:exec,mode=1777" for folder in own_folders(task).values()]
    options += [f"--add-host={name}:127.0.0.1" for name in task.compose.host_names]
    if task.starts_as_root:
        options.append("--user=0:0")
    if not _has_own_network(task, limits):
        options.append("--network=none")
    if recipe and (programs := recipe.install_programs()):
        options.append(f"--volume={programs}:{PROGRAMS_MOUNT}:ro")
    return options
