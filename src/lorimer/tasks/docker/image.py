"""This module interprets Dockerfiles that only set a folder and variables and copy files.

Whatever it accepts behaves as Docker's reference says. Any other line raises NeedsContainer, which leaves
the task to a real build.
"""

import posixpath
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.text import hint_at_look_alike, read_text
from lorimer.core.wording import format_bytes
from lorimer.tasks.docker.compose import COMPOSE_FILES
from lorimer.tasks.docker.copies import DEFAULT_FOLDER_MODE, Copy, CreatedPaths, describe_copy
from lorimer.tasks.docker.dockerignore import read_ignore_rules
from lorimer.tasks.docker.errors import make_container_error
from lorimer.tasks.docker.syntax import (
    find_unusual_directive,
    iter_instructions,
    split_flags,
    split_listed_words,
)
from lorimer.tasks.docker.variables import DEFAULT_PATH, DockerfileVariables, is_plain_image
from lorimer.tasks.docker.wildcards import expand_wildcards, has_wildcard
from lorimer.tasks.files.archives import is_shared_archive, unpack_once
from lorimer.tasks.files.listing import list_task_entries, resolve_links
from lorimer.tasks.task import Task

# Harbor replaces CMD, and the others change nothing inside an episode.
_IGNORED_KEYWORDS = {"CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL"}
_ROOT_USER = re.compile(r"(root|0)(:(root|0))?")
_REMOTE_SOURCE = re.compile(r"\w+://|[\w.-]+@[\w.-]+:")
_EXECUTE_BITS = {"+x": 0o111, "a+x": 0o111, "u+x": 0o100}
_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
COMMON_ENV = {
    "LANG": "C.UTF-8",
    "TAR_OPTIONS": "--no-same-owner",  # As root, tar would restore owners, but the sandbox has only one.
}
_BASE_ENV = {"PATH": DEFAULT_PATH, "HOME": "/root"} | COMMON_ENV


@dataclass
class Image:
    """An Image names a base image, and lists what a sandbox must add to it as an episode starts."""

    base: str = ""
    workdir: str = "/"
    env: dict[str, str] = field(default_factory=_BASE_ENV.copy)
    folders: list[str] = field(default_factory=list)
    """The folders to create."""
    copies: list[Copy] = field(default_factory=list)
    user: str | None = None
    """None means that the user is not known until a container of the image runs."""
    entrypoint: tuple[str, ...] = ()

    def resolve_paths(self, folder: str) -> "Image":
        """Return the image with its relative paths made absolute, given the base image's working folder."""

        def make_absolute(path: str) -> str:
            return posixpath.normpath(posixpath.join(folder, path))

        copies = [replace(copy, target=make_absolute(copy.target)) for copy in self.copies]
        folders = list(map(make_absolute, self.folders))
        return replace(self, workdir=make_absolute(self.workdir), folders=folders, copies=copies)


def read_image(task: Task, dockerfile: str | None = None) -> Image:
    """Return a task's image for a sandbox in which the host's programs stand in for the base image.

    If `dockerfile` is given, it is read in place of the task's own.
    """
    if task.image and not (task.build_context / "Dockerfile").exists():
        raise make_container_error(f"task.toml asks for the image {task.image}")
    if dockerfile is None:
        dockerfile = read_dockerfile(task)
    image = apply_lines(task, dockerfile, Image())

    if task.sidecars:
        raise make_container_error(f"its compose file adds the service {task.sidecars[0].name}")
    other_users = sorted(user for user in task.users if not _ROOT_USER.fullmatch(user))
    if other_users:
        raise make_container_error(f"task.toml asks for the user {other_users[0]}")
    return image


def read_unbuilt_image(task: Task) -> Image:
    """Return a task's image for a container where nothing can be built.

    The base image keeps its own PATH, HOME and working folder.
    """
    image = Image(workdir=".", env=COMMON_ENV.copy())
    if task.image:
        image = apply_lines(task, build_implicit_copy(task), image, uses_ignore_file=False)
    else:
        image = apply_lines(task, read_dockerfile(task), image)

    image.base = task.image or image.base
    if not image.base:
        raise TaskError("the Dockerfile has no FROM")
    for sidecar in task.sidecars:
        if not sidecar.image:
            raise make_container_error(f"its compose file builds the service {sidecar.name}")
    return image


