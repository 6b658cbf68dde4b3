"""This module tests whether two models differ, using the tasks and harnesses that both were scored on."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np

from lorimer.core.records import Record
from lorimer.evaluation.intervals import Estimate, estimate_mean_change, mean_by_task
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint

# A cell is a task's digest and a harness. The digest matches tasks by content, whatever their names.
Cell = tuple[str, str]
# Whether each episode of each cell passed.
Outcomes = Mapping[Cell, Sequence[bool]]
Conclusion = Literal["better", "worse", "noise"]

_SIGNIFICANCE_LEVEL = 0.05
_SIGN_FLIP_DRAWS = 9999
# A true difference of this many standard errors is detected four times in five.
_DETECTABLE_ERRORS = 2.8
# Fewer tasks cannot reach significance, even if all of them change in the same direction.
_MIN_TASKS = 6


class PairedTest(Record):
    """A paired test compares two pass rates task by task."""

    tasks: int
    before: float
    after: float
    change: Estimate
    p: float
    """After `apply_holm_correction`, this allows for the other tests that were made with this one."""
    verdict: Conclusion
    tasks_needed: int | None
    """How many tasks it would take to detect a change of this size, if that is more than there were."""


TestT = TypeVar("TestT", bound=PairedTest)


def collect_outcomes(scored: ScoredCheckpoint) -> Outcomes:
    digests = {task.name: task.digest for task in scored.tasks}
    outcomes: dict[Cell, list[bool]] = defaultdict(list)
    for episode in scored.scores.episodes:
        outcomes[digests[episode.task], episode.harness].append(episode.passed)
    return dict(outcomes)


def run_paired_test(before: Outcomes, after: Outcomes, harnesses: Collection[str]) -> PairedTest | None:
    """Compare two models under these harnesses. Return None if they have no task in common there."""
    wanted = set(harnesses)
    shared = [(task, harness) for task, harness in before if harness in wanted and (task, harness) in after]
    if not shared:
        return None

    rates_before = _compute_task_rates(before, shared)
    rates_after = _compute_task_rates(after, shared)
    changes = [rates_after[task] - rates_before[task] for task in sorted(rates_before)]
    episodes = sum(min(len(before[cell]), len(after[cell])) for cell in shared)

    change = estimate_mean_change(changes, episodes)
    p = _run_sign_flip_test(changes)
    return PairedTest(
        tasks=len(changes),
        before=statistics.fmean(rates_before.values()),
        after=statistics.fmean(rates_after.values()),
        change=change,
        p=p,
        verdict=_conclude(change, p),
        tasks_needed=_count_tasks_needed(changes, change.value),
    )


def apply_holm_correction(tests: Sequence[TestT]) -> list[TestT]:
    """Adjust p-values so that the chance of any of these tests calling noise a difference stays at 5%."""
    corrected = list(tests)
    smallest_p_first = sorted(range(len(tests)), key=lambda index: tests[index].p)
    p = 0.0
    for rank, index in enumerate(smallest_p_first):
        test = tests[index]
        p = min(max(p, test.p * (len(tests) - rank)), 1)
        corrected[index] = test.model_copy(update={"p": p, "verdict": _conclude(test.change, p)})
    return corrected


def _compute_task_rates(outcomes: Outcomes, cells: Sequence[Cell]) -> dict[str, float]:
    """Return each task's pass rate, with equal weight on each of its harnesses."""
    return mean_by_task((task, statistics.fmean(outcomes[task, harness])) for task, harness in cells)


def _count_tasks_needed(changes: Sequence[float], mean_change: float) -> int | None:
    has_variance = len(changes) > 1
    has_changed = abs(mean_change) > 1e-9
    if not (has_variance and has_changed):
        return None
    needed = int((_DETECTABLE_ERRORS * statistics.stdev(changes) / mean_change) ** 2) + 1
    needed = max(needed, _MIN_TASKS)
    return needed if needed > len(changes) else None


def _conclude(change: Estimate, p: float) -> Conclusion:
    interval_includes_zero = change.low <= 0 <= change.high
    if p > _SIGNIFICANCE_LEVEL or interval_includes_zero:
        return "noise"
    return "better" if change.value > 0 else "worse"


def _run_sign_flip_test(changes: Sequence[float]) -> float:
    """Return the p-value of a permutation test that flips the sign of each task's change at random.

    If the models are alike, each change could just as well have had the other sign. Changes of the same
    size are flipped together by one binomial draw, so many tasks cost little.
    """
    sizes, counts = np.unique(np.round(np.abs(changes), 9), return_counts=True)
    flipped_counts = np.random.default_rng(0).binomial(counts, 0.5, (_SIGN_FLIP_DRAWS, len(counts)))
    random_totals = (counts - 2 * flipped_counts) @ sizes
    is_as_extreme = np.abs(random_totals) >= abs(sum(changes)) - 1e-6
    return (int(is_as_extreme.sum()) + 1) / (_SIGN_FLIP_DRAWS + 1)
