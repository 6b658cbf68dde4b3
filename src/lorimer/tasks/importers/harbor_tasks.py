"""Harbor's own tasks, made fit for a sandbox with no network: their tests' downloads move into the image."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorimer.tasks.contents import write_texts
from lorimer.tasks.dockerfile import Image, apply_lines, dockerfile_of
from lorimer.tasks.editing import copy_task, give_dockerfile
from lorimer.tasks.finding import find_tasks
from lorimer.tasks.harbor import load_task
from lorimer.tasks.importers.problem import Entry
from lorimer.tasks.importers.runner import USE_RUNNER, Setup, setup_of, with_runner
from lorimer.text import read_text


def entries(source: Path) -> Iterator[Entry]:
    return ((name, partial(_Folder, folder)) for name, folder in find_tasks(source).items())


@dataclass(frozen=True)
class _Folder:
    source: Path

    def write(self, benchmark: str, folder: Path) -> None:
        """It is a benchmark's only if it says so itself."""
        apply_lines(load_task(self.source), "", Image())  # refuses what no sandbox gives
        copy_task(self.source, folder)
        needs = Setup()
        for tests in dict.fromkeys(one for step in load_task(folder).steps for one in step.tests):
            setup = setup_of(read_text(tests / "test.sh")) if (tests / "test.sh").is_file() else Setup()
            if setup.apt or setup.pip:
                needs.apt += setup.apt
                needs.pip += setup.pip
                write_texts(tests, {"test.sh": f"#!/bin/bash\n{USE_RUNNER}\n{setup.script}"})
        if needs.apt or needs.pip:
            give_dockerfile(folder)
            write_texts(
                folder, {"environment/Dockerfile": with_runner(dockerfile_of(load_task(folder)), needs)}
            )
