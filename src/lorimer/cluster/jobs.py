"""Jobs that a stage starts for itself: model servers, and a trainer's further pods."""

import queue
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lorimer.cluster import mounts
from lorimer.cluster.api import Json, QuotaFull
from lorimer.cluster.site import GPU, Site, labels_of
from lorimer.cluster.state import PULL_PATIENCE_SECONDS, PodState
from lorimer.cluster.watch import PodWatcher
from lorimer.errors import InfrastructureError, InputError, LorimerError

_KEPT_SECONDS = 60
_LOG_LINES = 20
_CHECK_SECONDS = 5.0
# Pulling a CUDA image, downloading the weights and loading them.
_START_SECONDS = 3600


@dataclass(frozen=True)
class Job:
    """`title` is what messages call one of its pods, and `to_lower` the settings that make it smaller."""

    name: str
    component: str
    title: str
    to_lower: str
    pods: int
    gpus: int
    memory: str
    container: Json

    def manifest(self, site: Site, labels: Mapping[str, str]) -> Json:
        container = self.container | {
            "name": self.component,
            "args": [word.replace("$", "$$") for word in self.container["args"]],
            "resources": {
                "requests": {"cpu": "250m", "memory": self.memory},
                "limits": {GPU: str(self.gpus)} if self.gpus else {},
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [*mounts.VOLUME_MOUNTS, mounts.SHARED_MEMORY_MOUNT],
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "serviceAccountName": site.account,  # which may stand for the store's keys
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service called vllm would set VLLM_PORT
            "imagePullSecrets": site.pull_secrets,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "tolerations": [{"key": GPU, "operator": "Exists"}] if self.gpus else [],
            "containers": [container],
            "volumes": [*mounts.VOLUMES, mounts.SHARED_MEMORY],
        }
        owners = site.owners or [site.as_owner]
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self.name, "labels": dict(labels), "ownerReferences": owners},
            "spec": {
                "completionMode": "Indexed",
                "completions": self.pods,
                "parallelism": self.pods,
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": _KEPT_SECONDS,
                "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
            },
        }


class Pods:
    """What is known of a Job's pods."""

    def __init__(self, site: Site, job: Job) -> None:
        self.states: dict[str, PodState] = {}
        self.news: queue.SimpleQueue[tuple[str, PodState]] = queue.SimpleQueue()
        self._site, self._title = site, job.title

    def check(self, seconds: float = 0) -> None:
        """Waits that long for news. Raises if a pod has failed."""
        with suppress(queue.Empty):
            while True:
                pod, state = self.news.get(timeout=seconds)
                self.states[pod], seconds = state, 0
                if state.taken_away:
                    raise InfrastructureError(f"{self._title} lost its pod: {state.taken_away}")
                if state.exit_code != 0 and (why := state.ended or state.never_started):
                    log = self._site.api.log(pod, _LOG_LINES) if state.ended else ""
                    is_ours = state.never_started or state.exit_code == InputError.exit_code
                    raise (InputError if is_ours else InfrastructureError)(
                        f"{self._title} stopped ({why})\n{log}".strip()
                    )


@contextmanager
def running(
    site: Site, job: Job, labels: Mapping[str, str], pending_seconds: float, say: Callable[[str], None]
) -> Iterator[Pods]:
    """Yields once every pod is ready. An earlier Job of this kind with the run's `labels` is removed."""
    labels, pods = {**labels_of(job.component), **labels}, Pods(site, job)
    for earlier in site.api.list("jobs", labels)["items"]:
        site.api.delete("jobs", earlier["metadata"]["name"])
    watcher = PodWatcher(site.api, {"job-name": job.name}, lambda *heard: pods.news.put(heard), list)
    watcher.start()
    try:
        site.api.create("jobs", manifest := job.manifest(site, labels))
        _wait_until_ready(site, job, manifest, pods, pending_seconds, say)
        yield pods
    finally:
        watcher.stop()
        with suppress(LorimerError):  # its pods end by themselves without this stage
            site.api.delete("jobs", job.name)


def _wait_until_ready(
    site: Site, job: Job, manifest: Json, pods: Pods, pending_seconds: float, say: Callable[[str], None]
) -> None:
    started, since = time.monotonic(), dict[str, float]()
    while sum(state.is_ready for state in pods.states.values()) < job.pods:
        pods.check(min(_CHECK_SECONDS, pending_seconds))
        now = time.monotonic()
        for state in pods.states.values():
            if state.ended:
                raise InfrastructureError(f"{job.title} stopped ({state.ended})")
            if state.unpulled_image and now - since.setdefault("pull", now) > PULL_PATIENCE_SECONDS:
                raise InputError(
                    f"the image of {job.title}, {state.unpulled_image}, cannot be pulled "
                    f"({state.pull_failure[:300]}); `make images REGISTRY=...` builds and pushes it"
                )
            if state.unschedulable and "schedule" not in since:
                say(f"{job.title} is waiting for a node: {state.unschedulable}")
            if state.unschedulable and now - since.setdefault("schedule", now) > pending_seconds:
                raise InputError(
                    f"{job.title} cannot be scheduled: {state.unschedulable}; lower {job.to_lower}, "
                    "or raise cluster.pending_seconds if room will come"
                )
        if len(pods.states) < job.pods and now - started > _CHECK_SECONDS:
            _ask_why_a_pod_is_missing(site, job, manifest, is_out_of_patience=now - started > pending_seconds)
        if now - started > pending_seconds + _START_SECONDS:
            raise InfrastructureError(f"{job.title} was not ready within {_START_SECONDS} s")


def _ask_why_a_pod_is_missing(site: Site, job: Job, manifest: Json, is_out_of_patience: bool) -> None:
    """A Job hides the refusal of its pod in an event. A dry run meets the same refusal."""
    try:
        site.api.create("pods", manifest["spec"]["template"] | {"metadata": {"name": job.name}}, dryRun="All")
    except QuotaFull as full:
        if is_out_of_patience:
            raise InputError(f"{job.title} does not fit: {full}; raise the quota") from full
