"""This module lays out the report's charts. Positions are percentages of a plot's width and height.

Text is laid over a plot as HTML, so it keeps its size in a narrow panel.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.evaluation.formatting import format_score, format_value
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE
from lorimer.evaluation.similarity import Similarity
from lorimer.report.axes import GRID_STEPS, find_axis, round_up
from lorimer.report.metrics import Metric
from lorimer.report.results import HeldOutResults

_MAX_AXIS_LABELS = 5
_MAX_DOTS = 40

_MAP_ASPECT_RATIO = 2
# The shares of the map's width and height that the points may cover, which leaves room for their labels.
_MAP_USABLE_WIDTH = 0.78
_MAP_USABLE_HEIGHT = 0.8
_MAP_MIN_SPAN = 1e-4
_MAP_LABEL_WIDTH = 9
_MAP_LABEL_HEIGHT = 4.5
_MIN_RULER_SHARE = 0.1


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
    changes: list[tuple[float, int]] = field(default_factory=list)
    """In a continued run, this has the position at which each later part begins, and that part's number."""

    def to_x(self, column: float) -> float:
        return round(100 * (column + 0.5) / self.columns, 2)

    def to_y(self, value: float) -> float:
        return round(100 * (self.max_value - value) / (self.max_value - self.min_value), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        """The position and the value of each horizontal grid line."""
        step = (self.max_value - self.min_value) / GRID_STEPS
        values = [round(self.min_value + index * step, 12) for index in range(GRID_STEPS + 1)]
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
    """A similarity map holds its markers, and a ruler that shows how wide some distance is."""

    markers: list[MapMarker]
    ruler_distance: float
    ruler_width: float


def build_held_out_chart(results: HeldOutResults, metric: Metric) -> LineChart:
    """Chart a metric on the held-out tasks at each checkpoint, with a line for each group of harnesses."""
    estimates = [metric.select(count) for group in results.groups for count in group.scores.values()]
    ends = [end for estimate in estimates if estimate for end in (estimate.low, estimate.high)]
    axis = (0.0, 1.0) if metric.measure == PASS_RATE else find_axis(ends)
    chart = LineChart(len(results.checkpoints), *axis)
    chart.set_labels(list(enumerate(results.checkpoints)))

    for index, group in enumerate(results.groups):
        # Each line is shifted sideways a little, so that the whiskers do not cover one another.
        spacing = min(0.07, 0.5 / len(results.groups))
        shift = (index - (len(results.groups) - 1) / 2) * spacing
        points = []
        for column, (checkpoint, count) in enumerate(group.scores.items()):
            estimate = metric.select(count)
            if estimate:
                points.append(
                    LinePoint(
                        x=chart.to_x(column + shift),
                        y=chart.to_y(estimate.value),
                        low=chart.to_y(estimate.low),
                        high=chart.to_y(estimate.high),
                        title=f"{checkpoint}, {group.title}: {format_score(estimate, metric.measure)}",
                    )
                )
        chart.lines.append(ChartLine(group.hue, points))
    return chart


def build_reward_chart(rewards_by_round: Sequence[Sequence[float | None]]) -> LineChart:
    """Chart the mean reward of each step, with a moving mean that stays within its round.

    It charts a part of the reward just as well. A step at which no episode had that part is None.
    """
    all_rewards = [reward for rewards in rewards_by_round for reward in rewards]
    chart = LineChart(len(all_rewards), *find_axis([reward for reward in all_rewards if reward is not None]))
    has_dots = len(all_rewards) <= _MAX_DOTS

    labels = []
    first_step = 0
    trained_rounds = [rewards for rewards in rewards_by_round if rewards]
    for number, rewards in enumerate(trained_rounds, 1):
        labels.append((first_step + (len(rewards) - 1) / 2, f"round {number}"))
        if first_step:
            chart.dividers.append(chart.to_x(first_step - 0.5))
        known = {step: reward for step, reward in enumerate(rewards, first_step) if reward is not None}
        raw = _plot_steps(chart, list(known), list(known.values()))
        smoothed = _plot_steps(chart, list(known), compute_moving_mean(list(known.values())))
        chart.lines.append(ChartLine("plain", raw, is_faint=True, has_dots=has_dots))
        chart.lines.append(ChartLine("plain", smoothed, has_dots=False))
        first_step += len(rewards)

    chart.set_labels(labels)
    return chart


def _plot_steps(chart: LineChart, steps: Sequence[int], values: Sequence[float]) -> list[LinePoint]:
    points = []
    for step, value in zip(steps, values, strict=True):
        y = chart.to_y(value)
        title = f"step {step + 1}: {format_value(value, MEAN_REWARD)}"
        points.append(LinePoint(chart.to_x(step), y, low=y, high=y, title=title))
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

    ruler_distance = round_up(span * _MIN_RULER_SHARE)
    return SimilarityMap(markers, ruler_distance, round(100 * ruler_distance / span, 1))


def _has_room_for_label(x: float, y: float, markers: Sequence[MapMarker]) -> bool:
    return all(
        abs(x - marker.x) > _MAP_LABEL_WIDTH or abs(y - marker.y) > _MAP_LABEL_HEIGHT
        for marker in markers
        if marker.has_label
    )
