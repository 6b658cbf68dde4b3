"""This module tests whether two models differ, using the tasks and harnesses that both were scored on."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import Field

from lorimer.core.records import Record
from lorimer.evaluation.intervals import Estimate, estimate_mean_change, find_range, is_binary, mean_by_task
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, Measure, collect_parts
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint

# A cell is a task's digest and a harness. The digest matches tasks by content, whatever their names.
Cell = tuple[str, str]
# The reward of each episode of each cell, or the value of one of its parts.
Outcomes = Mapping[Cell, Sequence[float]]
Conclusion = Literal["better", "worse", "noise"]

_SIGNIFICANCE_LEVEL = 0.05
_SIGN_FLIP_DRAWS = 9999
_MAX_FLIPPED_SIZES = 256
# A true difference of this many standard errors is detected four times in five.
_DETECTABLE_ERRORS = 2.8
# Fewer tasks cannot reach significance, even if all of them change in the same direction.
_MIN_TASKS = 6


class PartChange(Record):
    """A part change compares two models' means of one part of the reward. It has no verdict of its own."""

    before: float
    after: float
    change: Estimate


class PairedTest(Record):
    """A paired test compares two pass rates, or two mean rewards, task by task."""

    tasks: int
    before: float
    after: float
    change: Estimate
    p: float
    """After `apply_holm_correction`, this allows for the other tests that were made with this one."""
    verdict: Conclusion
    tasks_needed: int | None
    """How many tasks it would take to detect a change of this size, if that is more than there were."""
    measure: Measure = PASS_RATE
    """This says what `before`, `after` and `change` are of."""
    parts: dict[str, PartChange] = Field(default_factory=dict)


TestT = TypeVar("TestT", bound=PairedTest)


def collect_outcomes(scored: ScoredCheckpoint, part: str | None = None) -> Outcomes:
    """Return the rewards of each cell, or the values of one part of the reward."""
    digests = {task.name: task.digest for task in scored.tasks}
    outcomes: dict[Cell, list[float]] = defaultdict(list)
    for episode in scored.scores.episodes:
        value = episode.reward if part is None else episode.parts.get(part)
        if value is not None:
            outcomes[digests[episode.task], episode.harness].append(value)
    return dict(outcomes)


class PairedModels:
    """Paired models are two scored checkpoints, whose rewards and parts are compared task by task."""

    def __init__(self, before: ScoredCheckpoint, after: ScoredCheckpoint) -> None:
        self.before = collect_outcomes(before)
        self.after = collect_outcomes(after)
        names = collect_parts([*before.scores.episodes, *after.scores.episodes])
        self._parts = {
            name: (collect_outcomes(before, name), collect_outcomes(after, name)) for name in names
        }

    def test(self, harnesses: Collection[str]) -> PairedTest | None:
        """Do as `run_paired_test` does, and add the change in each part that both models have."""
        test = run_paired_test(self.before, self.after, harnesses)
        if test is None:
            return None
        parts = {}
        for name, (before, after) in self._parts.items():
            paired = _pair_tasks(before, after, harnesses)
            if paired:
                parts[name] = PartChange(before=paired.before, after=paired.after, change=paired.change)
        return test.model_copy(update={"parts": parts})


def run_paired_test(before: Outcomes, after: Outcomes, harnesses: Collection[str]) -> PairedTest | None:
    """Compare two models under these harnesses. Return None if they have no task in common there."""
    paired = _pair_tasks(before, after, harnesses)
    if paired is None:
        return None
    p = _run_sign_flip_test(paired.normalized_changes)
    return PairedTest(
        tasks=len(paired.normalized_changes),
        before=paired.before,
        after=paired.after,
        change=paired.change,
        p=p,
        verdict=_conclude(paired.change, p),
        tasks_needed=_count_tasks_needed(paired.normalized_changes),
        measure=PASS_RATE if is_binary(chain(*before.values(), *after.values())) else MEAN_REWARD,
    )


class _PairedTasks(NamedTuple):
    before: float
    after: float
    change: Estimate
    normalized_changes: list[float]  # each task's change, as a share of the range of the scores


def _pair_tasks(before: Outcomes, after: Outcomes, harnesses: Collection[str]) -> _PairedTasks | None:
    wanted = set(harnesses)
    shared = [(task, harness) for task, harness in before if harness in wanted and (task, harness) in after]
    if not shared:
        return None

    means_before = _compute_task_means(before, shared)
    means_after = _compute_task_means(after, shared)
    changes = [means_after[task] - means_before[task] for task in sorted(means_before)]
    episodes = sum(min(len(before[cell]), len(after[cell])) for cell in shared)
    span = find_range([score for cell in shared for score in (*before[cell], *after[cell])]).span
    return _PairedTasks(
        before=statistics.fmean(means_before.values()),
        after=statistics.fmean(means_after.values()),
        change=estimate_mean_change(changes, episodes, span),
        normalized_changes=[change / span for change in changes],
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


def _compute_task_means(outcomes: Outcomes, cells: Sequence[Cell]) -> dict[str, float]:
    """Return each task's mean, with equal weight on each of its harnesses."""
    return mean_by_task((task, statistics.fmean(outcomes[task, harness])) for task, harness in cells)


def _count_tasks_needed(changes: Sequence[float]) -> int | None:
    mean_change = statistics.fmean(changes)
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
    size are flipped together by one binomial draw, so many tasks cost little. A shaped reward gives each
    task a size of its own, so the many smallest are summed by one normal draw.
    """
    sizes, counts = np.unique(np.round(np.abs(changes), 9), return_counts=True)
    large = slice(-_MAX_FLIPPED_SIZES, None)
    small = slice(None, -_MAX_FLIPPED_SIZES)
    rng = np.random.default_rng(0)
    flipped_counts = rng.binomial(counts[large], 0.5, (_SIGN_FLIP_DRAWS, len(counts[large])))
    random_totals = (counts[large] - 2 * flipped_counts) @ sizes[large]
    random_totals += rng.normal(0, np.sqrt(counts[small] @ sizes[small] ** 2), _SIGN_FLIP_DRAWS)
    is_as_extreme = np.abs(random_totals) >= abs(sum(changes)) - 1e-6
    return (int(is_as_extreme.sum()) + 1) / (_SIGN_FLIP_DRAWS + 1)
