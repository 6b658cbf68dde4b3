"""This module rewrites a built-in task by generating it again, with another difficulty and new content."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH
from lorimer.tasks.builtin.generator import BuiltinSpec, list_skills, read_builtin_spec, write_task
from lorimer.tasks.task import Task

# New content can come out the same as another task's, so the writer tries a few seeds.
_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class BuiltInWriter:
    """This writer moves a built-in task's depth or breadth by one, between 0 and the maximum."""

    max_depth: int = MAX_DEPTH
    max_breadth: int = MAX_BREADTH

    def list_offers(self, task: Task) -> Mapping[Action, RewriteOffer]:
        """Return the rewrites that are possible. A task that is not built in has none."""
        spec = read_builtin_spec(task)
        if spec is None:
            return {}
        offers = {}
        for action in ACTIONS:
            new_spec = self._apply_action(spec, action)
            if new_spec:
                offers[action] = RewriteOffer(frozenset(list_skills(new_spec)))
        return offers

    async def write(self, order: Order, desk: Desk) -> None:
        spec = read_builtin_spec(order.task)
        new_spec = self._apply_action(spec, order.action) if spec else None
        if new_spec is None:
            return
        for seed in range(order.seed, order.seed + _MAX_ATTEMPTS):
            seeded_spec = new_spec.model_copy(update={"seed": seed})
            folder = desk.new_folder()
            write_task(seeded_spec, folder)
            objections = await desk.submit(Draft(folder, technique="settings", name=seeded_spec.name))
            if objections is None:
                return

    def _apply_action(self, spec: BuiltinSpec, action: Action) -> BuiltinSpec | None:
        """Return the spec after an action, or None if the action is not possible."""
        is_in_depth = action.direction == "in_depth"
        if action.change == "diversify":
            if is_in_depth:
                return spec  # The new seed alone gives it other content.
            if spec.breadth == 0:
                return None  # It has no follow-up to exchange.
            return spec.model_copy(update={"first_follow_up": spec.first_follow_up + 1})

        field = "depth" if is_in_depth else "breadth"
        level = spec.depth if is_in_depth else spec.breadth
        max_level = self.max_depth if is_in_depth else self.max_breadth
        if action.change == "increase":
            return spec.model_copy(update={field: level + 1}) if level < max_level else None
        return spec.model_copy(update={field: level - 1}) if level > 0 else None
