"""What a Dockerfile means, for those that only set a folder and variables and copy files.

What is read here follows Docker's reference. Anything else raises NeedsContainer, and is left to a build.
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
from lorimer.tasks.docker.copies import USUAL_FOLDER_MODE, Copy, MadePaths, copy_of
from lorimer.tasks.docker.dockerignore import read_ignore_rules
from lorimer.tasks.docker.errors import make_container_error
from lorimer.tasks.docker.syntax import (
    find_unusual_directive,
    iter_instructions,
    split_flags,
    split_listed_words,
)
from lorimer.tasks.docker.variables import USUAL_PATH, Variables, is_plain_image
from lorimer.tasks.docker.wildcards import has_wildcard, matches_in
from lorimer.tasks.files.archives import is_shared_archive, unpack_once
from lorimer.tasks.files.listing import list_task_entries, real_path
from lorimer.tasks.task import Task

# Harbor replaces CMD; the others change nothing inside an episode.
_WITHOUT_EFFECT = {"CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL"}
_ROOT_USER = re.compile(r"(root|0)(:(root|0))?")
_REMOTE_SOURCE = re.compile(r"\w+://|[\w.-]+@[\w.-]+:")
_RUN_BITS = {"+x": 0o111, "a+x": 0o111, "u+x": 0o100}
_ZSTANDARD_START = b"\x28\xb5\x2f\xfd"
COMMON_ENV = {
    "LANG": "C.UTF-8",
    "TAR_OPTIONS": "--no-same-owner",  # as root, tar would restore owners; the sandbox has only one
}
_BASE_ENV = {"PATH": USUAL_PATH, "HOME": "/root"} | COMMON_ENV


@dataclass
class Image:
    base: str = ""
    workdir: str = "/"
    env: dict[str, str] = field(default_factory=_BASE_ENV.copy)
    folders: list[str] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    user: str | None = None  # None if only its container knows
    entrypoint: tuple[str, ...] = ()

    def resolve_paths(self, folder: str) -> "Image":
        """With paths that were relative to the base image's working folder made absolute."""

        def absolute(path: str) -> str:
            return posixpath.normpath(posixpath.join(folder, path))

        copies = [replace(copy, target=absolute(copy.target)) for copy in self.copies]
        folders = list(map(absolute, self.folders))
        return replace(self, workdir=absolute(self.workdir), folders=folders, copies=copies)


def read_image(task: Task, dockerfile: str | None = None) -> Image:
    """For a sandbox that does not fetch the base image: the host's programs stand in for it.

    `dockerfile` is read in place of the task's own.
    """
    if task.image and not (task.build_context / "Dockerfile").exists():
        raise make_container_error(f"task.toml asks for the image {task.image}")
    image = apply_lines(task, read_dockerfile(task) if dockerfile is None else dockerfile, Image())
    if task.sidecars:
        raise make_container_error(f"its compose file adds the service {task.sidecars[0].name}")
    if users := sorted(user for user in task.users if not _ROOT_USER.fullmatch(user)):
        raise make_container_error(f"task.toml asks for the user {users[0]}")
    return image


def read_unbuilt_image(task: Task) -> Image:
    """For a container where nothing can be built. Its base keeps its own PATH, HOME and working folder."""
    image = Image(workdir=".", env=COMMON_ENV.copy())
    if task.image:
        image = apply_lines(task, build_implicit_copy(task), image, uses_ignore_file=False)
    else:
        image = apply_lines(task, read_dockerfile(task), image)
    image.base = task.image or image.base
    if not image.base:
        raise TaskError("the Dockerfile has no FROM")
    if built := [one.name for one in task.sidecars if not one.image]:
        raise make_container_error(f"its compose file builds the service {built[0]}")
    return image


def build_implicit_copy(task: Task) -> str:
    """As in Harbor, a named image is its Dockerfile's result. If it has none, environment/ is copied in."""
    context = task.build_context
    is_defined = any((context / name).exists() for name in ("Dockerfile", *COMPOSE_FILES))
    return "COPY . ./" if list_task_entries(context) and not is_defined else ""


def read_dockerfile(task: Task) -> str:
    file = task.build_context / "Dockerfile"
    if not file.is_file():
        raise TaskError(f"{task.build_context.name}/Dockerfile is missing")
    return read_text(file)


