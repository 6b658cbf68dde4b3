"""This module lays out a chart for each figure of the training steps, on the report's `LineChart`.

All the charts have the same columns. A long run has several steps in a column, and its whiskers then show
their range, so that a spike stays visible.
"""

import json
import math
import sqlite3
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from lorimer.report.axes import GRID_STEPS, find_axis
from lorimer.report.charts import ChartLine, LineChart, LinePoint, compute_moving_mean
from lorimer.runs.continuation.parts import EarlierPart
from lorimer.watch.reading.figures import PART_PREFIX, summarize_update
from lorimer.watch.reading.scanner import Snapshot
from lorimer.watch.views.address import make_link

_MAX_COLUMNS = 150
_MAX_DOTS = 30
_MIN_COLUMNS_TO_SMOOTH = 10
_MAX_PARTS = 24

# Each figure has a title, an explanation and a format.
_TRAINER_FIGURES = {
    "loss": (
        "Loss",
        "The policy's loss. In RL it hovers around 0, and says little about progress.",
        "{:.3g}",
    ),
    "entropy": ("Entropy", "How varied the model's tokens are. Near 0, it has stopped exploring.", "{:.3g}"),
    "gradient_norm": ("Gradient norm", "The norm of the gradient, before clipping.", "{:.3g}"),
    "kl": ("KL", "How far the model has moved from its reference model, for each token.", "{:.3g}"),
    "value_loss": ("Value loss", "The loss of the value head.", "{:.3g}"),
    "clip_rate": ("Clipped tokens", "The share of tokens whose ratio was clipped.", "{:.1%}"),
    "capped_rate": ("Capped tokens", "The share of tokens whose importance weight was capped.", "{:.1%}"),
    "mismatch": ("Mismatch", "The mean gap between the engine's logprobs and the trainer's.", "{:.2g}"),
    "staleness": ("Staleness", "How many steps old the weights that sampled a token were.", "{:.3g}"),
}
_EPISODE_FIGURES = {
    "flat_rate": ("Flat groups", "The share of groups whose rewards were all equal.", "{:.0%}"),
    "output_tokens": ("Tokens written", "The mean number of tokens that the model wrote.", "{:,.0f}"),
    "model_calls": ("Model calls", "The mean number of the model's replies in an episode.", "{:.3g}"),
    "truncated_rate": ("Replies cut off", "The share of replies that reached a limit on tokens.", "{:.0%}"),
}
_TIME_FIGURES = {
    "rollout_seconds": ("Rollout", "The time spent running the step's episodes.", "{:,.1f} s"),
    "seconds": ("Update", "The time that the trainer spent learning from the batch.", "{:,.1f} s"),
    "sending_seconds": ("Sending weights", "The time spent sending new weights to servers.", "{:,.1f} s"),
    "waiting_seconds": ("Trainer waiting", "The time that the trainer waited for the batch.", "{:,.1f} s"),
    "rollout_waiting_seconds": ("Rollout waiting", "The time spent waiting for new weights.", "{:,.1f} s"),
    "cache_hit_rate": ("Cache hits", "The share of prompt tokens that were in the prefix cache.", "{:.0%}"),
}


@dataclass(frozen=True)
class Step:
    """A Step has the figures of a batch and of its update. `part` numbers an earlier run, and is else 0."""

    round: int
    number: int
    figures: dict[str, float]
    part: int = 0

    @property
    def title(self) -> str:
        own_title = f"round {self.round}, step {self.number}"
        return f"earlier run {self.part}, {own_title}" if self.part else own_title

    @property
    def link(self) -> str:
        """The link to the step's episodes. An earlier run's episodes are not in this run."""
        if self.part:
            return ""
        return make_link(view="episodes", step=self.number, **{"from": f"round-{self.round}/rollout"})


@dataclass(frozen=True)
class Curve:
    """A Curve is one figure's chart. `readings` has its value in each column, or "" where it has none."""

    title: str
    explanation: str
    chart: LineChart
    tick_format: str
    readings: list[str]

    @property
    def latest(self) -> str:
        return next(filter(None, reversed(self.readings)))


def list_steps(
    connection: sqlite3.Connection, snapshot: Snapshot, earlier: Sequence[EarlierPart]
) -> list[Step]:
    """Return the steps of the runs that this one continues, and then its own."""
    steps = []
    for part_number, part in enumerate(earlier, 1):
        for step in part.steps:
            rollout = {"reward": step.mean_reward, "rollout_seconds": step.rollout_seconds}
            rollout |= {PART_PREFIX + name: mean for name, mean in step.parts.items()}
            steps.append(Step(step.round, step.step, rollout | summarize_update(step.update), part_number))

    rounds = {stage.key: stage.round for stage in snapshot.stages}
    figures: dict[tuple[int, int], dict[str, float]] = {}
    for row in connection.execute("SELECT stage, step, figures FROM figures WHERE step"):
        if row["stage"] in rounds:
            figures.setdefault((rounds[row["stage"]], row["step"]), {}).update(json.loads(row["figures"]))
    return steps + [Step(*place, figures[place]) for place in sorted(figures)]