def build_implicit_copy(task: Task) -> str:
    """Return the Dockerfile line that a task with a prebuilt image implies, or an empty text.

    As in Harbor, that image is taken to be the result of the task's Dockerfile. If the task has neither a
    Dockerfile nor a compose file, its environment/ is copied into the working folder.
    """
    context = task.build_context
    has_definition = any((context / name).exists() for name in ("Dockerfile", *COMPOSE_FILES))
    return "COPY . ./" if list_task_entries(context) and not has_definition else ""


def read_dockerfile(task: Task) -> str:
    file = task.build_context / "Dockerfile"
    if not file.is_file():
        raise TaskError(f"{task.build_context.name}/Dockerfile is missing")
    return read_text(file)


def apply_lines(task: Task, lines: str, image: Image, uses_ignore_file: bool = True) -> Image:
    """Change an image by some Dockerfile lines and then by the task's `workdir`, and return it.

    Raise TaskError if a line is malformed, or if the task asks for something that no sandbox provides.
    """
    if task.unmet_needs:
        raise TaskError(f"it asks for {', '.join(task.unmet_needs)}, which no sandbox gives")
    directive = find_unusual_directive(lines)
    if directive:
        raise make_container_error(f"the Dockerfile starts with `{directive[:200]}`")

    interpreter = _DockerfileInterpreter(task.build_context, image, uses_ignore_file)
    for keyword, arguments in iter_instructions(lines):
        try:
            interpreter.apply(keyword, arguments)
        except (ValueError, OSError, RecursionError) as error:
            line = f"{keyword} {arguments}"[:200]
            raise TaskError(
                f"the Dockerfile line `{line}` is malformed: {error}{hint_at_look_alike(line)}"
            ) from error

    if task.workdir:
        image.workdir = _join_paths(image.workdir, task.workdir)
        image.folders.append(image.workdir)
    return image


def add_mounts(task: Task, image: Image) -> Image:
    """Put the compose file's mounts in place of what was copied there. No .dockerignore applies to them."""
    mounts = [split_listed_words(arguments) for _, arguments in iter_instructions(task.compose.extra_lines)]
    hidden_folders = tuple(f"{target.rstrip('/')}/" for _, target in mounts)
    image.copies = [copy for copy in image.copies if not copy.target.startswith(hidden_folders)]
    return apply_lines(task, task.compose.extra_lines, image, uses_ignore_file=False)


