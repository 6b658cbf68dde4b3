"""The writer that needs no model: it makes a built-in task again with other settings and new content."""

from collections.abc import Mapping
from pathlib import Path

from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.tasks.builtin import Settings, settings_of, skills_of, write_task
from lorimer.tasks.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.harbor import Task


class SettingsWriter:
    def offers(self, task: Task) -> Mapping[Action, tuple[str, ...]]:
        settings = settings_of(task)
        outcomes = {action: _apply(settings, action) for action in ACTIONS} if settings else {}
        return {action: skills_of(outcome) for action, outcome in outcomes.items() if outcome}

    def rewrite(self, task: Task, action: Action, seed: int, folder: Path) -> str:
        settings = settings_of(task)
        outcome = _apply(settings, action) if settings else None
        if outcome is None:
            raise ValueError(f"{action} was not offered for this task")
        outcome = outcome.model_copy(update={"seed": seed})
        write_task(outcome, folder)
        return outcome.name


def _apply(settings: Settings, action: Action) -> Settings | None:
    step = {"increase": 1, "reduce": -1, "diversify": 0}[action.change]
    if action.direction == "in_depth":
        depth = settings.depth + step
        return settings.model_copy(update={"depth": depth}) if 0 <= depth <= MAX_DEPTH else None
    if action.change == "diversify":
        moved = {"first_follow_up": settings.first_follow_up + 1}
        return settings.model_copy(update=moved) if settings.breadth else None
    breadth = settings.breadth + step
    return settings.model_copy(update={"breadth": breadth}) if 0 <= breadth <= MAX_BREADTH else None
