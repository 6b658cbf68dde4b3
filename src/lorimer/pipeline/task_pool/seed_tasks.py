"""This module is the first part of the prepare stage: it checks the tasks, and holds some of them out."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError, NonRetryableError
from lorimer.core.records.tasks import PoolTask, SkippedTask, SplitName
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.task_pool.admission import admit_rows, admit_tasks, open_gate_cache
from lorimer.pipeline.task_pool.holding_out import is_evaluation_only, recognize_renamed_tasks
from lorimer.pipeline.task_pool.inheritance import inherit_pool
from lorimer.pipeline.task_pool.opening import open_tasks
from lorimer.pipeline.task_pool.selection import (
    Selection,
    check_held_out_patterns,
    keep_tasks_that_fit,
    order_for_gate,
    select_tasks,
    warn_of_skipped_tasks,
)
from lorimer.reward.checks import check_tasks_can_be_scored
from lorimer.runs import outputs
from lorimer.runs.continuation.starting_point import open_earlier_run, require_earlier_run
from lorimer.runs.run import Run
from lorimer.runs.series.state import find_series
from lorimer.store.documents import load_if_exists, save
from lorimer.synthesis.gate.cache import GateCache
from lorimer.tasks.builtin.families.content import Split
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import has_digest
from lorimer.tasks.sources.seeds import SeedSource
from lorimer.tasks.task import Task

# A series keeps this file beside its runs. It has the split of every task that the series has seen.
_SERIES_SPLITS_FILE = "sides.json"
_GATE_LABEL = "checking tasks"


def build_first_pool(context: RunContext) -> None:
    """Put the run's tasks through the gate, and store which are trained on and which are held out."""
    run = context.run
    if _restore_lost_tasks(run, open_earlier_run(run)):
        return
    earlier = require_earlier_run(run) if run.file.earlier else None

    gate_cache = open_gate_cache(context, earlier)
    if context.config.tasks == BUILTIN:
        usable, selection = _select_built_in_tasks(context, gate_cache)
    else:
        usable, selection = _select_users_tasks(context, gate_cache, earlier)

    warn_of_skipped_tasks(selection.skipped, context.progress)
    problem = selection.explain_shortage(context.config.tasks, _will_train(run))
    if problem:
        raise InputError(f"tasks: {problem}")
    if selection.benchmark_notice:
        context.progress.say(selection.benchmark_notice)

    split = _make_split(run, earlier, usable, selection)
    run.save(run.graph.tasks / outputs.SPLIT, split)
    context.progress.say(f"tasks: {selection.sizes}{_describe_counts(split, gate_cache.hits)}")


def _will_train(run: Run) -> bool:
    return run.file.goal != "evaluate"


def _select_built_in_tasks(
    context: RunContext, gate_cache: GateCache
) -> tuple[dict[str, PoolTask], Selection]:
    """Return the usable tasks and their split. Built-in tasks are generated for one split or the other."""
    with _generate_built_in_tasks(context.run) as (train_folders, held_out_folders):

        def is_eval_only(name: str, task: Task) -> bool:
            return name in held_out_folders

        folders = train_folders | held_out_folders
        admitted, skipped = admit_tasks(context, _GATE_LABEL, folders, is_eval_only, gate_cache)

    tasks = {entry.name: context.run.task(entry) for entry in admitted}
    usable, too_long = _keep_runnable(context, admitted, tasks)
    train = [name for name in usable if name not in held_out_folders]
    held_out = [name for name in usable if name in held_out_folders]
    return usable, Selection(train, held_out, skipped + too_long, reserved=[], sides={})