def apply_lines(task: Task, lines: str, image: Image, uses_ignore_file: bool = True) -> Image:
    """Change an image by some lines of the task's Dockerfile, and then by its task.toml, and return it."""
    if task.unmet_needs:
        raise TaskError(f"it asks for {', '.join(task.unmet_needs)}, which no sandbox gives")
    if directive := find_unusual_directive(lines):
        raise make_container_error(f"the Dockerfile starts with `{directive[:200]}`")
    reader = _Reader(task.build_context, image, uses_ignore_file)
    for keyword, arguments in iter_instructions(lines):
        try:
            reader.apply(keyword, arguments)
        except (ValueError, OSError, RecursionError) as error:
            line = f"{keyword} {arguments}"[:200]
            raise TaskError(
                f"the Dockerfile line `{line}` is malformed: {error}{hint_at_look_alike(line)}"
            ) from error
    if task.workdir:
        image.workdir = _joined(image.workdir, task.workdir)
        image.folders.append(image.workdir)
    return image


def add_mounts(task: Task, image: Image) -> Image:
    """Put the compose file's mounts in place of what was copied there. No .dockerignore applies to them."""
    mounts = [split_listed_words(arguments) for _, arguments in iter_instructions(task.compose.extra_lines)]
    hidden = tuple(f"{target.rstrip('/')}/" for _, target in mounts)
    image.copies = [copy for copy in image.copies if not copy.target.startswith(hidden)]
    return apply_lines(task, task.compose.extra_lines, image, uses_ignore_file=False)


@lru_cache(maxsize=20_000)
def _unpacked_copies(folder: Path, target: str) -> tuple[Copy, ...]:
    """Each episode asks for these, and an unpacked archive never changes."""
    inside = [
        copy_of(path, _joined(target, str(path.relative_to(folder)))) for path in sorted(folder.rglob("*"))
    ]
    return (copy_of(folder, target), *inside)


def _mode_of(path: Path, chmod: str | None) -> int | None:
    """Return the mode that `--chmod` gives to the copy of a file or folder."""
    if chmod is None:
        return None
    if chmod in _RUN_BITS:
        return path.lstat().st_mode & 0o777 | _RUN_BITS[chmod]
    if not re.fullmatch("[0-7]{3,4}", chmod):
        raise make_container_error(f"the Dockerfile uses --chmod={chmod} rather than a number")
    return int(chmod, 8)


