"""This module is the stage's end: it gives each request to a free slot, in this process or in a worker.

A worker has slots only while its heartbeats arrive, so the stage never waits for one to start. Whatever a
worker does not finish, the stage runs itself. So only the stage ever drops an episode, or gives up on a task.
"""

import asyncio
import math
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar, cast

from lorimer.core.concurrency import gather_or_cancel, send_heartbeats, task_group
from lorimer.core.errors import LorimerError
from lorimer.core.wording import format_count
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.workers import messages
from lorimer.pipeline.workers.messages import Failure, Inbox, Lease, Outbox, Reply, Request, Work
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

T = TypeVar("T")

_SEND_DELAY_SECONDS = 0.05


@dataclass(eq=False)
class _Process:
    """A _Process is the stage or a worker."""

    busy_slots: int = 0


@dataclass(eq=False)
class _Worker(_Process):
    """A _Worker is what the stage knows of one worker."""

    is_alive: bool = False
    last_outbox: Outbox | None = None
    last_heard: float = -math.inf
    last_inbox: Inbox | None = None
    failures_in_a_row: int = 0
    # A request's future gets None if the worker fails at it, or is lost.
    pending: dict[str, tuple[Request, asyncio.Future[Reply | None]]] = field(default_factory=dict)


_SlotQueue = deque[asyncio.Future[_Process]]


