"""From what `tasks` names to task folders on this machine."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from lorimer.records import SkippedTask
from lorimer.store.locations import is_remote, open_store, read_file
from lorimer.tasks.contents import task_digest
from lorimer.tasks.finding import find_tasks
from lorimer.tasks.git import Repository
from lorimer.tasks.importers.importing import import_tasks

_LINES = (".jsonl", ".jsonl.gz")


@dataclass(frozen=True)
class Seeds:
    """`refused` are lines that make no task. `revision` is a repository's commit."""

    folders: dict[str, Path]
    refused: list[SkippedTask]
    revision: str | None

    @property
    def fingerprint(self) -> str:
        listing = [(name, task_digest(folder)) for name, folder in self.folders.items()]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()


def is_local(location: str) -> bool:
    return not (is_remote(location) or Repository.named(location))


def is_lines(location: str) -> bool:
    return location.lower().endswith(_LINES)


@contextmanager
def seeds_at(
    location: str, revision: str | None = None, variables: Mapping[str, str] = os.environ
) -> Iterator[Seeds]:
    """A folder or a file of JSON Lines: here, in S3 or in git. `variables` hold git's credentials."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")))
        if repository := Repository.named(location):
            path, revision = repository.check_out(scratch, revision, variables)
        elif is_remote(location) and is_lines(location):
            (path := scratch / location.rpartition("/")[2]).write_bytes(read_file(location))
        elif is_remote(location):
            path = (store := open_store(location)).folder("")
            stack.callback(store.release, "")
        else:
            path = Path(location).expanduser()
        refused = []
        if is_lines(path.name) and not path.is_dir():
            refused = import_tasks("jsonl", path, path := scratch / "imported").refused
        yield Seeds(find_tasks(path), refused, revision if repository else None)
