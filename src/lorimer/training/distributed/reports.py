"""This module holds the reports that ranks send to their stage, and the monitor that reads them there.

Reports travel one way. The stage shows the ranks' progress and raises their errors, but gives no orders.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, Protocol, Self

from lorimer.core.errors import Damaged, LorimerError, first_line
from lorimer.core.progress import Progress, WorkKind
from lorimer.core.records import Record
from lorimer.core.redaction import redact

_POLL_SECONDS = 0.5
# When one rank fails, the others soon fail for want of it. The monitor waits this long to hear the first
# cause, and less long once a torchrun has exited, after which only other pods can have more to say.
_ROOT_CAUSE_SECONDS = 10.0
_AFTER_EXIT_SECONDS = 3.0
_MAX_TEXT_LENGTH = 16_000


class Report(Record):
    """A Report is one event in a trainer. Its kind says which of the fields it uses.

    - say, warn: a message for the user.
    - phase, phase_end: the start and the end of a `Progress.phase`.
    - step: a step is in the store. It learnt from `count` episodes.
    - done: all the ranks have finished.
    - error: a rank raised one of our errors, or an OSError.
    - crash: a rank raised anything else, which is often only a result of another rank's failure.
    - exit: torchrun has exited, because that `rank` did so with that `exit_code`.
    """

    kind: Literal["say", "warn", "phase", "phase_end", "step", "done", "error", "crash", "exit"]
    text: str = ""
    count: int = 0
    work: WorkKind = "update"
    rank: int | None = None
    exit_code: int = 0
    error_types: tuple[str, ...] = ()  # the error's class, and then its base classes
    damaged_location: str = ""

    @classmethod
    def from_error(cls, error: Exception, rank: int | None = None) -> Self:
        if not isinstance(error, LorimerError | OSError):
            return cls(kind="crash", text=f"{type(error).__name__}: {first_line(error)}", rank=rank)
        damage = _find_damage(error)
        return cls(
            kind="error",
            text=str(error),
            rank=rank,
            error_types=tuple(kind.__name__ for kind in type(error).__mro__),
            damaged_location=damage.location if damage else "",
        )

    def rebuild_error(self) -> Exception:
        """Return the rank's error, as the nearest of its classes that this process knows."""
        known = {kind.__name__: kind for base in (LorimerError, OSError) for kind in _walk_subclasses(base)}
        kind = next(known[name] for name in self.error_types if name in known)
        # A class's own constructor may take the parts of a message, which is already whole here.
        error = kind.__new__(kind)
        error.args = (self.text,)
        if isinstance(error, Damaged):
            error.location = self.damaged_location
            error.problem = self.text.partition(" is damaged: ")[2]
        elif self.damaged_location:
            error.__cause__ = Damaged(self.damaged_location, self.text)
        return error

    def redacted(self) -> Self:
        """Return a copy that is fit to leave this process: its secrets masked, and its length limited."""
        return self.model_copy(update={"text": redact(self.text)[:_MAX_TEXT_LENGTH]})


def _find_damage(error: BaseException | None) -> Damaged | None:
    while error is not None and not isinstance(error, Damaged):
        error = error.__cause__
    return error


def _walk_subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for subclass in base.__subclasses__():
        # A library's kind of OSError may not work without the attributes that its constructor sets.
        if subclass.__module__.partition(".")[0] in ("lorimer", "builtins"):
            yield from _walk_subclasses(subclass)


class ReportedProgress(Progress):
    """A ReportedProgress is a rank's Progress. It passes everything on to the stage."""

    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send

    def say(self, message: str) -> None:
        self._send(Report(kind="say", text=message))

    def warn(self, message: str) -> None:
        self._send(Report(kind="warn", text=message))

    @contextmanager
    def phase(self, label: str, work: WorkKind, total: int) -> Iterator[Callable[[], None]]:
        self._send(Report(kind="phase", text=label, work=work, count=total))
        yield lambda: None
        self._send(Report(kind="phase_end"))


class ReportSource(Protocol):
    """A ReportSource is a running trainer: a torchrun on this machine, or the pods of a Job."""

    def read_reports(self, timeout: float) -> list[Report]:
        """Return the new reports, waiting up to `timeout` seconds if there are none. It may raise."""


class RankMonitor:
    """A RankMonitor follows a trainer from its stage. A failure in any rank is raised, so nothing hangs."""

    def __init__(self, source: ReportSource, progress: Progress, on_step: Callable[[int], None]) -> None:
        self._source = source
        self._progress = progress
        self._on_step = on_step
        self._phase = ExitStack()
        self._failures: list[Report] = []
        self._is_done = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._phase.__exit__(*error)  # type: ignore[arg-type]

    def poll(self, timeout: float = 0) -> bool:
        """Show the new reports, and return whether the ranks have finished. Raise if one has failed."""
        if not self._is_done:
            self._read(timeout)
        if self._failures and not self._is_done:
            raise self._find_root_cause()
        return self._is_done

    def wait(self, check: Callable[[], None] = lambda: None) -> None:
        """Return once the ranks have finished. `check` is called meanwhile, and may raise to give up."""
        while not self.poll(_POLL_SECONDS):
            check()

    def _read(self, timeout: float) -> None:
        for report in self._source.read_reports(timeout):
            match report.kind:
                case "say":
                    self._progress.say(report.text)
                case "warn":
                    self._progress.warn(report.text)
                case "phase":
                    self._phase.enter_context(self._progress.phase(report.text, report.work, report.count))
                case "phase_end":
                    self._phase.close()
                case "step":
                    self._on_step(report.count)
                case "done":
                    self._is_done = True
                case _:
                    self._failures.append(report)

    def _find_root_cause(self) -> Exception:
        deadline = time.monotonic() + _ROOT_CAUSE_SECONDS
        while (error := self._find_certain_cause()) is None and time.monotonic() < deadline:
            self._read(_POLL_SECONDS)
            if any(report.kind == "exit" for report in self._failures):
                deadline = min(deadline, time.monotonic() + _AFTER_EXIT_SECONDS)
        if error:
            return error

        # A crash says more than the exit that follows it.
        first = min(self._failures, key=lambda report: report.kind != "crash")
        who = "torchrun" if first.rank is None else f"rank {first.rank}"
        return LorimerError(f"the trainer's {who} failed: {first.text}")

    def _find_certain_cause(self) -> Exception | None:
        for report in self._failures:
            if report.kind == "error":
                return report.rebuild_error()
        for report in self._failures:
            if report.rank is not None and report.exit_code == -signal.SIGKILL:
                return LorimerError(
                    f"the trainer's rank {report.rank} was killed, probably for want of memory; "
                    "lower train.micro_batch_tokens, or see what `lorimer doctor CONFIG` estimates"
                )
        return None
