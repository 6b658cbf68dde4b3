"""This module puts a run's tasks through the gate, and stores those that pass."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from lorimer.core.records.tasks import PoolTask, SkippedTask
from lorimer.pipeline.context.platforms import cache_store
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.workers.gate import share_gate
from lorimer.runs.run import Run
from lorimer.synthesis.gate.cache import GateCache
from lorimer.synthesis.gate.check import IsEvalOnly, check_tasks, summarize_warnings
from lorimer.synthesis.gate.rows import check_row_environments
from lorimer.tasks.builtin.generator import make_pool_entry
from lorimer.tasks.rows.row_set import make_row_entry
from lorimer.tasks.task import Task


def open_gate_cache(context: RunContext, earlier: Run | None) -> GateCache:
    """Return the record of tasks that have already passed the gate under the same conditions."""
    config = context.config
    # This text is hashed into the cache's keys: the class of custom sandboxes, or whether they are pods.
    custom = context.custom.sandboxes
    sandbox_kind = type(custom()).__name__ if custom else bool(context.remote_sandboxes)
    conditions = f"{version('lorimer')} {sandbox_kind} {config.cluster.registry} {config.sandbox!r}"
    return GateCache([cache_store(run) for run in (context.run, earlier) if run], conditions)


def admit_tasks(
    context: RunContext, label: str, folders: Mapping[str, Path], is_eval_only: IsEvalOnly, cache: GateCache
) -> tuple[list[PoolTask], list[SkippedTask]]:
    """Put tasks through the gate. Store and return those that pass, and return the others as skipped."""
    with context.progress.phase(label, "gate", len(folders)) as advance, share_gate(context) as create_gate:
        results = asyncio.run(
            check_tasks(
                folders,
                context.sandboxes(),
                advance,
                context.platform.gate_concurrency,
                is_eval_only,
                cache,
                context.baselines,
                context.config.sandbox,
                has_reward=bool(context.config.reward.sources),
                create_gate=create_gate,
            )
        )
    for warning in summarize_warnings(results):
        context.progress.warn(warning)

    admitted = [store_task(context.run, result.task, folders[result.task]) for result in results if result.ok]
    skipped = [SkippedTask(name=result.task, problems=result.problems) for result in results if not result.ok]
    return admitted, skipped


def admit_rows(context: RunContext, rows: Mapping[str, Task]) -> list[PoolTask]:
    """Check that the rows' sandbox starts, store them all, and return their entries for a pool."""
    asyncio.run(check_row_environments(rows.values(), context.sandboxes()))
    context.run.stored_rows.keep(rows.values(), context.config.rows.prompt_field)
    return [make_row_entry(name, task) for name, task in rows.items()]


def store_task(run: Run, name: str, folder: Path) -> PoolTask:
    """Copy a task's folder into the run's store, and return its entry for a pool."""
    entry = make_pool_entry(name, folder)
    run.stored_tasks.keep(entry.digest, folder)
    return entry
