"""Tasks' images: each is fetched or built once."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lorimer.errors import TaskError
from lorimer.records import Document
from lorimer.tasks.build_plan import BuildPlan, plan_build
from lorimer.tasks.compose import Sidecar
from lorimer.tasks.dockerfile import COMMON_ENV, Image, apply_lines, dockerfile_of, lines_after_image
from lorimer.tasks.harbor import Task
from lorimer.tasks.mirrors import mirrored
from lorimer.text import read_text

REPOSITORY = "lorimer-task"
_SHOWN_LINES = 4


class Facts(Document):
    """Of an image that is there to run."""

    tag: str
    workdir: str
    variables: list[str]
    user: str
    entrypoint: tuple[str, ...]


class Builder(Protocol):
    async def have(self, source: BuildPlan | str, seconds: float) -> Facts:
        """Build a plan, or fetch an image by its name, unless that has been done. Raises TaskError."""


class Images:
    def __init__(self, builder: Builder, mirrors: Sequence[str]) -> None:
        self._builder, self._mirrors = builder, mirrors
        self._known: dict[str, Facts | TaskError] = {}
        self._plans: dict[tuple[Path, str, bool], BuildPlan] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def of(self, task: Task) -> Image:
        """`base` is there to run; the rest is for each episode to do."""
        apply_lines(task, "", Image())  # refuses what no sandbox gives, before a long build
        if task.image:
            facts, rest = await self._have(mirrored(task.image, self._mirrors), task), lines_after_image(task)
        else:
            source = (task.folder / "environment", dockerfile_of(task))
            plan = await self._plan(*source, whole=False)
            facts = await self._have(plan, task)
            is_root = facts.user.partition(":")[0] in ("root", "0")
            if plan.rest.strip() and not is_root:  # its user could not make the copies
                plan = await self._plan(*source, whole=True)
                facts = await self._have(plan, task)
            rest = plan.rest
        env = {name: value for name, value in COMMON_ENV.items() if name not in facts.variables}
        image = Image(facts.tag, facts.workdir, env, user=facts.user, entrypoint=facts.entrypoint)
        return apply_lines(task, rest, image)

    async def of_sidecars(self, task: Task) -> list[Sidecar]:
        """Each with an `image` that is there to run."""
        sidecars = []
        for one in task.sidecars:
            try:
                source: BuildPlan | str
                if one.image:
                    source = mirrored(one.image, self._mirrors)
                else:
                    source = await self._plan(one.context, read_text(one.dockerfile), whole=True)
                sidecars.append(replace(one, image=(await self._have(source, task)).tag))
            except TaskError as error:
                raise TaskError(f"the service {one.name}: {error}") from error
        return sidecars

    async def _plan(self, context: Path, dockerfile: str, whole: bool) -> BuildPlan:
        if (key := (context, dockerfile, whole)) not in self._plans:
            self._plans[key] = await asyncio.to_thread(plan_build, dockerfile, context, self._mirrors, whole)
        return self._plans[key]

    async def _have(self, source: BuildPlan | str, task: Task) -> Facts:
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


def facts_of(tag: str, config: dict[str, Any]) -> Facts:
    return Facts(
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
    return " | ".join(line.strip()[:200] for line in text.strip().splitlines()[-_SHOWN_LINES:])
