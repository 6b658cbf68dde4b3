"""Which of a user's tasks are trained on, and which are kept for evaluation.

The user may name a task's side. Otherwise a hash of its group, or else of its id, decides, so other
tasks coming and going change nothing. Of a repository's commits, the newest are held out.
Sides are also remembered by id and content, so that a new name, group or share cannot move a task.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.config.whole import Config
from lorimer.core.errors import TaskError
from lorimer.core.records import SkippedTask, SplitName
from lorimer.core.seeds import derive_seed
from lorimer.pipeline.task_pool.commit_order import PlaceInHistory, newest_held_out, place_in_history
from lorimer.pipeline.task_pool.named_split import named_side
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.overlap.corpus import Corpus, HeldOutIndex
from lorimer.tasks.task import Task

_LARGEST_LOT = 2**48
_WORDS: dict[SplitName, str] = {"train": "trained on", "held-out": "held out"}


@dataclass(frozen=True)
class Division:
    """`skipped` would give a held-out task away, or would change sides. `sides` is all to remember."""

    held_out: list[str]
    skipped: list[SkippedTask]
    sides: dict[str, SplitName]


def is_evaluation_only(task: Task, config: Config) -> bool:
    return task.is_benchmark and not (config.train.on_benchmarks and task.has_oracle)


def hold_out(
    tasks: Mapping[str, Task], config: Config, known: Mapping[str, SplitName] | None = None
) -> Division:
    """Divide the tasks. `known` has the sides that earlier runs gave, by mark."""
    known = known or {}
    reserved = [name for name, task in tasks.items() if is_evaluation_only(task, config)]
    named: dict[str, SplitName] = {}
    problems: dict[str, str] = {}
    marks: dict[str, list[str]] = {}
    for name, task in tasks.items():
        if name in reserved:
            continue
        try:
            if side := named_side(name, task, config):
                named[name] = side
            marks[name] = _marks(name, task)
        except TaskError as error:
            problems[name] = str(error)
    places = {
        marks[name][0]: place
        for name in marks
        if name not in named and (place := place_in_history(tasks[name]))
    }
    lots = _draw(marks, known, named, places, config, has_reserved=bool(reserved))

    corpus = Corpus(tasks.values())
    were_trained_on = {name: tasks[name] for name, own in marks.items() if "train" in map(known.get, own)}
    trained = HeldOutIndex(were_trained_on, corpus, "has been trained on")
    sides = dict(known)
    placed: dict[str, SplitName] = {}
    # A seed is placed before its rewrites, and a task that goes with its group before one that opposes it.
    for name in sorted(marks, key=lambda name: (named.get(name) == "train", len(marks[name]))):
        side = named.get(name, lots[marks[name][0]])
        problem = _clash(marks[name], side, sides)
        is_newly_held_out = side == "held-out" and "held-out" not in map(known.get, marks[name][1:])
        if not problem and is_newly_held_out:
            problem = trained.find_problem(tasks[name])
        if problem:
            problems[name] = problem
        else:
            placed[name] = side
            sides |= dict.fromkeys(marks[name], side)

    held_out = [*(name for name in marks if placed.get(name) == "held-out"), *reserved]
    guarded = HeldOutIndex({name: tasks[name] for name in held_out}, corpus)
    for name, side in placed.items():
        if side == "train" and (problem := guarded.find_problem(tasks[name])):
            problems[name] = problem
    skipped = [SkippedTask(name=name, problems=[problem]) for name, problem in problems.items()]
    return Division(held_out, skipped, sides)


def carried_over(
    tasks: Mapping[str, Task], known: Mapping[str, SplitName], gone: Mapping[SplitName, Mapping[str, Task]]
) -> dict[str, SplitName]:
    """A task that seems new, but is the same as one that has gone, is that one edited and renamed."""
    sides = dict(known)
    if not any(gone.values()):
        return sides
    corpus = Corpus(tasks.values())
    pasts = {side: HeldOutIndex(gone[side], corpus) for side in sorted(gone)}
    for name, task in tasks.items():
        marks = _marks(name, task)
        if known.keys().isdisjoint(marks):
            side = next((side for side, past in pasts.items() if past.match(task)), None)
            if side:
                sides[marks[-1]] = side
    return sides


def _clash(marks: list[str], side: SplitName, sides: Mapping[str, SplitName]) -> str | None:
    for mark in marks:
        if sides.get(mark, side) != side:
            return f"it would be {_WORDS[side]}, but its {mark} has been {_WORDS[sides[mark]]}"
    return None


def _marks(name: str, task: Task) -> list[str]:
    """The first decides its side. A rewrite has those of its seed, and of any task that was chained to it."""
    history, group = read_lineage(task.folder), task.metadata.get("group")
    seed = task.metadata.get("id", history[0].parent if history else name)
    partners = [re.sub(r"-[0-9a-f]{8}$", "", one.partner) for one in history if one.partner]
    contents = [hash_task(task.folder), *(one.parent_digest for one in history)]
    ids = [f"id:{one}" for one in (seed, *partners)]
    return [*([] if group is None else [f"group:{group}"]), *ids, *(f"content:{one}" for one in contents)]


def _draw(
    marks: Mapping[str, list[str]],
    known: Mapping[str, SplitName],
    named: Mapping[str, SplitName],
    places: Mapping[str, PlaceInHistory],
    config: Config,
    has_reserved: bool,
) -> dict[str, SplitName]:
    """Return a side for each first mark: the one that it has had, else the one named, else by a hash."""
    past: dict[str, set[SplitName]] = defaultdict(set)
    wished: dict[str, set[SplitName]] = defaultdict(set)
    for name, own in marks.items():
        past[own[0]].update(known[mark] for mark in own if mark in known)
        if name in named:
            wished[own[0]].add(named[name])
    # Where a group's members disagree, "held-out" is the lesser of the two words, and wins.
    lots: dict[str, SplitName] = {first: min(sides) for first, sides in wished.items()}
    lots |= {first: known.get(first) or min(sides) for first, sides in past.items() if sides}
    undecided = past.keys() - lots.keys()
    if config.evaluation.held_out or "held-out" in named.values():
        return lots | dict.fromkeys(undecided, "train")

    new = sorted(
        (derive_seed(config.seed, "holding out", first) / _LARGEST_LOT, first) for first in undecided
    )
    for lot, first in new:
        lots[first] = "held-out" if lot < config.evaluation.held_out_share else "train"
    # If that leaves a side empty, the nearest newcomer goes there.
    if new and "held-out" not in lots.values() and not has_reserved:
        lots[new[0][1]] = "held-out"
    if new and "train" not in lots.values():
        lots[new[-1][1]] = "train"
    return newest_held_out(lots, places, remembered=past.keys() - undecided)
