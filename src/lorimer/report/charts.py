"""Where the marks of the report's charts go, in percent of a plot's width and height.

Text is laid over the plot as HTML, so it keeps its size in a narrow panel.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.evaluation.similarity import Similarity
from lorimer.report.answer import Answer

_MOST_LABELS = 5
_MOST_DOTS = 40
_MAP_ASPECT = 2
# The room that a name takes on the map.
_LABEL_WIDTH, _LABEL_HEIGHT = 9, 4.5


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass(frozen=True)
class Series:
    hue: str
    marks: list[Mark]
    is_faint: bool = False
    has_dots: bool = True


@dataclass
class Chart:
    places: int
    least: float = 0.0
    most: float = 1.0
    series: list[Series] = field(default_factory=list)
    labels: list[tuple[float, str]] = field(default_factory=list)
    dividers: list[float] = field(default_factory=list)

    def x(self, place: float) -> float:
        return round(100 * (place + 0.5) / self.places, 2)

    def y(self, value: float) -> float:
        return round(100 * (self.most - value) / (self.most - self.least), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        values = [self.least + (self.most - self.least) * quarter / 4 for quarter in range(5)]
        return [(self.y(value), value) for value in values]

    def label(self, candidates: Sequence[tuple[float, str]]) -> None:
        every = -(-len(candidates) // _MOST_LABELS) or 1
        self.labels = [(self.x(place), text) for place, text in candidates[::-every]]


@dataclass(frozen=True)
class Spot:
    harness: str
    hue: str
    x: float
    y: float
    is_black_box: bool
    is_named: bool


@dataclass(frozen=True)
class Map:
    """`ruler` is a distance in points, and the width that it takes."""

    spots: list[Spot]
    ruler: tuple[int, float]


def score_chart(answer: Answer) -> Chart:
    chart = Chart(len(answer.checkpoints))
    chart.label(list(enumerate(answer.checkpoints)))
    for index, panel in enumerate(answer.panels):
        shift = (index - (len(answer.panels) - 1) / 2) * min(0.07, 0.5 / len(answer.panels))
        marks = [
            Mark(
                chart.x(place + shift),
                chart.y(score.rate.value),
                chart.y(score.rate.low),
                chart.y(score.rate.high),
                f"{name}, {panel.title}: {score.passed} of {score.episodes}",
            )
            for place, (name, score) in enumerate(panel.scores.items())
            if score.rate
        ]
        chart.series.append(Series(panel.hue, marks))
    return chart


def reward_chart(rounds: Sequence[Sequence[float]]) -> Chart:
    """Each step, and a moving mean that stays within its round."""
    rewards = [reward for own in rounds for reward in own]
    chart = Chart(len(rewards), min([0.0, *rewards]), max([1.0, *rewards]))

    def marks(start: int, values: Sequence[float]) -> list[Mark]:
        return [
            Mark(chart.x(place), *(y := chart.y(value), y, y), f"step {place + 1}: {value:.2f}")
            for place, value in enumerate(values, start)
        ]

    labels, start = [], 0
    for number, own in enumerate(filter(None, rounds), 1):
        labels.append((start + (len(own) - 1) / 2, f"round {number}"))
        chart.dividers += [chart.x(start - 0.5)] if start else []
        reach = max(len(own) // 10, 2)
        smooth = [statistics.fmean(own[max(at - reach, 0) : at + reach + 1]) for at in range(len(own))]
        chart.series.append(Series("plain", marks(start, own), True, len(rewards) <= _MOST_DOTS))
        chart.series.append(Series("plain", marks(start, smooth), has_dots=False))
        start += len(own)
    chart.label(labels)
    return chart


def similarity_map(alike: Similarity, answer: Answer) -> Map:
    """Both axes have one scale. A name is left out where it would run into another."""
    panels = {name: panel for panel in answer.panels for name in panel.harnesses}
    xs, ys = [place.x for place in alike.places], [place.y for place in alike.places]
    span = max((max(xs) - min(xs)) / 0.78, (max(ys) - min(ys)) * _MAP_ASPECT / 0.8, 0.1)
    spots: list[Spot] = []
    for place in sorted(alike.places, key=lambda place: not panels[place.harness].is_black_box):
        x = round(50 + 100 * (place.x - (max(xs) + min(xs)) / 2) / span, 1)
        y = round(52 - 100 * _MAP_ASPECT * (place.y - (max(ys) + min(ys)) / 2) / span, 1)
        has_room = all(
            abs(x - other.x) > _LABEL_WIDTH or abs(y - other.y) > _LABEL_HEIGHT
            for other in spots
            if other.is_named
        )
        panel = panels[place.harness]
        spots.append(Spot(place.harness, panel.hue, x, y, panel.is_black_box, has_room or panel.is_black_box))
    length = max(points for points in (1, 2, 5, 10, 20) if points / 100 <= span / 4)
    return Map(spots, (length, round(length / span, 1)))
