"""This module writes built-in tasks as Harbor folders."""

from collections.abc import Sequence
from pathlib import Path

from lorimer.api.tasks.folders import check_output_folder
from lorimer.core.errors import InputError
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.builtin.families.content import Split
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.importers.importing import open_scratch_beside


def generate_tasks(out: Path, families: Sequence[str], count: int, split: Split, seed: int) -> None:
    """Write the tasks that `out` does not hold yet. Nothing is written if the user has edited one there."""
    check_output_folder(out)
    with open_scratch_beside(out) as scratch:
        new_folders = []
        for spec in generate_specs(families, count, MAX_DEPTH, MAX_BREADTH, split, seed):
            folder = scratch / spec.name
            target = out / spec.name
            write_task(spec, folder)
            if not target.exists():
                new_folders.append(folder)
            elif hash_task(target) != hash_task(folder):
                raise InputError(f"{target} exists and has been changed; choose another folder")

        out.mkdir(exist_ok=True)
        for folder in new_folders:
            folder.rename(out / folder.name)
