"""This module defines what the reader of each format gives to `import_tasks`."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Importable(Protocol):
    """An Importable is one problem that has been read, and can write itself as a Harbor task."""

    def write(self, benchmark: str, folder: Path) -> None:
        """Write the task into a new folder. `benchmark` is the name of the format."""


# An entry is a problem's title, and a function that reads the problem. If that raises, only it is refused.
ImportEntry = tuple[str, Callable[[], Importable]]
