"""A sandbox made of namespaces and the host's programs.

Each command runs in fresh namespaces over the episode's own root folder. Files last from one
command to the next; processes do not, so nothing of the agent's is alive when the tests arrive.
lasting.py is for tasks that need them to.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

from lorimer.core.errors import InfrastructureError, InputError, TaskError
from lorimer.core.scratch import force_remove
from lorimer.sandbox import requirements as caveats
from lorimer.sandbox.bubblewrap.host_image import HostImage, read_host_image
from lorimer.sandbox.bubblewrap.namespaces import Namespaces
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.commands import (
    ORACLE_ENV,
    SCRIPT_OUTPUT_BYTES,
    UNPACK_SECONDS,
    OutputBuffer,
    limits_for,
    refuse_gpus,
)
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.network.listeners import LOCAL_PROXY_URL
from lorimer.sandbox.network.proxy import proxy_for, proxy_variables
from lorimer.sandbox.protocol import (
    GATEWAY_PORT,
    HARNESS_HOME,
    CommandResult,
    HarnessProcess,
    HarnessRecipe,
    Sandbox,
    Verdict,
)
from lorimer.sandbox.runtime import Environment
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.steps import ill_health
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Step, Task

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

_NOBODY = 65534
_HOW_TO_INSTALL = "install it with: sudo apt-get install bubblewrap (or dnf, pacman, zypper)"
_HOW_TO_ALLOW = (
    "It needs user namespaces. On Ubuntu 24.04 and later, type: "
    "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
)


class BubblewrapSandboxes:
    is_online = False

    def __init__(self, limits: SandboxConfig) -> None:
        program = shutil.which("bwrap")
        if program is None:
            raise InputError(f"the sandbox needs bubblewrap, on Linux; {_HOW_TO_INSTALL}")
        self._limits = limits
        self._launcher = [program]
        self._owner = None
        if os.geteuid() == 0:
            # The kernel does not hold root to a process limit, even inside a namespace.
            self._owner = _NOBODY
            setpriv = shutil.which("setpriv")
            if setpriv is None:
                raise InputError("as root, the sandbox needs setpriv, from the util-linux package")
            self._launcher[:0] = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]

    async def check(self) -> None:
        """Fail early, with the remedy, on a machine where no sandbox can start."""
        with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
            root = RootFolder(Path(folder).resolve() / "root", self._owner)
            Path(folder).chmod(0o711)
            root.build(Image())
            try:
                await Namespaces(self._launcher, root, Image(), self._limits).run("true", 30, {}, 1000)
            except InfrastructureError as error:
                raise InputError(f"{error}. {_HOW_TO_ALLOW}") from error

    def caveats(self, task: Task) -> list[str]:
        found = caveats.on_this_machine(task, self._limits, self.is_online)
        with suppress(TaskError):  # The gate will say why.
            packages = [name for one in (task, *task.verifiers) for name in self._image_of(one).packages]
            if packages:
                found.append(f"this machine's packages stand in for {', '.join(dict.fromkeys(packages))}")
        return found

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        return open_sandbox(self, task, recipe, self._limits)

    async def prepare(self, task: Task) -> None:
        self._image_of(task)

    def _image_of(self, task: Task) -> HostImage:
        refuse_gpus(task)
        # Only an oracle can show that the host's packages will do.
        return read_host_image(task, takes_simple_runs=self._limits.containers == "none" and task.has_oracle)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[Environment]:
        host_image = self._image_of(task)
        image = host_image.image
        proxy = proxy_for(task, NetworkPolicy(self._limits.network, tuple(self._limits.allowed_hosts)))
        if proxy:
            image = replace(image, env=image.env | proxy_variables(LOCAL_PROXY_URL, ()))
        # The outer folder stays private, whatever an agent does to the permissions of its root.
        try:
            holder = Path(tempfile.mkdtemp(prefix="lorimer-")).resolve()
        except OSError as error:
            raise InfrastructureError(f"could not make a sandbox: {error}") from error
        try:
            root = RootFolder(holder / "root", self._owner)
            try:
                if self._owner is not None:
                    os.chown(holder, self._owner, self._owner)
                root.build(image)
            except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                raise TaskError(f"the Dockerfile uses one path as a file and a folder: {error}") from error
            except OSError as error:
                raise InfrastructureError(f"could not make a sandbox: {error}") from error
            plain = Namespaces(self._launcher, root, image, limits_for(task, self._limits), proxy)
            await _run_lines(host_image.commands, plain, task)
            if keeps_processes(task):
                from lorimer.sandbox.bubblewrap.persistent import lasting

                async with lasting(task, recipe, plain, holder) as kept:
                    yield kept
                return
            sandbox = BubblewrapEnvironment(task, plain)
            if problem := await ill_health(task.healthcheck, sandbox.run):
                raise TaskError(problem)
            yield sandbox
        finally:
            if proxy:
                proxy.close()
            force_remove(holder)


async def _run_lines(commands: list[str], shell: Namespaces, task: Task) -> None:
    if commands:
        result = await shell.run(" && ".join(commands), task.build_seconds, {}, SCRIPT_OUTPUT_BYTES)
        if result.exit_code:
            raise TaskError(f"a RUN line of its Dockerfile failed: {result.output.strip()}")


class BubblewrapEnvironment:
    gateway_url = f"http://127.0.0.1:{GATEWAY_PORT}"

    def __init__(self, task: Task, shell: Namespaces) -> None:
        self._task = task
        self._step = task.steps[0]
        self._shell = shell
        self.proxy = shell.proxy

    @cached_property
    def switchboard(self) -> "GatewayPort":
        from lorimer.sandbox.network.gateway_port import (
            GatewayPort,
        )  # slow to import, and the gate has no use for it

        return GatewayPort()

    async def turn_to(self, step: Step) -> CommandResult:
        root = self._shell.root
        if step is not self._step:
            root.renew("logs/verifier")
            force_remove(root.path / "tests")
        self._step = step
        if not step.files:
            return CommandResult("", 0)
        root.bring_in([step.files], "solution")
        copied = await self.run(
            "cp -R /solution/. .", step.agent.seconds
        )  # inside, where links lead nowhere else
        force_remove(root.path / "solution")
        return copied

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        output_bytes = output_bytes or self._shell.limits.output_bytes
        return await self._shell.run(command, timeout, self._step.agent.env, output_bytes)

    async def host(self, guest: HarnessProcess) -> CommandResult:
        self._shell.root.write_files(HARNESS_HOME.lstrip("/"), guest.files)
        return await self._shell.host(guest, self._step.agent.env, self.switchboard)

    async def run_oracle(self) -> CommandResult:
        step = self._step
        self._shell.root.bring_in([step.oracle.parent], "solution")
        result = await self._shell.run(
            "/solution/solve.sh", step.agent.seconds, ORACLE_ENV | step.solution_env, SCRIPT_OUTPUT_BYTES
        )
        force_remove(self._shell.root.path / "solution")
        return result

    async def inspect(self, script: str) -> CommandResult:
        return await self._shell.inspect(script, self._step)

    async def verify(self) -> Verdict:
        return await self._shell.verify(self._step, self._shell.root, self._task.brings_tests)

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        return await self._shell.run_into(command.command, command.timeout_sec, self._task.env, output)

    async def stop_processes(self) -> None:
        """No process outlives its command here."""

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        script = f"{preparation} && tar -xof - -C / <&{archive.fileno()}"
        output = OutputBuffer(SCRIPT_OUTPUT_BYTES)
        return await self._shell.run_into(script, UNPACK_SECONDS, {}, output, [archive.fileno()])
