"""This module puts statistics into words, so that the terminal and the report say them alike."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import islice

from lorimer.core.wording import format_count
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import Estimate, MeanEstimate
from lorimer.evaluation.paired import PairedTest
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, Measure, average_parts, choose_measure
from lorimer.evaluation.similarity import Similarity

_NOT_AVAILABLE = "n/a"
_MAX_DECIMALS = 8
_MAX_PARTS_IN_A_LINE = 8
# Below this correlation, two halves of the tasks share less than a quarter of their variance.
_MIN_RELIABLE_AGREEMENT = 0.5


def format_rate(rate: Estimate | None) -> str:
    """Format a rate and its interval like `54% (43 to 65)`."""
    if rate is None:
        return _NOT_AVAILABLE
    return f"{rate.value:.0%} ({rate.low * 100:.0f} to {rate.high * 100:.0f})"


def format_score(score: Estimate | None, measure: Measure) -> str:
    """Format a pass rate as `format_rate` does, or a mean reward like `0.54 (0.43 to 0.65)`."""
    if score is None or measure == PASS_RATE:
        return format_rate(score)
    return _format_estimate(score, sign="-")


def format_value(value: float, measure: Measure) -> str:
    """Format a pass rate like `54%`, or a mean reward like `0.54`, without an interval."""
    if measure == PASS_RATE:
        return f"{value:.0%}"
    return f"{value:z,.{_count_decimals(abs(value))}f}"


def format_parts(parts: Mapping[str, float]) -> str:
    """Format the means of a reward's parts like `correct 0.54, brevity 0.80`."""
    shown = islice(parts.items(), _MAX_PARTS_IN_A_LINE)
    texts = [f"{name} {format_value(value, MEAN_REWARD)}" for name, value in shown]
    if len(parts) > len(texts):
        texts.append(f"and {len(parts) - len(texts):,} more")
    return ", ".join(texts)


def describe_scores(episodes: Sequence[EpisodeScore], may_be_shaped: bool = False) -> str:
    """Sum up episodes like `21 of 36 passed`, or `mean reward 0.58`, with any parts in brackets."""
    if choose_measure(episodes, may_be_shaped) == PASS_RATE:
        text = f"{sum(episode.passed for episode in episodes):,} of {len(episodes):,} passed"
    else:
        text = f"mean reward {format_mean_reward(episodes)}"
    return text + format_bracketed_parts(episodes)


def format_mean_reward(episodes: Sequence[EpisodeScore]) -> str:
    return format_value(statistics.fmean(episode.reward for episode in episodes), MEAN_REWARD)


def format_bracketed_parts(episodes: Sequence[EpisodeScore]) -> str:
    """Format the means of the episodes' parts to follow their score, or return nothing if there are none."""
    parts = average_parts(episodes)
    return f" ({format_parts(parts)})" if parts else ""


def format_change(change: Estimate | None, measure: Measure = PASS_RATE) -> str:
    """Format a change and its interval like `+18 points (+7 to +29)`, or `+0.18 (+0.07 to +0.29)`."""
    if change is None:
        return _NOT_AVAILABLE
    if measure != PASS_RATE:
        return _format_estimate(change, sign="+")
    points = round(change.value * 100)
    unit = "point" if abs(points) == 1 else "points"
    return f"{points:+} {unit} ({round(change.low * 100):+} to {round(change.high * 100):+})"


def _format_estimate(estimate: Estimate, sign: str) -> str:
    decimals = _count_decimals(estimate.high - estimate.low)
    value, low, high = (
        f"{number:{sign}z,.{decimals}f}" for number in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low} to {high})"


def _count_decimals(size: float) -> int:
    """Return two decimals, or as many more as it takes to show something of this size."""
    if size < 10**-_MAX_DECIMALS:
        return 2
    return min(max(math.ceil(-math.log10(size / 3)), 2), _MAX_DECIMALS)


def format_mean(mean: MeanEstimate | None) -> str:
    if mean is None:
        return _NOT_AVAILABLE
    decimals = 1 if mean.value < 100 else 0
    return f"{mean.value:,.{decimals}f}"


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.0f} s"


def describe_paired_test(test: PairedTest, subject: str) -> str:
    """Say whether `subject`, the second model of the test, is better, worse or within noise."""
    tasks = format_count(test.tasks, "task")
    if test.verdict != "noise":
        return f"{subject} is {test.verdict}, beyond what noise explains on {tasks}."
    conclusion = f"On {tasks}, the difference is within noise."
    if test.tasks_needed:
        return f"{conclusion} A true difference of this size would take about {test.tasks_needed:,} to show."
    return conclusion


def is_reliable(similarity: Similarity) -> bool:
    return similarity.agreement is not None and similarity.agreement >= _MIN_RELIABLE_AGREEMENT


def describe_reliability(similarity: Similarity) -> str:
    """Say whether the distances between harnesses would hold on other tasks."""
    if similarity.agreement is None:
        return "There are too few results to tell whether these distances would hold on other tasks."
    reading = "so they should hold on others" if is_reliable(similarity) else "so they are mostly noise"
    return f"Two halves of the tasks give distances that correlate at {similarity.agreement:.2f}, {reading}."
