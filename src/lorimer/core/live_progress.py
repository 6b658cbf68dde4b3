"""This module shows progress on standard error: a live bar in a terminal, and plain lines in a log."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from lorimer.core.progress import Progress, WorkKind
from lorimer.core.redaction import redact
from lorimer.core.terminal import escape_unprintable, make_console

# In a log, a phase reports its count after this long without any other line.
_QUIET_SECONDS = 60
# This is what one unit of work costs, relative to an evaluation episode, until its kind has been timed.
_RELATIVE_COST: dict[WorkKind, float] = {
    "gate": 0.1,
    "evaluation": 1.0,
    "imitation": 2.5,
    "probe": 0.8,
    "rollout": 0.7,
    "update": 0.6,
}
# Episodes run concurrently, so the first few of a phase make it look slower than it is.
_MIN_UNITS_TO_TIME = 100


@dataclass
class _Phase:
    label: str
    work: WorkKind
    total: int
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class LiveProgress(Progress):
    """LiveProgress prints each message with the time elapsed, and estimates the time left."""

    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._time_left = TimeLeft()
        self._started = time.monotonic()
        self._last_printed = self._started

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        self._time_left.expect(work)

    def say(self, message: str) -> None:
        self._print(message)

    def warn(self, message: str) -> None:
        self._print(f"warning: {message}", style="yellow")

    @contextmanager
    def phase(self, label: str, work: WorkKind, total: int) -> Iterator[Callable[[], None]]:
        phase = _Phase(label, work, total)

        def advance() -> None:
            phase.done += 1
            if not self._console.is_interactive and time.monotonic() - self._last_printed > _QUIET_SECONDS:
                self._print(f"{label}: {phase.done} of {total}", phase=phase)

        if self._console.is_interactive:
            with Live(console=self._console, transient=True, get_renderable=lambda: self._render_bar(phase)):
                yield advance
        else:
            yield advance
        self._time_left.record(work, total, phase.seconds)

    def _print(self, message: str, style: str | None = None, phase: _Phase | None = None) -> None:
        self._last_printed = time.monotonic()
        time_left = "" if self._console.is_interactive else self._format_time_left(phase)
        clock = f"{self._format_elapsed()}, {time_left}" if time_left else self._format_elapsed()
        self._console.print(f"[{clock}] {escape_unprintable(redact(message))}", style=style, soft_wrap=True)

    def _render_bar(self, phase: _Phase) -> Table:
        bar = ProgressBar(phase.total, phase.done, width=16, pulse=not phase.done)
        count = f"{phase.done}/{phase.total}" if phase.done else ""
        row = Table.grid(padding=(0, 1))
        row.add_row(f"[{self._format_elapsed()}]", phase.label, bar, count, self._format_time_left(phase))
        return row

    def _format_elapsed(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes}:{seconds:02}"

    def _format_time_left(self, phase: _Phase | None) -> str:
        if phase:
            seconds = self._time_left.estimate(phase.work, phase.done, phase.seconds, phase.total)
        else:
            seconds = self._time_left.estimate()
        if seconds is None:
            return ""

        hours, minutes = divmod(round(seconds / 60), 60)
        if hours:
            return f"about {hours} h {minutes} min left"
        return f"about {minutes} min left" if minutes else "under a minute left"


class TimeLeft:
    """TimeLeft estimates how long the remaining work will take, from the speeds measured so far."""

    def __init__(self) -> None:
        self._units_left: Counter[WorkKind] = Counter()
        self._seconds_per_unit: dict[WorkKind, float] = {}

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        self._units_left = Counter(work)

    def record(self, work: WorkKind, units: int, seconds: float) -> None:
        """Take a finished phase into account."""
        if self._units_left:  # Without a plan it stays empty, or it would say that no work is left.
            self._units_left[work] = max(self._units_left[work] - units, 0)
        if units:
            # Recent phases count most, because a model's replies get shorter as it learns.
            latest = seconds / units
            self._seconds_per_unit[work] = (self._seconds_per_unit.get(work, latest) + latest) / 2

    def estimate(
        self, work: WorkKind | None = None, done: int = 0, seconds: float = 0.0, total: int = 0
    ) -> float | None:
        """Return the seconds left, or None until some work that uses the model has been timed.

        The arguments describe the phase that is under way, if there is one.
        """
        seconds_per_unit = dict(self._seconds_per_unit)
        units_left = Counter(self._units_left)
        if work and units_left:
            units_left[work] = max(units_left[work], total)  # the phase knows its size better than the plan
        if work and done:
            is_half_done = total > 0 and 2 * done >= total
            is_overdue = seconds > total * seconds_per_unit.get(work, 0)
            if done >= _MIN_UNITS_TO_TIME or (is_half_done and is_overdue):
                seconds_per_unit[work] = seconds / done

        # The gate runs no model, so its speed says nothing about the other kinds of work.
        paces = [cost / _RELATIVE_COST[kind] for kind, cost in seconds_per_unit.items() if kind != "gate"]
        if not paces or not units_left:
            return None

        seconds_left = 0.0
        for kind, units in units_left.items():
            cost = units * seconds_per_unit.get(kind, min(paces) * _RELATIVE_COST[kind])
            seconds_left += max(cost - seconds, 0) if kind == work else cost
        return seconds_left
