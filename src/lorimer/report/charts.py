"""Where the marks of the report's two charts go. The template draws them as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorimer.report.results import Results

_MOST_LABELS = 8


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass
class Chart:
    places: int
    least: float = 0.0
    most: float = 1.0
    series: dict[str, list[Mark]] = field(default_factory=dict)
    labels: list[tuple[float, str]] = field(default_factory=list)
    dividers: list[float] = field(default_factory=list)
    width, height = 720, 260
    left, right, top, bottom = 48, 712, 12, 232

    def x(self, place: float) -> float:
        return round(self.left + (place + 0.5) * (self.right - self.left) / self.places, 1)

    def y(self, value: float) -> float:
        return round(
            self.bottom - (value - self.least) / (self.most - self.least) * (self.bottom - self.top), 1
        )

    @property
    def ticks(self) -> list[tuple[float, float]]:
        values = [self.least + (self.most - self.least) * quarter / 4 for quarter in range(5)]
        return [(self.y(value), value) for value in values]

    def label(self, candidates: Sequence[tuple[float, str]]) -> None:
        every = -(-len(candidates) // _MOST_LABELS) or 1
        self.labels = [(self.x(place), text) for place, text in candidates[::every]]


def score_chart(results: Results) -> Chart:
    chart = Chart(len(results.scores))
    chart.label(list(enumerate(results.scores)))
    for place, (checkpoint, by_side) in enumerate(results.scores.items()):
        for index, (side, score) in enumerate(by_side.items()):
            x, rate = chart.x(place) + 10 * index - 5 * (len(by_side) - 1), score.rate
            title = f"{checkpoint}, {side}: {score.passed} of {score.episodes}"
            mark = Mark(x, chart.y(rate.value), chart.y(rate.low), chart.y(rate.high), title)
            chart.series.setdefault(side, []).append(mark)
    return chart


def reward_chart(rounds: Sequence[Sequence[float]]) -> Chart:
    rewards = [reward for own in rounds for reward in own]
    chart = Chart(len(rewards), min([0.0, *rewards]), max([1.0, *rewards]))
    labels, start = [], 0
    for number, own in enumerate(filter(None, rounds), 1):
        labels.append((start + (len(own) - 1) / 2, f"round {number}"))
        chart.dividers += [chart.x(start - 0.5)] if start else []
        start += len(own)
    chart.label(labels)
    for place, reward in enumerate(rewards):
        y = chart.y(reward)
        chart.series.setdefault("reward", []).append(
            Mark(chart.x(place), y, y, y, f"step {place + 1}: {reward:.2f}")
        )
    return chart
