"""The first step of prepare: gate the seed tasks, and hold some out."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError, NonRetryableError
from lorimer.core.records import PoolTask, SkippedTask, SplitName
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.task_pool.admission import admit_tasks, open_gate_cache
from lorimer.pipeline.task_pool.holding_out import carried_over, is_evaluation_only
from lorimer.pipeline.task_pool.inheritance import inherited
from lorimer.pipeline.task_pool.selection import Selection, in_gate_order, select, that_fit
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.state import find_series
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import open_store
from lorimer.synthesis.gate.cache import GateCache
from lorimer.synthesis.gate.check import IsEvalOnly
from lorimer.tasks.builtin.families.content import Split
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.files.contents import has_digest
from lorimer.tasks.sources.seeds import SeedSource, open_seed_tasks
from lorimer.tasks.task import Task

_SIDES = "sides.json"


def split_tasks(context: RunContext) -> None:
    run = context.run
    earlier = Run(open_store(run.file.earlier.location)) if run.file.earlier else None
    if _restore_lost_tasks(context, earlier):
        return
    passed = open_gate_cache(context, earlier)
    if context.config.tasks == BUILTIN:
        usable, selection = _select_built_in(context, passed)
    else:
        usable, selection = _select_own(context, passed, earlier)
    for task in selection.skipped:
        context.progress.warn(f"skipped {task.name}: {'; '.join(task.problems)}")
    if problem := selection.why_too_few(context.config.tasks, _trains(run)):
        raise InputError(f"tasks: {problem}")
    if notice := selection.benchmark_notice:
        context.progress.say(notice)

    train = [usable[name] for name in selection.train]
    held_out = [usable[name] for name in selection.held_out]
    now = {task.name: task.digest for task in (*train, *held_out)}
    before = earlier.split().seeds if earlier else now
    split = outputs.Split(
        train=inherited(context, earlier, train, held_out) if earlier else train,
        held_out=held_out,
        skipped=selection.skipped,
        sides=selection.sides,
        seeds=now,
        added=[name for name in now if before.get(name) != now[name]],
        withdrawn=[name for name in before if before[name] != now.get(name)],
    )
    run.save(run.graph.tasks / outputs.SPLIT, split)
    context.progress.say(f"tasks: {selection.sizes}{_changes_in_words(split, passed.hits)}")


def _trains(run: Run) -> bool:
    return run.file.goal != "evaluate"


def _select_built_in(context: RunContext, passed: GateCache) -> tuple[dict[str, PoolTask], Selection]:
    with _built_in_tasks(context.run) as (seeds, others):
        usable, skipped = _screen(context, seeds | others, lambda name, _: name in others, passed)
    train = [name for name in usable if name not in others]
    held_out = [name for name in usable if name in others]
    return usable, Selection(train, held_out, skipped, reserved=[], sides={})


def _select_own(
    context: RunContext, passed: GateCache, earlier: Run | None
) -> tuple[dict[str, PoolTask], Selection]:
    run = context.run
    config = context.config

    def is_eval_only(name: str, task: Task) -> bool:
        return not _trains(run) or is_evaluation_only(task, config)

    with open_seed_tasks(config.tasks, run.file.tasks_revision) as source:
        _record_change(context, source)
        earlier_names = earlier.split().seeds if earlier else {}
        folders = in_gate_order(source.folders, config, context.progress, earlier_names)
        usable, skipped = _screen(context, folders, is_eval_only, passed)
        skipped += source.refused
        for notice in source.unknown_keys:
            context.progress.warn(notice)
    if not (_trains(run) or earlier):
        return usable, Selection([], list(usable), skipped, reserved=[], sides={})

    tasks = {name: run.task(entry) for name, entry in usable.items()}
    known = earlier.split().sides if earlier else {}
    # The series also knows of runs that failed or were set aside.
    series = find_series(run)
    if series and (stored := load_if_exists(series.store, _SIDES, outputs.Sides)):
        known = known | stored.sides
    if earlier:
        known = carried_over(tasks, known, _gone(earlier, list(usable.values())))
    selection = select(tasks, skipped, config, known)
    # A split that cannot be run is not remembered, so that its user can name another.
    if series and _trains(run) and not selection.why_too_few(config.tasks):
        save(series.store, _SIDES, outputs.Sides(sides=selection.sides))
    return usable, selection


def _restore_lost_tasks(context: RunContext, earlier: Run | None) -> bool:
    """Put back seeds that were removed as damaged, and tell whether that was all there was to do.

    The stored split stays, because today's gate and rules could give the run other tasks.
    """
    run = context.run
    split = load_if_exists(run.store, run.graph.tasks / outputs.SPLIT, outputs.Split)
    entries = [*split.train, *split.held_out] if split else []
    lost = [entry for entry in entries if not run.store.exists(f"tasks/{entry.digest}")]
    if not lost:
        return False
    with _seed_folders(run) as folders:
        for entry in lost:
            context.run.stored_tasks.keep(entry.digest, _original_of(entry, folders, run, earlier))
    return True


def _original_of(entry: PoolTask, folders: dict[str, Path], run: Run, earlier: Run | None) -> Path:
    key = f"tasks/{entry.digest}"
    if entry.name in folders and has_digest(folders[entry.name], entry.digest):
        return folders[entry.name]
    if earlier and (inherited_folder := earlier.stored_tasks.folder(entry.digest)):
        return inherited_folder
    raise NonRetryableError(
        f"{entry.name} did not come out the same again. Restore {run.store.locate(key)} from a copy, "
        f"or remove {run.store.locate(run.graph.tasks.key)} to take the run again from its start"
    )


@contextmanager
def _seed_folders(run: Run) -> Iterator[dict[str, Path]]:
    if run.config.tasks == BUILTIN:
        with _built_in_tasks(run) as (seeds, others):
            yield seeds | others
    else:
        with open_seed_tasks(run.config.tasks, run.file.tasks_revision) as source:
            yield source.folders


@contextmanager
def _built_in_tasks(run: Run) -> Iterator[tuple[dict[str, Path], dict[str, Path]]]:
    """Yield the folders of those to train on, and of those to hold out."""
    config = run.config
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        seeds = _generate(config, "train", config.builtin.count if _trains(run) else 0, Path(scratch))
        others = _generate(config, "held-out", config.builtin.held_out, Path(scratch))
        yield seeds, others


def _changes_in_words(split: outputs.Split, known: int) -> str:
    counts = {
        "unverified": sum(not task.verified for task in (*split.train, *split.held_out)),
        "added": len(split.added),
        "withdrawn": len(split.withdrawn),
        "had passed the gate before": known,
    }
    changes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"; {changes}" if changes else ""


def _record_change(context: RunContext, source: SeedSource) -> None:
    """A folder can change while this stage is queued."""
    run = context.run
    if not source.has_fingerprint(run.file.tasks_fingerprint):
        run.file = run.file.model_copy(update={"tasks_fingerprint": source.fingerprint})
        run.save(outputs.RUN_FILE, run.file)


def _gone(earlier: Run, usable: list[PoolTask]) -> dict[SplitName, dict[str, Task]]:
    split, present = earlier.split(), {entry.digest for entry in usable}
    gone: dict[SplitName, dict[str, Task]] = {"train": {}, "held-out": {}}
    held_out = {entry.name for entry in split.held_out}
    for name, digest in split.seeds.items():
        if digest not in present:
            gone["held-out" if name in held_out else "train"][name] = earlier.task(
                PoolTask(name=name, digest=digest)
            )
    return gone


def _generate(config: Config, split: Split, count: int, folder: Path) -> dict[str, Path]:
    wanted = config.builtin
    folders = {}
    for settings in generate_specs(
        wanted.families, count, wanted.max_depth, wanted.max_breadth, split, config.seed
    ):
        folders[settings.name] = folder / settings.name
        write_task(settings, folders[settings.name])
    return folders


def _screen(
    context: RunContext, folders: dict[str, Path], is_eval_only: IsEvalOnly, passed: GateCache
) -> tuple[dict[str, PoolTask], list[SkippedTask]]:
    admitted, skipped = admit_tasks(context, "checking tasks", folders, is_eval_only, passed)
    rollouts = context.rollouts(context.checkpoints.tokenizer)
    tasks = {entry.name: context.run.task(entry) for entry in admitted}
    fitting, too_long = that_fit(tasks, rollouts, context.progress)
    if fitting:
        rollouts.check_harnesses(next(iter(fitting.values())))
    return {entry.name: entry for entry in admitted if entry.name in fitting}, skipped + too_long