def _select_users_tasks(
    context: RunContext, gate_cache: GateCache, earlier: Run | None
) -> tuple[dict[str, PoolTask], Selection]:
    """Return the usable tasks and their split, which agrees with that of every earlier run."""
    run = context.run
    config = context.config

    def is_eval_only(name: str, task: Task) -> bool:
        return not _will_train(run) or is_evaluation_only(task, config)

    with open_tasks(config, revision=run.file.tasks_revision) as source:
        _update_fingerprint(run, source)
        earlier_names = earlier.load_split().seeds if earlier else {}
        skipped: list[SkippedTask] = []
        if source.rows:
            check_held_out_patterns(source.rows, config, context.progress, bool(earlier_names))
            admitted = admit_rows(context, source.rows)
            tasks = source.rows
        else:
            folders = order_for_gate(source.folders, config, context.progress, earlier_names)
            admitted, skipped = admit_tasks(context, _GATE_LABEL, folders, is_eval_only, gate_cache)
            tasks = {entry.name: run.task(entry) for entry in admitted}

        usable, too_long = _keep_runnable(context, admitted, tasks)
        skipped += too_long + source.refused
        for notice in (*source.unknown_keys, *source.notices):
            context.progress.warn(notice)
    if not _will_train(run) and not earlier:
        return usable, Selection(train=[], held_out=list(usable), skipped=skipped, reserved=[], sides={})

    tasks = {name: tasks[name] for name in usable}
    remembered = earlier.load_split().sides if earlier else {}
    # The series also remembers the runs that failed or were set aside.
    series = find_series(run)
    series_splits = load_if_exists(series.store, _SERIES_SPLITS_FILE, outputs.Sides) if series else None
    if series_splits:
        remembered = remembered | series_splits.sides
    if earlier:
        remembered = recognize_renamed_tasks(tasks, remembered, _load_withdrawn_tasks(earlier, usable))

    selection = select_tasks(tasks, skipped, config, remembered)
    # A split that cannot be run is not remembered, so that its user can name another.
    if series and _will_train(run) and not selection.explain_shortage(config.tasks):
        save(series.store, _SERIES_SPLITS_FILE, outputs.Sides(sides=selection.sides))
    return usable, selection


def _keep_runnable(
    context: RunContext, admitted: list[PoolTask], tasks: dict[str, Task]
) -> tuple[dict[str, PoolTask], list[SkippedTask]]:
    """Return the tasks that fit the model's context, and the others. This also tries each black box."""
    check_tasks_can_be_scored(context.config.reward, tasks)
    rollouts = context.rollouts(context.checkpoints.tokenizer)
    fitting, too_long = keep_tasks_that_fit(tasks, rollouts, context.progress)
    if fitting:
        first_task = next(iter(fitting.values()))
        rollouts.check_harnesses(first_task)
    usable = {entry.name: entry for entry in admitted if entry.name in fitting}
    return usable, too_long


def _make_split(
    run: Run, earlier: Run | None, usable: dict[str, PoolTask], selection: Selection
) -> outputs.Split:
    train = [usable[name] for name in selection.train]
    held_out = [usable[name] for name in selection.held_out]
    digests = {task.name: task.digest for task in (*train, *held_out)}
    earlier_digests = earlier.load_split().seeds if earlier else digests
    return outputs.Split(
        train=inherit_pool(run, earlier, train, held_out) if earlier else train,
        held_out=held_out,
        skipped=selection.skipped,
        sides=selection.sides,
        seeds=digests,
        added=[name for name in digests if earlier_digests.get(name) != digests[name]],
        withdrawn=[name for name in earlier_digests if earlier_digests[name] != digests.get(name)],
    )


def _describe_counts(split: outputs.Split, gate_cache_hits: int) -> str:
    """Return the end of the stage's last message, like "; 2 added, 1 withdrawn"."""
    counts = {
        "unverified": sum(not (task.verified or task.is_row) for task in (*split.train, *split.held_out)),
        "added": len(split.added),
        "withdrawn": len(split.withdrawn),
        "had passed the gate before": gate_cache_hits,
    }
    description = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    return f"; {description}" if description else ""


def _update_fingerprint(run: Run, source: SeedSource) -> None:
    """Record the tasks as they are now, because their folder can change while this stage is queued."""
    if not source.has_fingerprint(run.file.tasks_fingerprint):
        run.file = run.file.model_copy(update={"tasks_fingerprint": source.fingerprint})
        run.save(outputs.RUN_FILE, run.file)


