"""This module starts one Podman or Docker container for each episode, on this machine."""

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
from lorimer.sandbox.container.cli import LocalBuilder, run_cli
from lorimer.sandbox.container.environment import (
    SHELL_MB,
    ContainerEnvironment,
    GatewayAccess,
    select_volumes,
)
from lorimer.sandbox.container.images import ImageCache
from lorimer.sandbox.container.lifecycle import START_SECONDS, STDIO_SHELL_LOOP, ProcessLifecycle
from lorimer.sandbox.container.shell import Shell
from lorimer.sandbox.container.sidecars import Sidecars
from lorimer.sandbox.disk import DiskMonitor
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.listeners import LOCAL_GATEWAY_URL, LOCAL_PROXY_URL, listen_inside
from lorimer.sandbox.network.proxy import PROXY_PORT, build_proxy_variables, create_proxy
from lorimer.sandbox.protocol import GATEWAY_PORT, HARNESS_THREADS, PROGRAMS_MOUNT, HarnessRecipe
from lorimer.sandbox.requirements import apply_task_limits, refuse_gpus
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Task

_STOP_SECONDS = 20
_DISK_POLL_SECONDS = 0.5
_SHELL_PROCESSES = 8


class ContainerRuntime:
    """A ContainerRuntime is the `Runtime` that uses `program`, which is "podman" or "docker"."""

    def __init__(self, program: str, config: SandboxConfig) -> None:
        self._program = program
        self._config = config
        self._images = ImageCache(LocalBuilder(program), config.mirrors)
        self._storage_folder: Path | None = None
        self._storage_folder_lock = asyncio.Lock()

    async def prepare(self, task: Task) -> None:
        refuse_gpus(task)
        await self._images.prepare_main(task)
        await self._images.prepare_sidecars(task)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[ContainerEnvironment]:
        refuse_gpus(task)
        name = f"lorimer-{uuid.uuid4().hex}"
        config = apply_task_limits(task, self._config)
        image = await self._images.prepare_main(task)
        sidecar_specs = await self._images.prepare_sidecars(task)
        sidecars = Sidecars(self._program, name, sidecar_specs, task.compose.volumes)

        granted = NetworkPolicy(config.network, tuple(config.allowed_hosts))
        proxy = None if _has_own_network(task, config) else create_proxy(task, granted)
        proxy_env = build_proxy_variables(LOCAL_PROXY_URL, task.compose.host_names) if proxy else {}
        image = replace(image, env=image.env | proxy_env)

        options = [*_build_run_options(task, recipe, config), *sidecars.build_volume_options("main")]
        process = await self._run_container(name, image.base, options)
        assert process.stdin and process.stdout
        lifecycle = ProcessLifecycle(process, self._program)
        disk_monitor = asyncio.create_task(self._enforce_disk_limit(name, lifecycle, config.disk_mb << 20))
        shell = None
        try:
            await lifecycle.wait_until_ready()
            shell = Shell(process.stdout, process.stdin)
            port = GatewayPort()
            gateway = GatewayAccess(port, LOCAL_GATEWAY_URL, partial(self._serve_gateway, name, port))
            environment = ContainerEnvironment(
                task, image, config, lifecycle, shell, gateway, proxy, sidecars.execute
            )
            async with AsyncExitStack() as stack:
                if proxy:
                    stack.callback(proxy.close)
                    listener = await self._listen(name, PROXY_PORT, "a list of allowed hosts")
                    await stack.enter_async_context(proxy.serving(listener))
                await stack.enter_async_context(sidecars.running(config.memory_mb, proxy_env))
                await environment.set_up()
                yield environment
        finally:
            disk_monitor.cancel()
            if shell:
                shell.close()
            else:
                process.stdin.close()
            await asyncio.shield(self._remove(name, process, sidecars))

    async def _run_container(self, name: str, image: str, options: list[str]) -> Process:
        """Start a container whose first process is the shell loop, connected to the returned process."""
        if self._program == "podman":
            options = [*options, "--http-proxy=false"]  # The address of the host's proxy may hold a password.
        return await asyncio.create_subprocess_exec(
            *(self._program, "run", "--rm", "--interactive", f"--name={name}", *options),
            *("--entrypoint=/bin/bash", image, "-c", STDIO_SHELL_LOOP),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,  # Lorimer handles Ctrl-C itself.
        )

    async def _enforce_disk_limit(self, name: str, lifecycle: ProcessLifecycle, max_bytes: int) -> None:
        """Poll the size of a container's writable layer, and kill the container once it is over the limit."""

        def measure_layer() -> float:
            command = [self._program, "inspect", "--size", "--format", "{{.SizeRw}}", name]
            size = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
            return int(size) if size.isdecimal() else 0

        storage_folder = await self._find_storage_folder()
        with suppress(OSError):  # The layers may be on another machine.
            monitor = DiskMonitor(storage_folder, max_bytes, measure_layer)
            while not lifecycle.kill_reason:
                await asyncio.sleep(_DISK_POLL_SECONDS)
                try:
                    lifecycle.kill_reason = await asyncio.to_thread(monitor.check)
                except InfrastructureError as error:
                    lifecycle.kill_reason = error
            await run_cli(self._program, "kill", name, timeout=_STOP_SECONDS)

    async def _find_storage_folder(self) -> Path:
        """Return the folder in which the program keeps its containers' layers."""
        async with self._storage_folder_lock:
            if self._storage_folder is None:
                field = "{{.Store.GraphRoot}}" if self._program == "podman" else "{{.DockerRootDir}}"
                result = await run_cli(self._program, "info", "--format", field, timeout=START_SECONDS)
                last_line = result.output.strip().rpartition("\n")[2]
                self._storage_folder = Path(last_line)
            return self._storage_folder

    @asynccontextmanager
    async def _serve_gateway(self, name: str, port: GatewayPort) -> AsyncIterator[None]:
        with await self._listen(name, GATEWAY_PORT, "a black-box harness") as listener:
            async with port.serving(listener):
                yield

    async def _listen(self, name: str, port: int, needed_by: str) -> socket.socket:
        """Open a listening socket in a container's network. `needed_by` is for the error message."""
        result = await run_cli(
            self._program, "inspect", "--format", "{{.State.Pid}}", name, timeout=START_SECONDS
        )
        try:
            return await listen_inside(int(result.output.split()[-1]), port)
        except (InfrastructureError, ValueError, IndexError) as error:
            hint = f"{needed_by} needs a container of the same user, as under Podman"
            raise InfrastructureError(f"{error}; {hint}") from error

    async def _remove(self, name: str, process: Process, sidecars: Sidecars) -> None:
        """Wait for a container whose shell has been closed to exit, and kill it if it does not."""
        try:
            await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            await run_cli(self._program, "kill", name, timeout=_STOP_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        await sidecars.remove_leftovers()


def _has_own_network(task: Task, config: SandboxConfig) -> bool:
    """Tell whether a container gets a real network, instead of the proxy or nothing.

    Its network is fixed as it starts, so it gets one only if no phase of the task is restricted.
    """
    return config.network and all(policy.is_public for policy in task.network_policies)


def _build_run_options(task: Task, recipe: HarnessRecipe | None, config: SandboxConfig) -> list[str]:
    memory_mb = config.memory_mb + SHELL_MB
    max_processes = config.processes + _SHELL_PROCESSES
    if recipe:
        memory_mb += recipe.memory_mb
    if recipe or task.screen:
        max_processes += HARNESS_THREADS

    options = [
        "--pull=never",
        "--log-driver=none",
        "--hostname=sandbox",
        "--security-opt=no-new-privileges",
        "--cap-drop=NET_RAW",
        f"--memory={memory_mb}m",
        f"--pids-limit={max_processes}",
    ]
    options += [f"--tmpfs={folder}:exec,mode=1777" for folder in select_volumes(task).values()]
    options += [f"--add-host={name}:127.0.0.1" for name in task.compose.host_names]
    if task.starts_as_root:
        options.append("--user=0:0")
    if not _has_own_network(task, config):
        options.append("--network=none")

    programs = recipe.install_programs() if recipe else None
    if programs:
        options.append(f"--volume={programs}:{PROGRAMS_MOUNT}:ro")
    return options
