"""This module opens bubblewrap sandboxes, and runs an episode's commands and tests in them.

Each command runs in fresh namespaces over the episode's own root folder. Files last from one command to the
next. Processes do not, so nothing of the agent's is alive when the tests arrive.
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
from lorimer.sandbox.bubblewrap.host_image import HostImage, read_host_image
from lorimer.sandbox.bubblewrap.namespaces import NamespaceRunner
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.bubblewrap.screen_packages import host_has_screen_packages
from lorimer.sandbox.commands import ORACLE_ENV, SCRIPT_OUTPUT_BYTES, OutputBuffer
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.network.listeners import LOCAL_GATEWAY_URL, LOCAL_PROXY_URL
from lorimer.sandbox.network.proxy import build_proxy_variables, create_proxy
from lorimer.sandbox.protocol import (
    HARNESS_HOME,
    CommandResult,
    HarnessProcess,
    HarnessRecipe,
    Sandbox,
    Verdict,
)
from lorimer.sandbox.requirements import apply_task_limits, list_local_caveats, refuse_gpus
from lorimer.sandbox.runtime import Environment
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.steps import run_healthcheck
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Step, Task

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

_NOBODY = 65534
_UNPACK_SECONDS = 300
_HOW_TO_INSTALL = "install it with: sudo apt-get install bubblewrap (or dnf, pacman, zypper)"
_HOW_TO_ALLOW = (
    "It needs user namespaces. On Ubuntu 24.04 and later, type: "
    "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
)


class BubblewrapSandboxes:
    """BubblewrapSandboxes runs every task under bubblewrap. It is both a `Sandboxes` and a `Runtime`."""

    is_online = False

    def __init__(self, config: SandboxConfig) -> None:
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise InputError(f"the sandbox needs bubblewrap, on Linux; {_HOW_TO_INSTALL}")
        self._config = config
        self._launcher = [bwrap]
        self._owner = None

        if os.geteuid() == 0:
            # The kernel does not hold root to a process limit, even inside a namespace.
            # So the sandbox runs as the user `nobody`.
            setpriv = shutil.which("setpriv")
            if setpriv is None:
                raise InputError("as root, the sandbox needs setpriv, from the util-linux package")
            self._owner = _NOBODY
            self._launcher = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", bwrap]

    async def check(self) -> None:
        """Fail early, with the remedy, on a machine where no sandbox can start."""
        with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
            root = RootFolder(Path(folder).resolve() / "root", self._owner)
            Path(folder).chmod(0o711)
            root.build(Image())
            try:
                await NamespaceRunner(self._launcher, root, Image(), self._config).run("true", 30, {}, 1000)
            except InfrastructureError as error:
                raise InputError(f"{error}. {_HOW_TO_ALLOW}") from error

    def caveats(self, task: Task) -> list[str]:
        caveats = list_local_caveats(task, self._config, self.is_online)
        with suppress(TaskError):  # The gate will report that error.
            packages = [name for part in (task, *task.verifiers) for name in self._read_image(part).packages]
            if packages:
                caveats.append(f"this machine's packages stand in for {', '.join(dict.fromkeys(packages))}")
        return caveats

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        return open_sandbox(self, task, recipe, self._config)

    async def prepare(self, task: Task) -> None:
        self._read_image(task)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[Environment]:
        host_image = self._read_image(task)
        image = host_image.image
        proxy = create_proxy(task, NetworkPolicy(self._config.network, tuple(self._config.allowed_hosts)))
        if proxy:
            image = replace(image, env=image.env | build_proxy_variables(LOCAL_PROXY_URL, ()))

        # This outer folder stays private, whatever an agent does to the permissions of its root.
        try:
            episode_folder = Path(tempfile.mkdtemp(prefix="lorimer-")).resolve()
        except OSError as error:
            raise InfrastructureError(f"could not make a sandbox: {error}") from error

        try:
            root = self._build_root(episode_folder, image)
            runner = NamespaceRunner(
                self._launcher, root, image, apply_task_limits(task, self._config), proxy
            )
            await _run_dockerfile_commands(host_image.commands, runner, task)

            if keeps_processes(task):
                from lorimer.sandbox.bubblewrap.persistent import start_persistent  # slow to import

                async with start_persistent(task, recipe, runner, episode_folder) as persistent:
                    yield persistent
                return

            environment = BubblewrapEnvironment(task, runner)
            problem = await run_healthcheck(task.healthcheck, environment.run)
            if problem:
                raise TaskError(problem)
            yield environment
        finally:
            if proxy:
                proxy.close()
            force_remove(episode_folder)

    def _read_image(self, task: Task) -> HostImage:
        refuse_gpus(task)
        if task.screen:
            # The gate sees a screen work, so the host's browser or X server may always stand in.
            host_image = read_host_image(task, accepts_simple_runs=True)
            if self._config.containers == "none" or host_has_screen_packages(host_image.packages):
                return host_image
            packages = ", ".join(host_image.packages)
            raise NeedsContainer(
                f"its Dockerfile installs {packages}; install Podman or Docker, "
                'or install those packages here and set sandbox.containers = "none"'
            )
        # Only an oracle can show that the host's packages are good enough.
        accepts_simple_runs = self._config.containers == "none" and task.has_oracle
        return read_host_image(task, accepts_simple_runs)

    def _build_root(self, episode_folder: Path, image: Image) -> RootFolder:
        root = RootFolder(episode_folder / "root", self._owner)
        try:
            if self._owner is not None:
                os.chown(episode_folder, self._owner, self._owner)
            root.build(image)
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise TaskError(f"the Dockerfile uses one path as a file and a folder: {error}") from error
        except OSError as error:
            raise InfrastructureError(f"could not make a sandbox: {error}") from error
        return root


async def _run_dockerfile_commands(commands: list[str], runner: NamespaceRunner, task: Task) -> None:
    if not commands:
        return
    result = await runner.run(" && ".join(commands), task.build_seconds, {}, SCRIPT_OUTPUT_BYTES)
    if result.exit_code:
        raise TaskError(f"a RUN line of its Dockerfile failed: {result.output.strip()}")


class BubblewrapEnvironment:
    """A BubblewrapEnvironment is an `Environment` in which no process outlives its command."""

    gateway_url = LOCAL_GATEWAY_URL

    def __init__(self, task: Task, runner: NamespaceRunner) -> None:
        self._task = task
        self._step = task.steps[0]
        self._runner = runner
        self._root = runner.root
        self.proxy = runner.proxy

    @cached_property
    def switchboard(self) -> "GatewayPort":
        # aiohttp is slow to import, and most sandboxes never serve the port.
        from lorimer.sandbox.network.gateway_port import GatewayPort

        return GatewayPort()

    async def turn_to(self, step: Step) -> CommandResult:
        if step is not self._step:
            self._root.recreate_folder("logs/verifier")
            force_remove(self._root.path / "tests")
        self._step = step
        if not step.files:
            return CommandResult("", 0)

        # The last copy is made inside the sandbox, where a link of the agent's cannot lead to the host.
        self._root.copy_in([step.files], "solution")
        result = await self.run("cp -R /solution/. .", step.agent.seconds)
        force_remove(self._root.path / "solution")
        return result

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        output_bytes = output_bytes or self._runner.config.output_bytes
        return await self._runner.run(command, timeout, self._step.agent.env, output_bytes)

    async def host(self, harness: HarnessProcess) -> CommandResult:
        self._root.write_files(HARNESS_HOME.lstrip("/"), harness.files)
        return await self._runner.run_harness(harness, self._step.agent.env, self.switchboard)

    async def run_oracle(self) -> CommandResult:
        step = self._step
        self._root.copy_in([step.oracle.parent], "solution")
        env = ORACLE_ENV | step.solution_env
        result = await self._runner.run("/solution/solve.sh", step.agent.seconds, env, SCRIPT_OUTPUT_BYTES)
        force_remove(self._root.path / "solution")
        return result

    async def inspect(self, script: str) -> CommandResult:
        return await self._runner.inspect(script, self._step)

    async def verify(self) -> Verdict:
        return await self._runner.verify(self._step, self._root, self._task.brings_tests)

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        return await self._runner.run_into(command.command, command.timeout_sec, self._task.env, output)

    async def stop_processes(self) -> None:
        """Do nothing, since no process outlives its command here."""

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        script = f"{preparation} && tar -xof - -C / <&{archive.fileno()}"
        output = OutputBuffer(SCRIPT_OUTPUT_BYTES)
        return await self._runner.run_into(script, _UNPACK_SECONDS, {}, output, [archive.fileno()])
