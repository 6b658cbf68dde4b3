"""Progress on standard error: a live bar in a terminal, plain lines in a log."""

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

_QUIET_SECONDS = 60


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
    def __init__(self) -> None:
        self._console = make_console(stderr=True)
        self._time_left = TimeLeft()
        self._started = self._last_line = time.monotonic()

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        self._time_left.expect(work)

    def say(self, message: str) -> None:
        self._line(message)

    def warn(self, message: str) -> None:
        self._line(f"warning: {message}", style="yellow")

    @contextmanager
    def phase(self, label: str, work: WorkKind, total: int) -> Iterator[Callable[[], None]]:
        phase = _Phase(label, work, total)

        def advance() -> None:
            phase.done += 1
            if not self._console.is_interactive and time.monotonic() - self._last_line > _QUIET_SECONDS:
                self._line(f"{label}: {phase.done} of {total}", phase=phase)

        if self._console.is_interactive:
            with Live(console=self._console, transient=True, get_renderable=lambda: self._bar(phase)):
                yield advance
        else:
            yield advance
        self._time_left.record(work, total, phase.seconds)

    def _line(self, message: str, style: str | None = None, phase: _Phase | None = None) -> None:
        self._last_line = time.monotonic()
        left = "" if self._console.is_interactive else self._left(phase)
        clock = ", ".join(filter(None, [self._elapsed(), left]))
        self._console.print(f"[{clock}] {escape_unprintable(redact(message))}", style=style, soft_wrap=True)

    def _bar(self, phase: _Phase) -> Table:
        bar = ProgressBar(phase.total, phase.done, width=16, pulse=not phase.done)
        count = f"{phase.done}/{phase.total}" if phase.done else ""
        row = Table.grid(padding=(0, 1))
        row.add_row(f"[{self._elapsed()}]", phase.label, bar, count, self._left(phase))
        return row

    def _elapsed(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes}:{seconds:02}"

    def _left(self, phase: _Phase | None) -> str:
        clock = self._time_left
        if phase:
            seconds = clock.estimate(phase.work, phase.done, phase.seconds, phase.total)
        else:
            seconds = clock.estimate()
        if seconds is None:
            return ""
        hours, minutes = divmod(round(seconds / 60), 60)
        if hours:
            return f"about {hours} h {minutes} min left"
        return f"about {minutes} min left" if minutes else "under a minute left"


# What a unit costs beside a held-out episode. It stands in until that kind of work has been timed.
_RELATIVE_COST: dict[WorkKind, float] = {
    "gate": 0.1,
    "evaluation": 1.0,
    "imitation": 2.5,
    "probe": 0.8,
    "rollout": 0.7,
    "update": 0.6,
}
# Episodes run side by side, so the first few of a phase make it look slower than it is.
_ENOUGH_TO_TIME = 100


class TimeLeft:
    def __init__(self) -> None:
        self._left: Counter[WorkKind] = Counter()
        self._rates: dict[WorkKind, float] = {}

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        self._left = Counter(work)

    def record(self, work: WorkKind, units: int, seconds: float) -> None:
        self._left[work] = max(self._left[work] - units, 0)
        if units:
            # Recent phases count most, because a model says less as it learns.
            self._rates[work] = (self._rates.get(work, seconds / units) + seconds / units) / 2

    def estimate(
        self, work: WorkKind | None = None, done: int = 0, seconds: float = 0.0, total: int = 0
    ) -> float | None:
        """The arguments describe the phase under way. None until some of the model's work has been timed."""
        rates = dict(self._rates)
        left = Counter(self._left)
        if work and left:
            left[work] = max(left[work], total)  # the phase knows its size better than the plan did
        if work and done:
            is_half_done = 2 * done >= total > 0
            is_overdue = seconds > total * rates.get(work, 0)
            if done >= _ENOUGH_TO_TIME or (is_half_done and is_overdue):
                rates[work] = seconds / done
        # The gate runs no model, so it says nothing about the rest.
        paces = [rate / _RELATIVE_COST[kind] for kind, rate in rates.items() if kind != "gate"]
        if not paces or not left:
            return None
        seconds_left = 0.0
        for kind, units in left.items():
            cost = units * rates.get(kind, min(paces) * _RELATIVE_COST[kind])
            seconds_left += max(cost - seconds, 0) if kind == work else cost
        return seconds_left
