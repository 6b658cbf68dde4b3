"""`lorimer tasks check`: the gate, and then all else that a run would decide about the tasks."""

import asyncio
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cli.model_settings import settings_for
from lorimer.config.loading import load_config
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.progress import Progress
from lorimer.core.records import SkippedTask
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.task_pool.holding_out import is_evaluation_only
from lorimer.pipeline.task_pool.selection import Selection, in_gate_order, select, that_fit
from lorimer.sandbox.local import LocalSandboxes
from lorimer.synthesis.gate.check import GateResult, check_tasks, summarize_warnings
from lorimer.tasks.builtin.settings import BUILTIN
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.sources.seeds import SeedSource, open_seed_tasks
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts

_SECTIONS = ("sandbox", "evaluation", "episode", "harness", "train", "seed")
_MOST_NAMES = 10
_LINES_OF_OUTPUT = 15


def check(arguments: Namespace) -> int:
    progress = LiveProgress()
    config = _config(arguments)
    locations = arguments.paths or [config.tasks]
    rollouts = _rollouts(config) if arguments.model or arguments.config else None
    with ExitStack() as stack:
        sources = [stack.enter_context(open_seed_tasks(location)) for location in locations]
        folders = _folders_of(sources)
        refused = [line for seeds in sources for line in seeds.refused]
        unknown_keys = [message for seeds in sources for message in seeds.unknown_keys]
        results = _gate(in_gate_order(folders, config, progress), config, progress)
        passed = {result.task: load_task(folders[result.task]) for result in results if result.ok}
        fitting, too_long = that_fit(passed, rollouts, progress) if rollouts else (passed, [])
        failed = [SkippedTask(name=one.task, problems=one.problems) for one in results if not one.ok]
        selection = select(fitting, [*failed, *too_long, *refused], config)

    results = _with_later_problems(results, list(folders), selection, refused)
    too_few = selection.why_too_few(" ".join(locations))
    _say_split(selection, progress)
    for message in unknown_keys:
        progress.warn(message)
    if too_few:
        progress.warn(f"a run would stop: {too_few}")
    if arguments.json:
        split = {"train": selection.train, "held_out": selection.held_out, "benchmarks": selection.reserved}
        print_json({"tasks": [one.model_dump() for one in results], "split": split, "run_problem": too_few})
    else:
        _print_results(results)
    # Without a config, the tasks may well be a few of many.
    return 1 if selection.skipped or unknown_keys or (too_few and arguments.config) else 0


def _config(arguments: Namespace) -> Config:
    if arguments.config:
        given = {"model": arguments.model, "tasks": arguments.paths[0] if arguments.paths else None}
        overrides = [f"{key}={value}" for key, value in given.items() if value]
        config = load_config(arguments.config, [*arguments.set, *overrides]).config
        if config.tasks == BUILTIN and not arguments.paths:
            raise InputError(f"{arguments.config} names no tasks of your own; give their PATH too")
        return config
    if not arguments.paths:
        raise InputError("give the PATH of the tasks, or a --config that names them")
    return settings_for("tasks check", arguments, _SECTIONS, {"tasks": arguments.paths[0]})


def _rollouts(config: Config) -> "Rollouts":
    """Return the run's harnesses with its tokenizer, without loading weights or installing anything."""
    from lorimer.rollout.black_box import BlackBox
    from lorimer.rollout.rollouts import Rollouts
    from lorimer.rollout.samplers import TokenizerOnlySampler

    tokenizer = TokenizerOnlySampler(locate_model(config.model, weights=False))
    roster = resolve_harnesses(config.harness, config.seed, config.promotion.targets)
    boxes = {name: BlackBox(name, recipe, None) for name, recipe in roster.recipes.items()}
    return Rollouts(tokenizer, config.episode, config.sandbox, boxes, space=roster.space)


def _folders_of(sources: Sequence[SeedSource]) -> dict[str, Path]:
    """Return the tasks' folders by name. A task whose name is taken goes by its path."""
    folders: dict[str, Path] = {}
    for seeds in sources:
        for name, folder in seeds.folders.items():
            is_taken = name in folders and not folders[name].samefile(folder)
            folders[str(folder) if is_taken else name] = folder
    return folders


def _gate(folders: Mapping[str, Path], config: Config, progress: Progress) -> list[GateResult]:
    sandboxes = LocalSandboxes(config.sandbox)
    asyncio.run(sandboxes.check())

    def is_eval_only(name: str, task: Task) -> bool:
        return is_evaluation_only(task, config)

    with progress.phase("checking tasks", "gate", len(folders)) as advance:
        checks = check_tasks(
            folders, sandboxes, advance, is_eval_only=is_eval_only, sandbox_config=config.sandbox
        )
        results = asyncio.run(checks)
    for warning in summarize_warnings(results):
        progress.warn(warning)
    return results


def _with_later_problems(
    results: Sequence[GateResult], order: Sequence[str], selection: Selection, refused: Sequence[SkippedTask]
) -> list[GateResult]:
    """Fail each task that passed the gate but is skipped, and add the lines that made no task."""
    by_name = {result.task: result for result in results}
    used = {*selection.train, *selection.held_out}
    for skipped in selection.skipped:
        result = by_name.get(skipped.name)
        if result and result.ok and skipped.name not in used:
            by_name[skipped.name] = result.failing("; ".join(skipped.problems))
    lines = [GateResult(task=line.name, ok=False, problems=line.problems) for line in refused]
    return [*(by_name[name] for name in order), *lines]


def _say_split(selection: Selection, progress: Progress) -> None:
    progress.say(f"tasks: {selection.sizes}")
    if selection.benchmark_notice:
        progress.say(selection.benchmark_notice)
    if selection.held_out:
        names = ", ".join(selection.held_out[:_MOST_NAMES])
        others = len(selection.held_out) - _MOST_NAMES
        progress.say(f"held out: {names}" + (f" and {others} more, which --json lists" if others > 0 else ""))


def _print_results(results: Sequence[GateResult]) -> None:
    failed = [result for result in results if not result.ok]
    for result in failed:
        print(escape_unprintable(f"{result.task}: {'; '.join(result.problems)}"))
        tests_output = result.output.partition("\ntests:\n")[2]
        for line in tests_output.strip().splitlines()[-_LINES_OF_OUTPUT:]:
            print(escape_unprintable(f"    {line}"))
    print(f"{len(results) - len(failed)} of {format_count(len(results), 'task')} ok")
