"""This module predicts what a run would do with some tasks: the gate, the context limit and the split."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorimer.api.tasks.folders import merge_task_folders
from lorimer.api.tasks.gate import run_gate, run_row_gate
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import SkippedTask
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.task_pool.holding_out import is_evaluation_only
from lorimer.pipeline.task_pool.opening import check_tasks_suit, open_tasks
from lorimer.pipeline.task_pool.selection import (
    Selection,
    check_held_out_patterns,
    keep_tasks_that_fit,
    order_for_gate,
    select_tasks,
)
from lorimer.synthesis.gate.check import GateResult
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.sources.seeds import SeedSource
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts


@dataclass(frozen=True)
class TaskCheck:
    """A task check holds each task's result, and the split that a run would make of those that pass."""

    results: list[GateResult]
    selection: Selection
    unknown_keys: list[str]
    """A message for each key in the tasks' files that Lorimer does not know."""
    run_problem: str | None
    """Why a run could not start with these tasks, if it could not."""


def check_tasks_for_run(
    locations: Sequence[str], config: Config, progress: Progress, check_lengths: bool
) -> TaskCheck:
    """Check tasks as a run would. `check_lengths` also tests their prompts against the model's context."""
    rollouts = _create_tokenizer_rollouts(config) if check_lengths else None
    with ExitStack() as stack:
        sources = [stack.enter_context(open_tasks(config, location)) for location in locations]
        folders = merge_task_folders(source.folders for source in sources)
        refused_lines = [line for source in sources for line in source.refused]

        if any(source.rows for source in sources):
            usable = _check_rows(sources, config, progress)
            results = [GateResult(task=name, ok=True, problems=[]) for name in usable]
        else:
            results = run_gate(
                order_for_gate(folders, config, progress),
                config.sandbox,
                progress,
                is_eval_only=lambda name, task: is_evaluation_only(task, config),
                has_reward=bool(config.reward.sources),
            )
            usable = {result.task: load_task(folders[result.task]) for result in results if result.ok}
        skipped = [
            SkippedTask(name=result.task, problems=result.problems) for result in results if not result.ok
        ]
        if rollouts:
            usable, too_long = keep_tasks_that_fit(usable, rollouts, progress)
            skipped += too_long
        selection = select_tasks(usable, [*skipped, *refused_lines], config)
        run_problem = selection.explain_shortage(" ".join(locations)) or _find_run_problem(sources[0], config)

    results_by_name = _fail_skipped_tasks(results, selection)
    line_results = [GateResult(task=line.name, ok=False, problems=line.problems) for line in refused_lines]
    return TaskCheck(
        results=[results_by_name[name] for name in folders or results_by_name] + line_results,
        selection=selection,
        unknown_keys=[message for source in sources for message in source.unknown_keys],
        run_problem=run_problem,
    )


def _check_rows(sources: Sequence[SeedSource], config: Config, progress: Progress) -> dict[str, Task]:
    if len(sources) > 1:
        raise InputError("a run takes one file of rows and nothing beside it, so check that file by itself")
    source = sources[0]
    check_held_out_patterns(source.rows, config, progress)
    run_row_gate(source.rows, config.sandbox)
    for notice in source.notices:
        progress.warn(notice)
    return source.rows


def _find_run_problem(source: SeedSource, config: Config) -> str | None:
    """Say why a run would refuse rows. A folder that nothing would score has already failed the gate."""
    try:
        if source.rows:
            check_tasks_suit(source, config)
    except InputError as error:
        return str(error)
    return None


def _create_tokenizer_rollouts(config: Config) -> "Rollouts":
    """Return the run's harnesses with its tokenizer, without loading weights or installing anything."""
    from lorimer.rollout.black_box import BlackBox
    from lorimer.rollout.rollouts import Rollouts
    from lorimer.rollout.samplers import TokenizerOnlySampler

    tokenizer = TokenizerOnlySampler(locate_model(config.model, weights=False))
    harnesses = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    black_boxes = {name: BlackBox(name, recipe, None) for name, recipe in harnesses.recipes.items()}
    return Rollouts(
        tokenizer,
        config.episode,
        config.sandbox,
        black_boxes,
        space=harnesses.space,
        has_white_boxes=harnesses.has_white_boxes,
    )


def _fail_skipped_tasks(results: Sequence[GateResult], selection: Selection) -> dict[str, GateResult]:
    """Return the results by name, with a failure for each task that passed the gate but is skipped later."""
    by_name = {result.task: result for result in results}
    used = {*selection.train, *selection.held_out}
    for skipped in selection.skipped:
        result = by_name.get(skipped.name)
        if result and result.ok and skipped.name not in used:
            by_name[skipped.name] = result.failing("; ".join(skipped.problems))
    return by_name
