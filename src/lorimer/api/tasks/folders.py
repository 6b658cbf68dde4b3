"""This module handles the folders that tasks are read from and written to."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from lorimer.core.errors import InputError
from lorimer.store.locations import check_writable


def merge_task_folders(sources: Iterable[Mapping[str, Path]]) -> dict[str, Path]:
    """Merge several sources' folders by name. A task whose name is already taken goes by its path."""
    merged: dict[str, Path] = {}
    for folders in sources:
        for name, folder in folders.items():
            is_taken = name in merged and not merged[name].samefile(folder)
            merged[str(folder) if is_taken else name] = folder
    return merged


def check_output_folder(out: Path) -> None:
    """Refuse an output folder that cannot be written, before any work is done for it."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    check_writable(out)