class _DockerfileInterpreter:
    """A _DockerfileInterpreter applies instructions to an `Image`, one at a time."""

    def __init__(self, context: Path, image: Image, uses_ignore_file: bool) -> None:
        self._context = resolve_links(context)
        self._image = image
        self._uses_ignore_file = uses_ignore_file
        self._variables = DockerfileVariables(has_default_path=image.env.get("PATH") == DEFAULT_PATH)
        self._has_stage = False
        self._knows_workdir = True
        self._created = CreatedPaths()
        self._copied_bytes = 0
        self._wildcard_count = 0

    def apply(self, keyword: str, arguments: str) -> None:
        if not arguments and keyword in ("FROM", "WORKDIR", "ARG", "ENV", "COPY", "ADD", "VOLUME"):
            raise ValueError("it has no arguments")

        if keyword == "FROM":
            self._start_stage(arguments)
        elif keyword == "WORKDIR":
            self._set_workdir(self._variables.expand(arguments))
        elif keyword == "ARG":
            self._variables.declare_arguments(arguments)
        elif keyword == "ENV":
            self._variables.set_env(arguments)
            self._image.env |= self._variables.env
        elif keyword == "VOLUME":
            for word in split_listed_words(arguments):
                self._add_folder(_join_paths("/", self._variables.expand(word)))
        elif keyword in ("COPY", "ADD"):
            self._copy(keyword, arguments)
        elif keyword == "USER" and _ROOT_USER.fullmatch(arguments):
            pass  # The sandbox's only user is root already.
        elif keyword not in _IGNORED_KEYWORDS:
            raise make_container_error(f"the Dockerfile uses {keyword}")

    def _start_stage(self, arguments: str) -> None:
        if self._has_stage:
            raise make_container_error("the Dockerfile has several stages")
        self._has_stage = True
        _, names = split_flags(arguments)
        self._image.base = self._variables.expand(names.split()[0])
        self._variables.start_stage(self._image.base)
        # A relative working folder is resolved later, in a container of the base image.
        self._knows_workdir = is_plain_image(self._image.base) or not self._image.workdir.startswith("/")

    def _set_workdir(self, path: str) -> None:
        self._image.workdir = self._resolve_target(path)
        self._knows_workdir = True
        self._add_folder(self._image.workdir)

    def _copy(self, keyword: str, arguments: str) -> None:
        """Apply COPY or ADD."""
        flags, words = _parse_copy_arguments(keyword, arguments)
        *patterns, destination = map(self._variables.expand, words)
        sources = [source for pattern in patterns for source in self._find_sources(keyword, pattern)]
        if not sources:
            # BuildKit then copies nothing, while other builders fail.
            raise make_container_error(self._describe_missing(patterns[0]))

        target = self._resolve_target(destination)
        if posixpath.basename(destination) in ("", "."):
            self._add_folder(target)
        elif len(sources) > 1 and target not in self._image.folders:
            raise make_container_error(
                f"the Dockerfile copies several files to {destination}, with no / after it"
            )
        elif "link" in flags and self._created.is_folder(target) and sources[0].is_file():
            raise make_container_error(f"the Dockerfile puts a file in place of {destination} with --link")

        for source in sources:
            if keyword == "ADD" and is_shared_archive(source) and "chmod" not in flags:
                self._add_shared_archive(source, target)
            elif keyword == "ADD" and source.is_file() and _is_archive(source):
                raise make_container_error(f"the Dockerfile unpacks {source.name} with ADD")
            else:
                self._copy_tree(source, target, flags.get("chmod"))
            self._check_limits()

    def _check_limits(self) -> None:
        if len(self._image.copies) > input_limits.TASK_ENTRIES:
            raise TaskError(f"the Dockerfile copies over {input_limits.TASK_ENTRIES:,} files and folders")
        if self._copied_bytes > input_limits.TASK_BYTES:
            raise TaskError(f"the Dockerfile copies over {format_bytes(input_limits.TASK_BYTES)}")

    def _add_shared_archive(self, archive: Path, target: str) -> None:
        copies = _list_unpacked_copies(unpack_once(archive), target)
        self._created.add(target, "folder")
        self._created.add_unchecked(copies)
        self._image.copies += copies
        self._copied_bytes += sum(copy.size for copy in copies)

    def _copy_tree(self, source: Path, target: str, chmod: str | None) -> None:
        """Copy one source. If it is a link, it is followed but keeps its name. Links below it stay links."""
        root = resolve_links(source)
        if root.is_file():
            if self._created.is_folder(target):
                target = _join_paths(target, source.name)
            self._add_copy(describe_copy(root, target, _apply_chmod(root, chmod), source.name))
            return

        if _apply_chmod(root, chmod) not in (None, DEFAULT_FOLDER_MODE):
            raise make_container_error(f"the Dockerfile uses --chmod={chmod} on a folder")
        self._add_copy(describe_copy(root, target))
        for path in sorted(root.rglob("*")):
            if self._is_excluded(path):
                continue
            path_target = _join_paths(target, str(path.relative_to(root)))
            copy = describe_copy(path, path_target, _apply_chmod(path, chmod))
            if copy.kind == "folder" and copy.mode is None:
                # The owner stands in for root, who may write in any folder.
                copy = replace(copy, mode=path.stat().st_mode & 0o1777 | 0o700)
            self._add_copy(copy)

    def _add_copy(self, copy: Copy) -> None:
        self._created.add(copy.target, copy.kind)
        self._image.copies.append(copy)
        self._copied_bytes += copy.size

    def _add_folder(self, path: str) -> None:
        self._created.add(path, "folder")
        self._image.folders.append(path)

    def _find_sources(self, keyword: str, pattern: str) -> list[Path]:
        """Return the paths that one source of COPY or ADD stands for.

        A wildcard may match nothing, as in `COPY package.json yarn.lock* ./`, but a plain name must exist.
        """
        if keyword == "ADD" and _REMOTE_SOURCE.match(pattern):
            raise make_container_error(f"the Dockerfile downloads {pattern}")

        relative = posixpath.normpath("/" + pattern).lstrip("/")
        paths = self._match_wildcards(relative) if has_wildcard(relative) else [self._context / relative]
        for path in paths:
            if not resolve_links(path).is_relative_to(self._context):
                raise TaskError(f"the Dockerfile copies {pattern}, which leads out of {self._context.name}/")
            if not self._is_in_context(path):
                raise TaskError(self._describe_missing(str(path.relative_to(self._context))))
        return paths

    def _match_wildcards(self, pattern: str) -> list[Path]:
        self._wildcard_count += 1
        if self._wildcard_count > input_limits.COPY_WILDCARDS:
            raise TaskError(f"the Dockerfile copies by over {input_limits.COPY_WILDCARDS} wildcards")

        literal_prefix = "/".join(takewhile(lambda name: not has_wildcard(name), pattern.split("/")))
        if not (self._context / literal_prefix).is_dir():
            raise TaskError(self._describe_missing(literal_prefix))
        return [path for path in expand_wildcards(self._context, pattern) if not self._is_excluded(path)]

    def _is_in_context(self, path: Path) -> bool:
        return path.exists() and not self._is_excluded(path) and not self._is_excluded(resolve_links(path))

    def _is_excluded(self, path: Path) -> bool:
        """Return whether .dockerignore removes a path. An ignored folder stays if something in it does."""
        if path == self._context or not self._is_ignored(path):
            return False
        return path.is_symlink() or all(map(self._is_ignored, path.rglob("*")))

    @cached_property
    def _is_ignored(self) -> Callable[[Path], bool]:
        return read_ignore_rules(self._context) if self._uses_ignore_file else lambda _: False

    def _describe_missing(self, pattern: str) -> str:
        place = f"{self._context.name}/{hint_at_look_alike(pattern)}"
        return f"the Dockerfile copies {pattern[:200]}, which is not in {place}"

    def _resolve_target(self, path: str) -> str:
        if not self._knows_workdir and not path.startswith("/"):
            raise make_container_error(
                f"the Dockerfile uses {path[:200]}, a path from the WORKDIR of {self._image.base}"
            )
        return _join_paths(self._image.workdir, path)


