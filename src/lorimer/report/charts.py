"""This module lays out the report's charts. Positions are percentages of a plot's width and height.

Text is laid over a plot as HTML, so it keeps its size in a narrow panel. The heat map is the exception:
the page's script draws it, from the rows that are built here.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.similarity import Similarity
from lorimer.report.results import HeldOutResults

_MAX_AXIS_LABELS = 5
_MAX_DOTS = 40

_MAP_ASPECT_RATIO = 2
# The shares of the map's width and height that the points may cover, which leaves room for their labels.
_MAP_USABLE_WIDTH = 0.78
_MAP_USABLE_HEIGHT = 0.8
_MAP_MIN_SPAN = 0.1
_MAP_LABEL_WIDTH = 9
_MAP_LABEL_HEIGHT = 4.5
_RULER_LENGTHS = (1, 2, 5, 10, 20)


@dataclass(frozen=True)
class LinePoint:
    """A point of a line has a whisker from `low` to `high`, and a tooltip."""

    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass(frozen=True)
class ChartLine:
    """A chart line joins points, in the colour that its `hue` class gives it."""

    hue: str
    points: list[LinePoint]
    is_faint: bool = False
    has_dots: bool = True


@dataclass
class LineChart:
    """A line chart has equally wide columns, one for each checkpoint or step."""

    columns: int
    min_value: float = 0.0
    max_value: float = 1.0
    lines: list[ChartLine] = field(default_factory=list)
    labels: list[tuple[float, str]] = field(default_factory=list)
    dividers: list[float] = field(default_factory=list)

    def to_x(self, column: float) -> float:
        return round(100 * (column + 0.5) / self.columns, 2)

    def to_y(self, value: float) -> float:
        return round(100 * (self.max_value - value) / (self.max_value - self.min_value), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        """The position and the value of each horizontal grid line."""
        values = [self.min_value + (self.max_value - self.min_value) * quarter / 4 for quarter in range(5)]
        return [(self.to_y(value), value) for value in values]

    def set_labels(self, candidates: Sequence[tuple[float, str]]) -> None:
        """Label the x axis with a few evenly spaced candidates, always including the last."""
        stride = max(math.ceil(len(candidates) / _MAX_AXIS_LABELS), 1)
        self.labels = [(self.to_x(column), text) for column, text in candidates[::-stride]]


@dataclass(frozen=True)
class MapMarker:
    """A map marker is one harness, as it is drawn on the similarity map."""

    harness: str
    hue: str
    x: float
    y: float
    is_black_box: bool
    has_label: bool


@dataclass(frozen=True)
class SimilarityMap:
    """A similarity map holds its markers, and a ruler that shows how wide a distance in points is."""

    markers: list[MapMarker]
    ruler_points: int
    ruler_width: float


def build_pass_rate_chart(results: HeldOutResults) -> LineChart:
    """Chart the held-out pass rate at each checkpoint, with a line for each group of harnesses."""
    chart = LineChart(len(results.checkpoints))
    chart.set_labels(list(enumerate(results.checkpoints)))

    for index, group in enumerate(results.groups):
        # Each line is shifted sideways a little, so that the whiskers do not cover one another.
        spacing = min(0.07, 0.5 / len(results.groups))
        shift = (index - (len(results.groups) - 1) / 2) * spacing
        points = [
            LinePoint(
                x=chart.to_x(column + shift),
                y=chart.to_y(score.rate.value),
                low=chart.to_y(score.rate.low),
                high=chart.to_y(score.rate.high),
                title=f"{checkpoint}, {group.title}: {score.passed} of {score.episodes}",
            )
            for column, (checkpoint, score) in enumerate(group.scores.items())
            if score.rate
        ]
        chart.lines.append(ChartLine(group.hue, points))
    return chart


def build_reward_chart(rewards_by_round: Sequence[Sequence[float]]) -> LineChart:
    """Chart the mean reward of each step, with a moving mean that stays within its round."""
    all_rewards = [reward for rewards in rewards_by_round for reward in rewards]
    chart = LineChart(len(all_rewards), min([0.0, *all_rewards]), max([1.0, *all_rewards]))
    has_dots = len(all_rewards) <= _MAX_DOTS

    labels = []
    first_step = 0
    trained_rounds = [rewards for rewards in rewards_by_round if rewards]
    for number, rewards in enumerate(trained_rounds, 1):
        labels.append((first_step + (len(rewards) - 1) / 2, f"round {number}"))
        if first_step:
            chart.dividers.append(chart.to_x(first_step - 0.5))
        raw = _plot_steps(chart, first_step, rewards)
        smoothed = _plot_steps(chart, first_step, compute_moving_mean(rewards))
        chart.lines.append(ChartLine("plain", raw, is_faint=True, has_dots=has_dots))
        chart.lines.append(ChartLine("plain", smoothed, has_dots=False))
        first_step += len(rewards)

    chart.set_labels(labels)
    return chart


def _plot_steps(chart: LineChart, first_step: int, values: Sequence[float]) -> list[LinePoint]:
    points = []
    for step, value in enumerate(values, first_step):
        y = chart.to_y(value)
        points.append(LinePoint(chart.to_x(step), y, low=y, high=y, title=f"step {step + 1}: {value:.2f}"))
    return points


def compute_moving_mean(values: Sequence[float]) -> list[float]:
    radius = max(len(values) // 10, 2)
    windows = (values[max(index - radius, 0) : index + radius + 1] for index in range(len(values)))
    return [statistics.fmean(window) for window in windows]


def build_similarity_map(similarity: Similarity, results: HeldOutResults) -> SimilarityMap:
    """Place harnesses with one scale on both axes. A label is left out where it would overlap another."""
    group_of = {harness: group for group in results.groups for harness in group.harnesses}
    xs = [point.x for point in similarity.places]
    ys = [point.y for point in similarity.places]
    centre_x = (max(xs) + min(xs)) / 2
    centre_y = (max(ys) + min(ys)) / 2
    # The span is the distance that the whole width of the map stands for.
    span = max(
        (max(xs) - min(xs)) / _MAP_USABLE_WIDTH,
        (max(ys) - min(ys)) * _MAP_ASPECT_RATIO / _MAP_USABLE_HEIGHT,
        _MAP_MIN_SPAN,
    )

    markers: list[MapMarker] = []
    black_boxes_first = sorted(similarity.places, key=lambda point: not group_of[point.harness].is_black_box)
    for point in black_boxes_first:
        group = group_of[point.harness]
        x = round(50 + 100 * (point.x - centre_x) / span, 1)
        y = round(52 - 100 * _MAP_ASPECT_RATIO * (point.y - centre_y) / span, 1)
        has_label = group.is_black_box or _has_room_for_label(x, y, markers)
        markers.append(MapMarker(point.harness, group.hue, x, y, group.is_black_box, has_label))

    ruler_points = max(points for points in _RULER_LENGTHS if points / 100 <= span / 4)
    return SimilarityMap(markers, ruler_points, round(ruler_points / span, 1))


def _has_room_for_label(x: float, y: float, markers: Sequence[MapMarker]) -> bool:
    return all(
        abs(x - marker.x) > _MAP_LABEL_WIDTH or abs(y - marker.y) > _MAP_LABEL_HEIGHT
        for marker in markers
        if marker.has_label
    )


def build_heat_map_rows(
    models: Mapping[str, ScoredCheckpoint], results: HeldOutResults
) -> list[dict[str, object]]:
    """Return a row for each task. A cell is (checkpoint index, harness index, passes, episodes)."""
    harnesses = [harness for group in results.groups for harness in group.harnesses]
    harness_index = {harness: index for index, harness in enumerate(harnesses)}

    cells_by_task: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for checkpoint_index, model in enumerate(models.values()):
        episodes = Counter((episode.task, episode.harness) for episode in model.scores.episodes)
        passes = Counter(
            (episode.task, episode.harness) for episode in model.scores.episodes if episode.passed
        )
        for (task, harness), count in episodes.items():
            cells_by_task[task].append(
                (checkpoint_index, harness_index[harness], passes[task, harness], count)
            )

    families = {task.name: task.family for model in models.values() for task in model.tasks}
    return [
        {"task": task, "family": families.get(task), "cells": cells} for task, cells in cells_by_task.items()
    ]
