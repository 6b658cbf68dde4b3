"""This module turns the location in the config's `tasks` into task folders or rows on this machine."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.records.tasks import SkippedTask
from lorimer.store.locations import is_in_s3, is_remote, open_store, read_file
from lorimer.tasks.files.contents import hash_as_first_release, hash_task
from lorimer.tasks.files.listing import check_source_size, find_tasks
from lorimer.tasks.first_release import first_release_fingerprint
from lorimer.tasks.importers import json_lines
from lorimer.tasks.importers.importing import ImportResult, import_tasks
from lorimer.tasks.rows.environment import write_environment
from lorimer.tasks.rows.reading import FILE_SUFFIXES, JSONL_SUFFIXES, holds_rows
from lorimer.tasks.rows.row_set import RowSet, read_rows
from lorimer.tasks.rows.settings import RowsConfig
from lorimer.tasks.sources.git import Repository
from lorimer.tasks.sources.stored import restore_shared_files
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.store.s3 import S3Store

_IMPORTED_FOLDER = "imported"
_ENVIRONMENT_FOLDER = "rows"


@dataclass(frozen=True)
class SeedSource:
    """A SeedSource gives the seed tasks in a local folder or file. It has either `folders` or `rows`."""

    path: Path
    revision: str | None
    """The commit that the tasks came from, if they came from git."""
    scratch: Path
    """A temporary folder, into which the lines of a JSON Lines file are imported."""
    row_set: RowSet | None = field(default=None, repr=False)

    @property
    def rows(self) -> dict[str, Task]:
        """Return each row's task by its name."""
        return self.row_set.tasks if self.row_set else {}

    @property
    def count(self) -> int:
        return len(self.rows or self.folders)

    @property
    def notices(self) -> list[str]:
        """Return what a user should know about how the rows were read. None of it is a fault."""
        return self.row_set.notices if self.row_set else []

    @property
    def is_jsonl_file(self) -> bool:
        """Return whether the source is a JSON Lines file whose lines are whole tasks, and not rows."""
        has_suffix = self.path.name.lower().endswith(JSONL_SUFFIXES)
        return has_suffix and not self.path.is_dir() and not self.row_set

    @cached_property
    def folders(self) -> dict[str, Path]:
        """Return each task's folder by its name. Raise InputError if there is no task."""
        if self.row_set:
            return {}
        if self.is_jsonl_file:
            names = sorted(self._import_result.imported)
            return {name: self.scratch / _IMPORTED_FOLDER / name for name in names}
        if self.path.is_file():
            raise InputError(
                f"{self.path} is not a folder; save a file of tasks as {', '.join(FILE_SUFFIXES)}"
            )
        return find_tasks(self.path)

    @property
    def refused(self) -> list[SkippedTask]:
        """Return the lines that make no task."""
        return self.row_set.refused if self.row_set else self._import_result.refused

    @property
    def unknown_keys(self) -> list[str]:
        """Return a message for each key in the lines that has no effect."""
        return self._import_result.unknown_keys

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of what the user supplied. It leaves out the files that Lorimer generates from it."""
        if self.row_set:
            return _hash_digests({name: str(task.row_digest) for name, task in self.rows.items()})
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
    location: str,
    revision: str | None = None,
    variables: Mapping[str, str] = os.environ,
    rows: RowsConfig | None = None,
    private_files: Sequence[str] = (),
) -> Iterator[SeedSource]:
    """Yield the tasks of a folder or a file, which may be local, in S3 or in a git repository.

    For a repository, `revision` overrides the location's ref, and `variables` hold git's credentials.
    The rows' shared files may not include any of `private_files`. Whatever is fetched is removed when the
    block ends.
    """
    rows = rows or RowsConfig()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")))
        repository = Repository.parse(location)
        commit = None
        if repository:
            path, commit = repository.check_out(scratch, revision, variables)
        elif is_remote(location) and is_task_file(location):
            path = _fetch_file(location, scratch)
        elif is_remote(location):
            path = stack.enter_context(open_task_folder(location))
        else:
            path = Path(location).expanduser()

        row_set = None
        if is_task_file(path.name) and not path.is_dir() and holds_rows(path, rows.prompt_field):
            private = [path, *(_fetch_file(file, scratch) for file in private_files if rows.shared_files)]
            # Files from the rows' own branch must come from the same commit as the rows.
            commits = {(repository.url, repository.ref): commit} if repository else {}
            with _open_shared_files(rows.shared_files, scratch, commits, variables) as shared_files:
                write_environment(scratch / _ENVIRONMENT_FOLDER, rows.image, shared_files, private)
            row_set = read_rows(path, rows.prompt_field, scratch / _ENVIRONMENT_FOLDER)
        elif rows.shared_files:
            raise InputError(f"rows.shared_files is set, but {location} holds no rows; leave that key out")
        yield SeedSource(path, commit, scratch, row_set)


@contextmanager
def _open_shared_files(
    location: str | None,
    scratch: Path,
    commits: Mapping[tuple[str, str], str | None],
    variables: Mapping[str, str],
) -> Iterator[Path | None]:
    """Yield a local copy of the rows' shared file or folder. `commits` pins repositories by URL and ref."""
    repository = Repository.parse(location) if location else None
    if not location:
        yield None
    elif repository:
        commit = commits.get((repository.url, repository.ref))
        yield repository.check_out(Path(tempfile.mkdtemp(dir=scratch)), commit, variables)[0]
    elif is_remote(location) and open_store(location).names():
        with open_task_folder(location) as folder:
            yield folder
    else:
        yield _fetch_file(location, scratch)


def _fetch_file(location: str, scratch: Path) -> Path:
    """Return a local file's own path, or that of a remote file's copy under `scratch`."""
    if not is_remote(location):
        return Path(location).expanduser()
    path = Path(tempfile.mkdtemp(dir=scratch), location.rstrip("/").rpartition("/")[2])
    path.write_bytes(read_file(location))
    return path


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


def is_task_file(location: str) -> bool:
    """Return whether a location names a file of rows or of task lines, and not a folder."""
    return location.lower().endswith(FILE_SUFFIXES)


def _hash_digests(digests: dict[str, str]) -> str:
    return hashlib.sha256(ascii(list(digests.items())).encode()).hexdigest()
