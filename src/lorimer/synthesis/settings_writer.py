"""The writer that needs no model: it makes a built-in task again with other settings and new content."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.tasks.builtin import Settings, settings_of, skills_of, write_task
from lorimer.tasks.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.harbor import Task


@dataclass(frozen=True)
class SettingsWriter:
    max_depth: int = MAX_DEPTH
    max_breadth: int = MAX_BREADTH

    def offers(self, task: Task) -> Mapping[Action, tuple[str, ...]]:
        settings = settings_of(task)
        outcomes = {action: self._apply(settings, action) for action in ACTIONS} if settings else {}
        return {action: skills_of(outcome) for action, outcome in outcomes.items() if outcome}

    def rewrite(self, task: Task, action: Action, seed: int, folder: Path) -> str:
        settings = settings_of(task)
        outcome = self._apply(settings, action) if settings else None
        if outcome is None:
            raise ValueError(f"{action} was not offered for this task")
        outcome = outcome.model_copy(update={"seed": seed})
        write_task(outcome, folder)
        return outcome.name

    def _apply(self, settings: Settings, action: Action) -> Settings | None:
        in_depth = action.direction == "in_depth"
        name, level = ("depth", settings.depth) if in_depth else ("breadth", settings.breadth)
        if action.change == "increase":
            most = self.max_depth if in_depth else self.max_breadth
            return settings.model_copy(update={name: level + 1}) if level < most else None
        if action.change == "reduce":
            return settings.model_copy(update={name: level - 1}) if level else None
        if in_depth:
            return settings
        neighbour = {"first_follow_up": settings.first_follow_up + 1}
        return settings.model_copy(update=neighbour) if level else None
