"""This module sums up what each round planned, rewrote and trained on."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lorimer.core.records import PassRate, PoolTask, is_flat
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.runs import outputs
from lorimer.runs.run import Run

_HISTOGRAM_BINS = 5
_MAX_REJECTION_REASONS = 8
_MAX_REASON_LENGTH = 160
# A word with a digit, a slash or a quote in it names one task or file.
_SPECIFIC_WORD = re.compile(r"\S*[\d/'\"]\S*")


@dataclass(frozen=True)
class PassRateHistogram:
    """A pass-rate histogram counts the tasks whose pass rate lies in each fifth of the range."""

    title: str
    counts: list[int]


@dataclass(frozen=True)
class ActionForecast:
    """An action's forecast sets the predicted pass rate of its probed rewrites beside the measured one."""

    action: str
    count: int
    shift: float | None
    """The effect that the plan had fitted for the action."""
    before: float
    predicted: float
    measured: float


@dataclass(frozen=True)
class RoundTotals:
    """A round's totals count its training episodes, their groups and their model calls."""

    episodes: int
    dropped: int
    caught: int
    episodes_on_rewrites: int
    groups: int
    flat_groups: int
    calls_extending_a_branch: int
    calls_opening_a_branch: int


@dataclass(frozen=True)
class RoundSummary:
    """A round's summary holds its plan, its pool of tasks, and the scores of its training batches."""

    number: int
    plan: outputs.Plan
    pool: outputs.Pool
    batches: list[BatchScores]
    histograms: list[PassRateHistogram]

    @property
    def rewards(self) -> list[float]:
        """The mean reward of each step."""
        return [statistics.fmean(episode.reward for episode in batch.episodes) for batch in self.batches]

    @property
    def accepted_rewrites(self) -> int:
        return sum(rewrite.child is not None for rewrite in self.pool.rewrites)

    @property
    def rewrite_attempts(self) -> int:
        return self.accepted_rewrites + sum(len(rewrite.failures) for rewrite in self.pool.rewrites)

    @property
    def totals(self) -> RoundTotals:
        rewritten_tasks = {task.name for task in self.pool.tasks if task.parent}
        episodes = [episode for batch in self.batches for episode in batch.episodes]
        groups = [group for batch in self.batches for group in batch.groups]
        return RoundTotals(
            episodes=len(episodes),
            dropped=sum(len(batch.lost) for batch in self.batches),
            caught=sum(batch.caught for batch in self.batches),
            episodes_on_rewrites=sum(episode.task in rewritten_tasks for episode in episodes),
            groups=len(groups),
            flat_groups=sum(is_flat([episode.reward for episode in group]) for group in groups),
            calls_extending_a_branch=sum(episode.turns - episode.branches for episode in episodes),
            calls_opening_a_branch=sum(episode.branches for episode in episodes),
        )

    @property
    def forecasts(self) -> list[ActionForecast]:
        predictions = {choice.task: choice.predicted_pass_rate for choice in self.plan.choices}
        before: dict[str, list[float]] = defaultdict(list)
        predicted: dict[str, list[float]] = defaultdict(list)
        measured: dict[str, list[float]] = defaultdict(list)
        for rewrite in self.pool.rewrites:
            if rewrite.before.mean is not None and rewrite.after.mean is not None:
                action = str(rewrite.action)
                before[action].append(rewrite.before.mean)
                predicted[action].append(predictions[rewrite.parent])
                measured[action].append(rewrite.after.mean)

        return [
            ActionForecast(
                action=action,
                count=len(measured[action]),
                shift=self.plan.shifts.get(action),
                before=statistics.fmean(before[action]),
                predicted=statistics.fmean(predicted[action]),
                measured=statistics.fmean(measured[action]),
            )
            for action in sorted(measured)
        ]


def load_rounds(run: Run) -> list[RoundSummary]:
    """Load every round that has finished rewriting its tasks."""
    numbers = range(1, run.graph.rounds + 1)
    finished = [number for number in numbers if run.ledger.is_done(run.graph.unit("synthesis", number))]
    return [_load_round(run, number) for number in finished]


def count_rejections(rounds: Iterable[RoundSummary]) -> list[tuple[str, int]]:
    """Return the gate's commonest reasons for rejecting a rewrite: one example of each, and its count.

    Reasons that differ only in names and numbers count as one.
    """
    failures_by_kind: dict[str, list[str]] = defaultdict(list)
    for summary in rounds:
        for rewrite in summary.pool.rewrites:
            for failure in rewrite.failures:
                kind = _SPECIFIC_WORD.sub("", failure.partition(":")[0])[:60]
                failures_by_kind[kind].append(failure)

    commonest = sorted(failures_by_kind.values(), key=len, reverse=True)[:_MAX_REJECTION_REASONS]
    return [(_shorten(failures[0]), len(failures)) for failures in commonest]


def _shorten(reason: str) -> str:
    return reason if len(reason) <= _MAX_REASON_LENGTH else f"{reason[:_MAX_REASON_LENGTH]}…"


def build_choice_rows(run: Run, rounds: Sequence[RoundSummary]) -> list[dict[str, object]]:
    """Return a row for each of the curriculum's choices, for the page's script.

    Rewrites and late rounds come first, so that they remain if the list is cut to fit.
    """
    rows: list[dict[str, object]] = []
    for summary in reversed(rounds):
        diffs = run.load(run.graph.unit("synthesis", summary.number) / outputs.DIFFS, outputs.Diffs).texts
        rewrite_by_parent = {rewrite.parent: rewrite for rewrite in summary.pool.rewrites}
        for choice in summary.plan.choices:
            row = {
                "round": summary.number,
                **choice.model_dump(include={"task", "action", "direction", "reason"}),
                "before": choice.pass_rate,
                "predicted": round(choice.predicted_pass_rate, 3),
            }
            rewrite = rewrite_by_parent.get(choice.task)
            if rewrite:
                row |= rewrite.model_dump(include={"child", "technique", "failures"})
                row |= {"measured": rewrite.after.mean, "diff": diffs.get(choice.task)}
            rows.append(row)
    return sorted(rows, key=lambda row: "failures" not in row)


def _load_round(run: Run, number: int) -> RoundSummary:
    plan = run.load(run.graph.unit("curriculum", number) / outputs.PLAN, outputs.Plan)
    pool = run.load_synthesis(number)

    histograms = [
        _build_histogram(
            "before rewriting", run.load_candidates(number - 1), run.load_pass_rates(number - 1)
        ),
        _build_histogram("after rewriting", pool.tasks, pool.pass_rates),
    ]
    if run.ledger.is_done(run.graph.unit("rollout", number)):
        histograms.append(_build_histogram("after training", pool.tasks, run.load_pass_rates(number)))
    histograms = [histogram for histogram in histograms if any(histogram.counts)]

    return RoundSummary(number, plan, pool, list(run.load_round_scores(number)), histograms)


def _build_histogram(
    title: str, tasks: Sequence[PoolTask], rates: Mapping[str, PassRate]
) -> PassRateHistogram:
    counts: Counter[int] = Counter()
    for task in tasks:
        mean = rates.get(task.name, PassRate()).mean
        if mean is not None:
            counts[min(max(int(mean * _HISTOGRAM_BINS), 0), _HISTOGRAM_BINS - 1)] += 1
    return PassRateHistogram(title, [counts[index] for index in range(_HISTOGRAM_BINS)])