def _load_withdrawn_tasks(earlier: Run, usable: dict[str, PoolTask]) -> dict[SplitName, dict[str, Task]]:
    """Return, by split, the earlier run's task folders that this run no longer has."""
    earlier_split = earlier.load_split()
    held_out_names = {entry.name for entry in earlier_split.held_out}
    current_digests = {entry.digest for entry in usable.values()}

    withdrawn: dict[SplitName, dict[str, Task]] = {"train": {}, "held-out": {}}
    for name, digest in earlier_split.seeds.items():
        entry = PoolTask(name=name, digest=digest)
        if digest not in current_digests and not entry.is_row:
            split_name: SplitName = "held-out" if name in held_out_names else "train"
            withdrawn[split_name][name] = earlier.task(entry)
    return withdrawn


def _restore_lost_tasks(run: Run, earlier: Run | None) -> bool:
    """Store again the tasks that recovery has removed as damaged, and tell whether there were any.

    The stored split is then kept, because today's gate and rules could give the run other tasks.
    """
    split = load_if_exists(run.store, run.graph.tasks / outputs.SPLIT, outputs.Split)
    entries = [*split.train, *split.held_out] if split else []
    if any(entry.is_row for entry in entries):
        return _restore_lost_rows(run, entries)

    lost = [entry for entry in entries if not run.store.exists(f"tasks/{entry.digest}")]
    if not lost:
        return False
    with _open_seed_folders(run) as folders:
        for entry in lost:
            run.stored_tasks.keep(entry.digest, _find_original(entry, folders, run, earlier))
    return True


def _restore_lost_rows(run: Run, entries: list[PoolTask]) -> bool:
    if run.stored_rows.is_complete():
        return False
    with open_tasks(run.config, revision=run.file.tasks_revision) as source:
        digests = {task.row_digest for task in source.rows.values()}
        if not all(entry.digest in digests for entry in entries):
            raise NonRetryableError(
                f"{run.config.tasks} no longer has the run's rows. Restore {run.store.locate('tasks')} from "
                f"a copy, or remove {run.store.locate(run.graph.tasks.key)} to take the run from its start"
            )
        run.stored_rows.keep(source.rows.values(), run.config.rows.prompt_field)
    return True


def _find_original(entry: PoolTask, folders: dict[str, Path], run: Run, earlier: Run | None) -> Path:
    """Return a folder with the lost task's exact content, from the seed tasks or from the earlier run."""
    if entry.name in folders and has_digest(folders[entry.name], entry.digest):
        return folders[entry.name]
    inherited_folder = earlier.stored_tasks.folder(entry.digest) if earlier else None
    if inherited_folder:
        return inherited_folder
    lost_location = run.store.locate(f"tasks/{entry.digest}")
    raise NonRetryableError(
        f"{entry.name} did not come out the same again. Restore {lost_location} from a copy, "
        f"or remove {run.store.locate(run.graph.tasks.key)} to take the run again from its start"
    )


@contextmanager
def _open_seed_folders(run: Run) -> Iterator[dict[str, Path]]:
    if run.config.tasks == BUILTIN:
        with _generate_built_in_tasks(run) as (train_folders, held_out_folders):
            yield train_folders | held_out_folders
    else:
        with open_tasks(run.config, revision=run.file.tasks_revision) as source:
            yield source.folders


@contextmanager
def _generate_built_in_tasks(run: Run) -> Iterator[tuple[dict[str, Path], dict[str, Path]]]:
    """Yield temporary folders with the built-in tasks to train on, and with those to hold out."""
    config = run.config
    train_count = config.builtin.count if _will_train(run) else 0
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        train_folders = _write_built_in_tasks(config, "train", train_count, Path(scratch))
        held_out_folders = _write_built_in_tasks(config, "held-out", config.builtin.held_out, Path(scratch))
        yield train_folders, held_out_folders


def _write_built_in_tasks(config: Config, split: Split, count: int, parent: Path) -> dict[str, Path]:
    builtin = config.builtin
    specs = generate_specs(
        builtin.families, count, builtin.max_depth, builtin.max_breadth, split, config.seed
    )
    folders = {}
    for spec in specs:
        folders[spec.name] = parent / spec.name
        write_task(spec, folders[spec.name])
    return folders
