"""This module describes the files that a Dockerfile copies, and detects copies that collide."""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorimer.tasks.docker.errors import make_container_error

EntryKind = Literal["file", "folder", "link"]
DEFAULT_FOLDER_MODE = 0o755


@dataclass(frozen=True)
class Copy:
    """A Copy is one file, link or folder to put into a sandbox. A folder's entries are separate copies."""

    source: Path
    target: str
    mode: int | None
    """None means that a file keeps its source's mode, and that its owner may read and write it."""
    name: str
    """The name that a file gets if its target turns out to be a folder."""
    kind: EntryKind
    size: int


def describe_copy(source: Path, target: str, mode: int | None = None, name: str | None = None) -> Copy:
    """Return the `Copy` of a path, with its kind and size read from the disk."""
    status = source.lstat()
    kind: EntryKind = "file"
    if stat.S_ISLNK(status.st_mode):
        kind = "link"
    elif stat.S_ISDIR(status.st_mode):
        kind = "folder"
    return Copy(source, target, mode, name or source.name, kind, status.st_size)


def find_unusual_folder_modes(copies: Iterable[Copy]) -> dict[str, int]:
    """Return the modes of the copied folders that do not have the default mode, by path."""
    modes = {copy.target: copy.mode for copy in copies if copy.kind == "folder" and copy.mode is not None}
    return {path: mode for path, mode in modes.items() if mode != DEFAULT_FOLDER_MODE}


class CreatedPaths:
    """CreatedPaths tracks what a Dockerfile has created so far, so that a collision is left to a build."""

    def __init__(self) -> None:
        self._kinds: dict[str, EntryKind] = {"/": "folder", ".": "folder"}

    def is_folder(self, path: str) -> bool:
        return self._kinds.get(path) == "folder"

    def add(self, path: str, kind: EntryKind) -> None:
        """Record a path and its parents. Raise NeedsContainer if it replaces a link, or changes its kind."""
        earlier = self._kinds.get(path)
        if earlier is None:
            self.add(posixpath.dirname(path) or ".", "folder")
            self._kinds[path] = kind
        elif earlier != kind or earlier == "link":
            raise make_container_error(
                f"the Dockerfile puts a {kind} at {path[:200]}, where it has put a {earlier}"
            )

    def add_unchecked(self, copies: Iterable[Copy]) -> None:
        self._kinds.update((copy.target, copy.kind) for copy in copies)
