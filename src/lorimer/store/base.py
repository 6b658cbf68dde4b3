"""The store seam. Keys are relative paths, and every write is whole or absent."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    def locate(self, key: str = "") -> str:
        """Where a user finds this key."""

    def exists(self, key: str) -> bool:
        """For what `write`, `new_folder` or `copy` made."""

    def names(self, key: str = "") -> list[str]:
        """What lies directly under a key, sorted."""

    def read(self, key: str) -> bytes: ...

    def write(self, key: str, data: bytes) -> None: ...

    def remove(self, key: str) -> None: ...

    def folder(self, key: str, without: tuple[str, ...] = ()) -> Path:
        """A local folder with this key's files, to read from. Those with these endings need not be there."""

    def release(self, key: str) -> None:
        """What `folder` gave will not be read again."""

    def copy(self, source: str, key: str) -> None:
        """Replace one folder with the files of another."""

    def new_folder(self, key: str) -> AbstractContextManager[Path]:
        """A local folder to fill. It replaces the key when the block ends without an error."""

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Raises Busy if another live process holds it."""
