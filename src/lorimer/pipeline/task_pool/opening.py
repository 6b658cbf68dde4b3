"""This module opens the tasks that a config names, and refuses settings that cannot work with them."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.reward.checks import check_tasks_can_be_scored
from lorimer.reward.settings import RewardConfig, split_function
from lorimer.runs.names import Goal
from lorimer.tasks.harbor.reader import NEEDS_REWARD, has_tests_folder
from lorimer.tasks.sources.seeds import SeedSource, open_seed_tasks


def open_tasks(
    config: Config,
    location: str | None = None,
    revision: str | None = None,
    variables: Mapping[str, str] = os.environ,
) -> AbstractContextManager[SeedSource]:
    """Open the config's tasks, or those at `location`. The reward's code must not be a shared file."""
    function = config.reward.function
    private_files = [split_function(function)[0]] if function else []
    return open_seed_tasks(location or config.tasks, revision, variables, config.rows, private_files)


def explain_missing_reward(folders: Iterable[Path], reward: RewardConfig) -> str | None:
    """Say so if nothing could score any task. `folders` is empty for rows, which have no tests."""
    if reward.sources or any(map(has_tests_folder, folders)):
        return None
    return f"nothing would score an episode, because the tasks have no tests; {NEEDS_REWARD}"


def check_tasks_suit(source: SeedSource, config: Config, goal: Goal = "train") -> None:
    """Raise InputError if a run with this config could do nothing with these tasks."""
    if source.rows and goal == "synthesize":
        raise InputError("rows cannot be rewritten, because a rewrite needs tests and a solution")

    problem = explain_missing_reward(source.folders.values(), config.reward)
    if problem:
        raise InputError(problem)
    check_tasks_can_be_scored(config.reward, source.rows)

    warm_start = config.warm_start
    if source.rows and goal == "train" and warm_start.demonstrations and not warm_start.teacher.url:
        raise InputError(
            "rows have no solutions to demonstrate; name a warm_start.teacher, "
            "or set warm_start.demonstrations to 0"
        )
