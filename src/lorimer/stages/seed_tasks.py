"""The first step of prepare: gate the seed tasks, and hold some out."""

import tempfile
from pathlib import Path

from lorimer.config import BUILTIN, Config
from lorimer.errors import InputError
from lorimer.records import PoolTask, SkippedTask
from lorimer.stages import outputs
from lorimer.stages.holding_out import hold_out, is_evaluation_only
from lorimer.stages.run import Run
from lorimer.stages.workbench import Workbench
from lorimer.store.locations import local_folder, open_store
from lorimer.synthesis.gate import IsExam
from lorimer.tasks.builtin import spread_settings, write_task
from lorimer.tasks.families.content import Split
from lorimer.tasks.harbor import find_tasks
from lorimer.tasks.lineage import lineage_of
from lorimer.text import counted


def split_tasks(bench: Workbench) -> None:
    config, goal, earlier = bench.config, bench.run.file.goal, bench.run.file.earlier
    if earlier:
        _inherit(bench, Run(open_store(earlier.location)))
        return
    if config.tasks == BUILTIN:
        with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
            seeds = _generate(
                config, "train", 0 if goal == "evaluate" else config.builtin.count, Path(scratch)
            )
            others = _generate(config, "held-out", config.builtin.held_out, Path(scratch))
            usable, skipped = _screen(bench, seeds | others, lambda name, _: name in others)
        names = set(others)
    else:
        folders = find_tasks(local_folder(config.tasks))
        usable, skipped = _screen(
            bench, folders, lambda _, task: goal == "evaluate" or is_evaluation_only(task, config)
        )
        names = {task.name for task in usable}
        if goal != "evaluate":
            names, twins = _split_own(bench, usable)
            skipped += twins
    held_out = [task for task in usable if task.name in names]
    left_out = names | {task.name for task in skipped}
    train = [task for task in usable if task.name not in left_out]
    for task in skipped:
        bench.progress.warn(f"skipped {task.name}: {'; '.join(task.problems)}")
    if not held_out or not (train or goal == "evaluate"):
        needs = "one" if goal == "evaluate" else "one to train on and one to hold out"
        cause = f". {skipped[0].name} was skipped: {'; '.join(skipped[0].problems)}" if skipped else ""
        raise InputError(
            f"tasks: {config.tasks} gives {counted(len(usable), 'usable task')}; "
            f"a run needs at least {needs}{cause}"
        )
    split = outputs.Split(train=train, held_out=held_out, skipped=skipped)
    bench.run.save(bench.run.graph.tasks / outputs.SPLIT, split)
    bench.progress.say(f"tasks: {len(train)} to train on, {len(held_out)} held out, {len(skipped)} skipped")


def _split_own(bench: Workbench, usable: list[PoolTask]) -> tuple[set[str], list[SkippedTask]]:
    tasks = {entry.name: bench.run.task(entry) for entry in usable}
    if reserved := [name for name, task in tasks.items() if is_evaluation_only(task, bench.config)]:
        notice = (
            f"{counted(len(reserved), 'task')} from a benchmark, such as {reserved[0]}, kept for evaluation; "
            "train.on_benchmarks=true allows training on those that have a solution"
        )
        if len(reserved) == len(tasks):
            raise InputError(f"tasks: nothing is left to train on: {notice}")
        bench.progress.say(notice)
    names, twins = hold_out(tasks, bench.config)
    return set(names), twins


def _inherit(bench: Workbench, earlier: Run) -> None:
    """The held-out tasks stay the same, so that scores compare from run to run."""
    run = bench.run
    if earlier.file.tasks_fingerprint != run.file.tasks_fingerprint:
        bench.progress.warn(
            f"{run.config.tasks} has changed, but a continued run keeps the tasks that it inherits"
        )
    split = outputs.Split(
        train=earlier.candidates(earlier.graph.rounds), held_out=earlier.split().held_out, skipped=[]
    )
    for entry in split.train + split.held_out:
        bench.keep_task(entry.digest, folder := earlier.task(entry).folder)
        for digest in (descent.parent_digest for descent in lineage_of(folder)):  # to undo a rewrite with
            if earlier.store.exists(f"tasks/{digest}"):
                bench.keep_task(digest, earlier.store.folder(f"tasks/{digest}"))
    bench.rollouts(bench.tokenizer).try_harnesses(run.task(split.held_out[0]))
    run.save(run.graph.tasks / outputs.SPLIT, split)
    bench.progress.say(
        f"tasks: {len(split.train)} to train on and {len(split.held_out)} held out, from the earlier run"
    )


def _generate(config: Config, split: Split, count: int, folder: Path) -> dict[str, Path]:
    wanted = config.builtin
    folders = {}
    for settings in spread_settings(
        wanted.families, count, wanted.max_depth, wanted.max_breadth, split, config.seed
    ):
        folders[settings.name] = folder / settings.name
        write_task(settings, folders[settings.name])
    return folders


def _screen(
    bench: Workbench, folders: dict[str, Path], is_exam: IsExam
) -> tuple[list[PoolTask], list[SkippedTask]]:
    admitted, skipped = bench.admit("checking tasks", folders, is_exam)
    rollouts, usable = bench.rollouts(bench.tokenizer), []
    for task in admitted:
        if problem := rollouts.why_too_long(bench.run.task(task)):
            skipped.append(SkippedTask(name=task.name, problems=[problem]))
        else:
            usable.append(task)
    if usable:
        rollouts.try_harnesses(bench.run.task(usable[0]))
    return usable, skipped
