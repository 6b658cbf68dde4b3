"""This module finds mistakes in a reward before any episode has run."""

from collections.abc import Callable, Mapping

from lorimer.core.errors import InputError
from lorimer.core.wording import format_list
from lorimer.reward.function.code import RewardCode, read_reward_code
from lorimer.reward.function.scorer import check_function_loads
from lorimer.reward.judge.scorer import find_task_problem
from lorimer.reward.matching.scorer import find_answer_problem
from lorimer.reward.settings import RewardConfig
from lorimer.tasks.task import Task


def load_function(config: RewardConfig, warn: Callable[[str], None]) -> RewardCode | None:
    """Return the files of the config's function, if it has one. Raise InputError if they do not load."""
    code = read_reward_code(config)
    if code is None:
        return None
    check_function_loads(code, config)
    if code.left_behind:
        warn(
            f"the reward function's code names {format_list(list(code.left_behind))}, but it runs in a copy "
            "of its files; list in reward.files whatever it reads"
        )
    return code


def check_tasks_can_be_scored(config: RewardConfig, tasks: Mapping[str, Task]) -> None:
    """Raise InputError if the match or the judge lacks what it needs of any of these tasks."""
    problems = {}
    for name, task in tasks.items():
        problem = _find_problem(config, task)
        if problem:
            problems[name] = task.locate(problem)
    if problems:
        name, problem = next(iter(problems.items()))
        raise InputError(
            f"{len(problems):,} of {len(tasks):,} tasks cannot be scored. The first is {name}: {problem}"
        )


def _find_problem(config: RewardConfig, task: Task) -> str | None:
    only_tests_count = not any(getattr(config.weights, name) for name in config.sources)
    if config.sources and only_tests_count and not task.has_tests:
        return "it has no tests, and every other source has a weight of 0 in reward.weights"
    judge_problem = find_task_problem(config.judge, task.metadata) if config.judge.url else None
    return find_answer_problem(config, task.metadata) or judge_problem
