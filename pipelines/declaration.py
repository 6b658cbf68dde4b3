"""The three pipelines, in terms that each engine's module translates."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lorimer.components.form import FORM, select_fields
from lorimer.runs.names import FINAL_STAGES, FIRST_STAGE, ROUND_STAGES, ROUNDS, SETUP_STAGES, Goal

SUMMARIES: dict[Goal, str] = {
    "train": "Train a model by reinforcement learning to be a good agent in any harness.",
    "evaluate": "Score a model on tasks, under any harnesses.",
    "synthesize": "Rewrite tasks to sit at the edge of what a model can do.",
}
DESCRIPTIONS = {name: one.description for name, one in FORM.items()} | {
    "image": "The CPU stage image that `make images` pushed. The names of the others follow from it."
}


@dataclass(frozen=True)
class Given:
    """A parameter of the pipeline or round that the task is in."""

    name: str


@dataclass(frozen=True)
class Planned:
    """An output of the first stage."""

    name: str


Value = Given | Planned | str | int


@dataclass(frozen=True)
class Task:
    """A stage, or a round if it has `tasks`. With `each`, it runs once for each number of a list."""

    name: str
    inputs: dict[str, Value]
    after: tuple[str, ...] = ()
    each: tuple[str, Given | Planned] | None = None
    tasks: list["Task"] = field(default_factory=list)


def pipeline_name(goal: Goal) -> str:
    return f"lorimer-{goal}"


def tasks_of(goal: Goal) -> list[Task]:
    form: dict[str, Value] = {name: Given(name) for name in (*select_fields(goal), "image")}
    tasks = [Task(FIRST_STAGE, {"goal": goal, **form})]
    for task in _after_start(goal):
        tasks.append(Task(task.name, task.inputs, (tasks[-1].name,), task.each, task.tasks))
    return tasks


def _after_start(goal: Goal) -> Iterator[Task]:
    """One after another."""
    usual: dict[str, Value] = {"run": Planned("location"), "image": Given("image")}
    yield from (Task(name, usual) for name in SETUP_STAGES[goal])
    if goal == "train":
        plan = {"worker_numbers": Planned("worker_numbers")}
        yield Task("round", usual | plan, each=("round", Planned("round_numbers")), tasks=_round())
    else:
        yield from (Task(name, usual | {"round": 1}) for name in ROUNDS[goal])
    yield from (Task(name, usual) for name in FINAL_STAGES[goal])


def _round() -> list[Task]:
    usual: dict[str, Value] = {name: Given(name) for name in ("run", "round", "image")}
    workers = ("worker", Given("worker_numbers"))
    return [
        Task(name, usual, after, workers if name == "rollout" else None)
        for name, after in ROUND_STAGES.items()
    ]
