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


async def collect(
    player: Player,
    groups: Sequence[Sequence[Assignment]],
    concurrency: int,
    on_each: Callable[[], None] = lambda: None,
) -> Batch:
    """An episode that the infrastructure keeps failing is dropped and counted. It never becomes a zero."""
    started = time.monotonic()
    slots = asyncio.Semaphore(concurrency)
    failures: list[LorimerError] = []
    lost: list[Lost] = []

    async def play(assignment: Assignment) -> Episode | None:
        async with slots:
            episode = None
            for _ in range(_ATTEMPTS):
                try:
                    episode = await player.play(assignment)
                    break
                except (InfrastructureError, Unplayable) as error:
                    failures.append(error)
            else:
                lost.append(Lost(task=assignment.name, harness=assignment.harness))
        on_each()
        return episode

    async with player.sandboxes.running():
        outcomes = await all_of(all_of(map(play, group)) for group in groups)
    scored = [[episode for episode in group if episode is not None] for group in outcomes]
    if failures and not any(scored):
        raise NothingScored(f"every episode failed; the last one because {failures[-1]}")
    return Batch(
        groups=[group for group in scored if group],
        last_failure=redact(str(failures[-1])) if lost else None,
        lost=lost,
        seconds=time.monotonic() - started,
    )
