"""One Podman or Docker container for each episode, on this machine."""

import asyncio
import uuid
from asyncio.subprocess import PIPE, STDOUT, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from lorimer.config import SandboxConfig
from lorimer.errors import InfrastructureError, TaskError
from lorimer.gateway.api import Switchboard
from lorimer.harness.install import installed
from lorimer.harness.recipe import Recipe
from lorimer.sandbox.base import GATEWAY_PORT, GUEST_THREADS, PROGRAMS_MOUNT
from lorimer.sandbox.container.images import Images
from lorimer.sandbox.container.program import LocalBuilder, ask
from lorimer.sandbox.container.sandbox import OWN_FOLDERS, SHELL_MB, ContainerSandbox, Reach
from lorimer.sandbox.container.shell import LINE_LOST, Shell, loop
from lorimer.sandbox.container.sidecars import sidecars_beside
from lorimer.sandbox.network import listen_inside
from lorimer.tasks.compose import host_names
from lorimer.tasks.harbor import Phase, Task

_READY = b"lorimer-ready\n"
_CONNECT = f"exec 3<&0 4>&1 </dev/null >/dev/null 2>&1; echo {_READY.decode().strip()} >&4"
_START_SECONDS, _STOP_SECONDS = 300, 20
_ENGINE_FAILED = 125
_NO_SUCH_COMMAND = (126, 127)
_SHELL_PROCESSES = 8


class Containers:
    def __init__(self, program: str, limits: SandboxConfig) -> None:
        self._program, self._limits = program, limits
        self._images = Images(LocalBuilder(program), limits.mirrors)

    @asynccontextmanager
    async def open(self, task: Task, recipe: Recipe | None = None) -> AsyncIterator[ContainerSandbox]:
        image, name = await self._images.of(task), f"lorimer-{uuid.uuid4().hex}"
        sidecars = await self._images.of_sidecars(task)
        limits = self._limits.model_copy(update={"memory_mb": task.memory_mb or self._limits.memory_mb})
        process = await asyncio.create_subprocess_exec(
            *(
                self._program,
                "run",
                "--rm",
                "--interactive",
                f"--name={name}",
                *_options(task, recipe, limits),
            ),
            *("--entrypoint=/bin/bash", image.base, "-c", loop(_CONNECT)),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        assert process.stdin and process.stdout
        life, shell = _ProcessLife(process), None
        try:
            await self._wait_until_ready(process)
            shell, switchboard = Shell(process.stdout, process.stdin), Switchboard()
            gateway = Reach(
                switchboard, f"http://127.0.0.1:{GATEWAY_PORT}", partial(self._serving, name, switchboard)
            )
            sandbox = ContainerSandbox(task, image, limits, life, shell, gateway)
            async with sidecars_beside(self._program, name, sidecars, limits.memory_mb):
                await sandbox.furnish()
                yield sandbox
        finally:
            shell.hang_up() if shell else process.stdin.close()
            await asyncio.shield(self._remove(name, process, bool(sidecars)))

    async def _wait_until_ready(self, process: Process) -> None:
        assert process.stdout
        try:
            await asyncio.wait_for(process.stdout.readuntil(_READY), _START_SECONDS)
        except asyncio.IncompleteReadError as ended:
            said = ended.partial.decode(errors="replace").strip()[-300:]
            if await process.wait() in _NO_SUCH_COMMAND and "bash" in said:
                raise TaskError(f"its image did not start; it needs /bin/bash ({said})") from None
            if "unable to find user" in said:
                raise TaskError(f"its image did not start: {said}") from None
            raise InfrastructureError(f"{self._program} did not start a container: {said}") from None
        except (TimeoutError, asyncio.LimitOverrunError):
            raise InfrastructureError(f"{self._program} did not start a container in time") from None

    @asynccontextmanager
    async def _serving(self, name: str, switchboard: Switchboard) -> AsyncIterator[None]:
        _, said = await ask(
            self._program, "inspect", "--format", "{{.State.Pid}}", name, seconds=_START_SECONDS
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


class _ProcessLife:
    def __init__(self, process: Process) -> None:
        self._process, self.is_over = process, asyncio.Event()
        self._waiting = asyncio.create_task(process.wait())
        self._waiting.add_done_callback(lambda _: self.is_over.set())

    async def connect(self, role: str, phase: Phase) -> None:
        """A container's network is fixed when it starts."""

    def wreck(self) -> str:
        code = self._process.returncode
        if code is None or code < 0 or code in (LINE_LOST, _ENGINE_FAILED):
            raise InfrastructureError("a sandbox's container stopped answering")
        return f"exit code {code}"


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
