"""One Podman or Docker container for each episode, on this machine."""

import asyncio
import subprocess
import uuid
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from lorimer.errors import InfrastructureError, TaskError
from lorimer.gateway.api import Switchboard
from lorimer.recipes.install import installed
from lorimer.recipes.recipe import PROGRAMS_MOUNT, Recipe
from lorimer.sandbox.base import GATEWAY_PORT, GUEST_THREADS
from lorimer.sandbox.container.images import Images
from lorimer.sandbox.container.life import LOOP, START_SECONDS, ProcessLife
from lorimer.sandbox.container.program import LocalBuilder, ask
from lorimer.sandbox.container.sandbox import OWN_FOLDERS, SHELL_MB, ContainerSandbox, Reach
from lorimer.sandbox.container.shell import Shell
from lorimer.sandbox.container.sidecars import sidecars_beside
from lorimer.sandbox.disk import DiskWatch
from lorimer.sandbox.network import listen_inside
from lorimer.sandbox.scripts import limits_for
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.compose import host_names
from lorimer.tasks.harbor import Task

_STOP_SECONDS, _WATCH_SECONDS = 20, 0.5
_SHELL_PROCESSES = 8


class Containers:
    def __init__(self, program: str, limits: SandboxConfig) -> None:
        self._program, self._limits = program, limits
        self._images = Images(LocalBuilder(program), limits.mirrors)
        self._layers: str | None = None
        self._asking = asyncio.Lock()

    @asynccontextmanager
    async def open(self, task: Task, recipe: Recipe | None = None) -> AsyncIterator[ContainerSandbox]:
        image, name = await self._images.of(task), f"lorimer-{uuid.uuid4().hex}"
        sidecars = await self._images.of_sidecars(task)
        limits = limits_for(task, self._limits)
        process = await asyncio.create_subprocess_exec(
            *(
                self._program,
                "run",
                "--rm",
                "--interactive",
                f"--name={name}",
                *(
                    ["--http-proxy=false"] if self._program == "podman" else []
                ),  # its address may hold a password
                *_options(task, recipe, limits),
            ),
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
            shell, switchboard = Shell(process.stdout, process.stdin), Switchboard()
            gateway = Reach(
                switchboard, f"http://127.0.0.1:{GATEWAY_PORT}", partial(self._serving, name, switchboard)
            )
            sandbox = ContainerSandbox(task, image, limits, life, shell, gateway)
            async with sidecars_beside(self._program, name, sidecars, limits.memory_mb):
                await sandbox.furnish()
                yield sandbox
        finally:
            watching.cancel()
            shell.hang_up() if shell else process.stdin.close()
            await asyncio.shield(self._remove(name, process, bool(sidecars)))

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
    async def _serving(self, name: str, switchboard: Switchboard) -> AsyncIterator[None]:
        _, said = await ask(
            self._program, "inspect", "--format", "{{.State.Pid}}", name, seconds=START_SECONDS
        )
        try:
            listener = await listen_inside(int(said.split()[-1]), GATEWAY_PORT)
        except (InfrastructureError, ValueError, IndexError) as error:
            needs = "a black-box harness needs a container of the same user, as under Podman"
            raise InfrastructureError(f"{error}; {needs}") from error
        with listener:
            async with switchboard.serving(listener):
                yield

    async def _remove(self, name: str, process: Process, had_sidecars: bool) -> None:
        try:
            await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            await ask(self._program, "kill", name, seconds=_STOP_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if had_sidecars:  # they kept it from removing itself, if it ended first
            await ask(self._program, "rm", "--force", name, seconds=_STOP_SECONDS)


def _options(task: Task, recipe: Recipe | None, limits: SandboxConfig) -> list[str]:
    memory = limits.memory_mb + (recipe.memory_mb if recipe else 0) + SHELL_MB
    processes = limits.processes + _SHELL_PROCESSES + (GUEST_THREADS if recipe else 0)
    options = ["--pull=never", "--log-driver=none", "--hostname=sandbox", "--security-opt=no-new-privileges"]
    options += ["--cap-drop=NET_RAW", f"--memory={memory}m", f"--pids-limit={processes}"]
    options += [f"--tmpfs={folder}:exec,mode=1777" for folder in OWN_FOLDERS.values()]
    options += [f"--add-host={name}:127.0.0.1" for name in host_names(task.sidecars)]
    if task.users:
        options.append("--user=0:0")
    if not (limits.network and task.may_use_network):
        options.append("--network=none")
    elif task.network_varies:
        raise TaskError("it asks for a network_mode that changes within an episode, which no sandbox gives")
    if recipe and (programs := installed(recipe.install)):
        options.append(f"--volume={programs}:{PROGRAMS_MOUNT}:ro")
    return options
