"""This module holds what the episodes of one veRL worker share.

veRL creates a new agent loop for every episode, so the loop itself cannot keep any of it.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, TypeVar

from lorimer.harness.names import load_recipes
from lorimer.reward.checks import load_function
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.scoring import Scoring, open_scoring
from lorimer.rollout.black_box import BlackBox, install_black_boxes
from lorimer.rollout.resources import ResourceLimiter
from lorimer.sandbox.local import LocalSandboxes
from lorimer.verl.settings import LoopSettings

T = TypeVar("T")
_log = logging.getLogger(__name__)


class EntryResources:
    """An entry's resources are the settings and sandboxes for one entry of veRL's agent loop file."""

    def __init__(self, settings: LoopSettings) -> None:
        self.settings = settings
        self.sandboxes = LocalSandboxes(settings.sandbox)
        self.baselines = BaselineCache()
        self.episode_slots = asyncio.Semaphore(settings.episode.concurrency)
        self.scoring: Scoring | None = None
        # veRL never closes a worker. The reward function's processes end when this one does.
        self._exit_stack = AsyncExitStack()

    async def start(self) -> None:
        """Check the sandboxes, and start the reward's scorers."""
        await self.sandboxes.check()
        reward = self.settings.reward
        code = await asyncio.to_thread(load_function, reward, _log.warning)
        self.scoring = await self._exit_stack.enter_async_context(open_scoring(reward, code=code))


class Worker:
    """A worker prepares each entry and installs each harness once, however many episodes ask for it."""

    def __init__(self) -> None:
        self.limiter = ResourceLimiter()
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    async def prepare_entry(self, name: str, read_settings: Callable[[], LoopSettings]) -> EntryResources:
        async def prepare() -> EntryResources:
            entry = EntryResources(await asyncio.to_thread(read_settings))
            await entry.start()
            return entry

        return await self._run_once(("entry", name), prepare)

    async def install_harness(self, harness: str) -> dict[str, BlackBox]:
        """Return the installed black box by its name, or nothing for a white-box harness."""

        def install() -> dict[str, BlackBox]:
            return install_black_boxes(load_recipes([harness]), _log.warning)

        return await self._run_once(("harness", harness), lambda: asyncio.to_thread(install))

    async def _run_once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Let every caller wait for the same task. After it has failed, the next caller starts it again."""
        task: asyncio.Task[T] | None = self._tasks.get(key)
        if task is None or _has_failed(task):
            task = asyncio.create_task(work())
            self._tasks[key] = task
        return await asyncio.shield(task)


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


@cache
def get_worker(loop: asyncio.AbstractEventLoop) -> Worker:
    """Return the worker of an event loop, creating it the first time."""
    return Worker()
