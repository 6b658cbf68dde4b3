"""This module chooses a sandbox on this machine for each task: bubblewrap if it can, and else a container."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property

from lorimer.core.errors import InputError, TaskError
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.protocol import HarnessRecipe, Sandbox
from lorimer.sandbox.requirements import list_local_caveats
from lorimer.sandbox.runtime import Runtime
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.task import Task


def find_container_program(config: SandboxConfig) -> str | None:
    """Return "podman" or "docker", as `sandbox.containers` says, or None if no container can be used."""
    if config.containers == "none":
        return None
    if config.containers == "auto":
        return next(filter(shutil.which, ("podman", "docker")), None)
    if not shutil.which(config.containers):
        raise InputError(f"sandbox.containers: {config.containers} is not installed")
    return config.containers


class LocalSandboxes:
    """LocalSandboxes opens sandboxes on this machine. It prefers bubblewrap, which starts sooner.

    If `sandbox.containers` names a program, every task runs in that program's containers.
    """

    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._container_program = find_container_program(config)
        self.is_online = config.network or bool(config.allowed_hosts)

        always_uses_containers = config.containers == self._container_program
        self._bubblewrap = None if always_uses_containers else BubblewrapSandboxes(config)

    async def check(self) -> None:
        """Raise InputError if bubblewrap is needed but cannot start on this machine."""
        if self._bubblewrap:
            await self._bubblewrap.check()

    def caveats(self, task: Task) -> list[str]:
        if self._bubblewrap and self._container_program is None:
            return self._bubblewrap.caveats(task)
        return list_local_caveats(task, self._config, self._config.network)

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    @asynccontextmanager
    async def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AsyncIterator[Sandbox]:
        runtime = await self._choose_runtime(task)
        async with open_sandbox(runtime, task, recipe, self._config) as sandbox:
            yield sandbox

    async def _choose_runtime(self, task: Task) -> Runtime:
        """Choose one runtime for the agent and its verifiers, whose images are often built on the agent's."""
        parts = [task, *task.verifiers]
        needs_network = self._config.network and any(part.may_use_network for part in parts)
        if self._container_program is None:
            if needs_network:
                raise TaskError("sandbox.network needs a container: install Podman or Docker")
            assert self._bubblewrap
            return self._bubblewrap

        if self._bubblewrap is None or needs_network or any(part.image for part in parts):
            return self._containers
        try:
            for part in parts:
                await self._bubblewrap.prepare(part)
        except NeedsContainer:
            return self._containers
        return self._bubblewrap

    @cached_property
    def _containers(self) -> Runtime:
        from lorimer.sandbox.container.runtime import ContainerRuntime  # slow to import

        return ContainerRuntime(str(self._container_program), self._config)
