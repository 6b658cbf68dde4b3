"""What the episodes of one veRL worker share. veRL makes a new agent loop for each, so it cannot be there."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from functools import cache
from typing import Any, TypeVar

from lorimer.harness.names import load_recipes
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.rollout.black_box import BlackBox, install_black_boxes
from lorimer.rollout.resources import ResourceLimiter
from lorimer.sandbox.local import LocalSandboxes
from lorimer.verl.settings import Settings

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Bench:
    """What one entry of the agent loop file plays with."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sandboxes = LocalSandboxes(settings.sandbox)
        self.baselines = BaselineCache()
        self.slots = asyncio.Semaphore(settings.episode.concurrency)


class Worker:
    def __init__(self) -> None:
        self.room = ResourceLimiter()
        self._made: dict[Hashable, asyncio.Task[Any]] = {}

    async def bench(self, name: str, read_settings: Callable[[], Settings]) -> Bench:
        async def make() -> Bench:
            bench = Bench(await asyncio.to_thread(read_settings))
            await bench.sandboxes.check()
            return bench

        return await self._once(("bench", name), make)

    async def black_boxes(self, harness: str) -> dict[str, BlackBox]:
        """Empty for a white-box harness."""

        def install() -> dict[str, BlackBox]:
            return install_black_boxes(load_recipes([harness]), _log.warning)

        return await self._once(("harness", harness), lambda: asyncio.to_thread(install))

    async def _once(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Episodes that ask together wait for the same work. After a failure, the next to ask tries again."""
        task: asyncio.Task[T] | None = self._made.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._made[key] = asyncio.create_task(make())
        return await asyncio.shield(task)


@cache
def worker_on(loop: asyncio.AbstractEventLoop) -> Worker:
    return Worker()
