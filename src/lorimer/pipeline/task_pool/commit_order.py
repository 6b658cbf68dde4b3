"""This module holds out the newest tasks of a repository's history.

The tree of a later commit contains the fixes of earlier ones. So a task may be trained on only if it is older
than every held-out task of its repository.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lorimer.core.records.tasks import SplitName
from lorimer.tasks.task import Task


class CommitPosition(NamedTuple):
    """A CommitPosition says where in a repository's history a task was mined."""

    repository: str
    commit_number: int


def read_commit_position(task: Task) -> CommitPosition | None:
    """Return what `lorimer tasks import git` recorded. A task with a group goes with that group instead."""
    commit_number = task.metadata.get("commit_number")
    if task.is_row or not isinstance(commit_number, int) or "group" in task.metadata:
        return None
    return CommitPosition(str(task.metadata.get("repository")), commit_number)


def hold_out_newest(
    splits: Mapping[str, SplitName], positions: Mapping[str, CommitPosition], decided_keys: Collection[str]
) -> dict[str, SplitName]:
    """Return the splits, rearranged so that each repository's held-out tasks are its newest.

    Both mappings are by a task's key. The tasks with `decided_keys` stay where they are.
    """
    histories: dict[str, list[str]] = defaultdict(list)
    for key in sorted(positions, key=lambda key: (positions[key], key), reverse=True):
        histories[positions[key].repository].append(key)

    rearranged = dict(splits)
    for newest_first in histories.values():
        decided_commits: dict[SplitName, list[int]] = defaultdict(list)
        for key in newest_first:
            if key in decided_keys:
                decided_commits[splits[key]].append(positions[key].commit_number)
        newest_trained = max(decided_commits["train"], default=-math.inf)
        oldest_held_out = min(decided_commits["held-out"], default=math.inf)

        new_keys = [key for key in newest_first if key not in decided_keys]
        held_out_count = sum(splits[key] == "held-out" for key in new_keys)
        for rank, key in enumerate(new_keys):
            commit_number = positions[key].commit_number
            is_among_newest = rank < held_out_count and commit_number > newest_trained
            contains_held_out_fix = commit_number > oldest_held_out
            rearranged[key] = "held-out" if is_among_newest or contains_held_out_fix else "train"
    return rearranged
