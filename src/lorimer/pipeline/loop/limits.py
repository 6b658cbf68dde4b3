"""This module counts a run's hours and GPU-hours, and ends its training when a limit on them is reached."""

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

_USAGE_FOLDER = "usage"
_LAUNCH_FILE = "launch.json"
_METER_SECONDS = 30
_SECONDS_PER_HOUR = 3600


class GpuUsage(Document):
    """A GpuUsage holds what one trainer, or one set of model servers, has used, at work or between stages."""

    gpu_seconds: float
    waiting_gpus: int = 0
    wait_ends: float = 0
    """A wait between stages is recorded in advance, up to this many seconds since the epoch."""

    def count_seconds_so_far(self) -> float:
        return self.gpu_seconds - self.waiting_gpus * max(self.wait_ends - time.time(), 0)


class LaunchTime(Document):
    """A LaunchTime says when the run was last started or resumed, in seconds since the epoch."""

    time: float


def start_clock(run: Run) -> None:
    """Start counting towards `limits.hours`."""
    if run.config.limits.hours:
        run.save(_LAUNCH_FILE, LaunchTime(time=time.time()))


@contextmanager
def meter_gpus(run: Run, gpus: int) -> Iterator[None]:
    """Count the block's time on that many GPUs. It saves as it goes, so that a killed stage is counted."""
    if not gpus:
        yield
        return
    name = uuid.uuid4().hex
    started = time.monotonic()

    def save_usage() -> None:
        record_gpu_seconds(run, name, gpus * (time.monotonic() - started))

    try:
        with send_heartbeats(save_usage, _METER_SECONDS):
            yield
    finally:
        with suppress(LorimerError, OSError):
            save_usage()


def record_gpu_seconds(run: Run, name: str, gpu_seconds: float) -> None:
    """Count this GPU time under a name, in place of whatever was counted under it before."""
    run.save(f"{_USAGE_FOLDER}/{name}.json", GpuUsage(gpu_seconds=gpu_seconds))


def record_coming_wait(run: Run, name: str, gpus: int, seconds: float) -> None:
    """Count these GPUs from now on, for that many seconds, unless `record_gpu_seconds` ends the wait."""
    usage = GpuUsage(gpu_seconds=gpus * seconds, waiting_gpus=gpus, wait_ends=time.time() + seconds)
    run.save(f"{_USAGE_FOLDER}/{name}.json", usage)


def count_gpu_hours(run: Run) -> float:
    usages = [run.load(f"{_USAGE_FOLDER}/{name}", GpuUsage) for name in run.store.names(_USAGE_FOLDER)]
    return sum(usage.count_seconds_so_far() for usage in usages) / _SECONDS_PER_HOUR


def cut_off_if_limit_reached(run: Run, round_number: int, step: int, progress: Progress) -> None:
    """Make this step the run's last, if a limit has been reached.

    Call it before storing the step's batch, so that the trainer never waits for a batch after it.
    """
    config = run.config
    ends_anyway = round_number == config.rounds and step == config.train.steps
    if run.cutoff or ends_anyway:
        return
    reason = _find_reached_limit(run)
    if not reason:
        return

    cutoff = outputs.Cutoff(round=round_number, steps=step, reason=reason)
    run.save(outputs.CUTOFF, cutoff)
    run.reload_cutoff()
    progress.warn(cutoff.text)
    notify(config, "limit", run.location, cutoff.text, progress)


def _find_reached_limit(run: Run) -> str | None:
    limits = run.config.limits
    if limits.hours:
        launch = load_if_exists(run.store, _LAUNCH_FILE, LaunchTime)
        if launch and time.time() - launch.time >= limits.hours * _SECONDS_PER_HOUR:
            return f"limits.hours ({limits.hours:g}) was reached"
    if limits.gpu_hours and count_gpu_hours(run) >= limits.gpu_hours:
        return f"limits.gpu_hours ({limits.gpu_hours:g}) was reached"
    return None
