"""Figures in words, the same in the terminal and in the report."""

from lorimer.core.wording import format_count
from lorimer.evaluation.intervals import Estimate, MeanEstimate
from lorimer.evaluation.paired import PairedTest
from lorimer.evaluation.similarity import Similarity

NOTHING = "n/a"
# Below this, two halves of the tasks share less than a quarter of their variance.
_RELIABLE = 0.5


def format_rate(rate: Estimate | None) -> str:
    return f"{rate.value:.0%} ({rate.low * 100:.0f} to {rate.high * 100:.0f})" if rate else NOTHING


def format_change(change: Estimate | None) -> str:
    if change is None:
        return NOTHING
    value, low, high = (round(share * 100) for share in (change.value, change.low, change.high))
    return f"{value:+} point{'' if abs(value) == 1 else 's'} ({low:+} to {high:+})"


def format_mean(amount: MeanEstimate | None) -> str:
    return f"{amount.value:,.{1 if amount.value < 100 else 0}f}" if amount else NOTHING


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.0f} s"


def describe_paired_test(test: PairedTest, subject: str) -> str:
    tasks = format_count(test.tasks, "task")
    if test.verdict != "noise":
        return f"{subject} is {test.verdict}, beyond what noise explains on {tasks}."
    said = f"On {tasks}, the difference is within noise."
    if test.tasks_needed:
        return f"{said} A true difference of this size would take about {test.tasks_needed:,} to show."
    return said


def is_reliable(alike: Similarity) -> bool:
    return alike.agreement is not None and alike.agreement >= _RELIABLE


def describe_reliability(alike: Similarity) -> str:
    if alike.agreement is None:
        return "There are too few results to tell whether these distances would hold on other tasks."
    reading = "so they should hold on others" if is_reliable(alike) else "so they are mostly noise"
    return f"Two halves of the tasks give distances that correlate at {alike.agreement:.2f}, {reading}."
