"""This module defines the protocol that every store implements."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    """A Store holds files under keys, which are relative paths. Every write is atomic."""

    def locate(self, key: str = "") -> str:
        """Return the path or URL at which a user finds this key."""

    def exists(self, key: str) -> bool:
        """Tell whether `write`, `new_folder` or `copy` has made this key."""

    def names(self, key: str = "") -> list[str]:
        """Return the sorted names directly under a key, except those that start with a dot."""

    def read(self, key: str) -> bytes:
        """Return a file's content. Raise FileNotFoundError if there is no such file."""

    def write(self, key: str, data: bytes) -> None:
        """Create or replace a file."""

    def remove(self, key: str) -> None:
        """Remove a file or a folder, if it exists."""

    def folder(self, key: str, without: tuple[str, ...] = ()) -> Path:
        """Return a local folder with this key's files, for reading only.

        Files whose names have an ending in `without` may be left out.
        """

    def release(self, key: str) -> None:
        """Free the local copy that `folder` returned, which will not be read again."""

    def copy(self, source: str, key: str) -> None:
        """Replace one folder with the files of another."""

    def new_folder(self, key: str) -> AbstractContextManager[Path]:
        """Yield an empty local folder to fill. It replaces the key if the block ends without an error."""

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Hold a lock during the block. Raise Busy if another live process holds it."""
