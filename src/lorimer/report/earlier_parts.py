"""This module draws a continued run's curves, which begin with those of the runs that came before it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.rewards import PASS_RATE
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import group_harnesses
from lorimer.report.charts import LineChart, build_held_out_chart, build_reward_chart
from lorimer.report.metrics import Metric
from lorimer.report.results import HeldOutResults, count_passes
from lorimer.report.rounds import RoundSummary
from lorimer.runs.continuation.parts import EarlierPart, EarlierStep

# On a phone, a part's name takes this percentage of a plot's width.
_LABEL_WIDTH = 15


def build_training_chart(
    parts: Sequence[EarlierPart], rounds: Sequence[RoundSummary], metric: Metric
) -> LineChart:
    """Chart a metric at each training step of every part. A run without earlier parts gets its own steps."""
    own_rounds = [summary.compute_step_means(metric) for summary in rounds]
    rounds_by_part = [*(_list_step_means(part, metric) for part in parts), own_rounds]
    chart = build_reward_chart([means for part_rounds in rounds_by_part for means in part_rounds])
    if parts and chart.columns:
        step_counts = [sum(map(len, part_rounds)) for part_rounds in rounds_by_part]
        _mark_parts(chart, step_counts, line_offset=-0.5)
    return chart


def build_held_out_charts(
    parts: Sequence[EarlierPart],
    models: Mapping[str, ScoredCheckpoint],
    results: HeldOutResults,
    metrics: Sequence[Metric],
) -> dict[str, LineChart]:
    """Chart each metric at the checkpoints of every part, by the metric's key."""
    if not parts:
        return {metric.key: build_held_out_chart(results, metric) for metric in metrics}

    own_scores = {name: model.scores for name, model in models.items()}
    scores_by_part = [*(part.held_out for part in parts), own_scores]
    all_scores = {
        f"part {number}, {name}": scores
        for number, scores_by_name in enumerate(scores_by_part, 1)
        for name, scores in scores_by_name.items()
    }

    whole_results = _recount(results, all_scores, models[results.last].seen)
    charts = {metric.key: build_held_out_chart(whole_results, metric) for metric in metrics}
    for chart in charts.values():
        # A part's first checkpoint is the one that it took over, so its line goes through that.
        _mark_parts(chart, list(map(len, scores_by_part)), line_offset=0)
    return charts


def _recount(
    results: HeldOutResults, all_scores: Mapping[str, BatchScores], seen: Sequence[str]
) -> HeldOutResults:
    """Return the run's groups of harnesses, with their counts at these checkpoints."""
    all_harnesses = {harness for scores in all_scores.values() for harness in scores.harnesses}
    harnesses_by_title = group_harnesses(all_harnesses, seen)
    groups = []
    for group in results.groups:
        harnesses = harnesses_by_title.get(group.title, group.harnesses)
        counts = {name: count_passes(scores.for_harnesses(harnesses)) for name, scores in all_scores.items()}
        groups.append(replace(group, scores=counts))
    return replace(results, checkpoints=list(all_scores), groups=groups)


def _list_step_means(part: EarlierPart, metric: Metric) -> list[list[float | None]]:
    """Return the metric at each step of a part, round by round."""
    steps_by_round = groupby(part.steps, lambda step: step.round)
    return [[_read_metric(step, metric) for step in steps] for _, steps in steps_by_round]


def _read_metric(step: EarlierStep, metric: Metric) -> float | None:
    if metric.part is not None:
        return step.parts.get(metric.part)
    return step.passed / step.episodes if metric.measure == PASS_RATE else step.mean_reward


def _mark_parts(chart: LineChart, column_counts: Sequence[int], line_offset: float) -> None:
    """Name the parts on the x axis, and draw a line that many columns from the first of each later part."""
    chart.labels = []
    numbers_by_line = {}  # a part with nothing to draw gives way to the next
    first_column = 0
    for number, count in enumerate(column_counts, 1):
        if number > 1:
            numbers_by_line[chart.to_x(first_column + line_offset)] = number
        middle = chart.to_x(first_column + (count - 1) / 2)
        has_room = not chart.labels or middle - chart.labels[-1][0] >= _LABEL_WIDTH
        if count and has_room:
            chart.labels.append((middle, f"part {number}"))
        first_column += count
    chart.changes = list(numbers_by_line.items())
