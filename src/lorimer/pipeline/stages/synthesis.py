"""The synthesis stage carries out a round's plan, and stores the new pool.

A writer rewrites the planned tasks. A rewrite that passes the gate replaces its parent, and is probed.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lorimer.core.errors import NonRetryableError
from lorimer.core.records.calls import ModelUsage
from lorimer.core.records.tasks import PassRate, PoolTask
from lorimer.core.seeds import derive_seed
from lorimer.core.wording import format_count
from lorimer.curriculum.plan import Choice
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.probing import probe_tasks
from lorimer.pipeline.task_pool.admission import store_task
from lorimer.pipeline.workers.gate import share_gate
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.synthesis.writers.base import Draft, Order
from lorimer.synthesis.writers.dispatch import rewrite_tasks
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.files.diff import diff_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import UNDO, read_lineage
from lorimer.tasks.task import Task


def synthesis(context: RunContext, number: int) -> None:
    """Make the pool of round `number`."""
    run = context.run
    unit = run.graph.unit("synthesis", number)

    def work() -> None:
        if run.store.exists(unit / outputs.POOL):
            _restore_missing_rewrites(context, number)
        else:
            run.save(unit / outputs.POOL, _build_pool(context, number))

    run.ledger.run_once(unit, work)


def _build_pool(context: RunContext, number: int) -> outputs.Pool:
    run = context.run
    choices = _load_choices(run, number)
    old_rates = run.load_pass_rates(number - 1)
    pool = {entry.name: entry for entry in run.load_candidates(number - 1)}

    # Both of these are keyed by the parent's name.
    children: dict[str, PoolTask] = {}
    diffs: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        results, usage = _run_writer(context, number, choices, Path(scratch))
        for result in results:
            parent = result.order.name
            if result.accepted:
                diffs[parent] = diff_tasks(result.order.task.folder, result.accepted.folder)
                children[parent] = _store_child(run, pool, parent, result.accepted)
            else:
                context.progress.warn(f"round {number}: {parent} stays as it is: {result.failures[-1]}")
    run.save(run.graph.unit("synthesis", number) / outputs.DIFFS, outputs.Diffs(texts=diffs))

    if results:
        accepted = format_count(len(children), "task")
        context.progress.say(f"round {number}: synthesized {accepted} of {len(results)} planned")
    if usage.calls:
        context.progress.say(f"round {number}: the writer took {usage.summary(len(children))}")

    retired = [pool.pop(choice.task) for choice in choices if choice.action == "retire"]
    tasks = list((pool | children).values())
    kept_rates = {name: rate for name, rate in old_rates.items() if name not in children}
    new_rates = probe_tasks(context, number, tasks, kept_rates, len(children))
    rewrites = [_record_rewrite(result, children, old_rates, new_rates) for result in results]
    return outputs.Pool(tasks=tasks, retired=retired, rewrites=rewrites, pass_rates=new_rates, spending=usage)


def _load_choices(run: Run, number: int) -> list[Choice]:
    return run.load(run.graph.unit("curriculum", number) / outputs.PLAN, outputs.Plan).choices


def _store_child(run: Run, pool: Mapping[str, PoolTask], parent: str, draft: Draft) -> PoolTask:
    """Store an accepted draft, and return its entry with the seed tasks that went into it."""
    seeds = list(pool[parent].roots)
    if draft.partner:
        seeds += pool[draft.partner].roots
    entry = store_task(run, str(draft.name), draft.folder)
    return entry.model_copy(update={"parent": parent, "seeds": list(dict.fromkeys(seeds))})


def _record_rewrite(
    result: RewriteResult,
    children: Mapping[str, PoolTask],
    old_rates: Mapping[str, PassRate],
    new_rates: Mapping[str, PassRate],
) -> outputs.Rewrite:
    parent = result.order.name
    child = children.get(parent)
    return outputs.Rewrite(
        parent=parent,
        action=result.order.action,
        child=child.name if child else None,
        technique=result.accepted.technique if result.accepted else None,
        failures=result.failures,
        before=old_rates.get(parent, PassRate()),
        after=new_rates.get(child.name, PassRate()) if child else PassRate(),
    )


def _run_writer(
    context: RunContext, number: int, choices: Sequence[Choice], scratch: Path
) -> tuple[list[RewriteResult], ModelUsage]:
    """Make the rewrites among these choices. The accepted drafts lie under `scratch`."""
    if not any(choice.rewrite for choice in choices):
        return [], ModelUsage()
    run = context.run
    config = context.config
    pool = run.tasks_easiest_first(number - 1)
    orders = _list_orders(context, number, choices, pool)

    rewriter = Rewriter(
        pool=pool,
        held_out={entry.name: run.task(entry) for entry in run.load_split().held_out},
        find_other_problem=context.rollouts(context.checkpoints.tokenizer).find_length_problem,
        sandboxes=context.sandboxes(),
        scratch=scratch,
        concurrency=context.platform.gate_concurrency,
        baselines=context.baselines,
        sandbox_config=config.sandbox,
    )
    policy = None
    if config.writer.policy:
        policy = context.engine.sampler(context.checkpoints.key(run.graph.checkpoint_after(number - 1)))
    label = f"round {number}: rewriting tasks"
    with context.progress.phase(label, "gate", len(orders)) as advance, share_gate(context) as create_gate:
        rewriter = replace(rewriter, create_gate=create_gate)
        return rewrite_tasks(
            rewriter, orders, config.synthesis_settings, run.store, policy, advance, context.custom.writer
        )


def _list_orders(
    context: RunContext, number: int, choices: Sequence[Choice], pool: Mapping[str, Task]
) -> list[Order]:
    run = context.run
    already_restored = {rewrite.child for rewrite in run.rewrites_before(number) if rewrite.technique == UNDO}
    return [
        Order(
            name=choice.task,
            task=pool[choice.task],
            action=choice.rewrite,
            seed=derive_seed(context.config.seed, number, choice.task),
            added_skills=choice.added_skills,
            earlier=_load_restorable_parent(run, pool[choice.task], already_restored),
        )
        for choice in choices
        if choice.rewrite
    ]


def _load_restorable_parent(run: Run, task: Task, already_restored: set[str | None]) -> Task | None:
    """Return the task that this one was rewritten from, if a writer may bring it back.

    A parent comes back only once, or it and its child could replace each other for ever.
    """
    lineage = read_lineage(task.folder)
    if not lineage or lineage[-1].parent in already_restored:
        return None
    folder = run.stored_tasks.folder(lineage[-1].parent_digest)
    return load_task(folder) if folder else None


def _restore_missing_rewrites(context: RunContext, number: int) -> None:
    """Write again the rewrites that recovery has removed from the store as damaged.

    The stored pool stays as it is, because a different one would invalidate all later rounds.
    """
    run = context.run
    parents = {entry.parent for entry in _list_missing_tasks(run, number)}
    choices = [choice for choice in _load_choices(run, number) if choice.task in parents]
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        results, _ = _run_writer(context, number, choices, Path(scratch))
        for result in results:
            if result.accepted:
                store_task(run, str(result.accepted.name), result.accepted.folder)

    still_missing = _list_missing_tasks(run, number)
    if still_missing:
        entry = still_missing[0]
        task_location = run.store.locate(f"tasks/{entry.digest}")
        unit_location = run.store.locate(run.graph.unit("synthesis", number).key)
        raise NonRetryableError(
            f"{entry.name} did not come out the same again. Restore {task_location} from a copy, "
            f"or remove {unit_location} to take the run again from there"
        )


def _list_missing_tasks(run: Run, number: int) -> list[PoolTask]:
    with_folders = [entry for entry in run.load_pool(number) if not entry.is_row]
    return [entry for entry in with_folders if not run.store.exists(f"tasks/{entry.digest}")]
