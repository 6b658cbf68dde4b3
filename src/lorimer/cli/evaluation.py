"""`lorimer eval`."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.live_progress import LiveProgress
from lorimer.cli.output import print_json, print_table
from lorimer.cli.tasks import gate
from lorimer.config_file import build_config
from lorimer.errors import InputError
from lorimer.evaluation.scores import rows
from lorimer.harness.space import Harness
from lorimer.model.source import locate_model
from lorimer.report.results import Score, percent
from lorimer.rollout.episode import Assignment
from lorimer.seeds import derive_seed
from lorimer.stages.model_card import read_card
from lorimer.tasks.harbor import Task, find_tasks, load_task

_SETTINGS = ("seed", "episode", "sandbox")


def evaluate(arguments: Namespace) -> None:
    harnesses = list(dict.fromkeys(Harness.parse(name).name for name in arguments.harness))
    for override in arguments.set:
        if override.partition("=")[0].partition(".")[0].strip() not in _SETTINGS:
            raise InputError(f"--set {override}: eval takes only seed, episode.* and sandbox.*")
    folders = find_tasks(arguments.tasks)
    model = _located(arguments.model)
    card = read_card(model)
    trained_with = card.model_dump(include={"episode", "sandbox"}) if card else {}
    config = build_config({"model": arguments.model, **trained_with}, "eval", arguments.set).config
    progress = LiveProgress()
    if card:
        progress.say("using the episode limits that this model was trained with; --set changes them")
    results = gate(folders, config.sandbox, progress)

    from lorimer.model.policy import Policy
    from lorimer.rollout.local import LocalRollouts

    tasks: dict[str, Task] = {}
    problems = {result.task: "; ".join(result.problems) for result in results if not result.ok}
    if len(problems) < len(results):
        rollouts = LocalRollouts(Policy(model), config.episode, config.sandbox)
        tasks = {name: load_task(folder) for name, folder in folders.items() if name not in problems}
        problems |= {name: why for name, task in tasks.items() if (why := rollouts.why_too_long(task))}
    for name, problem in problems.items():
        progress.warn(f"skipped {name}: {problem}")
    groups = [
        [
            Assignment(name, task, harness, derive_seed(harness), derive_seed(config.seed, harness, name, at))
            for at in range(arguments.attempts)
        ]
        for harness in harnesses
        for name, task in tasks.items()
        if name not in problems
    ]
    if not groups:
        raise InputError(f"{arguments.tasks} holds no usable task")
    total = len(groups) * arguments.attempts
    progress.expect({"evaluation": total})
    with progress.phase("evaluating", "evaluation", total) as advance:
        batch = rollouts.play(groups, advance)
    if batch.dropped:
        progress.warn(f"the infrastructure lost {batch.dropped} episodes, which are not scored")
    table = rows(card.checkpoint if card else "base", batch.episodes, card.seen_harnesses if card else ())
    table.sort(key=lambda row: harnesses.index(row.harness))
    if arguments.json:
        print_json({"evaluations": [row.model_dump() for row in table]})
        return
    scores = [Score.of([one for one in batch.episodes if one.harness == row.harness]) for row in table]
    print_table(
        ["harness", "seen in training", "passed", "rate (95% interval)"],
        [
            [row.harness, "yes" if row.seen else "no", f"{row.passed}/{row.episodes}", percent(score.rate)]
            for row, score in zip(table, scores, strict=True)
        ],
    )


def _located(model: str) -> Path:
    try:
        return locate_model(model)
    except InputError as error:
        raise InputError(f"--model: {error}") from error
