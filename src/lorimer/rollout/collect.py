"""This module runs many episodes at once, so that the engine can batch their model calls.

An episode that the infrastructure keeps failing is dropped and counted. It never becomes a reward of zero.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import tenacity

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import (
    BatchLostError,
    InfrastructureError,
    LorimerError,
    SandboxSetupError,
    ScoringError,
)
from lorimer.core.records.episodes import Batch, BatchOf, Episode, EpisodeOutcome, LostEpisode
from lorimer.core.redaction import redact
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.rollout.journal import Journal
from lorimer.store.batches.index import BatchIndex, EpisodeEntry

_RETRIED_ERRORS = (InfrastructureError, SandboxSetupError)
_MAX_ATTEMPTS = 3
# It waits 1 s, then 5 s, because what has failed one episode often fails the next too.
_BACKOFF = tenacity.wait_exponential(exp_base=5)

B = TypeVar("B", bound=BatchOf[Any])


class Collector:
    """A Collector runs up to `concurrency` episodes at once. It calls `on_each` after each new episode."""

    def __init__(
        self, runner: EpisodeRunner, concurrency: int, on_each: Callable[[], None] = lambda: None
    ) -> None:
        self.runner = runner
        self._semaphore = asyncio.Semaphore(concurrency)
        self._on_each = on_each

    async def collect(self, groups: Sequence[Sequence[Assignment]]) -> Batch:
        """Run a few groups of episodes, and return them whole. The runner's sandboxes must be running."""
        return await self._collect(Batch, groups, self._run_with_retries)

    async def collect_into(self, journal: Journal, groups: Sequence[Sequence[Assignment]]) -> BatchIndex:
        """Run the episodes that the journal lacks. Each leaves memory as soon as it has been stored there."""
        return await self._collect(BatchIndex, groups, partial(self._load_or_run, journal), journal.has)

    async def _collect(
        self,
        kind: type[B],
        groups: Sequence[Sequence[Assignment]],
        obtain: Callable[[Assignment, list[LorimerError]], Awaitable[EpisodeOutcome | None]],
        was_stored: Callable[[Assignment], bool] = lambda _: False,
    ) -> B:
        """Obtain each episode of these groups, starting them in order."""
        started = time.monotonic()
        lost: list[LostEpisode] = []

        async def collect_episode(assignment: Assignment) -> EpisodeOutcome | None:
            errors: list[LorimerError] = []
            async with self._semaphore:
                episode = await obtain(assignment, errors)
            if episode is None:
                lost.append(_describe_dropped(assignment, errors[-1]))

            # Counting stored episodes would make a resumed phase look much faster than it is.
            if not was_stored(assignment):
                self._on_each()
            return episode

        async def collect_group(group: Sequence[Assignment]) -> list[EpisodeOutcome]:
            episodes = await gather_or_cancel(map(collect_episode, group))
            return [episode for episode in episodes if episode is not None]

        collected_groups = await gather_or_cancel(map(collect_group, groups))
        return kind(
            groups=[group for group in collected_groups if group],
            last_failure=lost[-1].error if lost else None,
            lost=lost,
            seconds=time.monotonic() - started,
        )

    async def _load_or_run(
        self, journal: Journal, assignment: Assignment, errors: list[LorimerError]
    ) -> EpisodeEntry | None:
        if journal.has(assignment):
            stored = await asyncio.to_thread(journal.read, assignment)
            if stored:
                return stored
        return await self._run_and_store(journal, assignment, errors)

    async def _run_and_store(
        self, journal: Journal, assignment: Assignment, errors: list[LorimerError]
    ) -> EpisodeEntry | None:
        episode = await self._run_with_retries(assignment, errors)
        if episode is None:
            dropped = _describe_dropped(assignment, errors[-1])
            await asyncio.to_thread(journal.record_dropped, assignment, dropped)
            return None
        return await asyncio.to_thread(journal.write, assignment, episode)

    async def _run_with_retries(self, assignment: Assignment, errors: list[LorimerError]) -> Episode | None:
        """Return the episode, or None if every attempt failed. Each failure is appended to `errors`."""

        async def attempt() -> Episode | None:
            try:
                return await self.runner.run(assignment)
            except ScoringError as error:  # Its scorer has made the retries.
                errors.append(error)
                return None
            except _RETRIED_ERRORS as error:
                errors.append(error)
                raise

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_RETRIED_ERRORS),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            retry_error_callback=lambda _: None,
        )
        return await retrying(attempt)


def _describe_dropped(assignment: Assignment, error: LorimerError) -> LostEpisode:
    return LostEpisode(task=assignment.name, harness=assignment.harness, error=redact(str(error)))


def require_enough_episodes(batch: B) -> B:
    """Return the batch, or raise BatchLostError if most of it was lost. The rest would be a biased sample."""
    scored_count = len(batch.episodes)
    if batch.dropped <= scored_count:
        return batch
    share = f"{batch.dropped} of {batch.dropped + scored_count} episodes" if scored_count else "every episode"
    raise BatchLostError(f"{share} failed; the last one because {batch.last_failure}")
