"""This module adapts Harbor tasks to an offline sandbox, by moving their tests' downloads into the image."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorimer.core.text import read_text
from lorimer.tasks.docker.image import Image, apply_lines, read_dockerfile
from lorimer.tasks.editing import copy_task, ensure_dockerfile
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.runner import USE_RUNNER, Installations, add_test_runner, extract_installations


def list_entries(source: Path) -> Iterator[ImportEntry]:
    return ((name, partial(_HarborFolder, folder)) for name, folder in find_tasks(source).items())


@dataclass(frozen=True)
class _HarborFolder:
    source: Path

    def write(self, benchmark: str, folder: Path) -> None:
        """Write the adapted copy. It counts as a benchmark's only if the original says so."""
        apply_lines(load_task(self.source), "", Image())  # This refuses what no sandbox provides.
        copy_task(self.source, folder)
        task = load_task(folder)

        # Tests with an image of their own get their packages there, unless that image is prebuilt.
        verifiers = {verifier.build_context: verifier for verifier in task.verifiers if verifier.brings_tests}
        for context, verifier in verifiers.items():
            if verifier.image:
                continue
            installations = _remove_downloads([context])
            if installations:
                write_texts(
                    context, {"Dockerfile": add_test_runner(read_dockerfile(verifier), installations)}
                )

        # All other tests run in the agent's image.
        test_folders: list[Path] = []
        for step in task.steps:
            if not (step.separate_verifier and step.separate_verifier.brings_tests):
                test_folders += step.tests
        installations = _remove_downloads(dict.fromkeys(test_folders))
        if installations:
            ensure_dockerfile(folder)
            dockerfile = add_test_runner(read_dockerfile(load_task(folder)), installations)
            write_texts(folder, {"environment/Dockerfile": dockerfile})


def _remove_downloads(test_folders: Iterable[Path]) -> Installations | None:
    """Take the downloads out of each folder's test.sh, and return what they would have installed."""
    total = Installations()
    for folder in test_folders:
        if not (folder / "test.sh").is_file():
            continue
        installations = extract_installations(read_text(folder / "test.sh"))
        if installations.apt or installations.pip:
            total.apt += installations.apt
            total.pip += installations.pip
            write_texts(folder, {"test.sh": f"#!/bin/bash\n{USE_RUNNER}\n{installations.script}"})
    return total if total.apt or total.pip else None