class Curves:
    """Curves holds the charts of a run's steps, by their sections of the page."""

    def __init__(self, steps: Sequence[Step], reward_title: str, reward_format: str) -> None:
        width = max(math.ceil(len(steps) / _MAX_COLUMNS), 1)
        self._columns = [steps[start : start + width] for start in range(0, len(steps), width)]
        self.column_titles = [_describe_column(column) for column in self._columns]
        self.column_links = [column[-1].link for column in self._columns]

        explanation = "The mean over each step's training episodes. The thick line is a moving mean."
        self.reward = self._build("reward", reward_title, explanation, reward_format, is_smoothed=True)

        names = sorted({name for step in steps for name in step.figures if name.startswith(PART_PREFIX)})
        explanation = "The mean of this part of the reward over each step's episodes, before its weight."
        parts = (
            self._build(name, name.removeprefix(PART_PREFIX), explanation, "{:.3g}", is_smoothed=True)
            for name in names[:_MAX_PARTS]
        )
        self.parts = list(filter(None, parts))
        self.sections = {
            "Episodes of each step": self._build_section(_EPISODE_FIGURES),
            "Trainer": self._build_section(_TRAINER_FIGURES),
            "Step times": self._build_section(_TIME_FIGURES),
        }

    def _build_section(self, figures: Mapping[str, tuple[str, str, str]]) -> list[Curve]:
        """Leave out a figure that has always been 0, as KL is without a reference model."""
        steps = [step for column in self._columns for step in column]
        names = [name for name in figures if name == "loss" or any(step.figures.get(name) for step in steps)]
        return list(filter(None, (self._build(name, *figures[name]) for name in names)))

    def _build(
        self, name: str, title: str, explanation: str, value_format: str, is_smoothed: bool = False
    ) -> Curve | None:
        values_by_column = {}
        for index, column in enumerate(self._columns):
            values = list(filter(math.isfinite, (step.figures.get(name, math.nan) for step in column)))
            if values:
                values_by_column[index] = values
        if not values_by_column:
            return None

        chart = self._make_axes([value for values in values_by_column.values() for value in values])
        readings = [""] * len(self._columns)
        for index, values in values_by_column.items():
            readings[index] = value_format.format(statistics.fmean(values))

        is_smoothed = is_smoothed and len(values_by_column) >= _MIN_COLUMNS_TO_SMOOTH
        for part, indices in groupby(values_by_column, lambda index: self._columns[index][-1].part):
            own_values = {index: values_by_column[index] for index in indices}
            chart.lines += _plot_lines(chart, own_values, "earlier" if part else "seen", is_smoothed)
        return Curve(title, explanation, chart, _choose_tick_format(chart, value_format), readings)

    def _make_axes(self, values: Sequence[float]) -> LineChart:
        """Return an empty chart that covers 0 and these values, with a divider before each round."""
        chart = LineChart(len(self._columns), *find_axis([0.0, *values]))
        steps_so_far = accumulate(map(len, self._columns))
        chart.set_labels([(index, str(steps)) for index, steps in enumerate(steps_so_far)])
        for index in range(1, len(self._columns)):
            before = self._columns[index - 1][-1]
            after = self._columns[index][-1]
            if (before.part, before.round) != (after.part, after.round):
                chart.dividers.append(chart.to_x(index - 0.5))
        return chart


def _plot_lines(
    chart: LineChart, values_by_column: Mapping[int, Sequence[float]], hue: str, is_smoothed: bool
) -> list[ChartLine]:
    """Return the line through each column's mean. If it is smoothed, it lies faintly under a moving mean."""
    means = [statistics.fmean(values) for values in values_by_column.values()]
    points = [
        LinePoint(chart.to_x(column), chart.to_y(mean), chart.to_y(min(values)), chart.to_y(max(values)), "")
        for (column, values), mean in zip(values_by_column.items(), means, strict=True)
    ]
    has_dots = chart.columns <= _MAX_DOTS or len(points) == 1
    lines = [ChartLine(hue, points, is_faint=is_smoothed, has_dots=has_dots)]
    if is_smoothed:
        heights = map(chart.to_y, compute_moving_mean(means))
        smoothed = [LinePoint(point.x, y, y, y, "") for point, y in zip(points, heights, strict=True)]
        lines.append(ChartLine(hue, smoothed, has_dots=False))
    return lines


def _choose_tick_format(chart: LineChart, value_format: str) -> str:
    """Return a format that has enough digits to tell the chart's grid lines apart."""
    interval = (chart.max_value - chart.min_value) / GRID_STEPS
    if "%" not in value_format:
        return "{:,.0f}" if interval >= 50 else "{:.3g}"
    points = 100 * interval
    decimals = next((count for count in range(3) if math.isclose(round(points, count), points)), 3)
    return f"{{:.{decimals}%}}"


def _describe_column(steps: Sequence[Step]) -> str:
    if len(steps) == 1:
        return steps[0].title
    return f"mean of {len(steps)} steps up to {steps[-1].title}"
