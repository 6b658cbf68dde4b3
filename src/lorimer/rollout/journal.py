"""Episodes, stored one by one as they finish, so that a retry plays only the others."""

import hashlib
from collections.abc import Iterable

from lorimer.core.errors import Damaged
from lorimer.core.records import Batch, Episode
from lorimer.rollout.episode import Assignment
from lorimer.store.base import Store
from lorimer.store.documents import find, save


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
            batch = find(self._store, f"{self._folder}/{_name(assignment)}", Batch)
        except Damaged:
            return None
        return batch.episodes[0] if batch else None

    def write(self, assignment: Assignment, episode: Episode) -> None:
        save(self._store, f"{self._folder}/{_name(assignment)}", Batch(groups=[[episode]]), indent=None)


def _name(one: Assignment) -> str:
    identity = ascii((one.name, one.harness, one.tool_variant, one.seed))
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
