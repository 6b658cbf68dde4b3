"""This module puts statistics into words, so that the terminal and the report say them alike."""

from lorimer.core.wording import format_count
from lorimer.evaluation.intervals import Estimate, MeanEstimate
from lorimer.evaluation.paired import PairedTest
from lorimer.evaluation.similarity import Similarity

_NOT_AVAILABLE = "n/a"
# Below this correlation, two halves of the tasks share less than a quarter of their variance.
_MIN_RELIABLE_AGREEMENT = 0.5


def format_rate(rate: Estimate | None) -> str:
    """Format a rate and its interval like `54% (43 to 65)`."""
    if rate is None:
        return _NOT_AVAILABLE
    return f"{rate.value:.0%} ({rate.low * 100:.0f} to {rate.high * 100:.0f})"


def format_change(change: Estimate | None) -> str:
    """Format a change of rate and its interval like `+18 points (+7 to +29)`."""
    if change is None:
        return _NOT_AVAILABLE
    points = round(change.value * 100)
    unit = "point" if abs(points) == 1 else "points"
    return f"{points:+} {unit} ({round(change.low * 100):+} to {round(change.high * 100):+})"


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