def _is_archive(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == _ZSTANDARD_START or tarfile.is_tarfile(file)


def _joined(folder: str, path: str) -> str:
    # `normpath` would keep two slashes at the start.
    return posixpath.normpath(re.sub("^/+", "/", posixpath.join(folder, path)))


class _Reader:
    def __init__(self, context: Path, image: Image, uses_ignore_file: bool) -> None:
        self._context = real_path(context)
        self._image = image
        self._uses_ignore_file = uses_ignore_file
        self._variables = Variables(has_usual_path=image.env.get("PATH") == USUAL_PATH)
        self._has_stage = False
        self._knows_workdir = True
        self._made = MadePaths()
        self._copied_bytes = 0
        self._wildcards = 0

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
                self._add_folder(_joined("/", self._variables.expand(word)))
        elif keyword in ("COPY", "ADD"):
            self._copy(keyword, arguments)
        elif keyword not in _WITHOUT_EFFECT and not (keyword == "USER" and _ROOT_USER.fullmatch(arguments)):
            raise make_container_error(f"the Dockerfile uses {keyword}")

    def _set_workdir(self, path: str) -> None:
        self._image.workdir = self._absolute(path)
        self._knows_workdir = True
        self._add_folder(self._image.workdir)

    def _start_stage(self, arguments: str) -> None:
        if self._has_stage:
            raise make_container_error("the Dockerfile has several stages")
        self._has_stage = True
        _, names = split_flags(arguments)
        self._image.base = self._variables.expand(names.split()[0])
        self._variables.start_stage(self._image.base)
        # A relative folder is completed in a container of the base image.
        self._knows_workdir = is_plain_image(self._image.base) or not self._image.workdir.startswith("/")

    def _copy(self, keyword: str, arguments: str) -> None:
        flags, paths = split_flags(arguments)
        for name, value in flags.items():
            if name not in ("chmod", "link") and not (name == "chown" and _ROOT_USER.fullmatch(value)):
                raise make_container_error(f"the Dockerfile uses {keyword} --{name}")
        words = split_listed_words(paths)
        if any(word.startswith("<<") for word in words):
            raise make_container_error(f"the Dockerfile uses {keyword} with a here-document")
        if len(words) < 2:
            raise ValueError("it needs a source and a destination")
        *patterns, destination = map(self._variables.expand, words)
        sources = [source for pattern in patterns for source in self._sources(keyword, pattern)]
        if not sources:
            # BuildKit copies nothing then, and other builders stop.
            raise make_container_error(self._absence_of(patterns[0]))
        target = self._absolute(destination)
        if posixpath.basename(destination) in ("", "."):
            self._add_folder(target)
        elif len(sources) > 1 and target not in self._image.folders:
            raise make_container_error(
                f"the Dockerfile copies several files to {destination}, with no / after it"
            )
        elif "link" in flags and self._made.is_folder(target) and sources[0].is_file():
            raise make_container_error(f"the Dockerfile puts a file in place of {destination} with --link")
        for source in sources:
            if keyword == "ADD" and is_shared_archive(source) and "chmod" not in flags:
                self._unpack(source, target)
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

    def _unpack(self, archive: Path, target: str) -> None:
        copies = _unpacked_copies(unpack_once(archive), target)
        self._made.add(target, "folder")
        self._made.add_unchecked(copies)
        self._image.copies += copies
        self._copied_bytes += sum(copy.size for copy in copies)

    def _copy_tree(self, source: Path, target: str, chmod: str | None) -> None:
        """A source that is a link is followed, and keeps its own name. Links below it stay links."""
        top = real_path(source)
        if top.is_file() and self._made.is_folder(target):
            target = _joined(target, source.name)
        if top.is_file():
            self._add_copy(copy_of(top, target, _mode_of(top, chmod), source.name))
            return
        if _mode_of(top, chmod) not in (None, USUAL_FOLDER_MODE):
            raise make_container_error(f"the Dockerfile uses --chmod={chmod} on a folder")
        self._add_copy(copy_of(top, target))
        for path in sorted(top.rglob("*")):
            if self._is_left_out(path):
                continue
            copy = copy_of(path, _joined(target, str(path.relative_to(top))), _mode_of(path, chmod))
            if copy.kind == "folder" and copy.mode is None:
                # The owner stands for root, who may write in any folder.
                copy = replace(copy, mode=path.stat().st_mode & 0o1777 | 0o700)
            self._add_copy(copy)

    def _add_copy(self, copy: Copy) -> None:
        self._made.add(copy.target, copy.kind)
        self._image.copies.append(copy)
        self._copied_bytes += copy.size

    def _add_folder(self, path: str) -> None:
        self._made.add(path, "folder")
        self._image.folders.append(path)

    def _sources(self, keyword: str, pattern: str) -> list[Path]:
        """A wildcard may match nothing, as in `COPY package.json yarn.lock* ./`, but a name must be there."""
        if keyword == "ADD" and _REMOTE_SOURCE.match(pattern):
            raise make_container_error(f"the Dockerfile downloads {pattern}")
        relative = posixpath.normpath("/" + pattern).lstrip("/")
        paths = self._matches(relative) if has_wildcard(relative) else [self._context / relative]
        for path in paths:
            if not real_path(path).is_relative_to(self._context):
                raise TaskError(f"the Dockerfile copies {pattern}, which leads out of {self._context.name}/")
            if not self._is_in_context(path):
                raise TaskError(self._absence_of(str(path.relative_to(self._context))))
        return paths

    def _matches(self, pattern: str) -> list[Path]:
        self._wildcards += 1
        if self._wildcards > input_limits.COPY_WILDCARDS:
            raise TaskError(f"the Dockerfile copies by over {input_limits.COPY_WILDCARDS} wildcards")
        folder = "/".join(takewhile(lambda name: not has_wildcard(name), pattern.split("/")))
        if not (self._context / folder).is_dir():
            raise TaskError(self._absence_of(folder))
        return [path for path in matches_in(self._context, pattern) if not self._is_left_out(path)]

    def _is_in_context(self, path: Path) -> bool:
        return path.exists() and not self._is_left_out(path) and not self._is_left_out(real_path(path))

    def _is_left_out(self, path: Path) -> bool:
        """A folder that is ignored is still there if something in it is not."""
        if path == self._context or not self._is_ignored(path):
            return False
        return path.is_symlink() or all(map(self._is_ignored, path.rglob("*")))

    def _absence_of(self, pattern: str) -> str:
        place = f"{self._context.name}/{hint_at_look_alike(pattern)}"
        return f"the Dockerfile copies {pattern[:200]}, which is not in {place}"

    @cached_property
    def _is_ignored(self) -> Callable[[Path], bool]:
        return read_ignore_rules(self._context) if self._uses_ignore_file else lambda _: False

    def _absolute(self, path: str) -> str:
        if not self._knows_workdir and not path.startswith("/"):
            raise make_container_error(
                f"the Dockerfile uses {path[:200]}, a path from the WORKDIR of {self._image.base}"
            )
        return _joined(self._image.workdir, path)
