"""Many episodes at once, so that the engine can batch their calls."""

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


class Journal:
    """All that one folder holds must be played with the same weights, or carry their versions."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder, self._names = store, folder, set(store.names(folder))

    def has(self, assignment: Assignment) -> bool:
        return _name(assignment) in self._names

    def count_missing(self, groups: Iterable[Iterable[Assignment]]) -> int:
        """Return how many of these episodes are still to be played."""
        return sum(not self.has(assignment) for group in groups for assignment in group)

    def read(self, assignment: Assignment) -> Episode | None:
        try:
            batch = load_if_exists(self._store, f"{self._folder}/{_name(assignment)}", Batch)
        except Damaged:
            return None
        return batch.episodes[0] if batch else None

    def write(self, assignment: Assignment, episode: Episode) -> None:
        save(self._store, f"{self._folder}/{_name(assignment)}", Batch(groups=[[episode]]), indent=None)


def _name(one: Assignment) -> str:
    identity = ascii((one.name, one.harness, one.tool_variant, one.seed))
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"


_MAX_ATTEMPTS = 3
# It waits 1 s, then 5 s, because what has failed one episode often fails the next too.
_BACKOFF = tenacity.wait_exponential(exp_base=5)


class Collector:
    """An episode that the infrastructure keeps failing is dropped and counted. It never becomes a zero."""

    def __init__(
        self, player: EpisodeRunner, concurrency: int, on_each: Callable[[], None] = lambda: None
    ) -> None:
        self.runner, self._slots, self._on_each = player, asyncio.Semaphore(concurrency), on_each

    async def collect(self, groups: Sequence[Sequence[Assignment]], journal: Journal | None = None) -> Batch:
        """While the player's sandboxes are running. Episodes start in the order asked for."""
        started = time.monotonic()
        failures: list[LorimerError] = []
        lost: list[LostEpisode] = []

        async def play(assignment: Assignment) -> Episode | None:
            async with self._slots:
                is_kept = journal and journal.has(assignment)
                episode = await asyncio.to_thread(journal.read, assignment) if journal and is_kept else None
                if episode is None and (episode := await self._play(assignment, failures)) and journal:
                    await asyncio.to_thread(journal.write, assignment, episode)
            if episode is None:
                lost.append(LostEpisode(task=assignment.name, harness=assignment.harness))
            if not is_kept:  # or a resumed phase would look much faster than it is
                self._on_each()
            return episode

        outcomes = await gather_or_cancel(gather_or_cancel(map(play, group)) for group in groups)
        kept = [[episode for episode in group if episode is not None] for group in outcomes]
        return Batch(
            groups=[group for group in kept if group],
            last_failure=redact(str(failures[-1])) if lost else None,
            lost=lost,
            seconds=time.monotonic() - started,
        )

    async def _play(self, assignment: Assignment, failures: list[LorimerError]) -> Episode | None:
        async def attempt() -> Episode:
            try:
                return await self.runner.run(assignment)
            except (InfrastructureError, SandboxSetupError) as error:
                failures.append(error)
                raise

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((InfrastructureError, SandboxSetupError)),
            wait=_BACKOFF,
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            retry_error_callback=lambda _: None,
        )
        return await retrying(attempt)


def require_enough_episodes(batch: Batch) -> Batch:
    """What is left when most are lost would be no fair sample."""
    if batch.dropped > (played := len(batch.episodes)):
        share = f"{batch.dropped} of {batch.dropped + played} episodes" if played else "every episode"
        raise BatchLostError(f"{share} failed; the last one because {batch.last_failure}")
    return batch
