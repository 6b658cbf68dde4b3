"""This module gets a run past an image that is damaged or missing.

Many episodes may show one image, and only the trainer cannot do without it. So the only batches that are
discarded are those that the trainer still has to learn from.
"""

from collections.abc import Iterator

from lorimer.core.errors import Damaged
from lorimer.runs.continuation.newest_checkpoint import list_saved_steps
from lorimer.runs.run import Run
from lorimer.store.images import IMAGES


def list_blocked_batches(run: Run, key: str) -> list[str]:
    """Return the keys of the batches that cannot be trained on without this file, if it is an image."""
    folder, _, name = key.partition("/")
    if folder != IMAGES:
        return []
    return [batch_key for batch_key in _list_batches_to_learn(run) if _has_image(run, batch_key, name)]


def _list_batches_to_learn(run: Run) -> Iterator[str]:
    """Yield the keys of the batches that come after the trainer's newest saved state."""
    for number in range(1, run.graph.rounds + 1):
        unit = run.graph.unit("train", number)
        if run.ledger.is_done(unit):
            continue
        saved_steps = list_saved_steps(run, unit)
        for step in range(max(saved_steps, default=0) + 1, run.batch_count(number) + 1):
            yield run.batch_key(number, step)


def _has_image(run: Run, batch_key: str, name: str) -> bool:
    try:
        groups = run.load_tokens(batch_key).groups
    except Damaged:  # It is recovered in its turn, when the trainer reads it.
        return False
    calls = (call for group in groups for episode in group for call in episode.calls)
    return any(place.name == name for call in calls for place in call.images)
