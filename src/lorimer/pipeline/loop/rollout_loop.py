"""A round's groups, played as soon as the weights allow, and joined into batches as they finish.

The plan gives each step its groups, in numbered slots. Those of step s may start once the servers have
the weights after step s - 1 - `train.max_staleness`. A batch takes whichever have finished, earliest
slots first, so a slow group joins a later batch and holds up nothing.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import groupby

from lorimer.core.concurrency import task_group
from lorimer.core.errors import BatchLostError, InfrastructureError
from lorimer.core.records import Batch
from lorimer.inference.remote import RemoteEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_step_groups
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.limits import cut_off_if_limit_reached
from lorimer.pipeline.loop.peers import Peers, process_name
from lorimer.rollout.collect import Collector, require_enough_episodes
from lorimer.rollout.episode import Assignment
from lorimer.store.ledger import JOURNAL


class Stream:
    """One worker's part. The first also makes the batches."""

    def __init__(
        self, context: RunContext, number: int, cue: weight_sync.ServerAnnouncement, worker: int, workers: int
    ) -> None:
        self._context, self._run, self._number, self._cue = context, context.run, number, cue
        self._worker, self._workers, self._peers = worker, workers, Peers(context.run, number)
        self._step = context.run.graph.step("rollout", number)
        self._folder = self._step / ".groups"
        self._settings = settings = context.config.train
        finished = self._finished()  # first, because a group is removed after its batch is stored
        sheets = list(context.run.load_round_scores(number))
        self._batches, self._taken = len(sheets), {slot for sheet in sheets for slot in sheet.slots}
        own = range(worker - 1, settings.steps * settings.tasks_per_step, workers)
        self.slots = [slot for slot in own if slot not in finished and slot not in self._taken]
        self._in_flight, self._idle_seconds = 0, 0.0

    async def play(self, collector: Collector) -> None:
        if self._worker == 1:
            async with task_group() as tasks:
                share = tasks.create_task(self._play_share(collector))
                await self._make_batches()
                share.cancel()  # if a limit has ended the round
            self._run.store.remove(self._folder)
            return
        playing = asyncio.ensure_future(self._play_share(collector))
        try:
            while not (await asyncio.wait([playing], timeout=self._peers.poll_seconds))[0]:
                if (
                    await asyncio.to_thread(weight_sync.find_announcement, self._run, self._number)
                    != self._cue
                ):
                    return
            playing.result()
        finally:
            playing.cancel()
            await asyncio.wait([playing])

    async def _play_share(self, collector: Collector) -> None:
        size, played = self._settings.tasks_per_step, self._batches
        async with task_group() as tasks:
            for step, slots in groupby(self.slots, lambda slot: slot // size + 1):
                await self._wait_for_weights(max(step - 1, played) - self._settings.max_staleness)
                groups = await asyncio.to_thread(plan_step_groups, self._run, self._number, step)
                for slot in slots:
                    self._in_flight += 1
                    tasks.create_task(self._play_group(collector, slot, groups[slot % size]))

    async def _play_group(self, collector: Collector, slot: int, group: Sequence[Assignment]) -> None:
        part = await collector.collect(
            [group], await asyncio.to_thread(self._run.open_journal, self._step, slot)
        )
        # A group that lost its engine part-way would hold only the episodes that were quick.
        if part.lost and isinstance(
            engine := getattr(collector.runner.gateway, "engine", None), RemoteEngine
        ):
            engine.raise_if_lost()
        await asyncio.to_thread(self._run.save, self._key(slot), part.model_copy(update={"slots": [slot]}))
        self._in_flight -= 1

    async def _wait_for_weights(self, steps: int) -> None:
        watch, last = self._peers.watch("train"), time.monotonic()
        while (
            await asyncio.to_thread(weight_sync.count_synced_steps, self._run, self._number, self._cue)
            < steps
        ):
            await self._pause(lambda: next(watch))
            self._idle_seconds += 0 if self._in_flight else time.monotonic() - last
            last = time.monotonic()

    async def _make_batches(self) -> None:
        size, started = self._settings.tasks_per_step, time.monotonic()
        watches = {
            worker: self._peers.watch(process_name("rollout", worker))
            for worker in range(2, self._workers + 1)
        }

        def check() -> None:
            if complaint := weight_sync.find_server_failure(self._run, self._number, self._cue):
                raise InfrastructureError(complaint.text)
            have = self._taken | self._finished()
            for worker, watch in watches.items():
                if not have.issuperset(range(worker - 1, self._settings.steps * size, self._workers)):
                    next(watch)

        while self._batches < await asyncio.to_thread(self._run.last_step, self._number):
            while len(ready := sorted(await asyncio.to_thread(self._finished) - self._taken)) < size:
                await self._pause(check)
            now, idle, self._idle_seconds = time.monotonic(), self._idle_seconds, 0.0
            times = {"seconds": max(now - started - idle, 0), "waiting_seconds": idle}
            await asyncio.to_thread(self._store_batch, ready[:size], times)
            started = now

    def _store_batch(self, slots: list[int], times: dict[str, float]) -> None:
        run, keys = self._run, list(map(self._key, slots))
        batch = Batch.merge([run.load(key, Batch) for key in keys]).model_copy(update=times)
        try:
            require_enough_episodes(batch)
        except BatchLostError:
            for key in keys:
                run.store.remove(key)  # so that a retry plays them again
            raise
        cut_off_if_limit_reached(run, self._number, self._batches + 1, self._context.progress)
        run.save_batch(run.batch_key(self._number, self._batches + 1), batch)
        self._batches += 1
        self._taken.update(slots)
        for key in (*keys, *(self._step / f"{JOURNAL}/{slot}" for slot in slots)):
            run.store.remove(key)
        if batch.dropped:
            self._context.progress.warn(f"round {self._number}, step {self._batches}: {batch.loss_notice}")
        if batch.caught_notice:
            self._context.progress.warn(f"round {self._number}, step {self._batches}: {batch.caught_notice}")

    async def _pause(self, check: Callable[[], None]) -> None:
        await asyncio.to_thread(check)
        await asyncio.sleep(self._peers.poll_seconds)

    def _finished(self) -> set[int]:
        return {int(name.removesuffix(".json")) for name in self._run.store.names(self._folder)}

    def _key(self, slot: int) -> str:
        return f"{self._folder}/{slot}.json"
