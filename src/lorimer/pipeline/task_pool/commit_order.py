"""Holding out the newest tasks of a repository's history.

The tree of a later commit contains the fixes of earlier ones. So a task may be trained on only if it is older
than every held-out task of its repository.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lorimer.core.records import SplitName
from lorimer.tasks.task import Task


class PlaceInHistory(NamedTuple):
    repository: str
    commit_number: int


def place_in_history(task: Task) -> PlaceInHistory | None:
    """Return what `lorimer tasks import git` recorded. A task with a group goes with that group instead."""
    commit_number = task.metadata.get("commit_number")
    if not isinstance(commit_number, int) or "group" in task.metadata:
        return None
    return PlaceInHistory(str(task.metadata.get("repository")), commit_number)


def newest_held_out(
    sides: Mapping[str, SplitName], places: Mapping[str, PlaceInHistory], remembered: Collection[str]
) -> dict[str, SplitName]:
    """Give each repository's held-out places to its newest tasks. The `remembered` ones keep their sides."""
    histories: dict[str, list[str]] = defaultdict(list)
    for name in sorted(places, key=lambda name: (places[name], name), reverse=True):
        histories[places[name].repository].append(name)

    result = dict(sides)
    for newest_first in histories.values():
        numbers_on: dict[SplitName, list[int]] = defaultdict(list)
        for name in set(newest_first).intersection(remembered):
            numbers_on[sides[name]].append(places[name].commit_number)
        newest_trained = max(numbers_on["train"], default=-math.inf)
        oldest_held_out = min(numbers_on["held-out"], default=math.inf)

        newcomers = [name for name in newest_first if name not in remembered]
        held_out_count = sum(sides[name] == "held-out" for name in newcomers)
        for rank, name in enumerate(newcomers):
            number = places[name].commit_number
            has_a_place = rank < held_out_count and number > newest_trained
            result[name] = "held-out" if has_a_place or number > oldest_held_out else "train"
    return result
