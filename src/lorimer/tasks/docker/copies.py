"""The files that a Dockerfile copies, and where one copy would get in the way of another."""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lorimer.tasks.docker.errors import make_container_error

Kind = Literal["file", "folder", "link"]
USUAL_FOLDER_MODE = 0o755


@dataclass(frozen=True)
class Copy:
    """One file, link or folder, without its contents. A file copied onto a folder goes into it as `name`."""

    source: Path
    target: str
    mode: int | None
    name: str
    kind: Kind
    size: int


def copy_of(source: Path, target: str, mode: int | None = None, name: str | None = None) -> Copy:
    status = source.lstat()
    kind: Kind = "file"
    if stat.S_ISLNK(status.st_mode):
        kind = "link"
    elif stat.S_ISDIR(status.st_mode):
        kind = "folder"
    return Copy(source, target, mode, name or source.name, kind, status.st_size)


def find_unusual_folder_modes(copies: Iterable[Copy]) -> dict[str, int]:
    """Return the modes of those copied folders that do not have the usual one, by their paths."""
    modes = {copy.target: copy.mode for copy in copies if copy.kind == "folder" and copy.mode is not None}
    return {path: mode for path, mode in modes.items() if mode != USUAL_FOLDER_MODE}


class MadePaths:
    """What a Dockerfile has made so far. Where two copies get in each other's way, a build decides."""

    def __init__(self) -> None:
        self._kinds: dict[str, Kind] = {"/": "folder", ".": "folder"}

    def is_folder(self, path: str) -> bool:
        return self._kinds.get(path) == "folder"

    def add(self, path: str, kind: Kind) -> None:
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
