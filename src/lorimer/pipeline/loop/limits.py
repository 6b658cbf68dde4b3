"""Ending a run's training when its hours or GPU-hours are spent."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import LorimerError
from lorimer.core.progress import Progress
from lorimer.core.records import Document
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.webhook import notify
from lorimer.store.documents import load_if_exists

_USAGE, _LAUNCH = "usage", "launch.json"
_METER_SECONDS = 30


class Usage(Document):
    """Of one trainer, or one set of model servers."""

    gpu_seconds: float


class Launched(Document):
    time: float


def start_clock(run: Run) -> None:
    if run.config.limits.hours:
        run.save(_LAUNCH, Launched(time=time.time()))


@contextmanager
def meter_gpus(run: Run, gpus: int) -> Iterator[None]:
    """Written as it goes, so that a stage which is killed has still been counted."""
    if not gpus:
        yield
        return
    key, started = f"{_USAGE}/{uuid.uuid4().hex}.json", time.monotonic()

    def write() -> None:
        run.save(key, Usage(gpu_seconds=gpus * (time.monotonic() - started)))

    try:
        with send_heartbeats(write, _METER_SECONDS):
            yield
    finally:
        with suppress(LorimerError, OSError):
            write()


def count_gpu_hours(run: Run) -> float:
    return sum(run.load(f"{_USAGE}/{name}", Usage).gpu_seconds for name in run.store.names(_USAGE)) / 3600


def cut_off_if_limit_reached(run: Run, number: int, steps: int, progress: Progress) -> None:
    """Makes that step of that round the last. Call it before storing that batch."""
    config = run.config
    if run.cutoff or (number, steps) == (config.rounds, config.train.steps) or not (reason := _spent(run)):
        return
    run.save(outputs.CUTOFF, cutoff := outputs.Cutoff(round=number, steps=steps, reason=reason))
    run.reload_cutoff()
    progress.warn(cutoff.text)
    notify(config, "limit", run.location, cutoff.text, progress)


def _spent(run: Run) -> str | None:
    limits = run.config.limits
    launch = load_if_exists(run.store, _LAUNCH, Launched) if limits.hours else None
    if limits.hours and launch and time.time() - launch.time >= limits.hours * 3600:
        return f"limits.hours ({limits.hours:g}) was reached"
    if limits.gpu_hours and count_gpu_hours(run) >= limits.gpu_hours:
        return f"limits.gpu_hours ({limits.gpu_hours:g}) was reached"
    return None
