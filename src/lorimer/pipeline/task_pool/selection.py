"""What a run decides about its tasks, before and after the gate. `lorimer tasks check` decides the same."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.config.whole import Config
from lorimer.core.errors import InputError, TaskError
from lorimer.core.progress import Progress
from lorimer.core.records import SkippedTask, SplitName
from lorimer.core.wording import format_count
from lorimer.pipeline.task_pool.holding_out import hold_out, is_evaluation_only
from lorimer.pipeline.task_pool.named_split import named_side, unmatched_patterns
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts


@dataclass(frozen=True)
class Selection:
    """The tasks on each side, by name. `reserved` are held out because they are from a benchmark."""

    train: list[str]
    held_out: list[str]
    skipped: list[SkippedTask]
    reserved: list[str]
    sides: dict[str, SplitName]

    @property
    def sizes(self) -> str:
        return f"{len(self.train)} to train on, {len(self.held_out)} held out, {len(self.skipped)} skipped"

    @property
    def benchmark_notice(self) -> str | None:
        if not self.reserved:
            return None
        return (
            f"{format_count(len(self.reserved), 'task')} from a benchmark, such as {self.reserved[0]}, "
            "kept for "
            "evaluation; train.on_benchmarks=true allows training on those that have a solution"
        )

    def why_too_few(self, source: str, trains: bool = True) -> str | None:
        """Say why a run could not start with these tasks, if it could not."""
        if self.held_out and (self.train or not trains):
            return None
        if self.reserved and self.reserved == self.held_out:
            return f"nothing is left to train on: {self.benchmark_notice}"
        usable = format_count(len(self.train) + len(self.held_out), "usable task")
        needs = "one to train on and one to hold out" if trains else "one"
        text = f"{source} gives {usable}; a run needs at least {needs}"
        if len(self.train) + len(self.held_out) > 1:
            side = "held out" if self.held_out else "to be trained on"
            text += f", but by their split, their group or an earlier run all of these are {side}"
        if self.skipped:
            text += f". {self.skipped[0].name} was skipped: {'; '.join(self.skipped[0].problems)}"
        return text


def in_gate_order(
    folders: Mapping[str, Path], config: Config, progress: Progress, earlier_names: Collection[str] = ()
) -> dict[str, Path]:
    """Order the tasks for the gate, which keeps the first of two near-duplicates.

    Those of an earlier run come first, and then those that the user holds out. This also checks
    evaluation.held_out, since a slip there would train on a task that was meant for evaluation.
    """
    tasks = {}
    held_out = set()
    for name, folder in folders.items():
        with suppress(TaskError):  # the gate or the split will say why
            task = load_task(folder)
            read_lineage(folder)
            tasks[name] = task
            if named_side(name, task, config) == "held-out":
                held_out.add(name)
    for pattern in unmatched_patterns(tasks, config):
        problem = f"evaluation.held_out: {pattern!r} matches no task that can be read"
        if not earlier_names:
            raise InputError(f"{problem}; {_hint(pattern, list(folders))}")
        progress.warn(problem)  # tasks come and go in a series
    order = sorted(folders, key=lambda name: (name not in earlier_names, name not in held_out))
    return {name: folders[name] for name in order}


def that_fit(
    tasks: Mapping[str, Task], rollouts: "Rollouts", progress: Progress
) -> tuple[dict[str, Task], list[SkippedTask]]:
    """Return the tasks whose prompt fits the model's context, and the others with the reason."""
    fitting = {}
    skipped = []
    for name, task in tasks.items():
        if problem := rollouts.find_length_problem(task):
            skipped.append(SkippedTask(name=name, problems=[problem]))
        else:
            fitting[name] = task
    for caveat in rollouts.caveats(fitting.values()):
        progress.warn(caveat)
    return fitting, skipped


def select(
    usable: Mapping[str, Task],
    skipped: Sequence[SkippedTask],
    config: Config,
    known: Mapping[str, SplitName] | None = None,
) -> Selection:
    """Divide the tasks that have passed the gate. `skipped` are those that have not."""
    division = hold_out(usable, config, known)
    held_out = set(division.held_out)
    elsewhere = held_out | {task.name for task in division.skipped}
    return Selection(
        train=[name for name in usable if name not in elsewhere],
        held_out=[name for name in usable if name in held_out],
        skipped=[*skipped, *division.skipped],
        reserved=[name for name, task in usable.items() if is_evaluation_only(task, config)],
        sides=division.sides,
    )


def _hint(pattern: str, names: list[str]) -> str:
    nearest = get_close_matches(pattern, names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"the tasks have names like {names[0]}"
