"""Many episodes at once, so that the engine can batch their calls."""

import asyncio
import time
from collections.abc import Callable, Sequence

from lorimer.concurrency import all_of
from lorimer.errors import InfrastructureError, LorimerError, NothingScored, Unplayable
from lorimer.records import Batch, Episode, Lost
from lorimer.redaction import redact
from lorimer.rollout.episode import Assignment, Player

_ATTEMPTS = 3


class Collector:
    """An episode that the infrastructure keeps failing is dropped and counted. It never becomes a zero."""

    def __init__(self, player: Player, concurrency: int, on_each: Callable[[], None] = lambda: None) -> None:
        self.player, self._slots, self._on_each = player, asyncio.Semaphore(concurrency), on_each

    async def play(self, groups: Sequence[Sequence[Assignment]]) -> Batch:
        """While the player's sandboxes are running. Episodes start in the order asked for."""
        started = time.monotonic()
        failures: list[LorimerError] = []
        lost: list[Lost] = []

        async def play(assignment: Assignment) -> Episode | None:
            async with self._slots:
                episode = None
                for _ in range(_ATTEMPTS):
                    try:
                        episode = await self.player.play(assignment)
                        break
                    except (InfrastructureError, Unplayable) as error:
                        failures.append(error)
                else:
                    lost.append(Lost(task=assignment.name, harness=assignment.harness))
            self._on_each()
            return episode

        outcomes = await all_of(all_of(map(play, group)) for group in groups)
        kept = [[episode for episode in group if episode is not None] for group in outcomes]
        return Batch(
            groups=[group for group in kept if group],
            last_failure=redact(str(failures[-1])) if lost else None,
            lost=lost,
            seconds=time.monotonic() - started,
        )


def scored(batch: Batch) -> Batch:
    if batch.lost and not batch.groups:
        raise NothingScored(f"every episode failed; the last one because {batch.last_failure}")
    return batch
