"""This module decides which of a user's tasks are trained on, and which are held out for evaluation.

A task that was once held out must never be trained on, nor the reverse. So each task has several keys: its
group, its id and its content. A run remembers the split of every key, and a task keeps its split for as long
as one of its keys stays the same.

A new task goes where the user says. Otherwise a hash of its first key decides, so that adding or removing
other tasks does not move it. Among the commits of one repository, the newest are held out.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.config.whole import Config
from lorimer.core.errors import TaskError
from lorimer.core.records.tasks import SkippedTask, SplitName
from lorimer.core.seeds import derive_seed
from lorimer.pipeline.task_pool.commit_order import CommitPosition, hold_out_newest, read_commit_position
from lorimer.pipeline.task_pool.named_split import read_named_split
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.overlap.corpus import Corpus, HeldOutIndex
from lorimer.tasks.rows.fields import get_field
from lorimer.tasks.rows.prompts import hash_prompt
from lorimer.tasks.rows.row_set import get_row_id
from lorimer.tasks.task import Task

# derive_seed returns integers below this bound.
_SEED_RANGE = 2**48
_PROMPT_KEY = "prompt:"
_PARTICIPLES: dict[SplitName, str] = {"train": "trained on", "held-out": "held out"}


@dataclass(frozen=True)
class SplitAssignment:
    """A SplitAssignment names the held-out and the skipped tasks. All the others are trained on."""

    held_out: list[str]
    skipped: list[SkippedTask]
    """These tasks would leak a held-out task, or would move from one split to the other."""
    split_by_key: dict[str, SplitName]
    """The next run must remember the split of these keys."""


def is_evaluation_only(task: Task, config: Config) -> bool:
    """Tell whether the task belongs to a benchmark that the run may not train on."""
    may_train_on_benchmark = config.train.on_benchmarks and task.has_oracle
    return task.is_benchmark and not may_train_on_benchmark


def assign_splits(
    tasks: Mapping[str, Task], config: Config, remembered: Mapping[str, SplitName] | None = None
) -> SplitAssignment:
    """Assign each task to a split. `remembered` has the split that earlier runs gave to each key."""
    remembered = _follow_renumbered_rows(tasks, remembered) if remembered else {}
    benchmark_tasks = [name for name, task in tasks.items() if is_evaluation_only(task, config)]

    named_splits: dict[str, SplitName] = {}
    keys: dict[str, list[str]] = {}
    problems: dict[str, str] = {}
    for name, task in tasks.items():
        if name in benchmark_tasks:
            continue
        try:
            named_split = read_named_split(name, task, config)
            if named_split:
                named_splits[name] = named_split
            keys[name] = _list_keys(name, task)
        except TaskError as error:
            problems[name] = str(error)

    proposed = _propose_splits(tasks, keys, remembered, named_splits, config, bool(benchmark_tasks))

    corpus = Corpus(tasks.values())
    trained_before = {name: tasks[name] for name in keys if _has_split(keys[name], "train", remembered)}
    trained_index = HeldOutIndex(trained_before, corpus, "has been trained on")

    def priority(name: str) -> tuple[bool, bool, int]:
        """Put a seed before its rewrites, and a task that follows its group before one that opposes it.

        A row that the user holds out comes first of all, so that any other with its prompt gives way.
        """
        is_held_out_row = tasks[name].is_row and named_splits.get(name) == "held-out"
        return not is_held_out_row, named_splits.get(name) == "train", len(keys[name])

    split_by_key = dict(remembered)
    assigned: dict[str, SplitName] = {}
    for name in sorted(keys, key=priority):
        first_key, *other_keys = keys[name]
        split = named_splits.get(name, proposed[first_key])
        problem = _find_conflict(keys[name], split, split_by_key)
        is_newly_held_out = split == "held-out" and not _has_split(other_keys, "held-out", remembered)
        if not problem and is_newly_held_out:
            problem = trained_index.find_problem(tasks[name])
        if problem:
            problems[name] = problem
        else:
            assigned[name] = split
            split_by_key |= dict.fromkeys(keys[name], split)

    held_out = [name for name in keys if assigned.get(name) == "held-out"] + benchmark_tasks
    held_out_index = HeldOutIndex({name: tasks[name] for name in held_out}, corpus)
    for name, split in assigned.items():
        leak = held_out_index.find_problem(tasks[name]) if split == "train" else None
        if leak:
            problems[name] = leak

    skipped = [
        SkippedTask(name=name, problems=[tasks[name].locate(problem)]) for name, problem in problems.items()
    ]
    return SplitAssignment(held_out, skipped, split_by_key)


def recognize_renamed_tasks(
    tasks: Mapping[str, Task],
    remembered: Mapping[str, SplitName],
    withdrawn: Mapping[SplitName, Mapping[str, Task]],
) -> dict[str, SplitName]:
    """Return the remembered splits, with those of tasks that were both edited and renamed.

    Such a task has no key left in common with its old self. It is recognised as a near-duplicate of a task
    that has been withdrawn since the last run.
    """
    split_by_key = dict(remembered)
    if not any(withdrawn.values()):
        return split_by_key

    corpus = Corpus(tasks.values())
    indexes = {split: HeldOutIndex(withdrawn[split], corpus) for split in sorted(withdrawn)}
    for name, task in tasks.items():
        keys = _list_keys(name, task)
        if any(key in remembered for key in keys):
            continue
        for split, index in indexes.items():
            if index.match(task):
                split_by_key[keys[-1]] = split
                break
    return split_by_key


def _follow_renumbered_rows(
    tasks: Mapping[str, Task], remembered: Mapping[str, SplitName]
) -> dict[str, SplitName]:
    """Return the remembered splits, in which the id of each known row has the split of its prompt.

    An id is often just a row's number, which passes to another row when the file is made again.
    """
    split_by_key = dict(remembered)
    for name, task in tasks.items():
        if task.is_row and get_row_id(task.metadata):
            split = remembered.get(_PROMPT_KEY + hash_prompt(task.instruction))
            if split:
                split_by_key[f"id:{name}"] = split
    return split_by_key


def _list_keys(name: str, task: Task) -> list[str]:
    """Return the keys by which a task is recognised. The first of them decides the split of a new task.

    A rewrite also has the keys of its seed, and of any task that was chained to it.
    """
    if task.is_row:
        return _list_row_keys(name, task)

    lineage = read_lineage(task.folder)
    keys = []

    group = task.metadata.get("group")
    if group is not None:
        keys.append(f"group:{group}")

    seed_name = lineage[0].parent if lineage else name
    keys.append(f"id:{task.metadata.get('id', seed_name)}")
    for rewrite in lineage:
        if rewrite.partner:
            partner_name = re.sub(r"-[0-9a-f]{8}$", "", rewrite.partner)
            keys.append(f"id:{partner_name}")

    keys.append(f"content:{hash_task(task.folder)}")
    keys += [f"content:{rewrite.parent_digest}" for rewrite in lineage]
    return keys


def _list_row_keys(name: str, task: Task) -> list[str]:
    """Return a row's keys. Its prompt comes before its id, so that rows which ask the same share a split."""
    group = get_field(task.metadata, "group")
    keys = [] if group is None else [f"group:{group}"]
    keys.append(_PROMPT_KEY + hash_prompt(task.instruction))
    if get_row_id(task.metadata):
        keys.append(f"id:{name}")
    return keys


