"""Rewriting a built-in task: it is made again with other settings and new content."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.builtin.generator import BuiltinSpec, list_skills, read_builtin_spec, write_task
from lorimer.tasks.task import Task

_TRIES = 3


@dataclass(frozen=True)
class BuiltInWriter:
    max_depth: int = MAX_DEPTH
    max_breadth: int = MAX_BREADTH

    def offers(self, name: str, task: Task) -> Mapping[Action, RewriteOffer]:
        settings = read_builtin_spec(task)
        outcomes = {action: self._apply(settings, action) for action in ACTIONS} if settings else {}
        return {
            action: RewriteOffer(frozenset(list_skills(outcome)))
            for action, outcome in outcomes.items()
            if outcome
        }

    async def write(self, order: Order, desk: Desk) -> None:
        """New content can come out the same as another task's, so it has a few tries."""
        settings = read_builtin_spec(order.task)
        outcome = self._apply(settings, order.action) if settings else None
        for seed in range(order.seed, order.seed + _TRIES):
            if outcome is None:
                return
            outcome = outcome.model_copy(update={"seed": seed})
            write_task(outcome, folder := desk.new_folder())
            if await desk.submit(Draft(folder, "settings", outcome.name)) is None:
                return

    def _apply(self, settings: BuiltinSpec, action: Action) -> BuiltinSpec | None:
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
