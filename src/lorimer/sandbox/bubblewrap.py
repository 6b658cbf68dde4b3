"""A sandbox made of namespaces and the host's programs.

Each command runs in fresh namespaces over the episode's own root folder. Files last from one
command to the next; processes do not, so nothing of the agent's is alive when the tests arrive.
"""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from lorimer.config import SandboxConfig
from lorimer.errors import InfrastructureError, InputError, TaskError
from lorimer.sandbox.base import GUEST_HOME, CommandResult, Guest, Verdict
from lorimer.sandbox.namespaces import Namespaces
from lorimer.sandbox.reward import read_reward
from lorimer.sandbox.rootfs import RootFolder, remove
from lorimer.tasks.dockerfile import Image, read_image
from lorimer.tasks.harbor import Task

_NOBODY = 65534
_SCRIPT_OUTPUT_BYTES = 4000
_HOW_TO_INSTALL = "install it with: sudo apt-get install bubblewrap (or dnf, pacman, zypper)"
_HOW_TO_ALLOW = (
    "It needs user namespaces. On Ubuntu 24.04 and later, type: "
    "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
)


class Bubblewrap:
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
            root = RootFolder(Path(folder).resolve(), self._owner)
            root.build(Image())
            try:
                await Namespaces(self._launcher, root, Image(), self._limits).run("true", 30, {}, 1000)
            except InfrastructureError as error:
                raise InputError(f"{error}. {_HOW_TO_ALLOW}") from error

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator["BubblewrapSandbox"]:
        image = read_image(task)
        # The outer folder stays private, whatever an agent does to the permissions of its root.
        holder = Path(tempfile.mkdtemp(prefix="lorimer-")).resolve()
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
            limits = self._limits.model_copy(update={"memory_mb": task.memory_mb or self._limits.memory_mb})
            yield BubblewrapSandbox(task, Namespaces(self._launcher, root, image, limits))
        finally:
            remove(holder)


class BubblewrapSandbox:
    def __init__(self, task: Task, shell: Namespaces) -> None:
        self._task = task
        self._shell = shell

    async def run(self, command: str, timeout: float) -> CommandResult:
        return await self._shell.run(command, timeout, self._task.agent_env, self._shell.limits.output_bytes)

    async def host(self, guest: Guest) -> CommandResult:
        self._shell.root.write_files(GUEST_HOME.lstrip("/"), guest.files)
        return await self._shell.host(guest, self._task.agent_env)

    async def run_oracle(self) -> CommandResult:
        task = self._task
        self._shell.root.bring_in(task.folder / "solution", "solution")
        result = await self._shell.run(
            "/solution/solve.sh", task.agent_seconds, task.solution_env, _SCRIPT_OUTPUT_BYTES
        )
        remove(self._shell.root.path / "solution")
        return result

    async def verify(self) -> Verdict:
        task, root = self._task, self._shell.root
        rewards = root.renew("logs/verifier")
        root.bring_in(task.folder / "tests", "tests")
        result = await self._shell.run(
            "/tests/test.sh", task.verifier_seconds, task.verifier_env, _SCRIPT_OUTPUT_BYTES
        )
        if result.seconds >= task.verifier_seconds:
            return Verdict(None, f"the tests ran over {task.verifier_seconds:g} s", result.output)
        try:
            return Verdict(read_reward(rewards), output=result.output)
        except (ValueError, OSError) as problem:
            return Verdict(None, str(problem), result.output)
