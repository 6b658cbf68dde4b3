"""This module turns the location in the config's `tasks` into task folders on this machine."""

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
from lorimer.tasks.files.listing import check_source_size, find_tasks
from lorimer.tasks.first_release import first_release_fingerprint
from lorimer.tasks.importers import json_lines
from lorimer.tasks.importers.importing import ImportResult, import_tasks
from lorimer.tasks.sources.git import Repository
from lorimer.tasks.sources.stored import restore_shared_files

if TYPE_CHECKING:
    from lorimer.store.s3 import S3Store

_JSONL_SUFFIXES = (".jsonl", ".jsonl.gz")
_IMPORTED_FOLDER = "imported"


@dataclass(frozen=True)
class SeedSource:
    """A SeedSource gives the seed tasks in a local folder or a local JSON Lines file."""

    path: Path
    revision: str | None
    """The commit that the tasks came from, if they came from git."""
    scratch: Path
    """A temporary folder, into which the lines of a JSON Lines file are imported."""

    @property
    def is_jsonl_file(self) -> bool:
        return is_jsonl(self.path.name) and not self.path.is_dir()

    @cached_property
    def folders(self) -> dict[str, Path]:
        """Return each task's folder by its name. Raise InputError if there is no task."""
        if self.is_jsonl_file:
            names = sorted(self._import_result.imported)
            return {name: self.scratch / _IMPORTED_FOLDER / name for name in names}
        return find_tasks(self.path)

    @property
    def refused(self) -> list[SkippedTask]:
        """Return the lines that make no task."""
        return self._import_result.refused

    @property
    def unknown_keys(self) -> list[str]:
        """Return a message for each key in the lines that has no effect."""
        return self._import_result.unknown_keys

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of what the user supplied. It leaves out the files that Lorimer generates from it."""
        folders = self.folders  # This raises if there is no task.
        if self.is_jsonl_file:
            return json_lines.compute_fingerprint(self.path)
        return _hash_digests({name: hash_task(folder) for name, folder in folders.items()})

    def has_fingerprint(self, stored: str) -> bool:
        """Return whether these are the tasks of a stored run, whichever release stored it."""
        if self.is_jsonl_file:
            return stored == first_release_fingerprint(self.path) or stored == self.fingerprint
        if stored == self.fingerprint:
            return True
        digests = {name: hash_as_first_release(folder) for name, folder in self.folders.items()}
        return stored == _hash_digests(digests)

    @cached_property
    def _import_result(self) -> ImportResult:
        if not self.is_jsonl_file:
            return ImportResult()
        return import_tasks("jsonl", self.path, self.scratch / _IMPORTED_FOLDER)


@contextmanager
def open_seed_tasks(
    location: str, revision: str | None = None, variables: Mapping[str, str] = os.environ
) -> Iterator[SeedSource]:
    """Yield the tasks of a folder or a JSON Lines file, which may be local, in S3 or in a git repository.

    For a repository, `revision` overrides the location's ref, and `variables` hold git's credentials.
    Whatever is fetched is removed when the block ends.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")))
        repository = Repository.parse(location)
        commit = None
        if repository:
            path, commit = repository.check_out(scratch, revision, variables)
        elif is_remote(location) and is_jsonl(location):
            path = scratch / location.rpartition("/")[2]
            path.write_bytes(read_file(location))
        elif is_remote(location):
            path = stack.enter_context(open_task_folder(location))
        else:
            path = Path(location).expanduser()
        yield SeedSource(path, commit, scratch)


@contextmanager
def open_task_folder(location: str) -> Iterator[Path]:
    """Yield a local copy of a remote folder of tasks, including the files that they share."""
    store = open_store(location)
    if is_in_s3(location):
        check_source_size(location, cast("S3Store", store).sizes(input_limits.FETCHED_FILES + 1))
    try:
        yield restore_shared_files(store.folder(""), location)
    finally:
        store.release("")


def is_local(location: str) -> bool:
    return not (is_remote(location) or Repository.parse(location))


def is_jsonl(location: str) -> bool:
    return location.lower().endswith(_JSONL_SUFFIXES)


def _hash_digests(digests: dict[str, str]) -> str:
    return hashlib.sha256(ascii(list(digests.items())).encode()).hexdigest()
