"""This module has a run's decisions about its tasks, before and after the gate.

`lorimer tasks check` calls the same functions, so that it reports what a run would do.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.config.whole import Config
from lorimer.core.errors import InputError, TaskError
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import SkippedTask, SplitName
from lorimer.core.wording import format_count
from lorimer.pipeline.task_pool.holding_out import assign_splits, is_evaluation_only
from lorimer.pipeline.task_pool.named_split import find_unmatched_patterns, read_named_split
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts

_MAX_SKIPPED_SHOWN = 50


@dataclass(frozen=True)
class Selection:
    """A Selection names the tasks of each split, and those that were skipped."""

    train: list[str]
    held_out: list[str]
    skipped: list[SkippedTask]
    reserved: list[str]
    """These held-out tasks are held out because they belong to a benchmark."""
    sides: dict[str, SplitName]
    """The next run must remember the split of these keys, which holding_out.py explains."""

    @property
    def sizes(self) -> str:
        return (
            f"{len(self.train):,} to train on, {len(self.held_out):,} held out, {len(self.skipped):,} skipped"
        )

    @property
    def benchmark_notice(self) -> str | None:
        if not self.reserved:
            return None
        return (
            f"{format_count(len(self.reserved), 'task')} from a benchmark, such as {self.reserved[0]}, "
            "kept for evaluation; train.on_benchmarks=true allows training on those that have a solution"
        )

    def explain_shortage(self, source: str, trains: bool = True) -> str | None:
        """Say why a run could not start with these tasks, if it could not."""
        if self.held_out and (self.train or not trains):
            return None
        if self.reserved and self.reserved == self.held_out:
            return f"nothing is left to train on: {self.benchmark_notice}"

        usable_count = len(self.train) + len(self.held_out)
        usable = format_count(usable_count, "usable task")
        needs = "one to train on and one to hold out" if trains else "one"
        text = f"{source} gives {usable}; a run needs at least {needs}"
        if usable_count > 1:
            fate = "held out" if self.held_out else "to be trained on"
            text += f", but by their split, their group or an earlier run all of these are {fate}"
        if self.skipped:
            text += f". {self.skipped[0].name} was skipped: {'; '.join(self.skipped[0].problems)}"
        return text


def order_for_gate(
    folders: Mapping[str, Path], config: Config, progress: Progress, earlier_names: Collection[str] = ()
) -> dict[str, Path]:
    """Order the tasks for the gate, which keeps the first of two near-duplicates.

    The tasks of an earlier run come first, and then those that the user holds out. This also checks
    evaluation.held_out, since a typo there would train on a task that was meant for evaluation.
    """
    tasks = {}
    held_out = set()
    for name, folder in folders.items():
        with suppress(TaskError):  # The gate or the split reports this error later.
            task = load_task(folder)
            read_lineage(folder)
            tasks[name] = task
            if read_named_split(name, task, config) == "held-out":
                held_out.add(name)
    check_held_out_patterns(tasks, config, progress, bool(earlier_names))
    order = sorted(folders, key=lambda name: (name not in earlier_names, name not in held_out))
    return {name: folders[name] for name in order}


def check_held_out_patterns(
    tasks: Mapping[str, Task], config: Config, progress: Progress, continues_run: bool = False
) -> None:
    """Refuse an entry of evaluation.held_out that names no task."""
    for pattern in find_unmatched_patterns(tasks, config):
        problem = f"evaluation.held_out: {pattern!r} matches no task that can be read"
        if not continues_run:
            raise InputError(problem + _suggest_name(pattern, list(tasks)))
        progress.warn(problem)  # In a series, a named task may have been withdrawn.


def warn_of_skipped_tasks(skipped: Sequence[SkippedTask], progress: Progress) -> None:
    """Name the first of the skipped tasks. A large file of rows may have thousands."""
    for task in skipped[:_MAX_SKIPPED_SHOWN]:
        progress.warn(f"skipped {task.name}: {'; '.join(task.problems)}")
    if len(skipped) > _MAX_SKIPPED_SHOWN:
        progress.warn(
            f"skipped {len(skipped) - _MAX_SKIPPED_SHOWN:,} more, which `lorimer tasks check` lists"
        )


def keep_tasks_that_fit(
    tasks: Mapping[str, Task], rollouts: "Rollouts", progress: Progress
) -> tuple[dict[str, Task], list[SkippedTask]]:
    """Return the tasks whose prompt fits the model's context, and the others with the reason."""
    fitting = {}
    skipped = []
    for name, task in tasks.items():
        problem = rollouts.find_length_problem(task)
        if problem:
            skipped.append(SkippedTask(name=name, problems=[task.locate(problem)]))
        else:
            fitting[name] = task
    for caveat in rollouts.caveats(fitting.values()):
        progress.warn(caveat)
    return fitting, skipped


def select_tasks(
    usable: Mapping[str, Task],
    skipped: Sequence[SkippedTask],
    config: Config,
    remembered: Mapping[str, SplitName] | None = None,
) -> Selection:
    """Split the tasks that have passed the gate. The `skipped` tasks are those that have not."""
    assignment = assign_splits(usable, config, remembered)
    held_out = set(assignment.held_out)
    not_trained_on = held_out | {task.name for task in assignment.skipped}
    return Selection(
        train=[name for name in usable if name not in not_trained_on],
        held_out=[name for name in usable if name in held_out],
        skipped=[*skipped, *assignment.skipped],
        reserved=[name for name, task in usable.items() if is_evaluation_only(task, config)],
        sides=assignment.split_by_key,
    )


def _suggest_name(pattern: str, names: list[str]) -> str:
    """Return the end of a message about a pattern that matches nothing."""
    if not names:
        return ""
    nearest = get_close_matches(pattern, names, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else f"; the tasks have names like {names[0]}"
