"""Progress on standard error: a live bar in a terminal, plain lines in a log."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from lorimer.core.progress import Progress, Work
from lorimer.core.redaction import redact
from lorimer.core.terminal import console, printable
from lorimer.core.time_left import TimeLeft

_QUIET_SECONDS = 60


@dataclass
class _Phase:
    label: str
    work: Work
    total: int
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


class LiveProgress(Progress):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._time_left = TimeLeft()
        self._started = self._last_line = time.monotonic()

    def expect(self, work: Mapping[Work, int]) -> None:
        self._time_left.expect(work)

    def say(self, message: str) -> None:
        self._line(message)

    def warn(self, message: str) -> None:
        self._line(f"warning: {message}", style="yellow")

    @contextmanager
    def phase(self, label: str, work: Work, total: int) -> Iterator[Callable[[], None]]:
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
        self._console.print(f"[{clock}] {printable(redact(message))}", style=style, soft_wrap=True)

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
