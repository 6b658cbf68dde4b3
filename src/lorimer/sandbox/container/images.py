"""Tasks' images: each is fetched or built once."""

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
_ARGUMENTS = re.compile(r"^[ \t]*ARG[ \t](.*)", re.I | re.M)


class ImageInfo(Document):
    """Of an image that is there to run."""

    tag: str
    workdir: str
    variables: list[str]
    user: str
    entrypoint: tuple[str, ...]


class Builder(Protocol):
    async def have(self, source: BuildPlan | str, seconds: float) -> ImageInfo:
        """Build a plan, or fetch an image by its name, unless that has been done. Raises TaskError."""


class ImageCache:
    def __init__(self, builder: Builder, mirrors: Sequence[str]) -> None:
        self._builder, self._mirrors = builder, mirrors
        self._known: dict[str, ImageInfo | TaskError] = {}
        self._plans: dict[tuple[Path, str, bool], BuildPlan] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def of(self, task: Task) -> Image:
        """`base` is there to run; the rest is for each episode to do."""
        apply_lines(task, "", Image())  # refuses what no sandbox gives, before a long build
        if task.image:
            facts = await self._have(apply_mirrors(task.image, self._mirrors), task)
            image = apply_lines(
                task, build_implicit_copy(task), _image_of(facts, task), uses_ignore_file=False
            )
        else:
            image = await self._built(task)
        return add_mounts(task, image)

    async def _built(self, task: Task) -> Image:
        """Leave the last plain lines to each episode where that gives the same, and else build them too."""
        dockerfile = read_dockerfile(task)
        plan = await self._plan(task.build_context, dockerfile, whole=False)
        facts = await self._have(plan, task)
        may_copy = facts.user.partition(":")[0] in ("root", "0")
        if may_copy or not plan.rest.strip():
            with suppress(NeedsContainer):
                # After an empty line, no comment can be taken for a parser directive.
                return apply_lines(task, f"\n{plan.rest}", _image_of(facts, task))
        facts = await self._have(await self._plan(task.build_context, dockerfile, whole=True), task)
        return apply_lines(task, "", _image_of(facts, task))

    async def of_sidecars(self, task: Task) -> list[Sidecar]:
        """Each with an `image` that is there to run."""
        sidecars = []
        for one in task.sidecars:
            try:
                sidecars.append(replace(one, image=await self._tag_of(one, task)))
            except TaskError as error:
                raise TaskError(f"the service {one.name}: {error}") from error
        return sidecars

    async def _tag_of(self, sidecar: Sidecar, task: Task) -> str:
        source: BuildPlan | str
        if sidecar.image:
            source = apply_mirrors(sidecar.image, self._mirrors)
        else:
            dockerfile = _with_arguments(read_text(sidecar.dockerfile), sidecar.build_arguments)
            source = await self._plan(sidecar.context, dockerfile, whole=True)
        tag = (await self._have(source, task)).tag
        if not sidecar.extra_lines:
            return tag
        dockerfile = f"FROM {tag}\n{sidecar.extra_lines}"
        plan = await asyncio.to_thread(plan_build, dockerfile, task.build_context, (), True)
        return (await self._have(plan, task)).tag

    async def _plan(self, context: Path, dockerfile: str, whole: bool) -> BuildPlan:
        if (key := (context, dockerfile, whole)) not in self._plans:
            self._plans[key] = await asyncio.to_thread(plan_build, dockerfile, context, self._mirrors, whole)
        return self._plans[key]

    async def _have(self, source: BuildPlan | str, task: Task) -> ImageInfo:
        key = source if isinstance(source, str) else source.digest
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._known:
                try:
                    self._known[key] = await self._builder.have(source, task.build_seconds)
                except TaskError as error:
                    self._known[key] = error
        if isinstance(known := self._known[key], TaskError):
            raise known
        return known


def _image_of(facts: ImageInfo, task: Task) -> Image:
    env = {name: value for name, value in COMMON_ENV.items() if name not in facts.variables}
    if not keeps_processes(task):
        env.pop("TAR_OPTIONS", None)  # Root keeps its capabilities here, so tar can restore owners.
    return Image(facts.tag, facts.workdir, env, user=facts.user, entrypoint=facts.entrypoint)


def _with_arguments(dockerfile: str, arguments: Mapping[str, str]) -> str:
    """Write build arguments into the ARG lines, so that they count in the image's hash."""

    def with_value(word: str) -> str:
        name = word.partition("=")[0]
        if name not in arguments:
            return word
        escaped = re.sub(r'["$\\]', r"\\\g<0>", arguments[name])
        return f'{name}="{escaped}"'

    def with_values(line: re.Match[str]) -> str:
        return " ".join(["ARG", *map(with_value, split_quoted_words(line[1]))])

    return _ARGUMENTS.sub(with_values, dockerfile) if arguments else dockerfile


def facts_of(tag: str, config: dict[str, Any]) -> ImageInfo:
    return ImageInfo(
        tag=tag,
        workdir=config.get("WorkingDir") or "/",
        variables=[pair.partition("=")[0] for pair in config.get("Env") or ()],
        user=config.get("User") or "0",
        entrypoint=tuple(config["Entrypoint"]) if any(config.get("Entrypoint") or ()) else (),
    )


def failure_of(source: BuildPlan | str, said: str) -> TaskError:
    what = f"the image {source} cannot be pulled" if isinstance(source, str) else "its image did not build"
    return TaskError(f"{what}: {last_lines(said)}")


def last_lines(text: str) -> str:
    return " | ".join(line.strip()[:200] for line in redact(text).strip().splitlines()[-_SHOWN_LINES:])
