"""What bubblewrap makes of a task's image, where the host's programs stand in for it."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from lorimer.tasks.docker.errors import NeedsContainer, make_container_error
from lorimer.tasks.docker.image import Image, add_mounts, read_dockerfile, read_image
from lorimer.tasks.docker.syntax import find_unusual_directive, iter_instructions
from lorimer.tasks.importers.runner import Installations, record_installation
from lorimer.tasks.task import Task

# With absolute paths, so that they mean the same after the Dockerfile's last WORKDIR.
_ON_FILES = re.compile(r"(mkdir -p|chmod( -R)? [\w+=,-]+)( /[\w./*-]+)+")


@dataclass
class HostImage:
    """`commands` are run as each episode starts. `packages` are not installed: the host must have them."""

    image: Image
    commands: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)


def read_host_image(task: Task, takes_simple_runs: bool) -> HostImage:
    """With `takes_simple_runs`, RUN lines may install packages, make folders and set modes."""
    if task.compose.entrypoint or task.compose.command:
        raise NeedsContainer("its compose file gives main a command, which needs Podman or Docker")
    setup = Installations()
    commands: list[str] = []
    lines_before: dict[str, int] = {}  # how many kept lines come before each command
    dockerfile = None
    has_dockerfile = (task.build_context / "Dockerfile").is_file()
    if takes_simple_runs and has_dockerfile and not find_unusual_directive(read_dockerfile(task)):
        kept: list[str] = []
        for keyword, arguments in iter_instructions(read_dockerfile(task)):
            earlier_commands = len(commands)
            if keyword == "RUN" and _take_run(arguments, setup, commands):
                lines_before |= dict.fromkeys(commands[earlier_commands:], len(kept))
                # A later COPY goes into such a folder, and would otherwise take its name.
                kept += [f"VOLUME {folder}" for folder in _folders_made_by(commands[earlier_commands:])]
            else:
                kept.append(f"{keyword} {arguments}")
        dockerfile = "\n".join(kept)
        _check_order(task, kept, lines_before)
    image = add_mounts(task, read_image(task, dockerfile))
    image.folders += _folders_of_base_image(task)
    return HostImage(image, commands, [*setup.apt, *setup.pip])


def _folders_made_by(commands: Sequence[str]) -> list[str]:
    paths = [path for command in commands if command.startswith("mkdir") for path in command.split()[2:]]
    return [path for path in paths if "*" not in path]


def _check_order(task: Task, lines: Sequence[str], lines_before: Mapping[str, int]) -> None:
    """The commands run after all copies, so a chmod must not reach a file that is copied after it."""
    chmods = {command: count for command, count in lines_before.items() if command.startswith("chmod")}
    copies = read_image(task, "\n".join(lines)).copies if chmods else []
    for command, count in chmods.items():
        patterns = [posixpath.normpath(word) for word in command.split() if word.startswith("/")]
        if " -R " in command:
            patterns += [posixpath.join(pattern, "*") for pattern in patterns]
        earlier_copies = len(read_image(task, "\n".join(lines[:count])).copies)
        for copy in copies[earlier_copies:]:
            if copy.kind == "file" and any(fnmatchcase(copy.target, pattern) for pattern in patterns):
                raise make_container_error(f"the Dockerfile copies {copy.target} after `{command[:200]}`")


def _folders_of_base_image(task: Task) -> list[str]:
    """An artifact such as /app/report.json shows that the base image, which is not fetched, has /app."""
    verifiers = [step.separate_verifier for step in task.steps if step.separate_verifier]
    paths = [PurePosixPath(artifact.path) for verifier in verifiers for artifact in verifier.artifacts]
    tops = {f"/{path.parts[1]}" for path in paths if len(path.parts) > 2}
    return sorted(tops - {"/tests", "/solution", "/usr", "/bin", "/sbin", "/lib"})


def _take_run(line: str, setup: Installations, commands: list[str]) -> bool:
    """Note what a RUN line does, and say whether all of it was understood."""
    for command in (" ".join(part.split()) for part in line.split("&&")):
        if _ON_FILES.fullmatch(command):
            commands.append(command)
        elif not record_installation(command, setup):
            return False
    return True
