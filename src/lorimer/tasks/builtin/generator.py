"""Turning a family's settings into a Harbor task folder, and back."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tomlkit
from pydantic import Field, ValidationError

from lorimer.core.records import PoolTask, Record
from lorimer.core.seeds import derive_seed, make_rng
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH, Job, lines
from lorimer.tasks.builtin.families.content import Content, Split
from lorimer.tasks.builtin.families.follow_ups import FOLLOW_UPS, FollowUp
from lorimer.tasks.files.contents import hash_task, write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import LINEAGE_FILE
from lorimer.tasks.task import Task

_SCRIPT_START = "#!/bin/bash\ncd /app\n"
_GIT_IDENTITY = (
    "ENV GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@example.com "
    "GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@example.com"
)


class BuiltinSpec(Record):
    """All that a built-in task depends on. It is kept in the task's metadata."""

    format: int = 1
    family: str
    depth: int = Field(ge=0, le=MAX_DEPTH)
    breadth: int = Field(ge=0, le=MAX_BREADTH)
    first_follow_up: int = 0
    split: Split
    seed: int

    @property
    def name(self) -> str:
        return f"{self.family}-d{self.depth}b{self.breadth}-{self.seed % 16**8:08x}"

    @property
    def follow_up_skills(self) -> list[str]:
        skills = list(FOLLOW_UPS)
        return [skills[(self.first_follow_up + at) % len(skills)] for at in range(self.breadth)]


def generate_specs(
    families: Sequence[str], count: int, max_depth: int, max_breadth: int, split: Split, seed: int
) -> Iterator[BuiltinSpec]:
    """Families take turns, and each goes through its depths and then its breadths."""
    for index in range(count):
        lap, position = divmod(index, len(families))
        yield BuiltinSpec(
            family=families[position],
            depth=lap % (max_depth + 1),
            breadth=lap // (max_depth + 1) % (max_breadth + 1),
            first_follow_up=derive_seed(seed, index) % len(FOLLOW_UPS),
            split=split,
            seed=derive_seed(seed, split, index),
        )


def list_skills(settings: BuiltinSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*FAMILIES[settings.family].skills, *settings.follow_up_skills]))


def list_oracle_commands(settings: BuiltinSpec) -> list[str]:
    """The solution, one command a turn. Follow-ups share the last turn."""
    _, job, follow_ups = _compose(settings)
    return [*job.solution[:-1], " && ".join([job.solution[-1], *(extra.command for extra in follow_ups)])]


def write_task(settings: BuiltinSpec, folder: Path) -> None:
    instruction, job, follow_ups = _compose(settings)
    description = {
        "schema_version": "1.4",
        "metadata": {"tags": list(list_skills(settings)), "lorimer": settings.model_dump()},
        "agent": {"timeout_sec": 60},
        "verifier": {"timeout_sec": 60},
        "environment": {"network_mode": "no-network"},
    }
    dockerfile = ["FROM python:3.12-bookworm", "WORKDIR /app"]
    dockerfile += [_GIT_IDENTITY] if "git" in FAMILIES[settings.family].skills else []
    dockerfile += ["COPY files/ /app/"] if job.files else []
    checks = " &&\n  ".join([*job.checks, *(extra.check for extra in follow_ups)])
    verdict = f"if {checks}\nthen echo 1; else echo 0; fi > /logs/verifier/reward.txt"
    texts = {
        "instruction.md": instruction,
        "task.toml": tomlkit.dumps(description).rstrip(),
        "environment/Dockerfile": lines(dockerfile),
        "solution/solve.sh": _SCRIPT_START + lines(list_oracle_commands(settings)),
        "tests/test.sh": _SCRIPT_START + verdict,
        **{f"environment/files/{name}": text for name, text in job.files.items()},
    }
    write_texts(folder, {name: text + "\n" for name, text in texts.items()})


def read_builtin_spec(task: Task) -> BuiltinSpec | None:
    """None unless the task is exactly what its settings make: a rewrite would lose a user's edits."""
    try:
        settings = BuiltinSpec.model_validate(task.metadata.get("lorimer"))
    except ValidationError:
        return None
    if settings.family not in FAMILIES:
        return None
    with tempfile.TemporaryDirectory(prefix="lorimer-") as twin:
        write_task(settings, Path(twin))
        return settings if hash_task(Path(twin)) == hash_task(task.folder, without=LINEAGE_FILE) else None


def _compose(settings: BuiltinSpec) -> tuple[str, Job, list[FollowUp]]:
    content = Content(settings.split, make_rng("content", settings.seed))
    job = FAMILIES[settings.family].make(content, settings.depth)
    instruction = content.rng.choice(job.phrasings)
    follow_ups = [FOLLOW_UPS[skill](content, job.product) for skill in settings.follow_up_skills]
    if follow_ups:
        instruction += f" Then {' and '.join(extra.request for extra in follow_ups)}."
    return instruction, job, follow_ups


def make_pool_entry(name: str, folder: Path) -> PoolTask:
    digest, task = hash_task(folder), load_task(folder)
    if settings := read_builtin_spec(task):
        family = FAMILIES[settings.family]
        return PoolTask(name=name, digest=digest, family=family.name, look_first=family.look_first)
    return PoolTask(name=name, digest=digest, verified=task.has_oracle)
