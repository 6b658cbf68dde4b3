"""This module stores episodes one by one as they finish, so that none is held in memory or run twice."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lorimer.core.errors import Damaged
from lorimer.core.records.episodes import Batch, Episode, LostEpisode
from lorimer.rollout.episode import Assignment
from lorimer.store.base import Store
from lorimer.store.batches.index import BatchIndex, EpisodeEntry, parse_batch
from lorimer.store.batches.reading import check_parts
from lorimer.store.batches.writing import write_parts
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from lorimer.store.ledger import DROPPED, JOURNAL

# The name is hidden, so that a journal's folder lists one name for each episode.
_PARTS = ".parts"


class Journal:
    """A Journal stores each episode as a batch of one, so that a resumed stage runs only the others.

    All the episodes in one folder must be sampled with the same weights, or carry their weight versions.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self.folder = folder
        self._file_names = set(store.names(folder))

    @property
    def is_resumed(self) -> bool:
        """Whether any episode was already stored when this journal was opened."""
        return bool(self._file_names)

    def has(self, assignment: Assignment) -> bool:
        """Say whether an episode was already stored when this journal was opened."""
        return _make_file_name(assignment) in self._file_names

    def count_missing(self, groups: Iterable[Iterable[Assignment]]) -> int:
        """Return how many of these episodes are still to be run."""
        return sum(not self.has(assignment) for group in groups for assignment in group)

    def read(self, assignment: Assignment) -> EpisodeEntry | None:
        """Return a stored episode's entry, or None if one of its files is missing or damaged."""
        key = self._make_key(assignment)
        try:
            batch = parse_batch(self._store.read(key), self._store.locate(key))
            if isinstance(batch, Batch):
                return self.write_parts(batch).episodes[0]
            check_parts(self._store, batch.episodes[0])
        except (FileNotFoundError, Damaged):
            return None
        return batch.episodes[0]

    def write(self, assignment: Assignment, episode: Episode) -> EpisodeEntry:
        """Store an episode, and return the small entry that stands for it from now on."""
        index = self.write_parts(Batch(groups=[[episode]]))
        save(self._store, self._make_key(assignment), index, indent=None)
        return index.episodes[0]

    def record_dropped(self, assignment: Assignment, lost: LostEpisode) -> None:
        """Store why an episode was dropped, so that `lorimer watch` can show it before its batch exists."""
        key = f"{self.folder}/{DROPPED}/{_make_file_name(assignment)}"
        save(self._store, key, BatchIndex(groups=[], lost=[lost]), indent=None)

    def write_parts(self, batch: Batch) -> BatchIndex:
        """Put whole episodes into parts that last as long as this journal, and return their index."""
        # Their tokens are compressed once, when they are copied into their batch.
        return write_parts(self._store, f"{self.folder}/{_PARTS}", batch, is_compressed=False)

    def _make_key(self, assignment: Assignment) -> str:
        return f"{self.folder}/{_make_file_name(assignment)}"


@contextmanager
def open_temporary_journal() -> Iterator[Journal]:
    """Yield a journal for episodes of which only the scores will be kept."""
    with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
        yield Journal(FolderStore(folder), JOURNAL)


def _make_file_name(assignment: Assignment) -> str:
    identity = ascii((assignment.name, assignment.harness, assignment.tool_variant, assignment.seed))
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"
