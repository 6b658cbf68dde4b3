"""This module writes a built-in task's folder from its `BuiltinSpec`, and recovers the spec from a folder."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit
from pydantic import Field, ValidationError

from lorimer.core.records import Record
from lorimer.core.records.tasks import PoolTask
from lorimer.core.seeds import derive_seed, make_rng
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH, Job, join_lines
from lorimer.tasks.builtin.families.content import ContentSampler, Split
from lorimer.tasks.builtin.families.follow_ups import FOLLOW_UPS, FollowUp
from lorimer.tasks.files.contents import hash_task, write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import LINEAGE_FILE
from lorimer.tasks.miniwob.families import read_page_spec
from lorimer.tasks.task import Task

_SCRIPT_START = "#!/bin/bash\ncd /app\n"
_GIT_IDENTITY = (
    "ENV GIT_AUTHOR_NAME=agent GIT_AUTHOR_EMAIL=agent@example.com "
    "GIT_COMMITTER_NAME=agent GIT_COMMITTER_EMAIL=agent@example.com"
)


class BuiltinSpec(Record):
    """A BuiltinSpec holds everything that a built-in task depends on. It is stored in the task's metadata."""

    format: int = 1
    family: str
    depth: int = Field(ge=0, le=MAX_DEPTH)
    """How hard the family's own job is."""
    breadth: int = Field(ge=0, le=MAX_BREADTH)
    """How many follow-up requirements come after that job."""
    first_follow_up: int = 0
    """The position in `FOLLOW_UPS` of the first of those requirements."""
    split: Split
    seed: int

    @property
    def name(self) -> str:
        return f"{self.family}-d{self.depth}b{self.breadth}-{self.seed % 16**8:08x}"

    @property
    def follow_up_skills(self) -> list[str]:
        skills = list(FOLLOW_UPS)
        return [skills[(self.first_follow_up + offset) % len(skills)] for offset in range(self.breadth)]


@dataclass(frozen=True)
class _GeneratedTask:
    instruction: str
    job: Job
    follow_ups: list[FollowUp]


def generate_specs(
    families: Sequence[str], count: int, max_depth: int, max_breadth: int, split: Split, seed: int
) -> Iterator[BuiltinSpec]:
    """Yield `count` specs. The families take turns, and each goes through its depths, then its breadths."""
    for index in range(count):
        cycle, position = divmod(index, len(families))
        yield BuiltinSpec(
            family=families[position],
            depth=cycle % (max_depth + 1),
            breadth=cycle // (max_depth + 1) % (max_breadth + 1),
            first_follow_up=derive_seed(seed, index) % len(FOLLOW_UPS),
            split=split,
            seed=derive_seed(seed, split, index),
        )


def list_skills(spec: BuiltinSpec) -> tuple[str, ...]:
    """Return the skills that a task needs: its family's, and then those of its follow-ups."""
    return tuple(dict.fromkeys([*FAMILIES[spec.family].skills, *spec.follow_up_skills]))


def list_oracle_commands(spec: BuiltinSpec) -> list[str]:
    """Return the oracle as one command for each turn. The follow-ups share the last turn."""
    generated = _generate(spec)
    *earlier_commands, last_command = generated.job.solution
    follow_up_commands = [follow_up.command for follow_up in generated.follow_ups]
    return [*earlier_commands, " && ".join([last_command, *follow_up_commands])]


def write_task(spec: BuiltinSpec, folder: Path) -> None:
    """Write the Harbor task that a spec determines. The same spec always gives the same bytes."""
    generated = _generate(spec)
    job = generated.job
    task_file = {
        "schema_version": "1.4",
        "metadata": {"tags": list(list_skills(spec)), "lorimer": spec.model_dump()},
        "agent": {"timeout_sec": 60},
        "verifier": {"timeout_sec": 60},
        "environment": {"network_mode": "no-network"},
    }

    dockerfile = ["FROM python:3.12-bookworm", "WORKDIR /app"]
    if "git" in FAMILIES[spec.family].skills:
        dockerfile.append(_GIT_IDENTITY)
    if job.files:
        dockerfile.append("COPY files/ /app/")

    checks = " &&\n  ".join([*job.checks, *(follow_up.check for follow_up in generated.follow_ups)])
    verifier = f"if {checks}\nthen echo 1; else echo 0; fi > /logs/verifier/reward.txt"

    texts = {
        "instruction.md": generated.instruction,
        "task.toml": tomlkit.dumps(task_file).rstrip(),
        "environment/Dockerfile": join_lines(dockerfile),
        "solution/solve.sh": _SCRIPT_START + join_lines(list_oracle_commands(spec)),
        "tests/test.sh": _SCRIPT_START + verifier,
        **{f"environment/files/{name}": text for name, text in job.files.items()},
    }
    write_texts(folder, {name: text + "\n" for name, text in texts.items()})


def read_builtin_spec(task: Task) -> BuiltinSpec | None:
    """Return the spec of a built-in task, or None if the task is not exactly what a spec generates.

    A task that a user has edited has no spec, because generating it again would lose the edits.
    """
    try:
        spec = BuiltinSpec.model_validate(task.metadata.get("lorimer"))
    except ValidationError:
        return None
    if spec.family not in FAMILIES:
        return None

    with tempfile.TemporaryDirectory(prefix="lorimer-") as regenerated:
        write_task(spec, Path(regenerated))
        is_unedited = hash_task(Path(regenerated)) == hash_task(task.folder, without=LINEAGE_FILE)
    return spec if is_unedited else None


def make_pool_entry(name: str, folder: Path) -> PoolTask:
    """Return the entry that lists any task in a pool. A built-in or MiniWoB task's entry names its family."""
    digest = hash_task(folder)
    task = load_task(folder)
    spec = read_builtin_spec(task)
    if spec is None:
        page = read_page_spec(task)
        return PoolTask(
            name=name, digest=digest, family=page.family if page else None, verified=task.has_oracle
        )

    family = FAMILIES[spec.family]
    return PoolTask(name=name, digest=digest, family=family.name, look_first=family.look_first)


def _generate(spec: BuiltinSpec) -> _GeneratedTask:
    content = ContentSampler(spec.split, make_rng("content", spec.seed))
    job = FAMILIES[spec.family].make_job(content, spec.depth)
    instruction = content.rng.choice(job.phrasings)
    follow_ups = [FOLLOW_UPS[skill](content, job.result_file) for skill in spec.follow_up_skills]
    if follow_ups:
        instruction += f" Then {' and '.join(follow_up.request for follow_up in follow_ups)}."
    return _GeneratedTask(instruction, job, follow_ups)
