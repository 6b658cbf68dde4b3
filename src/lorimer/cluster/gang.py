"""This module runs a Job whose pods are only useful all together (gang scheduling).

If some of the pods get a node and the others do not, it deletes the Job and tries again later. Otherwise two
runs could each hold half of the cluster, and wait for each other forever.
"""

import queue
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count

import tenacity

from lorimer.cluster.api import Json, QuotaExceededError
from lorimer.cluster.jobs import Job
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, PodState
from lorimer.cluster.settings import PendingTimeouts
from lorimer.cluster.stage_pod import StagePod, make_labels
from lorimer.cluster.watch import PodWatcher
from lorimer.core.errors import InfrastructureError, InputError, LorimerError, PreemptedError

_LOG_LINES = 20
_SAVED_LOG_LINES = 4000
_CHECK_SECONDS = 5.0
# This must cover pulling a CUDA image, downloading the weights and loading them.
_START_SECONDS = 3600
_MAX_BACKOFF_SECONDS = 900


class _PartlyPlacedError(Exception):
    """Some of a Job's pods have had a node for too long while others have none."""


class JobPods:
    """JobPods holds the latest state of each pod of the Job `job_name`. `check` brings it up to date.

    `title` and `save_log` are as in `Job`. Set `is_kept` to leave the Job running after its block.
    """

    def __init__(
        self, stage_pod: StagePod, job_name: str, title: str, save_log: Callable[[str, str], str] | None
    ) -> None:
        self.job_name = job_name
        self.is_kept = False
        self.states: dict[str, PodState] = {}
        self._changes: queue.SimpleQueue[tuple[str, PodState]] = queue.SimpleQueue()
        self._api = stage_pod.api
        self._title = title
        self._save_log = save_log

    def enqueue_change(self, pod: str, state: PodState) -> None:
        self._changes.put((pod, state))

    def check(self, seconds: float = 0) -> None:
        """Apply all changes, waiting up to `seconds` for the first. Raise if a pod has failed."""
        with suppress(queue.Empty):
            while True:
                pod, state = self._changes.get(timeout=seconds)
                seconds = 0
                self.states[pod] = state
                self.raise_if_failed(pod, state)

    def update(self) -> None:
        """Apply all changes, whatever they are."""
        with suppress(queue.Empty):
            while True:
                pod, state = self._changes.get_nowait()
                self.states[pod] = state

    def save_log(self, pod: str) -> str | None:
        """Store a pod's log if the Job keeps logs and the pod still has one, and return its location."""
        if self._save_log:
            with suppress(LorimerError):
                return self._save_log(pod, self._api.read_log(pod, _SAVED_LOG_LINES))
        return None

    def raise_if_failed(self, pod: str, state: PodState) -> None:
        if state.disruption:
            raise PreemptedError(f"{self._title} lost its pod: {state.disruption}")
        reason = state.ended or state.never_started
        if not reason or state.exit_code == 0:
            return

        log = self._api.read_log(pod, _LOG_LINES) if state.ended else ""
        location = self.save_log(pod) if state.ended else None
        pointer = f"; its log is {location}" if location else ""
        message = f"{self._title} stopped ({reason}){pointer}\n{log}".strip()
        if state.never_started or state.exit_code == InputError.exit_code:
            raise InputError(message)
        raise InfrastructureError(message)


@contextmanager
def run_job(
    stage_pod: StagePod,
    job: Job,
    labels: Mapping[str, str],
    timeouts: PendingTimeouts,
    say: Callable[[str], None],
) -> Iterator[JobPods]:
    """Create the Job, yield once all its pods are ready, and delete it afterwards.

    `labels` identify the run. Any earlier Job of the same component and run is deleted first.
    """
    labels = {**make_labels(job.component), **labels}
    for earlier in stage_pod.api.list("jobs", labels)["items"]:
        stage_pod.api.delete("jobs", earlier["metadata"]["name"])

    waiter = _ReadinessWaiter(stage_pod, job, timeouts, say)
    attempt_numbers = count()

    def start() -> tuple[JobPods, ExitStack]:
        attempt = replace(job, name=f"{job.name}-{next(attempt_numbers)}")
        manifest = attempt.build_manifest(stage_pod, labels)
        with ExitStack() as stack:
            pods = stack.enter_context(follow_job(stage_pod, attempt.name, job.title, job.save_log))
            stage_pod.api.create("jobs", manifest)
            waiter.wait_until_ready(manifest, pods)
            return pods, stack.pop_all()

    def announce_retry(state: tenacity.RetryCallState) -> None:
        say(
            f"only some pods of {job.title} found a node, "
            f"so they give it back, and ask again in {state.upcoming_sleep:.0f} s"
        )

    # Half of each wait is random, or two runs that each hold half of the nodes would retry in step.
    half = {"multiplier": timeouts.pending / 2, "max": _MAX_BACKOFF_SECONDS / 2}
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_PartlyPlacedError),
        wait=tenacity.wait_exponential(**half) + tenacity.wait_random_exponential(**half),
        before_sleep=announce_retry,
    )
    pods, cleanup = retrying(start)
    with cleanup:
        yield pods


