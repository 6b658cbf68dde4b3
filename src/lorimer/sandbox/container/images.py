"""This module works out which image each of a task's containers needs, and fetches or builds each once."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lorimer.core.errors import TaskError
from lorimer.core.records import Document
from lorimer.core.redaction import redact
from lorimer.core.text import read_text
from lorimer.tasks.docker.build_plan import BuildPlan, apply_mirrors, plan_build
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.docker.image import (
    COMMON_ENV,
    Image,
    add_mounts,
    apply_lines,
    build_implicit_copy,
    read_dockerfile,
)
from lorimer.tasks.docker.syntax import split_quoted_words
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Task

REPOSITORY = "lorimer-task"
_SHOWN_LINES = 4
_ARG_LINE = re.compile(r"^[ \t]*ARG[ \t](.*)", re.I | re.M)


class ImageInfo(Document):
    """An ImageInfo describes an image that has been fetched or built, and is ready to run."""

    tag: str
    workdir: str
    variables: list[str]
    """The names of the variables that the image sets."""
    user: str
    entrypoint: tuple[str, ...]


class ImageBuilder(Protocol):
    """An ImageBuilder makes images available: on this machine, or in a cluster's registry."""

    async def ensure_image(self, source: BuildPlan | str, timeout: float) -> ImageInfo:
        """Build a plan, or fetch an image by name, unless that has been done. Raise TaskError on failure."""


class ImageCache:
    """An ImageCache asks its builder for each image once, and remembers the result, even a failure."""

    def __init__(self, builder: ImageBuilder, mirrors: Sequence[str]) -> None:
        self._builder = builder
        self._mirrors = mirrors
        self._results: dict[str, ImageInfo | TaskError] = {}
        self._plans: dict[tuple[Path, str, bool], BuildPlan] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def prepare_main(self, task: Task) -> Image:
        """Return the main service's image. Its `base` is ready to run, and each episode adds the rest."""
        apply_lines(task, "", Image())  # This refuses what no sandbox provides, before a long build.
        if task.image:
            info = await self._ensure_image(apply_mirrors(task.image, self._mirrors), task)
            image = apply_lines(
                task, build_implicit_copy(task), _to_image(info, task), uses_ignore_file=False
            )
        else:
            image = await self._build_main(task)
        return add_mounts(task, image)

    async def prepare_sidecars(self, task: Task) -> list[Sidecar]:
        """Return the task's sidecars, each with an `image` that is ready to run."""
        sidecars = []
        for sidecar in task.sidecars:
            try:
                sidecars.append(replace(sidecar, image=await self._prepare_sidecar_image(sidecar, task)))
            except TaskError as error:
                raise TaskError(f"the service {sidecar.name}: {error}") from error
        return sidecars

    async def _build_main(self, task: Task) -> Image:
        """Build the Dockerfile, but leave its last plain lines to each episode where that gives the same."""
        dockerfile = read_dockerfile(task)
        plan = await self._plan_build(task.build_context, dockerfile, whole=False)
        info = await self._ensure_image(plan, task)
        runs_as_root = info.user.partition(":")[0] in ("root", "0")
        if runs_as_root or not plan.rest.strip():
            with suppress(NeedsContainer):
                # After an empty line, no comment can be taken for a parser directive.
                return apply_lines(task, f"\n{plan.rest}", _to_image(info, task))

        whole_plan = await self._plan_build(task.build_context, dockerfile, whole=True)
        info = await self._ensure_image(whole_plan, task)
        return apply_lines(task, "", _to_image(info, task))

    async def _prepare_sidecar_image(self, sidecar: Sidecar, task: Task) -> str:
        source: BuildPlan | str
        if sidecar.image:
            source = apply_mirrors(sidecar.image, self._mirrors)
        else:
            dockerfile = _inline_build_arguments(read_text(sidecar.dockerfile), sidecar.build_arguments)
            source = await self._plan_build(sidecar.context, dockerfile, whole=True)
        info = await self._ensure_image(source, task)

        if sidecar.extra_lines:
            dockerfile = f"FROM {info.tag}\n{sidecar.extra_lines}"
            plan = await asyncio.to_thread(plan_build, dockerfile, task.build_context, (), True)
            info = await self._ensure_image(plan, task)
        return info.tag

    async def _plan_build(self, context: Path, dockerfile: str, whole: bool) -> BuildPlan:
        key = (context, dockerfile, whole)
        if key not in self._plans:
            self._plans[key] = await asyncio.to_thread(plan_build, dockerfile, context, self._mirrors, whole)
        return self._plans[key]

    async def _ensure_image(self, source: BuildPlan | str, task: Task) -> ImageInfo:
        key = source if isinstance(source, str) else source.digest
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._results:
                try:
                    self._results[key] = await self._builder.ensure_image(source, task.build_seconds)
                except TaskError as error:
                    self._results[key] = error

        result = self._results[key]
        if isinstance(result, TaskError):
            raise result
        return result


def _to_image(info: ImageInfo, task: Task) -> Image:
    env = {name: value for name, value in COMMON_ENV.items() if name not in info.variables}
    if not keeps_processes(task):
        env.pop("TAR_OPTIONS", None)  # Root keeps its capabilities here, so tar can restore owners.
    return Image(info.tag, info.workdir, env, user=info.user, entrypoint=info.entrypoint)


def _inline_build_arguments(dockerfile: str, arguments: Mapping[str, str]) -> str:
    """Write build arguments into the ARG lines, so that they count in the image's hash."""

    def set_value(word: str) -> str:
        name = word.partition("=")[0]
        if name not in arguments:
            return word
        escaped = re.sub(r'["$\\]', r"\\\g<0>", arguments[name])
        return f'{name}="{escaped}"'

    def set_values(line: re.Match[str]) -> str:
        return " ".join(["ARG", *map(set_value, split_quoted_words(line[1]))])

    return _ARG_LINE.sub(set_values, dockerfile) if arguments else dockerfile


def parse_image_config(tag: str, config: dict[str, Any]) -> ImageInfo:
    """Read the `Config` object of an OCI image."""
    entrypoint = config.get("Entrypoint") or ()
    return ImageInfo(
        tag=tag,
        workdir=config.get("WorkingDir") or "/",
        variables=[pair.partition("=")[0] for pair in config.get("Env") or ()],
        user=config.get("User") or "0",
        entrypoint=tuple(entrypoint) if any(entrypoint) else (),
    )


def make_image_error(source: BuildPlan | str, output: str) -> TaskError:
    what = f"the image {source} cannot be pulled" if isinstance(source, str) else "its image did not build"
    return TaskError(f"{what}: {summarize_output(output)}")


def summarize_output(output: str) -> str:
    """Return the last few lines of a program's output as one line, without secrets."""
    last_lines = redact(output).strip().splitlines()[-_SHOWN_LINES:]
    return " | ".join(line.strip()[:200] for line in last_lines)
