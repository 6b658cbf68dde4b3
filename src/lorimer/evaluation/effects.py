"""This module estimates what each level of a harness factor does to the reward, other factors fixed.

One least-squares fit takes all the factors together, with a random intercept for each task. The more
the tasks differ, the more the fit relies on differences within a task, and it still works with one
episode for each task. Standard errors come from a jackknife that leaves out one task at a time.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import Estimate, estimate_change, find_range
from lorimer.harness.whitebox.space import HarnessSpace, parse_levels

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

_MIN_TASKS = 3
_MIN_WITHIN_TASK_VARIANCE = 0.01
_SINGULAR_VALUE_CUTOFF = 1e-10


class Effect(Record):
    """An effect is the change in pass rate or mean reward when a factor takes `level`, not `against`."""

    factor: str
    level: str
    against: str
    about: str
    """A short description of the level."""
    change: Estimate | None
    """This is None if the data cannot separate the level from the levels that occur with it."""


def estimate_factor_effects(episodes: Sequence[EpisodeScore], space: HarnessSpace) -> list[Effect]:
    """Estimate the effect of each level that occurs, against the lowest level of its factor."""
    white_box = [episode for episode in episodes if parse_levels(episode.harness)]
    harnesses, harness_index = np.unique([episode.harness for episode in white_box], return_inverse=True)
    _, task_index = np.unique([episode.task for episode in white_box], return_inverse=True)
    harness_levels = [parse_levels(harness) for harness in harnesses]

    lowest_level: dict[str, int] = {}
    terms: list[tuple[str, int]] = []
    for factor in space.factors:
        used_levels = sorted({levels.get(factor, 0) for levels in harness_levels})
        for level in used_levels[1:]:
            lowest_level[factor] = used_levels[0]
            terms.append((factor, level))
    if not terms:
        return []

    # The design has a row for each episode, and a column for each term: 1 if the harness has that level.
    harness_rows = [[levels.get(factor, 0) == level for factor, level in terms] for levels in harness_levels]
    design = np.array(harness_rows, float)[harness_index]
    reward_range = find_range([episode.reward for episode in white_box])
    scores = np.array([reward_range.normalize(episode.reward) for episode in white_box])
    changes = _fit(design, scores, task_index)

    return [
        Effect(
            factor=space.get_title(factor),
            level=f"{factor}{level}",
            against=f"{factor}{lowest_level[factor]}",
            about=space.levels[f"{factor}{level}"].about,
            change=change.rescale(reward_range.span) if change else None,
        )
        for (factor, level), change in zip(terms, changes, strict=True)
    ]


def _fit(design: _Floats, scores: _Floats, task_index: _Indices) -> list[Estimate | None]:
    """Return the coefficient of each column of the design, or None where it cannot be identified."""
    episodes_per_task = np.bincount(task_index)
    tasks = len(episodes_per_task)
    if tasks < _MIN_TASKS:
        return [None] * design.shape[1]

    # Subtracting part of each task's mean turns the random-intercept model into ordinary least squares.
    data = np.column_stack([design, np.ones(len(design)), scores])
    task_means = np.column_stack([np.bincount(task_index, column) / episodes_per_task for column in data.T])
    shrinkage = _compute_task_shrinkage(scores, task_index)
    columns = (data - (shrinkage[:, None] * task_means)[task_index]).T

    # Each task's share of the normal equations has the shape [regressor, column, task].
    equations_by_task = np.array(
        [[np.bincount(task_index, regressor * column) for column in columns] for regressor in columns[:-1]]
    )
    equations = equations_by_task.sum(2)
    coefficients = _solve_normal_equations(equations)

    leave_one_out = _solve_normal_equations(equations - equations_by_task.transpose(2, 0, 1))
    errors = np.sqrt(((leave_one_out - coefficients) ** 2).sum(0) * (tasks - 1) / tasks)

    gram = equations[:, :-1]
    is_identified = np.diagonal(_pseudo_invert(gram) @ gram) > 1 - 1e-6
    episodes_with_level = design.sum(0)
    smaller_sides = np.minimum(episodes_with_level, len(design) - episodes_with_level)

    changes: list[Estimate | None] = []
    for term, episodes in enumerate(smaller_sides):
        value = float(np.clip(coefficients[term], -1, 1))
        change = (
            estimate_change(value, float(errors[term]), tasks, int(episodes)) if is_identified[term] else None
        )
        changes.append(change)
    return changes


def _compute_task_shrinkage(scores: _Floats, task_index: _Indices) -> _Floats:
    """Return the share of each task's mean to subtract, from the variances within and between tasks."""
    sizes = np.bincount(task_index)
    means = np.bincount(task_index, scores) / sizes

    degrees_of_freedom = max(len(scores) - len(sizes), 1)
    within = max(((scores - means[task_index]) ** 2).sum() / degrees_of_freedom, _MIN_WITHIN_TASK_VARIANCE)
    has_repeats = sizes.max() > 1
    between = max(means.var(ddof=1) - within * (1 / sizes).mean(), 0) if has_repeats else 0
    return np.asarray(1 - np.sqrt(within / (within + sizes * between)), float)


def _solve_normal_equations(equations: _Floats) -> _Floats:
    """Solve one system, or a stack of them, whose last column is the right-hand side."""
    solution = _pseudo_invert(equations[..., :-1]) @ equations[..., -1:]
    return np.asarray(solution[..., 0], float)


def _pseudo_invert(gram: _Floats) -> _Floats:
    return np.asarray(np.linalg.pinv(gram, _SINGULAR_VALUE_CUTOFF, hermitian=True), float)
