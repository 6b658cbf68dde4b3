"""This module sums up what each round planned, rewrote and trained on."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lorimer.core.records.episodes import is_flat
from lorimer.core.records.tasks import PassRate, PoolTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.report.axes import find_axis
from lorimer.report.metrics import Metric
from lorimer.runs import outputs
from lorimer.runs.run import Run

_HISTOGRAM_BINS = 5
_MAX_CHOICES_WITHOUT_REWRITE = 1000
_MAX_REJECTION_REASONS = 8
_MAX_REASON_LENGTH = 160
# A word with a digit, a slash or a quote in it names one task or file.
_SPECIFIC_WORD = re.compile(r"\S*[\d/'\"]\S*")


@dataclass(frozen=True)
class PassRateHistogram:
    """A pass-rate histogram counts the tasks whose mean reward lies in each fifth of a range."""

    title: str
    counts: list[int]
    low: float
    high: float


@dataclass(frozen=True)
class ActionForecast:
    """An action's forecast sets the predicted pass rate of its probed rewrites beside the measured one."""

    action: str
    count: int
    episodes: int
    """The number of episodes that measured the rewrites."""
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
    rates_before: Mapping[str, PassRate]
    """What was known of each task when the round was planned."""
    histograms: list[PassRateHistogram]

    def compute_step_means(self, metric: Metric) -> list[float | None]:
        return [metric.compute_mean(batch.episodes) for batch in self.batches]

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
        episodes: Counter[str] = Counter()
        for rewrite in self.pool.rewrites:
            if rewrite.before.mean is not None and rewrite.after.mean is not None:
                action = str(rewrite.action)
                before[action].append(rewrite.before.mean)
                predicted[action].append(predictions[rewrite.parent])
                measured[action].append(rewrite.after.mean)
                episodes[action] += round(rewrite.after.attempts)

        return [
            ActionForecast(
                action=action,
                count=len(measured[action]),
                episodes=episodes[action],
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

    Rewrites and late rounds come first, so that they remain if the list is cut to fit. Only some of a
    round's other choices are listed, retirements first, because a large pool would fill the page with them.
    """
    rows: list[dict[str, object]] = []
    for summary in reversed(rounds):
        diffs = run.load(run.graph.unit("synthesis", summary.number) / outputs.DIFFS, outputs.Diffs).texts
        rewrite_by_parent = {rewrite.parent: rewrite for rewrite in summary.pool.rewrites}
        rewritten = [choice for choice in summary.plan.choices if choice.task in rewrite_by_parent]
        others = [choice for choice in summary.plan.choices if choice.task not in rewrite_by_parent]
        others.sort(key=lambda choice: choice.action != "retire")
        for choice in rewritten + others[:_MAX_CHOICES_WITHOUT_REWRITE]:
            row = {
                "round": summary.number,
                **choice.model_dump(include={"task", "action", "direction", "reason"}),
                "before": choice.pass_rate,
                "episodes_before": round(summary.rates_before.get(choice.task, PassRate()).attempts, 1),
                "predicted": round(choice.predicted_pass_rate, 3),
            }
            rewrite = rewrite_by_parent.get(choice.task)
            if rewrite:
                row |= rewrite.model_dump(include={"child", "technique", "failures"})
                row |= {"measured": rewrite.after.mean, "episodes_after": rewrite.after.attempts}
                row |= {"diff": diffs.get(choice.task)}
            rows.append(row)
    return sorted(rows, key=lambda row: "failures" not in row)


def _load_round(run: Run, number: int) -> RoundSummary:
    plan = run.load(run.graph.unit("curriculum", number) / outputs.PLAN, outputs.Plan)
    pool = run.load_synthesis(number)

    rates_before = run.load_pass_rates(number - 1)

    means = {}
    if pool.rewrites:
        means["before rewriting"] = _list_means(run.load_candidates(number - 1), rates_before)
    means["after rewriting" if pool.rewrites else "before training"] = _list_means(
        pool.tasks, pool.pass_rates
    )
    if run.ledger.is_done(run.graph.unit("rollout", number)):
        means["after training"] = _list_means(pool.tasks, run.load_pass_rates(number))

    batches = list(run.load_round_scores(number))
    return RoundSummary(number, plan, pool, batches, rates_before, _build_histograms(means))


def _list_means(tasks: Sequence[PoolTask], rates: Mapping[str, PassRate]) -> list[float]:
    means = (rates[task.name].mean for task in tasks if task.name in rates)
    return [mean for mean in means if mean is not None]


def _build_histograms(means_by_title: Mapping[str, Sequence[float]]) -> list[PassRateHistogram]:
    """Return histograms with one range, which is from 0 to 1 unless a reward lies outside that."""
    low, high = find_axis([0, 1, *(mean for means in means_by_title.values() for mean in means)])
    histograms = []
    for title, means in means_by_title.items():
        bins = Counter(
            min(int((mean - low) / (high - low) * _HISTOGRAM_BINS), _HISTOGRAM_BINS - 1) for mean in means
        )
        if bins:
            histograms.append(
                PassRateHistogram(title, [bins[index] for index in range(_HISTOGRAM_BINS)], low, high)
            )
    return histograms