class Dispatcher:
    """A Dispatcher runs requests in the stage and its workers. It starts those once a request has to wait."""

    def __init__(self, context: RunContext, work: Work, cleanup: ExitStack) -> None:
        """What stops the workers is added to `cleanup`."""
        self._store = context.run.store
        self._platform = context.platform
        self._progress = context.progress
        self._work = work
        self._cleanup = cleanup
        self._job = f"lorimer-workers-{uuid.uuid4().hex[:12]}"
        self._has_started_workers = False

        concurrency = context.config.episode.concurrency
        self._slots_each = min(concurrency, context.config.max_sandboxes_per_worker or concurrency)
        self._stage = _Process()
        self._workers: dict[str, _Worker] = {}
        self._waiting: _SlotQueue = deque()
        self._waiting_for_stage: _SlotQueue = deque()
        self._request_ids = count()
        self._done_by_workers = 0
        self._done_by_stage = 0

    @asynccontextmanager
    async def running(self, set_cache_share: Callable[[float], None] = lambda _: None) -> AsyncIterator[None]:
        """Exchange messages with the workers during the block. They stay up from one block to the next.

        `set_cache_share` is told what part of each replica's prefix cache is the stage's own.
        """

        async def keep_polling() -> None:
            while True:
                await asyncio.sleep(messages.choose_poll_seconds(self._store))
                await self._poll()
                set_cache_share(self._find_cache_share(self._stage))

        async with task_group() as tasks:
            polling = tasks.create_task(keep_polling())
            yield
            polling.cancel()

    async def run(self, make_request: Callable[[], Request], run_here: Callable[[], Awaitable[T]]) -> T:
        """Return a worker's reply to a request, or else the result of `run_here`, which is of the same type.

        `make_request` is called in a thread, and only if a worker has been chosen.
        """
        async with self._take_slot(self._waiting) as process:
            if not isinstance(process, _Worker):
                self._done_by_stage += 1
                return await run_here()
            reply = await self._ask(process, make_request)
        if reply is not None:
            self._done_by_workers += 1
            return cast(T, reply)

        async with self._take_slot(self._waiting_for_stage):
            self._done_by_stage += 1
            return await run_here()

    def report(self) -> None:
        """Say how much the workers did, if any were started."""
        if self._has_started_workers:
            total = self._done_by_stage + self._done_by_workers
            requests = format_count(total, "check" if self._work.kind == "gate" else "episode")
            workers = format_count(len(self._workers), "worker")
            self._progress.say(f"{workers} joined, and ran {self._done_by_workers} of {requests}")

    async def _ask(self, worker: _Worker, make_request: Callable[[], Request]) -> Reply | None:
        try:
            request = await asyncio.to_thread(make_request)
        except (LorimerError, OSError, ValueError):  # If the task is at fault, the stage's attempt says so.
            return None
        request_id = str(next(self._request_ids))
        reply: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        worker.pending[request_id] = (request, reply)
        try:
            return await reply
        finally:
            del worker.pending[request_id]

    # Slots

    @asynccontextmanager
    async def _take_slot(self, queue: _SlotQueue) -> AsyncIterator[_Process]:
        granted: asyncio.Future[_Process] = asyncio.get_running_loop().create_future()
        queue.append(granted)
        self._grant_slots()
        try:
            yield await granted
        finally:
            if not granted.cancelled():
                granted.result().busy_slots -= 1
                self._grant_slots()

    def _grant_slots(self) -> None:
        """Give free slots to the waiting requests, each in the process that is the least busy."""
        # A worker that fails at everything is quick, and would otherwise pass all the work to the stage.
        usable_workers = [
            worker
            for worker in self._workers.values()
            if worker.is_alive and worker.failures_in_a_row < self._slots_each
        ]
        self._grant(self._waiting_for_stage, [self._stage])
        self._grant(self._waiting, [self._stage, *usable_workers])

    def _grant(self, queue: _SlotQueue, processes: list[_Process]) -> None:
        while queue:
            process = min(processes, key=lambda process: process.busy_slots)
            if process.busy_slots == self._slots_each:
                return
            granted = queue.popleft()
            if not granted.cancelled():
                process.busy_slots += 1
                granted.set_result(process)

    def _find_cache_share(self, process: _Process) -> float:
        """Return a process's part of the running requests, so that an absent worker's part is not idle."""
        busy_slots = self._stage.busy_slots + sum(worker.busy_slots for worker in self._workers.values())
        return process.busy_slots / busy_slots if busy_slots else 1.0

    # Messages

    async def _poll(self) -> None:
        if not self._has_started_workers:
            if self._waiting:
                await asyncio.to_thread(self._start_workers)
            return

        with suppress(LorimerError, OSError):
            for name in await asyncio.to_thread(self._store.names, messages.outbox_key(self._job)):
                self._workers.setdefault(name, _Worker())
        await gather_or_cancel(self._receive(name, worker) for name, worker in self._workers.items())
        self._grant_slots()
        # This lets the requests that have just got a slot be made, so that they need not wait for a poll.
        await asyncio.sleep(_SEND_DELAY_SECONDS)
        await gather_or_cancel(self._send(name, worker) for name, worker in self._workers.items())

    async def _receive(self, name: str, worker: _Worker) -> None:
        """Take a worker's replies. If it has stopped or is silent, take back its other requests."""
        outbox = None
        with suppress(LorimerError, OSError):  # A store that stays down makes the worker count as silent.
            key = messages.outbox_key(self._job, name)
            outbox = await asyncio.to_thread(load_if_exists, self._store, key, Outbox)

        if outbox and outbox != worker.last_outbox:
            worker.last_outbox = outbox
            worker.last_heard = time.monotonic()
            worker.is_alive = not outbox.failure
            self._take_replies(name, worker, outbox)
            if outbox.failure:
                self._progress.warn(f"the stage goes on without {name}, which stopped: {outbox.failure}")
        elif worker.is_alive and time.monotonic() - worker.last_heard > messages.SILENCE_SECONDS:
            worker.is_alive = False
            self._progress.warn(f"the stage goes on without {name}, which no longer answers")

        if not worker.is_alive:
            for _, future in worker.pending.values():
                if not future.done():
                    future.set_result(None)

    def _take_replies(self, name: str, worker: _Worker, outbox: Outbox) -> None:
        for request_id, (_, future) in worker.pending.items():
            reply = outbox.replies.get(request_id)
            if reply is None or future.done():
                continue
            if isinstance(reply, Failure):
                future.set_result(None)
                worker.failures_in_a_row += 1
                if worker.failures_in_a_row == self._slots_each:
                    self._progress.warn(f"{name} gets no more work, because it keeps failing: {reply.error}")
            else:
                future.set_result(reply)
                worker.failures_in_a_row = 0

    async def _send(self, name: str, worker: _Worker) -> None:
        requests = {request_id: request for request_id, (request, _) in worker.pending.items()}
        inbox = Inbox(requests=requests, cache_share=self._find_cache_share(worker))
        if inbox != worker.last_inbox:
            with suppress(LorimerError, OSError):  # The next poll tries again.
                await asyncio.to_thread(save, self._store, messages.inbox_key(self._job, name), inbox, None)
                worker.last_inbox = inbox

    def _start_workers(self) -> None:
        self._has_started_workers = True
        renewals = count()

        def renew_lease() -> None:
            lease = Lease(job=self._job, work=self._work, renewals=next(renewals))
            save(self._store, messages.LEASE_KEY, lease)

        self._progress.say(f"starting {format_count(self._platform.worker_pods, 'worker')} as {self._job}")
        try:
            renew_lease()
            self._cleanup.enter_context(self._platform.start_workers(self._job))
            # The lease ends before the workers are stopped, so that they do not report that as a failure.
            self._cleanup.callback(_try_to_remove, self._store, messages.LEASE_KEY)
            self._cleanup.enter_context(send_heartbeats(renew_lease, messages.RENEW_SECONDS))
        except (LorimerError, OSError) as error:
            self._progress.warn(f"the stage goes on alone, because its workers did not start: {error}")


@contextmanager
def open_dispatcher(context: RunContext, work: Work) -> Iterator[Dispatcher]:
    """Yield a dispatcher for one kind of work, and stop its workers afterwards."""
    with ExitStack() as cleanup:
        cleanup.callback(_try_to_remove, context.run.store, messages.FOLDER)
        dispatcher = Dispatcher(context, work, cleanup)
        yield dispatcher
        dispatcher.report()


def _try_to_remove(store: Store, key: str) -> None:
    with suppress(LorimerError, OSError):  # A lease that is left expires, and the next stage removes it.
        store.remove(key)
