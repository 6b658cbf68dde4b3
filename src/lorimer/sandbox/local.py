"""Sandboxes on this machine: bubblewrap where it will do, since it starts sooner, and else a container."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from lorimer.errors import InputError, TaskError
from lorimer.recipes.recipe import Recipe
from lorimer.sandbox import caveats
from lorimer.sandbox.base import Sandbox
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.dockerfile import NeedsContainer
from lorimer.tasks.harbor import Task

if TYPE_CHECKING:
    from lorimer.sandbox.container.local import Containers


def container_program(limits: SandboxConfig) -> str | None:
    if limits.containers == "auto":
        return next(filter(shutil.which, ("podman", "docker")), None)
    if limits.containers != "none" and not shutil.which(limits.containers):
        raise InputError(f"sandbox.containers: {limits.containers} is not installed")
    return None if limits.containers == "none" else limits.containers


class LocalSandboxes:
    """Naming a program in `sandbox.containers` sends every task to it."""

    def __init__(self, limits: SandboxConfig) -> None:
        self._limits, self._program = limits, container_program(limits)
        self.is_online = limits.network
        self._bubblewrap = None if limits.containers == self._program else Bubblewrap(limits)

    async def check(self) -> None:
        if self._bubblewrap:
            await self._bubblewrap.check()

    def caveats(self, task: Task) -> list[str]:
        return caveats.on_this_machine(task, self.is_online)

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    @asynccontextmanager
    async def open(self, task: Task, recipe: Recipe | None = None) -> AsyncIterator[Sandbox]:
        async with AsyncExitStack() as stack:
            sandbox: Sandbox | None = None
            is_online = self._limits.network and task.may_use_network
            if is_online and self._program is None:
                raise TaskError("sandbox.network needs a container: install Podman or Docker")
            try:
                if self._bubblewrap and not ((task.image or is_online) and self._program):
                    sandbox = await stack.enter_async_context(self._bubblewrap.open(task, recipe))
            except NeedsContainer:
                if self._program is None:
                    raise
            yield sandbox or await stack.enter_async_context(self._containers.open(task, recipe))

    @cached_property
    def _containers(self) -> "Containers":
        from lorimer.sandbox.container.local import Containers

        return Containers(str(self._program), self._limits)
