"""What each level of a factor does to the pass rate, the other factors held as they are.

One least-squares fit takes all factors together, with a random intercept for each task. So it leans
on differences within a task as far as tasks differ, and it works with one episode a task too. Errors
come from leaving out one task at a time.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import Estimate, estimate_change
from lorimer.harness.whitebox.space import HarnessSpace, parse_levels

_Array = NDArray[np.float64]
_Places = NDArray[np.intp]
_LEAST_TASKS = 3
_LEAST_VARIANCE = 0.01
_TOLERANCE = 1e-10


class Effect(Record):
    """Of `level` in place of `against`. There is no `change` if it cannot be told from other levels."""

    factor: str
    level: str
    against: str
    about: str
    change: Estimate | None


def estimate_factor_effects(episodes: Sequence[EpisodeScore], space: HarnessSpace) -> list[Effect]:
    white = [one for one in episodes if parse_levels(one.harness)]
    harnesses, harness_of = np.unique([one.harness for one in white], return_inverse=True)
    _, task_of = np.unique([one.task for one in white], return_inverse=True)
    levels = [parse_levels(name) for name in harnesses]
    used = {factor: sorted({one.get(factor, 0) for one in levels}) for factor in space.factors}
    terms = [(factor, level) for factor, own in used.items() for level in own[1:]]
    if not terms:
        return []
    design = np.array([[one.get(factor, 0) == level for factor, level in terms] for one in levels], float)
    changes = _fit(design[harness_of], np.array([one.passed for one in white], float), task_of)
    return [
        Effect(
            factor=space.get_title(factor),
            level=f"{factor}{level}",
            against=f"{factor}{used[factor][0]}",
            about=space.levels[f"{factor}{level}"].about,
            change=estimate,
        )
        for (factor, level), estimate in zip(terms, changes, strict=True)
    ]


def _fit(design: _Array, passed: _Array, task_of: _Places) -> list[Estimate | None]:
    sizes = np.bincount(task_of)
    if (tasks := len(sizes)) < _LEAST_TASKS:
        return [None] * design.shape[1]
    data = np.column_stack([design, np.ones(len(design)), passed])
    means = np.column_stack([np.bincount(task_of, column) / sizes for column in data.T])
    columns = (data - (_task_weights(passed, task_of)[:, None] * means)[task_of]).T
    by_task = np.array([[np.bincount(task_of, one * other) for other in columns] for one in columns[:-1]])
    whole = by_task.sum(2)
    values, rest = _solved(whole), whole - by_task.transpose(2, 0, 1)
    errors = np.sqrt(((_solved(rest) - values) ** 2).sum(0) * (tasks - 1) / tasks)
    kept = np.diagonal(np.linalg.pinv(whole[:, :-1], _TOLERANCE, hermitian=True) @ whole[:, :-1])
    rarer = np.minimum(design.sum(0), len(design) - design.sum(0))
    return [
        estimate_change(float(np.clip(values[at], -1, 1)), float(errors[at]), tasks, int(episodes))
        if kept[at] > 1 - 1e-6
        else None
        for at, episodes in enumerate(rarer)
    ]


def _task_weights(passed: _Array, task_of: _Places) -> _Array:
    """How much of a task's mean to take off its episodes, from the variances within and between tasks."""
    sizes = np.bincount(task_of)
    means = np.bincount(task_of, passed) / sizes
    within = max(((passed - means[task_of]) ** 2).sum() / max(len(passed) - len(sizes), 1), _LEAST_VARIANCE)
    between = max(means.var(ddof=1) - within * (1 / sizes).mean(), 0) if sizes.max() > 1 else 0
    return np.asarray(1 - np.sqrt(within / (within + sizes * between)), float)


def _solved(equations: _Array) -> _Array:
    """Normal equations, with their right-hand side as the last column."""
    inverse = np.linalg.pinv(equations[..., :-1], _TOLERANCE, hermitian=True)
    return np.asarray((inverse @ equations[..., -1:])[..., 0], float)
