"""Which of a user's tasks are trained on, and which are kept for evaluation.

A hash of its group, or else of its id, decides, so other tasks coming and going change nothing. Sides are
also remembered by id and content, so that a new name, group or share cannot move a task.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.config import Config
from lorimer.records import Side, SkippedTask
from lorimer.seeds import derive_seed
from lorimer.tasks.contents import task_digest
from lorimer.tasks.harbor import Task
from lorimer.tasks.lineage import lineage_of
from lorimer.tasks.overlap import HeldOut

_LARGEST_LOT = 2**48


@dataclass(frozen=True)
class Division:
    """`skipped` would give a held-out task away, or have been trained on. `sides` is all to remember."""

    held_out: list[str]
    skipped: list[SkippedTask]
    sides: dict[str, Side]


def is_evaluation_only(task: Task, config: Config) -> bool:
    return task.is_benchmark and not (config.train.on_benchmarks and task.has_oracle)


def hold_out(tasks: Mapping[str, Task], config: Config, known: Mapping[str, Side] | None = None) -> Division:
    known = known or {}
    reserved = [name for name, task in tasks.items() if is_evaluation_only(task, config)]
    marks = {name: _marks(name, task) for name, task in tasks.items() if name not in reserved}
    lots, sides = _draw(marks, known, config, has_reserved=bool(reserved)), dict(known)
    trained = HeldOut(
        {name: tasks[name] for name, own in marks.items() if "train" in map(known.get, own)},
        "has been trained on",
    )
    placed: dict[str, Side] = {}
    problems: dict[str, str | None] = {}
    for name in sorted(marks, key=lambda name: len(marks[name])):  # a seed before its rewrites
        side = lots[marks[name][0]]
        if clash := next((mark for mark in marks[name] if sides.get(mark, side) != side), None):
            problems[name] = f"it would be {_WORDS[side]}, but its {clash} has been {_WORDS[sides[clash]]}"
        elif (
            side == "held-out"
            and "held-out" not in map(known.get, marks[name][1:])
            and (why := trained.problem_with(tasks[name]))
        ):
            problems[name] = why
        else:
            placed[name] = side
            sides |= dict.fromkeys(marks[name], side)
    held_out = [*(name for name in marks if placed.get(name) == "held-out"), *reserved]
    guarded = HeldOut({name: tasks[name] for name in held_out})
    problems |= {name: guarded.problem_with(tasks[name]) for name, side in placed.items() if side == "train"}
    return Division(
        held_out, [SkippedTask(name=name, problems=[why]) for name, why in problems.items() if why], sides
    )


_WORDS: dict[Side, str] = {"train": "trained on", "held-out": "held out"}


def carried_over(
    tasks: Mapping[str, Task], known: Mapping[str, Side], gone: Mapping[Side, Mapping[str, Task]]
) -> dict[str, Side]:
    """A task that seems new, but is nearly one that has gone, is that one edited and renamed."""
    sides, pasts = dict(known), {side: HeldOut(own) for side, own in sorted(gone.items())}
    for name, task in tasks.items() if any(gone.values()) else ():
        marks = _marks(name, task)
        if known.keys().isdisjoint(marks) and (
            side := next((one for one in pasts if pasts[one].match(task)), None)
        ):
            sides[marks[-1]] = side
    return sides


def _marks(name: str, task: Task) -> list[str]:
    """The first decides its side. A rewrite has those of its seed, and of any task that was chained to it."""
    history, group = lineage_of(task.folder), task.metadata.get("group")
    seed = task.metadata.get("id", history[0].parent if history else name)
    partners = [re.sub(r"-[0-9a-f]{8}$", "", one.partner) for one in history if one.partner]
    contents = [task_digest(task.folder), *(one.parent_digest for one in history)]
    ids = [f"id:{one}" for one in (seed, *partners)]
    return [*([] if group is None else [f"group:{group}"]), *ids, *(f"content:{one}" for one in contents)]


def _draw(
    marks: Mapping[str, list[str]], known: Mapping[str, Side], config: Config, has_reserved: bool
) -> dict[str, Side]:
    """By first mark. If that leaves a side empty, the nearest newcomer goes there."""
    past: dict[str, set[Side]] = defaultdict(set)
    for own in marks.values():
        past[own[0]].update(known[mark] for mark in own if mark in known)
    lots: dict[str, Side] = {first: known.get(first) or min(sides) for first, sides in past.items() if sides}
    new = sorted(
        (derive_seed(config.seed, "holding out", first) / _LARGEST_LOT, first)
        for first in past.keys() - lots.keys()
    )
    for lot, first in new:
        lots[first] = "held-out" if lot < config.evaluation.held_out_share else "train"
    if new and "held-out" not in lots.values() and not has_reserved:
        lots[new[0][1]] = "held-out"
    if new and "train" not in lots.values():
        lots[new[-1][1]] = "train"
    return lots
