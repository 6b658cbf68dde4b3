"""This module follows a submitted run through Kubernetes, until it ends or cannot go on."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from lorimer.cluster.api import ForbiddenError, Json, KubernetesApi, NotFoundError
from lorimer.cluster.stage_pod import KUBEFLOW_RUN_LABEL, WORKFLOW_LABEL
from lorimer.core.errors import InputError
from lorimer.deploy.orchestrator import Target
from lorimer.deploy.smoke.diagnosis import (
    Problem,
    explain_failure,
    find_pod_blocker,
    find_stage_name,
    find_workflow_blocker,
)
from lorimer.runs.names import STAGES

_POLL_SECONDS = 2.0
_MAX_MINUTES = 45
_LOG_LINES = 60
# What a stage's success shows. The other stages have little to do in the smoke run.
_PROOFS = {
    "start": "the stage image runs, and has the store, its credentials and its rights",
    "prepare": "sandbox pods ran the tasks' tests, and a model server answered",
    "rollout": "episodes ran in pods, and reached the model through the gateway",
    "train": "the trainer's Job took a step, and saved a checkpoint",
    "evaluate": "the checkpoint was scored, and the orchestrator kept the report",
    "publish": "the model and the summary were written",
}


@dataclass(frozen=True)
class Success:
    """A Success names a part that works, and says what showed that."""

    part: str
    detail: str


class RunFollower:
    """A RunFollower polls one run's Workflow and pods. `run_id` is the orchestrator's id for the run."""

    def __init__(
        self, api: KubernetesApi, target: Target, run_id: str, stage_image: str, pending_seconds: float
    ) -> None:
        self.has_ended = False
        self._api = api
        self._target = target
        self._run_id = run_id
        self._stage_image = stage_image
        self._pending_seconds = pending_seconds
        self._proven: set[str] = set()
        # A cluster may delete a pod soon after it ends, so a failed pod's log is read at once.
        self._failed_pods: dict[str, tuple[Json, str]] = {}
        self._blocked_since: dict[tuple[str, str], float] = {}

    def follow(self) -> Iterator[Success | Problem]:
        """Yield each part as it is shown to work. A Problem, if there is one, comes last."""
        deadline = time.monotonic() + _MAX_MINUTES * 60
        while True:
            workflow = self._find_workflow()
            pods = self._list_pods(workflow) if workflow else []
            phase = (workflow.get("status") or {}).get("phase") if workflow else None
            self.has_ended = phase in ("Succeeded", "Failed", "Error")
            yield from self._find_new_successes(phase, pods)
            self._keep_failed_pods(pods)

            if workflow and self.has_ended:
                if phase != "Succeeded":
                    # A stage that has succeeded since was retried, and is not the cause.
                    failed = self._failed_pods.values()
                    causes = [(pod, log) for pod, log in failed if find_stage_name(pod) not in self._proven]
                    yield explain_failure(workflow, causes)
                return

            problem = self._find_lasting_blocker(workflow, pods)
            if problem is None and time.monotonic() > deadline:
                problem = _explain_timeout(pods)
            if problem:
                yield problem
                return
            time.sleep(_POLL_SECONDS)

    def _find_workflow(self) -> Json | None:
        with suppress(NotFoundError):
            if self._target == "argo":
                return self._api.get("workflows", self._run_id)
            return next(iter(self._api.list("workflows", {KUBEFLOW_RUN_LABEL: self._run_id})["items"]), None)
        return None

    def _list_pods(self, workflow: Json) -> list[Json]:
        pods = self._api.list("pods", {WORKFLOW_LABEL: workflow["metadata"]["name"]})["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def _find_new_successes(self, phase: str | None, pods: list[Json]) -> Iterator[Success]:
        if phase in ("Running", "Succeeded", "Failed", "Error") and "controller" not in self._proven:
            self._proven.add("controller")
            yield Success("controller", "it picked the workflow up")

        succeeded = {find_stage_name(pod): pod for pod in pods if pod["status"]["phase"] == "Succeeded"}
        for stage in STAGES:
            if stage in self._proven or not (stage in succeeded or phase == "Succeeded"):
                continue
            self._proven.add(stage)
            if stage in _PROOFS:
                # A stage warns of what the namespace lacks, such as MLflow or the rights for a janitor.
                log = self._read_log(succeeded[stage]) if stage in succeeded else ""
                warnings = re.findall("warning: .*", log)
                yield Success(stage, "; ".join([_PROOFS[stage], *warnings]))

    def _keep_failed_pods(self, pods: list[Json]) -> None:
        for pod in pods:
            name = pod["metadata"]["name"]
            if pod["status"]["phase"] == "Failed" and name not in self._failed_pods:
                self._failed_pods[name] = (pod, self._read_log(pod))

    def _find_lasting_blocker(self, workflow: Json | None, pods: list[Json]) -> Problem | None:
        """Return a problem that has held up the Workflow, or one of its pods, for longer than it may."""
        found = {"": find_workflow_blocker(workflow, self._api.namespace, self._pending_seconds)}
        for pod in pods:
            if pod["status"]["phase"] == "Pending":
                mount_failure = self._find_mount_failure(pod)
                problem = find_pod_blocker(pod, mount_failure, self._stage_image, self._pending_seconds)
                found[pod["metadata"]["name"]] = problem

        now = time.monotonic()
        problems = {(name, problem.part): problem for name, problem in found.items() if problem}
        self._blocked_since = {key: self._blocked_since.get(key, now) for key in problems}
        for key, problem in problems.items():
            if now - self._blocked_since[key] >= problem.patience_seconds:
                return problem
        return None

    def _find_mount_failure(self, pod: Json) -> str:
        """Return the kubelet's complaint about a pod's volumes, unless it has gone on to pull an image."""
        with suppress(ForbiddenError):
            events = self._api.list("events", {}, f"involvedObject.uid={pod['metadata']['uid']}")["items"]
            messages = {event.get("reason"): event.get("message", "") for event in events}
            if not messages.keys() & {"Pulling", "Pulled"}:
                return str(messages.get("FailedMount", ""))
        return ""

    def _read_log(self, pod: Json) -> str:
        with suppress(InputError, NotFoundError):  # Its container never started, or the pod has gone.
            return self._api.read_log(pod["metadata"]["name"], _LOG_LINES, container="main")
        return ""


def _explain_timeout(pods: list[Json]) -> Problem:
    unfinished = [pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
    hint = f"`kubectl describe pod {unfinished[0]}` and its log" if unfinished else "the controller's log"
    return Problem("workflow", f"it has not ended in {_MAX_MINUTES} minutes; {hint} may say why")
