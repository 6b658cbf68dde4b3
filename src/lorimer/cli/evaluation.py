"""`lorimer eval`."""

from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from lorimer.cli.live_progress import LiveProgress
from lorimer.cli.model_settings import located, settings_for
from lorimer.cli.output import print_json, print_table
from lorimer.cli.tasks import gate
from lorimer.errors import HarnessTooLarge, InputError
from lorimer.evaluation.scores import rows
from lorimer.harness.names import compact_form, load_recipes, name_of
from lorimer.report.results import Score, percent
from lorimer.rollout.black_box import BlackBox, install_black_boxes
from lorimer.rollout.episode import Assignment
from lorimer.seeds import derive_seed
from lorimer.stages.model_card import read_card
from lorimer.tasks.harbor import Task, find_tasks, load_task

if TYPE_CHECKING:
    from lorimer.rollout.rollouts import Rollouts

_SETTINGS = ("seed", "episode", "sandbox")


def evaluate(arguments: Namespace) -> None:
    load_recipes(arguments.harness)  # a mistake is refused before the model loads
    folders = find_tasks(arguments.tasks)
    model = located(arguments.model)
    card = read_card(model)
    trained_with = card.model_dump(include={"episode", "sandbox"}) if card else {}
    config = settings_for("eval", arguments, _SETTINGS, trained_with)
    progress = LiveProgress()
    if card:
        progress.say("using the episode limits that this model was trained with; --set changes them")
    results = gate(folders, config.sandbox, progress, are_exams=True)

    from lorimer.model.policy import Policy
    from lorimer.rollout.rollouts import Rollouts
    from lorimer.rollout.samplers import InProcess

    tasks: dict[str, Task] = {}
    problems = {result.task: "; ".join(result.problems) for result in results if not result.ok}
    if len(problems) < len(results):
        rollouts = Rollouts(InProcess(Policy(model)), config.episode, config.sandbox)
        tasks = {name: load_task(folder) for name, folder in folders.items() if name not in problems}
        problems |= {name: why for name, task in tasks.items() if (why := rollouts.why_too_long(task))}
    for name, problem in problems.items():
        progress.warn(f"skipped {name}: {problem}")
    tasks = {name: task for name, task in tasks.items() if name not in problems}
    if not tasks:
        raise InputError(f"{arguments.tasks} holds no usable task")
    harnesses, rollouts = _tried(arguments.harness, rollouts, next(iter(tasks.values())), progress)
    groups = [
        [
            Assignment(name, task, harness, derive_seed(harness), derive_seed(config.seed, harness, name, at))
            for at in range(arguments.attempts)
        ]
        for harness in harnesses
        for name, task in tasks.items()
    ]
    total = len(groups) * arguments.attempts
    progress.expect({"evaluation": total})
    with progress.phase("evaluating", "evaluation", total) as advance:
        batch = rollouts.play(groups, advance)
    if batch.dropped:
        progress.warn(batch.loss_notice)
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


def _tried(
    typed: list[str], rollouts: "Rollouts", task: Task, progress: LiveProgress
) -> tuple[list[str], "Rollouts"]:
    """Tries each harness once. A stock profile that was not asked for by name gives way if it is too long."""
    names: list[str] = []
    boxes: dict[str, BlackBox] = {}
    pending = list(dict.fromkeys(typed))
    while pending:
        text = pending.pop(0)
        box = install_black_boxes(load_recipes([text]), progress.say)
        try:
            replace(rollouts, black_boxes=box).try_harnesses(task)
        except HarnessTooLarge:
            if not (compact := compact_form(text)):
                raise
            progress.warn(
                f"the stock prompt of {name_of(text)} does not fit in {rollouts.context_tokens} tokens "
                f"(episode.context_tokens, or the model's limit), so {compact} is scored instead"
            )
            pending.insert(0, compact)
        else:
            names.append(name_of(text))
            boxes |= box
    return list(dict.fromkeys(names)), replace(rollouts, black_boxes=boxes)