def _has_split(keys: list[str], split: SplitName, split_by_key: Mapping[str, SplitName]) -> bool:
    return any(split_by_key.get(key) == split for key in keys)


def _find_conflict(keys: list[str], split: SplitName, split_by_key: Mapping[str, SplitName]) -> str | None:
    """Say why a task cannot go to this split, if one of its keys is already in the other."""
    for key in keys:
        earlier_split = split_by_key.get(key, split)
        if earlier_split != split:
            label = "prompt" if key.startswith(_PROMPT_KEY) else key
            return (
                f"it would be {_PARTICIPLES[split]}, but its {label} has been {_PARTICIPLES[earlier_split]}"
            )
    return None


def _propose_splits(
    tasks: Mapping[str, Task],
    keys: Mapping[str, list[str]],
    remembered: Mapping[str, SplitName],
    named_splits: Mapping[str, SplitName],
    config: Config,
    has_benchmark_tasks: bool,
) -> dict[str, SplitName]:
    """Return a split for each first key: the remembered one, else the named one, else one from a hash."""
    earlier_splits: dict[str, set[SplitName]] = defaultdict(set)
    requested_splits: dict[str, set[SplitName]] = defaultdict(set)
    commit_positions: dict[str, CommitPosition] = {}
    for name, task_keys in keys.items():
        first_key = task_keys[0]
        earlier_splits[first_key].update(remembered[key] for key in task_keys if key in remembered)
        if name in named_splits:
            requested_splits[first_key].add(named_splits[name])
            continue
        position = read_commit_position(tasks[name])
        if position:
            commit_positions[first_key] = position

    proposed = {key: _prefer_held_out(splits) for key, splits in requested_splits.items()}
    for key, splits in earlier_splits.items():
        if splits:
            proposed[key] = remembered.get(key) or _prefer_held_out(splits)
    decided_keys = set(proposed)
    new_keys = earlier_splits.keys() - decided_keys

    user_names_held_out_tasks = config.evaluation.held_out or "held-out" in named_splits.values()
    if user_names_held_out_tasks:
        return proposed | dict.fromkeys(new_keys, "train")

    draws = {key: derive_seed(config.seed, "holding out", key) / _SEED_RANGE for key in new_keys}
    lowest_first = sorted(new_keys, key=lambda key: (draws[key], key))
    for key in lowest_first:
        proposed[key] = "held-out" if draws[key] < config.evaluation.held_out_share else "train"

    # If a split is still empty, it gets the new key whose draw came nearest.
    if new_keys and "held-out" not in proposed.values() and not has_benchmark_tasks:
        proposed[lowest_first[0]] = "held-out"
    if new_keys and "train" not in proposed.values():
        proposed[lowest_first[-1]] = "train"
    return hold_out_newest(proposed, commit_positions, decided_keys)


def _prefer_held_out(splits: set[SplitName]) -> SplitName:
    """Settle a disagreement between the tasks of one group."""
    return "held-out" if "held-out" in splits else "train"
