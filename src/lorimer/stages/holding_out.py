"""Which of a user's tasks are trained on, and which are kept for evaluation."""

from collections.abc import Mapping

from lorimer.config import Config
from lorimer.records import SkippedTask
from lorimer.seeds import rng_for
from lorimer.tasks.harbor import Task
from lorimer.tasks.overlap import HeldOut


def is_evaluation_only(task: Task, config: Config) -> bool:
    """Without a solution, nothing shows that a task's tests can be passed."""
    return task.is_benchmark and not (config.train.on_benchmarks and task.has_oracle)


def hold_out(tasks: Mapping[str, Task], config: Config) -> tuple[list[str], list[SkippedTask]]:
    """The names to hold out, and the training tasks to leave out because they would give those away."""
    reserved = {name: task for name, task in tasks.items() if is_evaluation_only(task, config)}
    free = [name for name in tasks if name not in reserved]
    wanted = min(max(round(len(free) * config.evaluation.held_out_share), 1), len(free) - 1)
    held_out = {
        name: tasks[name] for name in [*rng_for(config.seed, "split").sample(free, max(wanted, 0)), *reserved]
    }
    guarded = HeldOut(held_out)
    problems = {name: guarded.problem_with(tasks[name]) for name in free if name not in held_out}
    return list(held_out), [SkippedTask(name=name, problems=[why]) for name, why in problems.items() if why]
