"""Harbor's own tasks, made fit for a sandbox with no network: their tests' downloads move into the image."""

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
from lorimer.tasks.importers.problem import Entry
from lorimer.tasks.importers.runner import USE_RUNNER, Installations, setup_of, with_runner


def entries(source: Path) -> Iterator[Entry]:
    return ((name, partial(_Folder, folder)) for name, folder in find_tasks(source).items())


@dataclass(frozen=True)
class _Folder:
    source: Path

    def write(self, benchmark: str, folder: Path) -> None:
        """It is a benchmark's only if it says so itself."""
        apply_lines(load_task(self.source), "", Image())  # refuses what no sandbox gives
        copy_task(self.source, folder)
        task = load_task(folder)
        # Tests in an image of their own get their packages there. A named image cannot be added to.
        own_images = {one.build_context: one for one in task.verifiers if one.brings_tests}
        for context, verifier in own_images.items():
            if not verifier.image and (needs := _take_downloads([context])):
                write_texts(context, {"Dockerfile": with_runner(read_dockerfile(verifier), needs)})
        others = [
            step
            for step in task.steps
            if not (step.separate_verifier and step.separate_verifier.brings_tests)
        ]
        if needs := _take_downloads(dict.fromkeys(one for step in others for one in step.tests)):
            ensure_dockerfile(folder)
            write_texts(
                folder, {"environment/Dockerfile": with_runner(read_dockerfile(load_task(folder)), needs)}
            )


def _take_downloads(test_folders: Iterable[Path]) -> Installations | None:
    """Take the downloads out of each folder's test.sh, and return what they would have installed."""
    needs = Installations()
    for tests in test_folders:
        setup = setup_of(read_text(tests / "test.sh")) if (tests / "test.sh").is_file() else Installations()
        if setup.apt or setup.pip:
            needs.apt += setup.apt
            needs.pip += setup.pip
            write_texts(tests, {"test.sh": f"#!/bin/bash\n{USE_RUNNER}\n{setup.script}"})
    return needs if needs.apt or needs.pip else None
