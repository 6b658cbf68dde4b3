"""The synthesis stage: carry out the plan, let through what passes the gate, and probe that."""

import tempfile
from pathlib import Path

from lorimer.core.errors import NonRetryableError
from lorimer.core.records import ModelUsage, PassRate, PoolTask
from lorimer.core.seeds import derive_seed
from lorimer.core.wording import format_count
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.probing import probe_tasks
from lorimer.pipeline.task_pool.admission import store_task
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.synthesis.writers.base import Order
from lorimer.synthesis.writers.dispatch import rewrite_tasks
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.files.diff import diff_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import UNDO, read_lineage
from lorimer.tasks.task import Task


def synthesis(context: RunContext, number: int) -> None:
    run, step = context.run, context.run.graph.step("synthesis", number)

    def work() -> None:
        if run.store.exists(step / outputs.POOL):
            _restore_children(context, number)
        else:
            run.save(step / outputs.POOL, _synthesize(context, number))

    run.ledger.run_once(step, work)


def _restore_children(context: RunContext, number: int) -> None:
    """Those that were removed as damaged. The step's result stays, or all later rounds would be void."""
    run, step = context.run, context.run.graph.step("synthesis", number)

    def missing() -> list[PoolTask]:
        return [entry for entry in run.pool(number) if not run.store.exists(f"tasks/{entry.digest}")]

    parents, plan = {entry.parent for entry in missing()}, _plan(run, number)
    plan = plan.model_copy(update={"choices": [one for one in plan.choices if one.task in parents]})
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        for outcome in _rewrite(context, number, plan, Path(scratch))[0]:
            if draft := outcome.accepted:
                store_task(context.run, str(draft.name), draft.folder)
    for entry in missing():
        raise NonRetryableError(
            f"{entry.name} did not come out the same again. "
            f"Restore {run.store.locate(f'tasks/{entry.digest}')} "
            f"from a copy, or remove {run.store.locate(step.key)} to take the run again from there"
        )


def _plan(run: Run, number: int) -> outputs.Plan:
    return run.load(run.graph.step("curriculum", number) / outputs.PLAN, outputs.Plan)


def _synthesize(context: RunContext, number: int) -> outputs.Pool:
    run, before = context.run, context.run.pass_rates(number - 1)
    plan = _plan(run, number)
    pool = {entry.name: entry for entry in run.candidates(number - 1)}
    children: dict[str, PoolTask] = {}
    diffs: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        outcomes, spending = _rewrite(context, number, plan, Path(scratch))
        for outcome in outcomes:
            parent, draft = outcome.order.name, outcome.accepted
            if draft:
                diffs[parent] = diff_tasks(outcome.order.task.folder, draft.folder)
                children[parent] = store_task(context.run, str(draft.name), draft.folder).model_copy(
                    update={"parent": parent, "seeds": _seeds_of(pool, parent, draft.partner)}
                )
            else:
                context.progress.warn(f"round {number}: {parent} stays as it is: {outcome.failures[-1]}")
    run.save(run.graph.step("synthesis", number) / outputs.DIFFS, outputs.Diffs(texts=diffs))
    if outcomes:
        context.progress.say(
            f"round {number}: synthesized {format_count(len(children), 'task')} of {len(outcomes)} planned"
        )
    if spending.calls:
        context.progress.say(f"round {number}: the writer took {spending.summary(len(children))}")
    retired = [pool.pop(choice.task) for choice in plan.choices if choice.action == "retire"]
    tasks = list((pool | children).values())
    known = {name: rate for name, rate in before.items() if name not in children}
    rates = probe_tasks(context, number, tasks, known, len(children))
    rewrites = [
        outputs.Rewrite(
            parent=(parent := outcome.order.name),
            action=outcome.order.action,
            child=children[parent].name if parent in children else None,
            technique=outcome.accepted.technique if outcome.accepted else None,
            failures=outcome.failures,
            before=before.get(parent, PassRate()),
            after=rates.get(children[parent].name, PassRate()) if parent in children else PassRate(),
        )
        for outcome in outcomes
    ]
    return outputs.Pool(tasks=tasks, retired=retired, rewrites=rewrites, pass_rates=rates, spending=spending)


def _seeds_of(pool: dict[str, PoolTask], parent: str, partner: str | None) -> list[str]:
    return list(dict.fromkeys([*pool[parent].roots, *(pool[partner].roots if partner else ())]))


def _rewrite(
    context: RunContext, number: int, plan: outputs.Plan, scratch: Path
) -> tuple[list[RewriteResult], ModelUsage]:
    run, config = context.run, context.config
    if not any(choice.rewrite for choice in plan.choices):
        return [], ModelUsage()
    pool = run.tasks_easiest_first(number - 1)
    restored = {one.child for one in run.rewrites_before(number) if one.technique == UNDO}
    orders = [
        Order(
            choice.task,
            pool[choice.task],
            choice.rewrite,
            derive_seed(config.seed, number, choice.task),
            choice.added_skills,
            _earlier(run, pool[choice.task], restored),
        )
        for choice in plan.choices
        if choice.rewrite
    ]
    held_out = {entry.name: run.task(entry) for entry in run.split().held_out}
    screen = context.rollouts(context.checkpoints.tokenizer).find_length_problem
    workshop = Rewriter(
        pool,
        held_out,
        context.sandboxes(),
        scratch,
        context.platform.gate_concurrency,
        screen,
        context.baselines,
        context.config.sandbox,
    )
    policy = (
        context.engine.sampler(context.checkpoints.key(run.graph.checkpoint_after(number - 1)))
        if config.writer.policy
        else None
    )
    with context.progress.phase(f"round {number}: rewriting tasks", "gate", len(orders)) as advance:
        return rewrite_tasks(
            workshop, orders, config.synthesis_settings, run.store, policy, advance, context.custom.writer
        )


def _earlier(run: Run, task: Task, restored: set[str | None]) -> Task | None:
    """A parent comes back once, or the two could take turns for ever."""
    history = read_lineage(task.folder)
    if not history or history[-1].parent in restored:
        return None
    folder = run.stored_tasks.folder(history[-1].parent_digest)
    return load_task(folder) if folder else None
