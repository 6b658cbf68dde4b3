"""This module is the program of a worker's pod. It answers its stage's requests until the lease ends."""

import asyncio
import os
import sys
import time
from collections.abc import Sequence
from itertools import count
from typing import Protocol

from lorimer.core.concurrency import task_group
from lorimer.core.errors import InfrastructureError, LorimerError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.mounts import load_mounted_variables
from lorimer.core.open_files import raise_open_file_limit
from lorimer.core.redaction import redact
from lorimer.core.scratch import use_scratch_folder
from lorimer.core.signals import stop_on_sigterm
from lorimer.metrics.endpoint import serve_metrics
from lorimer.pipeline.context.run_context import RunContext, build_context
from lorimer.pipeline.workers import messages
from lorimer.pipeline.workers.gate import GateHandler
from lorimer.pipeline.workers.messages import Failure, Inbox, Lease, Outbox, Reply, Request, Work
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import open_store


class _Handler(Protocol):
    """A _Handler carries out one kind of request."""

    def set_cache_share(self, share: float) -> None: ...

    async def handle(self, request: Request) -> Reply: ...


def main(arguments: Sequence[str]) -> int:
    """Run one worker, and return its exit code. Its Job replaces a worker whose code is not 0."""
    use_scratch_folder()
    load_mounted_variables()
    raise_open_file_limit()
    stop_on_sigterm()
    serve_metrics()

    run_location, job = arguments
    name = os.environ.get("LORIMER_POD") or f"worker-{os.getpid()}"
    try:
        return _Worker(open_store(run_location), job, name).run()
    except (LorimerError, OSError) as error:
        # The store does not work, so the stage reads this from the pod's log.
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return 1


class _Worker:
    def __init__(self, store: Store, job: str, name: str) -> None:
        self._store = store
        self._job = job
        self._name = name
        self._beats = count()
        self._lease: Lease | None = None
        self._renewed_at = time.monotonic()

    def run(self) -> int:
        """Work until the lease ends, or tell the stage what has ended the work sooner."""
        lease = self._read_lease()
        if lease is None:
            return 0
        try:
            self._work(build_context(Run(self._store), LiveProgress(), self._name), lease.work)
        except KeyboardInterrupt:
            self._report_failure("it was told to stop")
            return 1
        except Exception as error:
            self._report_failure(redact(str(error) if isinstance(error, LorimerError) else repr(error)))
            # After any other error, a replacement would probably fail in the same way.
            return 1 if isinstance(error, InfrastructureError | OSError) else 0
        return 0

    def _work(self, context: RunContext, work: Work) -> None:
        if work.kind == "gate":
            asyncio.run(self._serve_gate(context))
            return

        # This imports transformers, which takes seconds that the gate can do without.
        from lorimer.pipeline.workers.episodes import EpisodeHandler, build_worker_rollouts

        rollouts, demonstrator = build_worker_rollouts(context, work)
        rollouts.run_with_collector(
            lambda collector: self._serve(EpisodeHandler(context.run, collector)), lambda: None, demonstrator
        )

    async def _serve_gate(self, context: RunContext) -> None:
        sandboxes = context.sandboxes()
        async with sandboxes.running():
            await self._serve(GateHandler(context, sandboxes))

    async def _serve(self, handler: _Handler) -> None:
        """Keep running the requests that are in the inbox, and only those.

        The heartbeats come from the event loop that does the work, so they stop if that loop hangs.
        """
        running: dict[str, asyncio.Task[Reply]] = {}
        async with task_group() as tasks:
            while await asyncio.to_thread(self._read_lease):
                key = messages.inbox_key(self._job, self._name)
                inbox = await asyncio.to_thread(load_if_exists, self._store, key, Inbox) or Inbox()
                handler.set_cache_share(inbox.cache_share)

                for request_id in running.keys() - inbox.requests.keys():
                    running.pop(request_id).cancel()
                for request_id, request in inbox.requests.items():
                    if request_id not in running:
                        running[request_id] = tasks.create_task(_answer(handler, request))

                replies = {request_id: task.result() for request_id, task in running.items() if task.done()}
                await asyncio.to_thread(self._send, Outbox(beat=next(self._beats), replies=replies))
                await asyncio.sleep(messages.choose_poll_seconds(self._store))

            for task in running.values():
                task.cancel()

    def _read_lease(self) -> Lease | None:
        """Return the lease, or None once it is removed, given to another Job, or no longer renewed."""
        lease = load_if_exists(self._store, messages.LEASE_KEY, Lease)
        if lease is None or lease.job != self._job:
            return None
        if lease != self._lease:
            self._lease = lease
            self._renewed_at = time.monotonic()
        return lease if time.monotonic() - self._renewed_at < messages.SILENCE_SECONDS else None

    def _report_failure(self, failure: str) -> None:
        if self._read_lease():
            self._send(Outbox(beat=next(self._beats), failure=failure))

    def _send(self, outbox: Outbox) -> None:
        save(self._store, messages.outbox_key(self._job, self._name), outbox, indent=None)


async def _answer(handler: _Handler, request: Request) -> Reply:
    try:
        return await handler.handle(request)
    except InfrastructureError as error:
        return Failure(error=redact(str(error)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
