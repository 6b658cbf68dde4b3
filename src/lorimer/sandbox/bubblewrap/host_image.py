"""This module reads a task's Dockerfile for bubblewrap, where the host's programs stand in for its image."""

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

# Only absolute paths are accepted, since they mean the same after the Dockerfile's last WORKDIR.
_MKDIR_OR_CHMOD = re.compile(r"(mkdir -p|chmod( -R)? [\w+=,-]+)( /[\w./*-]+)+")


@dataclass
class HostImage:
    """A HostImage is what bubblewrap can do of a task's Dockerfile."""

    image: Image
    commands: list[str] = field(default_factory=list)
    """The `mkdir` and `chmod` commands of its RUN lines, which are run as each episode starts."""
    packages: list[str] = field(default_factory=list)
    """The packages that its RUN lines would install. They are not installed: the host must have them."""


def read_host_image(task: Task, accepts_simple_runs: bool) -> HostImage:
    """Read the task's Dockerfile, or raise NeedsContainer if bubblewrap cannot follow it.

    With `accepts_simple_runs`, RUN lines may install packages, make folders and set modes.
    """
    if task.compose.entrypoint or task.compose.command:
        raise NeedsContainer("its compose file gives main a command, which needs Podman or Docker")

    installations = Installations()
    commands: list[str] = []
    dockerfile = None
    has_dockerfile = (task.build_context / "Dockerfile").is_file()
    if accepts_simple_runs and has_dockerfile and not find_unusual_directive(read_dockerfile(task)):
        dockerfile = _remove_simple_runs(task, installations, commands)

    image = add_mounts(task, read_image(task, dockerfile))
    image.folders += _infer_base_image_folders(task)
    return HostImage(image, commands, [*installations.apt, *installations.pip])


def _remove_simple_runs(task: Task, installations: Installations, commands: list[str]) -> str:
    """Return the Dockerfile without its simple RUN lines, whose effects are added to the two arguments."""
    kept_lines: list[str] = []
    lines_before: dict[str, int] = {}  # how many kept lines come before each command
    for keyword, arguments in iter_instructions(read_dockerfile(task)):
        earlier_count = len(commands)
        if keyword == "RUN" and _record_run_line(arguments, installations, commands):
            new_commands = commands[earlier_count:]
            lines_before |= dict.fromkeys(new_commands, len(kept_lines))
            # A later COPY goes into such a folder, and would otherwise take its name.
            kept_lines += [f"VOLUME {folder}" for folder in _list_folders_made(new_commands)]
        else:
            kept_lines.append(f"{keyword} {arguments}")

    _check_chmod_order(task, kept_lines, lines_before)
    return "\n".join(kept_lines)


def _record_run_line(line: str, installations: Installations, commands: list[str]) -> bool:
    """Record what a RUN line does, and tell whether all of it was understood."""
    for part in line.split("&&"):
        command = " ".join(part.split())
        if _MKDIR_OR_CHMOD.fullmatch(command):
            commands.append(command)
        elif not record_installation(command, installations):
            return False
    return True


def _list_folders_made(commands: Sequence[str]) -> list[str]:
    mkdirs = [command for command in commands if command.startswith("mkdir")]
    return [path for command in mkdirs for path in command.split()[2:] if "*" not in path]


def _check_chmod_order(task: Task, lines: Sequence[str], lines_before: Mapping[str, int]) -> None:
    """Refuse a chmod that would reach a file which is copied after it, since all copies are made first."""
    chmods = {command: count for command, count in lines_before.items() if command.startswith("chmod")}
    if not chmods:
        return

    copies = read_image(task, "\n".join(lines)).copies
    for command, count in chmods.items():
        patterns = [posixpath.normpath(word) for word in command.split() if word.startswith("/")]
        if " -R " in command:
            patterns += [posixpath.join(pattern, "*") for pattern in patterns]
        earlier_copies = len(read_image(task, "\n".join(lines[:count])).copies)
        for copy in copies[earlier_copies:]:
            if copy.kind == "file" and any(fnmatchcase(copy.target, pattern) for pattern in patterns):
                raise make_container_error(f"the Dockerfile copies {copy.target} after `{command[:200]}`")


def _infer_base_image_folders(task: Task) -> list[str]:
    """List folders that the base image must have, though it is not fetched.

    An artifact such as /app/report.json shows that it has /app.
    """
    verifiers = [step.separate_verifier for step in task.steps if step.separate_verifier]
    paths = [PurePosixPath(artifact.path) for verifier in verifiers for artifact in verifier.artifacts]
    top_folders = {f"/{path.parts[1]}" for path in paths if len(path.parts) > 2}
    return sorted(top_folders - {"/tests", "/solution", "/usr", "/bin", "/sbin", "/lib"})
