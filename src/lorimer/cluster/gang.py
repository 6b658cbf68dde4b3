"""Starting a Job's pods all together. Those that have a node while others have none give it back."""

import queue
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count

from lorimer.cluster.api import Json, QuotaExceededError
from lorimer.cluster.jobs import Job
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, PodState
from lorimer.cluster.settings import PendingTimeouts
from lorimer.cluster.stage_pod import StagePod, make_labels
from lorimer.cluster.watch import PodWatcher
from lorimer.core.errors import InfrastructureError, InputError, LorimerError, PreemptedError

_LOG_LINES = 20
_CHECK_SECONDS = 5.0
# Pulling a CUDA image, downloading the weights and loading them.
_START_SECONDS = 3600
_LONGEST_PAUSE = 900


class JobPods:
    """What is known of a Job's pods."""

    def __init__(self, site: StagePod, job: Job) -> None:
        self.states: dict[str, PodState] = {}
        self._news: queue.SimpleQueue[tuple[str, PodState]] = queue.SimpleQueue()
        self._site, self._title = site, job.title

    def hear(self, pod: str, state: PodState) -> None:
        self._news.put((pod, state))

    def check(self, seconds: float = 0) -> None:
        """Waits that long for news. Raises if a pod has failed."""
        with suppress(queue.Empty):
            while True:
                pod, state = self._news.get(timeout=seconds)
                self.states[pod], seconds = state, 0
                if state.disruption:
                    raise PreemptedError(f"{self._title} lost its pod: {state.disruption}")
                if state.exit_code != 0 and (why := state.ended or state.never_started):
                    log = self._site.api.log(pod, _LOG_LINES) if state.ended else ""
                    is_ours = state.never_started or state.exit_code == InputError.exit_code
                    raise (InputError if is_ours else InfrastructureError)(
                        f"{self._title} stopped ({why})\n{log}".strip()
                    )


@contextmanager
def run_job(
    site: StagePod, job: Job, labels: Mapping[str, str], patience: PendingTimeouts, say: Callable[[str], None]
) -> Iterator[JobPods]:
    """Yields once every pod is ready. An earlier Job of this kind with the run's `labels` is removed."""
    labels = {**make_labels(job.component), **labels}
    for earlier in site.api.list("jobs", labels)["items"]:
        site.api.delete("jobs", earlier["metadata"]["name"])
    waiter = _Waiter(site, job, patience, say)
    for attempt in count():
        manifest = replace(job, name=f"{job.name}-{attempt}").build_manifest(site, labels)
        with _made(site, job, manifest) as pods:
            if waiter.are_ready(manifest, pods):
                yield pods
                return
        # At random, or two runs that each hold half would ask again in step.
        pause = min(patience.pending * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.5, 1)
        say(
            f"only some pods of {job.title} found a node, "
            f"so they give it back, and ask again in {pause:.0f} s"
        )
        time.sleep(pause)


@contextmanager
def _made(site: StagePod, job: Job, manifest: Json) -> Iterator[JobPods]:
    name, pods = manifest["metadata"]["name"], JobPods(site, job)
    watcher = PodWatcher(site.api, {"job-name": name}, pods.hear, list)
    watcher.start()
    try:
        site.api.create("jobs", manifest)
        yield pods
    finally:
        watcher.stop()
        with suppress(LorimerError):  # its pods end by themselves without this stage
            site.api.delete("jobs", name)


@dataclass(frozen=True)
class _Obstacle:
    text: str
    seconds: float
    remedy: str


class _Waiter:
    """Its clocks go on from one try to the next."""

    def __init__(
        self, site: StagePod, job: Job, patience: PendingTimeouts, say: Callable[[str], None]
    ) -> None:
        self._site, self._job, self._patience, self._say = site, job, patience, say
        self._since: dict[object, float] = {}

    def are_ready(self, manifest: Json, pods: JobPods) -> bool:
        """False if only some have had a node for too long."""
        job = self._job
        for clock in ("made", "split", "pull"):
            self._since.pop(clock, None)
        self._waited("made")
        while sum(state.is_ready for state in pods.states.values()) < job.pods:
            pods.check(min(_CHECK_SECONDS, self._patience.pending))
            for state in pods.states.values():
                self._check_start(state)
            placed = sum(state.is_placed for state in pods.states.values())
            if placed < job.pods and (obstacle := self._obstacle(manifest, pods)):
                self._bear(obstacle)
                self._since.pop("start", None)
            elif self._waited("start") > _START_SECONDS:
                raise InfrastructureError(f"{job.title} was not ready within {_START_SECONDS} s")
            if 0 < placed < job.pods and self._waited("split") > self._patience.pending:
                return False
        return True

    def _waited(self, clock: object) -> float:
        return (now := time.monotonic()) - self._since.setdefault(clock, now)

    def _check_start(self, state: PodState) -> None:
        if state.ended:
            raise InfrastructureError(f"{self._job.title} stopped ({state.ended})")
        if state.unpulled_image and not state.pull_may_pass and self._waited("pull") > PULL_TIMEOUT_SECONDS:
            raise InputError(
                f"the image of {self._job.title}, {state.unpulled_image}, cannot be pulled "
                f"({state.pull_failure[:300]}); `make images REGISTRY=...` builds and pushes it"
            )

    def _bear(self, obstacle: _Obstacle) -> None:
        if obstacle.seconds not in self._since:
            self._say(f"{self._job.title} {obstacle.text}; it waits for up to {obstacle.seconds:g} s")
        if self._waited(obstacle.seconds) > obstacle.seconds:
            key = "pending_seconds" if obstacle.seconds == self._patience.pending else "queue_hours"
            raise InputError(
                f"{self._job.title} {obstacle.text}; "
                f"{obstacle.remedy}, or raise cluster.{key} if room will come"
            )

    def _obstacle(self, manifest: Json, pods: JobPods) -> _Obstacle | None:
        job, patience, api = self._job, self._patience, self._site.api
        for state in pods.states.values():
            if state.unschedulable:
                return _Obstacle(
                    f"cannot be scheduled: {state.unschedulable}", state.choose_timeout(patience), job.remedy
                )
        if len(pods.states) == job.pods or self._waited("made") < _CHECK_SECONDS:
            return None
        name = manifest["metadata"]["name"]
        for made in api.list("jobs", {}, fieldSelector=f"metadata.name={name}")["items"]:
            if made["spec"].get("suspend"):
                return _Obstacle("is in its queue", patience.queue, job.remedy)
        try:  # a Job hides the refusal of its pod in an event, and a dry run meets the same refusal
            api.create("pods", manifest["spec"]["template"] | {"metadata": {"name": name}}, dryRun="All")
        except QuotaExceededError as full:
            return _Obstacle(f"does not fit: {full}", full.choose_timeout(patience), "raise the quota")
        return None
