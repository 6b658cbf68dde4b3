"""This module runs a round's groups of episodes, and stores them as batches for the trainer.

The round's plan gives every group a numbered slot: step 1 has the first `train.tasks_per_step` slots, and so
on. The groups of step s may start once the engine has the weights after step s - 1 - `train.max_staleness`.
A batch takes whichever groups have finished, lowest slots first, so a slow group joins a later batch and
holds up nothing. With a `max_staleness` of 0, each batch is exactly its own step's groups.

Everything is stored as soon as it exists, so a restart loses only the episodes in flight. An episode goes to
its group's journal, and from there into a batch. Meanwhile `.groups/` holds the index of each finished group.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

from lorimer.core.concurrency import gather_or_cancel, task_group
from lorimer.core.errors import BatchLostError, Damaged
from lorimer.core.records.episodes import Batch
from lorimer.inference.remote import RemoteEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_step_groups
from lorimer.pipeline.loop.limits import cut_off_if_limit_reached
from lorimer.pipeline.loop.peers import HeartbeatMonitor, Peers, process_name
from lorimer.pipeline.loop.weight_feed import WeightFeed
from lorimer.pipeline.loop.weight_sync import weight_version_after
from lorimer.rollout.admission.scheduler import LengthHistory
from lorimer.rollout.collect import Collector, require_enough_episodes
from lorimer.rollout.episode import Assignment
from lorimer.rollout.journal import Journal
from lorimer.rollout.samplers import Sampler
from lorimer.store.batches.index import BatchIndex, open_batch
from lorimer.store.ledger import GROUPS, JOURNAL


class RolloutLoop:
    """A RolloutLoop is one worker's part in a round's rollouts, on a laptop as on a cluster.

    Workers take the slots in turn. The first worker also forms the batches.
    """

    def __init__(
        self, context: RunContext, round_number: int, weights: WeightFeed, worker: int = 1, workers: int = 1
    ) -> None:
        self._context = context
        self._run = context.run
        self._round = round_number
        self._weights = weights
        self._worker = worker
        self._workers = workers
        self._settings = context.config.train
        self._unit = context.run.graph.unit("rollout", round_number)
        self._peers = Peers(context.run, round_number)

        self._batches_stored = 0
        self._batched_slots: set[int] = set()
        self._groups_in_flight = 0
        self._idle_seconds = 0.0
        self._lengths = LengthHistory()
        self._has_warned_of_images = False

    def make_batches(self, sampler: Sampler, label: str, last_step: int) -> None:
        """As the first worker, run episodes until the batches up to `last_step` are stored.

        It returns sooner if a limit ends the round. `label` names the progress bar.
        """
        if self._workers == 1:  # another worker would not notice that its group has to run again
            self._reopen_incomplete_groups()
        slots = self._find_pending_slots(last_step)
        if self._batches_stored < last_step:
            self._run_episodes(sampler, label, slots, partial(self._lead, slots, last_step))

    def contribute_groups(self, sampler: Sampler, label: str, should_stop: Callable[[], bool]) -> None:
        """As any other worker, run this worker's groups until all are stored or `should_stop` says so."""
        slots = self._find_pending_slots(self._settings.steps)
        self._run_episodes(sampler, label, slots, partial(self._follow, slots, should_stop))

    def _run_episodes(
        self, sampler: Sampler, label: str, slots: list[int], work: Callable[[Collector], Awaitable[None]]
    ) -> None:
        rollouts = replace(
            self._context.rollouts(sampler),
            records_routing=self._settings.replay_routing,
            cache_share=1 / self._workers,
            lengths=self._lengths,
        )
        with self._context.progress.phase(label, "rollout", self._count_missing_episodes(slots)) as advance:
            rollouts.run_with_collector(work, advance)

    async def _lead(self, slots: list[int], last_step: int, collector: Collector) -> None:
        group_stored = asyncio.Event()
        async with task_group() as tasks:
            own_groups = tasks.create_task(self._schedule_groups(collector, slots, group_stored.set))
            await self._form_batches(last_step, group_stored)
            own_groups.cancel()  # some are left if a limit has ended the round

    async def _follow(self, slots: list[int], should_stop: Callable[[], bool], collector: Collector) -> None:
        async with task_group() as tasks:
            own_groups = tasks.create_task(self._schedule_groups(collector, slots, lambda: None))
            while not own_groups.done():
                await asyncio.wait([own_groups], timeout=self._peers.poll_seconds)
                if await asyncio.to_thread(should_stop):
                    own_groups.cancel()

    # Running groups

    async def _schedule_groups(
        self, collector: Collector, slots: list[int], on_stored: Callable[[], None]
    ) -> None:
        """Start each step's groups as soon as the engine's weights are new enough for them."""
        batches_at_start = self._batches_stored
        async with task_group() as tasks:
            for step, step_slots in groupby(slots, self._step_of):
                # After a restart, a slow group of an early step can only join the next batch.
                steps_before = max(step - 1, batches_at_start)
                steps_needed = max(steps_before - self._settings.max_staleness, 0)
                await self._wait_for_weights(steps_needed)
                engine = _find_remote_engine(collector)
                if engine:  # the trainer goes on without a replica that misses an update
                    engine.min_version = weight_version_after(self._run, self._round, steps_needed)

                groups = await asyncio.to_thread(plan_step_groups, self._run, self._round, step)
                for slot, journal in await self._open_journals(list(step_slots)):
                    group = groups[slot % self._settings.tasks_per_step]
                    self._groups_in_flight += 1
                    task = tasks.create_task(self._run_group(collector, slot, group, journal))
                    task.add_done_callback(lambda _: on_stored())

    async def _wait_for_weights(self, steps: int) -> None:
        last_poll = time.monotonic()
        while not await asyncio.to_thread(self._weights.has_weights_after, steps):
            await asyncio.sleep(self._peers.poll_seconds)
            now = time.monotonic()
            if not self._groups_in_flight:
                self._idle_seconds += now - last_poll
            last_poll = now

    async def _run_group(
        self, collector: Collector, slot: int, group: Sequence[Assignment], journal: Journal
    ) -> None:
        episodes = await collector.collect_into(journal, [group])

        # A group that lost its model server part-way would hold only the episodes that were quick.
        engine = _find_remote_engine(collector)
        if episodes.lost and engine:
            engine.raise_if_lost()

        episodes = episodes.model_copy(update={"slots": [slot]})
        await asyncio.to_thread(self._run.save, self._group_key(slot), episodes)
        self._groups_in_flight -= 1

    # Forming batches

    async def _form_batches(self, last_step: int, group_stored: asyncio.Event) -> None:
        other_workers = {
            worker: self._peers.watch(process_name("rollout", worker))
            for worker in range(2, self._workers + 1)
        }
        started = time.monotonic()
        while self._batches_stored < min(
            last_step, await asyncio.to_thread(self._run.last_step, self._round)
        ):
            slots = await self._wait_for_groups(group_stored, other_workers)

            now = time.monotonic()
            idle_seconds = self._idle_seconds
            self._idle_seconds = 0.0
            await asyncio.to_thread(
                self._store_batch, slots, max(now - started - idle_seconds, 0), idle_seconds
            )
            started = now

    async def _wait_for_groups(
        self, group_stored: asyncio.Event, other_workers: dict[int, HeartbeatMonitor]
    ) -> list[int]:
        """Return the slots of the next batch, once enough groups have finished."""
        batch_size = self._settings.tasks_per_step
        while True:
            group_stored.clear()
            finished = await asyncio.to_thread(self._list_finished_slots)
            ready = sorted(finished - self._batched_slots)
            if len(ready) >= batch_size:
                return ready[:batch_size]

            await asyncio.to_thread(self._check_peers, finished | self._batched_slots, other_workers)
            # This worker's groups wake it at once. Those of other workers show only in the store.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._peers.poll_seconds):
                    await group_stored.wait()

    def _check_peers(self, done_slots: set[int], other_workers: dict[int, HeartbeatMonitor]) -> None:
        """Raise if the engine has failed, or a worker has died with groups still to run."""
        self._weights.check_engine()
        for worker, monitor in other_workers.items():
            if not done_slots.issuperset(self._slots_of_worker(worker, self._settings.steps)):
                monitor.check()

    def _store_batch(self, slots: list[int], seconds: float, waiting_seconds: float) -> None:
        run = self._run
        step = self._batches_stored + 1
        batch = BatchIndex.merge([self._load_group(slot) for slot in slots])
        batch = batch.model_copy(update={"seconds": seconds, "waiting_seconds": waiting_seconds})
        try:
            require_enough_episodes(batch)
            cut_off_if_limit_reached(run, self._round, step, self._context.progress)
            run.save_batch(run.batch_key(self._round, step), batch)
        except (BatchLostError, Damaged):
            for slot in slots:
                run.store.remove(self._group_key(slot))  # so that a retry runs the lost episodes again
            raise

        self._batches_stored = step
        self._batched_slots.update(slots)
        for slot in slots:
            run.store.remove(self._group_key(slot))
            run.store.remove(self._unit / f"{JOURNAL}/{slot}")

        label = f"round {self._round}, step {step}"
        if batch.dropped:
            self._context.progress.warn(f"{label}: {batch.dropped_notice}")
        if batch.caught_notice:
            self._context.progress.warn(f"{label}: {batch.caught_notice}")
        if batch.unseen_images_notice and not self._has_warned_of_images:
            self._has_warned_of_images = True
            self._context.progress.warn(f"{label}: {batch.unseen_images_notice}")

    def _load_group(self, slot: int) -> BatchIndex:
        group = open_batch(self._run.store, self._group_key(slot))
        if isinstance(group, Batch):  # it is in format 1
            return self._run.open_journal(self._unit, slot).write_parts(group)
        return group

    # What the store already holds

    def _reopen_incomplete_groups(self) -> None:
        """Have an earlier attempt's dropped episodes run again. The journals keep the other episodes."""
        for slot in self._list_finished_slots():
            key = self._group_key(slot)
            if open_batch(self._run.store, key).lost:
                self._run.store.remove(key)

    def _find_pending_slots(self, last_step: int) -> list[int]:
        """Return this worker's slots up to that step whose groups are still to be run."""
        # The groups are listed first, because a group is removed after its batch is stored.
        finished = self._list_finished_slots()
        batches_stored = self._run.batch_count(self._round)
        for step in range(self._batches_stored + 1, batches_stored + 1):
            self._batched_slots.update(self._run.load_scores(self._run.batch_key(self._round, step)).slots)
        self._batches_stored = batches_stored

        done_slots = finished | self._batched_slots
        return [slot for slot in self._slots_of_worker(self._worker, last_step) if slot not in done_slots]

    def _list_finished_slots(self) -> set[int]:
        return {int(name.removesuffix(".json")) for name in self._run.store.names(self._unit / GROUPS)}

    async def _open_journals(self, slots: list[int]) -> list[tuple[int, Journal]]:
        """Open these slots' journals together, so that their groups then start in order."""
        existing = await asyncio.to_thread(self._run.store.names, self._unit / JOURNAL)
        journals = await gather_or_cancel(
            asyncio.to_thread(self._run.open_journal, self._unit, self._journal_name(slot, existing))
            for slot in slots
        )
        return list(zip(slots, journals, strict=True))

    def _journal_name(self, slot: int, existing: Collection[str]) -> str:
        # On one machine, release 0.1.0 kept one journal for all the groups of a step.
        whole_step = f"step-{self._step_of(slot)}"
        return whole_step if whole_step in existing else str(slot)

    def _count_missing_episodes(self, slots: list[int]) -> int:
        """Return how many episodes of these slots no journal holds, for the progress bar."""
        store = self._run.store
        existing = set(store.names(self._unit / JOURNAL))
        journals = existing.intersection(self._journal_name(slot, existing) for slot in slots)
        journaled = sum(len(store.names(self._unit / f"{JOURNAL}/{name}")) for name in journals)
        return max(len(slots) * self._settings.group_size - journaled, 0)

    def _slots_of_worker(self, worker: int, last_step: int) -> range:
        return range(worker - 1, last_step * self._settings.tasks_per_step, self._workers)

    def _step_of(self, slot: int) -> int:
        return slot // self._settings.tasks_per_step + 1

    def _group_key(self, slot: int) -> str:
        return self._unit / f"{GROUPS}/{slot}.json"


def _find_remote_engine(collector: Collector) -> RemoteEngine | None:
    engine = getattr(collector.runner.gateway, "engine", None)
    return engine if isinstance(engine, RemoteEngine) else None
