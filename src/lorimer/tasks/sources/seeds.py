"""From what `tasks` names to task folders on this machine."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lorimer.core import input_limits
from lorimer.core.records import SkippedTask
from lorimer.store.locations import is_in_s3, is_remote, open_store, read_file
from lorimer.tasks.files.contents import hash_as_first_release, hash_task
from lorimer.tasks.files.listing import check_fetched, find_tasks
from lorimer.tasks.first_release import first_release_fingerprint
from lorimer.tasks.importers import json_lines
from lorimer.tasks.importers.importing import ImportResult, import_tasks
from lorimer.tasks.sources.git import Repository
from lorimer.tasks.sources.stored import restore_shared_files

if TYPE_CHECKING:
    from lorimer.store.s3 import S3Store

_LINES = (".jsonl", ".jsonl.gz")
_IMPORTED = "imported"


@dataclass(frozen=True)
class SeedSource:
    """The tasks at `path`, which is a folder or a file of JSON Lines. `revision` is a repository's commit."""

    path: Path
    revision: str | None
    scratch: Path

    @property
    def are_lines(self) -> bool:
        return is_jsonl(self.path.name) and not self.path.is_dir()

    @cached_property
    def folders(self) -> dict[str, Path]:
        if self.are_lines:
            return {name: self.scratch / _IMPORTED / name for name in sorted(self._outcome.imported)}
        return find_tasks(self.path)

    @property
    def refused(self) -> list[SkippedTask]:
        """Return the lines that make no task."""
        return self._outcome.refused

    @property
    def unknown_keys(self) -> list[str]:
        """Return a message for each key of the lines that no task makes use of."""
        return self._outcome.unknown_keys

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of what the user gave, which leaves out any file that we generate from it."""
        folders = self.folders  # This raises if there is no task.
        if self.are_lines:
            return json_lines.fingerprint(self.path)
        return _fingerprint({name: hash_task(folder) for name, folder in folders.items()})

    def has_fingerprint(self, stored: str) -> bool:
        """Tell whether these are the tasks of a stored run, whichever release stored it."""
        if self.are_lines:
            return stored == first_release_fingerprint(self.path) or stored == self.fingerprint
        if stored == self.fingerprint:
            return True
        digests = {name: hash_as_first_release(folder) for name, folder in self.folders.items()}
        return stored == _fingerprint(digests)

    @cached_property
    def _outcome(self) -> ImportResult:
        return (
            import_tasks("jsonl", self.path, self.scratch / _IMPORTED) if self.are_lines else ImportResult()
        )


def _fingerprint(digests: dict[str, str]) -> str:
    return hashlib.sha256(ascii(list(digests.items())).encode()).hexdigest()


def is_local(location: str) -> bool:
    return not (is_remote(location) or Repository.parse(location))


def is_jsonl(location: str) -> bool:
    return location.lower().endswith(_LINES)


@contextmanager
def fetch_folder(location: str) -> Iterator[Path]:
    """Yield a copy of a remote folder of tasks, with the files that they share."""
    store = open_store(location)
    if is_in_s3(location):
        check_fetched(location, cast("S3Store", store).sizes(input_limits.FETCHED_FILES + 1))
    try:
        yield restore_shared_files(store.folder(""), location)
    finally:
        store.release("")


@contextmanager
def open_seed_tasks(
    location: str, revision: str | None = None, variables: Mapping[str, str] = os.environ
) -> Iterator[SeedSource]:
    """A folder or a file of JSON Lines: here, in S3 or in git. `variables` hold git's credentials."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")))
        if repository := Repository.parse(location):
            path, revision = repository.check_out(scratch, revision, variables)
        elif is_remote(location) and is_jsonl(location):
            (path := scratch / location.rpartition("/")[2]).write_bytes(read_file(location))
        elif is_remote(location):
            path = stack.enter_context(fetch_folder(location))
        else:
            path = Path(location).expanduser()
        yield SeedSource(path, revision if repository else None, scratch)
