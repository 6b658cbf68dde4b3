"""Which technique carries out which action."""

from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping

from lorimer.core.errors import TaskError
from lorimer.core.seeds import make_rng
from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.synthesis.writers.built_in import BuiltInWriter
from lorimer.synthesis.writers.model_free import chaining, hints, varying
from lorimer.synthesis.writers.model_free.head_starts import head_starts
from lorimer.tasks.lineage import UNDO, read_lineage
from lorimer.tasks.task import Task

_PARTNERS = 2
_OPPOSITE = {"increase": "reduce", "reduce": "increase"}


class ModelFreeWriter:
    def __init__(self, pool: Mapping[str, Task], built_in: BuiltInWriter, seed: int) -> None:
        """Partners for chains come from the `pool`, and mostly from its start."""
        self._pool, self._built_in, self._seed = pool, built_in, seed
        self._kin: dict[Hashable, list[str]] = defaultdict(list)
        for name, task in pool.items():
            if task.has_oracle:
                self._kin[chaining.kinship(task)].append(name)

    def offers(self, name: str, task: Task) -> Mapping[Action, RewriteOffer]:
        if own := self._built_in.offers(name, task):
            return own
        if not task.has_oracle:
            return {}
        skills, partners = find_skills(task), self._partners(name, task)
        possible = {
            Action("increase", "in_depth"): varying.can_distract(task) or _last_change(task) == "reduce",
            Action("reduce", "in_depth"): hints.opening_of(task) or _last_change(task) == "increase",
            Action("reduce", "in_breadth"): hints.programs_to_name(task),
            Action("diversify", "in_depth"): varying.list_renamable_files(task),
        }
        offers = {action: RewriteOffer(skills) for action, is_possible in possible.items() if is_possible}
        if partners:
            sure = frozenset.intersection(*(find_skills(self._pool[partner]) for partner in partners))
            offers[Action("increase", "in_breadth")] = RewriteOffer(skills | sure)
        return offers

    async def write(self, order: Order, desk: Desk) -> None:
        if self._built_in.offers(order.name, order.task):
            await self._built_in.write(order, desk)
        elif order.task.has_oracle:
            async for draft in self._drafts(order, desk):
                if await desk.submit(draft) is None:
                    return

    async def _drafts(self, order: Order, desk: Desk) -> AsyncIterator[Draft]:
        task, rng, (change, direction) = order.task, make_rng(order.seed), order.action
        if order.earlier and direction == "in_depth" and _last_change(task) == _OPPOSITE.get(change, ""):
            yield Draft(desk.new_folder(order.earlier), UNDO)
        drafts: Iterable[Draft] = ()
        if order.action == ("reduce", "in_depth"):
            async for draft in head_starts(task, desk):
                yield draft
            drafts = hints.with_opening(task, desk)
        elif change == "reduce":
            drafts = hints.with_programs(task, desk)
        elif order.action == ("increase", "in_depth"):
            drafts = varying.with_distractors(task, desk, rng) if varying.can_distract(task) else ()
        elif order.action == ("diversify", "in_depth"):
            drafts = varying.with_other_names(task, desk, rng)
        elif change == "increase":
            for partner in self._partners(order.name, task):
                try:
                    yield chaining.chained(task, partner, self._pool[partner], desk, rng)
                except TaskError as error:
                    desk.note_failure(str(error))
        for draft in drafts:
            yield draft

    def _partners(self, name: str, task: Task) -> list[str]:
        if (kinship := chaining.kinship(task)) is None:
            return []
        kin, own = self._kin[kinship], _family(name, task)
        first = kin[: max(len(kin) // 2, _PARTNERS + 1)]
        drawn = make_rng(self._seed, name).sample(first, min(len(first), 3 * _PARTNERS))
        return [other for other in drawn if own.isdisjoint(_family(other, self._pool[other]))][:_PARTNERS]


def _last_change(task: Task) -> str | None:
    return history[-1].action if (history := read_lineage(task.folder)) else None


def _family(name: str, task: Task) -> set[str]:
    return {
        name,
        *(one for descent in read_lineage(task.folder) for one in (descent.parent, descent.partner) if one),
    }