@contextmanager
def follow_job(
    stage_pod: StagePod, name: str, title: str, save_log: Callable[[str, str], str] | None
) -> Iterator[JobPods]:
    """Watch the pods of a Job, which need not exist yet, and delete it afterwards unless it is kept."""
    pods = JobPods(stage_pod, name, title, save_log)
    watcher = PodWatcher(stage_pod.api, {"job-name": name}, pods.enqueue_change)
    watcher.start()
    try:
        yield pods
    finally:
        watcher.stop()
        if not pods.is_kept:
            with suppress(LorimerError):  # without this stage, the pods end by themselves
                stage_pod.api.delete("jobs", name)


def find_job(stage_pod: StagePod, name: str) -> Json | None:
    """Return a Job if it exists. A stage's account may list Jobs, but not get one."""
    jobs = stage_pod.api.list("jobs", {}, field_selector=f"metadata.name={name}")["items"]
    return jobs[0] if jobs else None


@dataclass(frozen=True)
class _Obstacle:
    """An _Obstacle is a reason why a Job's pods have no node yet."""

    description: str
    timeout_seconds: float
    remedy: str


class _ReadinessWaiter:
    """A _ReadinessWaiter waits for a Job's pods. The time spent waiting for room adds up across attempts."""

    def __init__(
        self, stage_pod: StagePod, job: Job, timeouts: PendingTimeouts, say: Callable[[str], None]
    ) -> None:
        self._stage_pod = stage_pod
        self._job = job
        self._timeouts = timeouts
        self._say = say
        # When each timer started. Obstacles with the same timeout share a timer, whose key is that timeout.
        self._timers: dict[str | float, float] = {}

    def wait_until_ready(self, manifest: Json, pods: JobPods) -> None:
        """Return once every pod is ready. Raise _PartlyPlacedError if the Job should be tried again."""
        job = self._job
        self._timers.pop("partly placed", None)
        self._timers.pop("pulling", None)
        self._timers["created"] = time.monotonic()

        while sum(state.is_ready for state in pods.states.values()) < job.pods:
            pods.check(min(_CHECK_SECONDS, self._timeouts.pending))
            for state in pods.states.values():
                self._raise_if_unable_to_start(state)

            placed = sum(state.is_placed for state in pods.states.values())
            obstacle = self._find_obstacle(manifest, pods) if placed < job.pods else None
            if obstacle:
                self._check_obstacle_timeout(obstacle)
                self._timers.pop("starting", None)
            elif self._read_timer("starting") > _START_SECONDS:
                raise InfrastructureError(f"{job.title} was not ready within {_START_SECONDS} s")

            is_partly_placed = 0 < placed < job.pods
            if is_partly_placed and self._read_timer("partly placed") > self._timeouts.pending:
                raise _PartlyPlacedError

    def _read_timer(self, key: str | float) -> float:
        """Return the seconds on a timer, and start it if it is not running."""
        now = time.monotonic()
        return now - self._timers.setdefault(key, now)

    def _raise_if_unable_to_start(self, state: PodState) -> None:
        if state.ended:
            raise InfrastructureError(f"{self._job.title} stopped ({state.ended})")

        cannot_pull = state.unpulled_image and not state.is_pull_failure_transient
        if cannot_pull and self._read_timer("pulling") > PULL_TIMEOUT_SECONDS:
            raise InputError(
                f"the image of {self._job.title}, {state.unpulled_image}, cannot be pulled "
                f"({state.pull_failure[:300]}); `make images REGISTRY=...` builds and pushes it"
            )

    def _check_obstacle_timeout(self, obstacle: _Obstacle) -> None:
        """Announce an obstacle when it first appears, and raise once it has lasted too long."""
        problem = f"{self._job.title} {obstacle.description}"
        timeout = obstacle.timeout_seconds
        if timeout not in self._timers:
            self._say(f"{problem}; it waits for up to {timeout:g} s")

        if self._read_timer(timeout) > timeout:
            key = "pending_seconds" if timeout == self._timeouts.pending else "queue_hours"
            raise InputError(f"{problem}; {obstacle.remedy}, or raise cluster.{key} if room will come")

    def _find_obstacle(self, manifest: Json, pods: JobPods) -> _Obstacle | None:
        job = self._job
        for state in pods.states.values():
            if state.unschedulable:
                timeout = state.choose_timeout(self._timeouts)
                return _Obstacle(f"cannot be scheduled: {state.unschedulable}", timeout, job.remedy)

        all_pods_exist = len(pods.states) == job.pods
        if all_pods_exist or self._read_timer("created") < _CHECK_SECONDS:
            return None

        name = manifest["metadata"]["name"]
        stored_job = find_job(self._stage_pod, name)
        if stored_job and stored_job["spec"].get("suspend"):
            return _Obstacle("is in its queue", self._timeouts.queue, job.remedy)

        # When a Job's pod is refused, only an event says so. A dry run gets the same refusal directly.
        trial_pod = manifest["spec"]["template"] | {"metadata": {"name": name}}
        try:
            self._stage_pod.api.create("pods", trial_pod, dry_run=True)
        except QuotaExceededError as error:
            return _Obstacle(
                f"does not fit: {error}", error.choose_timeout(self._timeouts), "raise the quota"
            )
        return None
