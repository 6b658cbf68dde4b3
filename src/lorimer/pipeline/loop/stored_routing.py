"""This module looks after the experts' routing in a round's batches.

Routing is a hundred times the size of the tokens, and only the trainer reads it. So it is removed as soon as
the trainer no longer has to learn from its batch again after a restart.
"""

import posixpath
from collections.abc import Iterable

from lorimer.runs.run import Run
from lorimer.store.batches.index import ROUTING, BatchIndex, open_batch, parts_folder


def remove_routing(run: Run, round_number: int, steps: Iterable[int]) -> None:
    """Remove the routing of these steps' batches."""
    for step in steps:
        run.own_files.remove_parts(_routing_folder(run, round_number, step))


def count_lost_routing(run: Run, round_number: int, step: int) -> int:
    """Return how many of a batch's episodes had their routing stored, and no longer have it."""
    batch = open_batch(run.store, run.batch_key(round_number, step))
    if not isinstance(batch, BatchIndex):
        return 0
    stored_names = set(run.store.names(_routing_folder(run, round_number, step)))
    names = [posixpath.basename(entry.routing) for entry in batch.episodes if entry.routing]
    return sum(name not in stored_names for name in names)


def _routing_folder(run: Run, round_number: int, step: int) -> str:
    return f"{parts_folder(run.batch_key(round_number, step))}/{ROUTING}"