def _parse_copy_arguments(keyword: str, arguments: str) -> tuple[dict[str, str], list[str]]:
    """Return the flags of COPY or ADD, and its sources followed by its destination."""
    flags, paths = split_flags(arguments)
    for name, value in flags.items():
        is_supported = name in ("chmod", "link") or (name == "chown" and _ROOT_USER.fullmatch(value))
        if not is_supported:
            raise make_container_error(f"the Dockerfile uses {keyword} --{name}")

    words = split_listed_words(paths)
    if any(word.startswith("<<") for word in words):
        raise make_container_error(f"the Dockerfile uses {keyword} with a here-document")
    if len(words) < 2:
        raise ValueError("it needs a source and a destination")
    return flags, words


@lru_cache(maxsize=20_000)
def _list_unpacked_copies(folder: Path, target: str) -> tuple[Copy, ...]:
    """Return the copies of an unpacked archive. They never change, and each episode asks for them."""
    copies = [describe_copy(folder, target)]
    for path in sorted(folder.rglob("*")):
        copies.append(describe_copy(path, _join_paths(target, str(path.relative_to(folder)))))
    return tuple(copies)


def _apply_chmod(path: Path, chmod: str | None) -> int | None:
    """Return the mode that `--chmod` gives to the copy of a file or folder."""
    if chmod is None:
        return None
    if chmod in _EXECUTE_BITS:
        return path.lstat().st_mode & 0o777 | _EXECUTE_BITS[chmod]
    if not re.fullmatch("[0-7]{3,4}", chmod):
        raise make_container_error(f"the Dockerfile uses --chmod={chmod} rather than a number")
    return int(chmod, 8)


def _is_archive(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == _ZSTANDARD_MAGIC or tarfile.is_tarfile(file)


def _join_paths(folder: str, path: str) -> str:
    # `normpath` would keep two slashes at the start.
    return posixpath.normpath(re.sub("^/+", "/", posixpath.join(folder, path)))
