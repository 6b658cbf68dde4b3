"""This module decides which model-free technique carries out which action.

    action      in depth                                    in breadth
    reduce      a head start, or the solution's opening     a hint of the solution's programs
    increase    distracting files                           a chain with another task
    diversify   other names for its files                   (none)

A rewrite in depth first tries to undo the task's last rewrite, if that went the opposite way.
"""

import random
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Mapping

from lorimer.core.errors import TaskError
from lorimer.core.seeds import make_rng
from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.synthesis.writers.built_in import BuiltInWriter
from lorimer.synthesis.writers.miniwob import list_page_offers, rewrite_page
from lorimer.synthesis.writers.model_free import chaining, hints, varying
from lorimer.synthesis.writers.model_free.head_starts import draft_head_starts
from lorimer.tasks.lineage import UNDO, read_lineage
from lorimer.tasks.task import Task

_MAX_PARTNERS = 2
_OPPOSITE_CHANGE = {"increase": "reduce", "reduce": "increase"}


class ModelFreeWriter:
    """This writer rewrites tasks by rules, and hands built-in tasks to `built_in`.

    Partners for chains come mostly from the first half of the `pool`, which a run sorts easiest first.
    """

    def __init__(self, pool: Mapping[str, Task], built_in: BuiltInWriter, seed: int) -> None:
        self._pool = pool
        self._built_in = built_in
        self._seed = seed
        self._names_by_chain_key: dict[Hashable, list[str]] = defaultdict(list)
        for name, task in pool.items():
            if task.is_rewritable and not task.screen:
                self._names_by_chain_key[chaining.compute_chain_key(task)].append(name)

    def list_offers(self, name: str, task: Task) -> Mapping[Action, RewriteOffer]:
        """Return the rewrites for which some technique applies to this task."""
        if task.screen:  # The techniques here work on files and commands, which a screen does not show.
            return list_page_offers(task)
        built_in_offers = self._built_in.list_offers(task)
        if built_in_offers:
            return built_in_offers
        if not task.is_rewritable:
            return {}

        skills = find_skills(task)
        last_change = _find_last_change(task)
        is_possible = {
            Action("increase", "in_depth"): varying.can_add_distractors(task) or last_change == "reduce",
            Action("reduce", "in_depth"): hints.choose_opening(task) or last_change == "increase",
            Action("reduce", "in_breadth"): hints.choose_programs(task),
            Action("diversify", "in_depth"): varying.list_renamable_files(task),
        }
        offers = {action: RewriteOffer(skills) for action in is_possible if is_possible[action]}

        partner_skills = [find_skills(self._pool[partner]) for partner in self._choose_partners(name, task)]
        if partner_skills:
            # The chain may end up with any of the partners, so only the skills that they share are sure.
            shared_skills = frozenset.intersection(*partner_skills)
            offers[Action("increase", "in_breadth")] = RewriteOffer(skills | shared_skills)
        return offers

    async def write(self, order: Order, desk: Desk) -> None:
        if order.task.screen:
            await rewrite_page(order, desk)
        elif self._built_in.list_offers(order.task):
            await self._built_in.write(order, desk)
        elif order.task.is_rewritable:
            async for draft in self._iter_drafts(order, desk):
                objections = await desk.submit(draft)
                if objections is None:
                    return

    async def _iter_drafts(self, order: Order, desk: Desk) -> AsyncIterator[Draft]:
        """Yield drafts in order of preference. Each is made only after the one before it was rejected."""
        task = order.task
        rng = make_rng(order.seed)
        if order.earlier and _reverses_last_rewrite(order):
            yield Draft(desk.new_folder(order.earlier), UNDO)

        drafts: Iterable[Draft] = ()
        match order.action:
            case ("reduce", "in_depth"):
                async for draft in draft_head_starts(task, desk):
                    yield draft
                drafts = hints.draft_opening_hint(task, desk)
            case ("reduce", "in_breadth"):
                drafts = hints.draft_programs_hint(task, desk)
            case ("increase", "in_depth") if varying.can_add_distractors(task):
                drafts = varying.draft_distractors(task, desk, rng)
            case ("increase", "in_breadth"):
                drafts = self._draft_chains(order, desk, rng)
            case ("diversify", "in_depth"):
                drafts = varying.draft_renamed_files(task, desk, rng)
        for draft in drafts:
            yield draft

    def _draft_chains(self, order: Order, desk: Desk, rng: random.Random) -> Iterator[Draft]:
        for partner in self._choose_partners(order.name, order.task):
            try:
                yield chaining.draft_chain(order.task, partner, self._pool[partner], desk, rng)
            except TaskError as error:
                desk.note_failure(str(error))

    def _choose_partners(self, name: str, task: Task) -> list[str]:
        """Draw tasks that this one can be chained to, and with which it shares no ancestor."""
        chain_key = chaining.compute_chain_key(task)
        if chain_key is None:
            return []
        compatible = self._names_by_chain_key[chain_key]
        easier_half = compatible[: max(len(compatible) // 2, _MAX_PARTNERS + 1)]
        drawn = make_rng(self._seed, name).sample(easier_half, min(len(easier_half), 3 * _MAX_PARTNERS))

        ancestry = _list_ancestry(name, task)
        unrelated = [
            other for other in drawn if ancestry.isdisjoint(_list_ancestry(other, self._pool[other]))
        ]
        return unrelated[:_MAX_PARTNERS]


def _reverses_last_rewrite(order: Order) -> bool:
    change, direction = order.action
    if direction != "in_depth" or change not in _OPPOSITE_CHANGE:
        return False
    return _find_last_change(order.task) == _OPPOSITE_CHANGE[change]


def _find_last_change(task: Task) -> str | None:
    lineage = read_lineage(task.folder)
    return lineage[-1].action if lineage else None


def _list_ancestry(name: str, task: Task) -> set[str]:
    """Return a task's name, and the names of all the tasks that went into it."""
    names = {name}
    for entry in read_lineage(task.folder):
        names.update(filter(None, [entry.parent, entry.partner]))
    return names
