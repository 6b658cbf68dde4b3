"""Sandboxes on this machine: bubblewrap where it will do, since it starts sooner, and else a container."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, TaskError
from lorimer.sandbox import requirements as caveats
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.protocol import HarnessRecipe, Sandbox
from lorimer.sandbox.runtime import Runtime
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.sandbox.container.runtime import Containers


def find_container_program(limits: SandboxConfig) -> str | None:
    if limits.containers == "auto":
        return next(filter(shutil.which, ("podman", "docker")), None)
    if limits.containers != "none" and not shutil.which(limits.containers):
        raise InputError(f"sandbox.containers: {limits.containers} is not installed")
    return None if limits.containers == "none" else limits.containers


class LocalSandboxes:
    """Naming a program in `sandbox.containers` sends every task to it."""

    def __init__(self, limits: SandboxConfig) -> None:
        self._limits, self._program = limits, find_container_program(limits)
        self.is_online = limits.network or bool(limits.allowed_hosts)
        self._bubblewrap = None if limits.containers == self._program else BubblewrapSandboxes(limits)

    async def check(self) -> None:
        if self._bubblewrap:
            await self._bubblewrap.check()

    def caveats(self, task: Task) -> list[str]:
        if self._bubblewrap and self._program is None:
            return self._bubblewrap.caveats(task)
        return caveats.on_this_machine(task, self._limits, self._limits.network)

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    @asynccontextmanager
    async def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AsyncIterator[Sandbox]:
        async with open_sandbox(await self._runtime_for(task), task, recipe, self._limits) as sandbox:
            yield sandbox

    async def _runtime_for(self, task: Task) -> Runtime:
        """A verifier's image is often built on the agent's, so both run in the same way."""
        parts = [task, *task.verifiers]
        is_online = self._limits.network and any(one.may_use_network for one in parts)
        if self._program is None:
            if is_online:
                raise TaskError("sandbox.network needs a container: install Podman or Docker")
            assert self._bubblewrap
            return self._bubblewrap
        if self._bubblewrap is None or is_online or any(one.image for one in parts):
            return self._containers
        try:
            for one in parts:
                await self._bubblewrap.prepare(one)
        except NeedsContainer:
            return self._containers
        return self._bubblewrap

    @cached_property
    def _containers(self) -> "Containers":
        from lorimer.sandbox.container.runtime import Containers

        return Containers(str(self._program), self._limits)
