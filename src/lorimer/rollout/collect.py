"""This module runs many episodes at once, so that the engine can batch their model calls.

An episode that the infrastructure keeps failing is dropped and counted. It never becomes a reward of zero.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence

import tenacity

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import BatchLostError, Damaged, InfrastructureError, LorimerError, SandboxSetupError
from lorimer.core.records import Batch, Episode, LostEpisode
from lorimer.core.redaction import redact
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

_RETRIED_ERRORS = (InfrastructureError, SandboxSetupError)
_MAX_ATTEMPTS = 3
# It waits 1 s, then 5 s, because what has failed one episode often fails the next too.
_BACKOFF = tenacity.wait_exponential(exp_base=5)


class Journal:
    """A Journal stores episodes one by one as they finish, so that a resumed stage runs only the others.

    All the episodes in one folder must be sampled with the same weights, or carry their weight versions.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._file_names = set(store.names(folder))

    def has(self, assignment: Assignment) -> bool:
        """Say whether an episode was already stored when this journal was opened."""
        return _make_file_name(assignment) in self._file_names

    def count_missing(self, groups: Iterable[Iterable[Assignment]]) -> int:
        """Return how many of these episodes are still to be run."""
        return sum(not self.has(assignment) for group in groups for assignment in group)

    def read(self, assignment: Assignment) -> Episode | None:
        """Return a stored episode, or None if its file is missing or damaged."""
        try:
            batch = load_if_exists(self._store, self._make_key(assignment), Batch)
        except Damaged:
            return None
        return batch.episodes[0] if batch else None

    def write(self, assignment: Assignment, episode: Episode) -> None:
        save(self._store, self._make_key(assignment), Batch(groups=[[episode]]), indent=None)

    def _make_key(self, assignment: Assignment) -> str:
        return f"{self._folder}/{_make_file_name(assignment)}"


class Collector:
    """A Collector runs up to `concurrency` episodes at once. It calls `on_each` after each new episode."""

    def __init__(
        self, runner: EpisodeRunner, concurrency: int, on_each: Callable[[], None] = lambda: None
    ) -> None:
        self.runner = runner
        self._semaphore = asyncio.Semaphore(concurrency)
        self._on_each = on_each

    async def collect(self, groups: Sequence[Sequence[Assignment]], journal: Journal | None = None) -> Batch:
        """Run groups of episodes, starting them in order. The runner's sandboxes must be running."""
        started = time.monotonic()
        errors: list[LorimerError] = []
        lost: list[LostEpisode] = []

        async def collect_episode(assignment: Assignment) -> Episode | None:
            async with self._semaphore:
                episode = await self._load_or_run(assignment, journal, errors)
            if episode is None:
                lost.append(LostEpisode(task=assignment.name, harness=assignment.harness))

            # Counting stored episodes would make a resumed phase look much faster than it is.
            was_stored = journal and journal.has(assignment)
            if not was_stored:
                self._on_each()
            return episode

        async def collect_group(group: Sequence[Assignment]) -> list[Episode]:
            episodes = await gather_or_cancel(map(collect_episode, group))
            return [episode for episode in episodes if episode is not None]

        collected_groups = await gather_or_cancel(map(collect_group, groups))
        return Batch(
            groups=[group for group in collected_groups if group],
            last_failure=redact(str(errors[-1])) if lost else None,
            lost=lost,
            seconds=time.monotonic() - started,
        )

    async def _load_or_run(
        self, assignment: Assignment, journal: Journal | None, errors: list[LorimerError]
    ) -> Episode | None:
        if journal and journal.has(assignment):
            stored = await asyncio.to_thread(journal.read, assignment)
            if stored:
                return stored

        episode = await self._run_with_retries(assignment, errors)
        if episode and journal:
            await asyncio.to_thread(journal.write, assignment, episode)
        return episode

    async def _run_with_retries(self, assignment: Assignment, errors: list[LorimerError]) -> Episode | None:
        """Return the episode, or None if every attempt failed. Each failure is appended to `errors`."""

        async def attempt() -> Episode:
            try:
                return await self.runner.run(assignment)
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


def require_enough_episodes(batch: Batch) -> Batch:
    """Return the batch, or raise BatchLostError if most of it was lost. The rest would be a biased sample."""
    scored_count = len(batch.episodes)
    if batch.dropped <= scored_count:
        return batch
    share = f"{batch.dropped} of {batch.dropped + scored_count} episodes" if scored_count else "every episode"
    raise BatchLostError(f"{share} failed; the last one because {batch.last_failure}")


def _make_file_name(assignment: Assignment) -> str:
    identity = ascii((assignment.name, assignment.harness, assignment.tool_variant, assignment.seed))
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
