"""This module reads a Workflow and its pods, and says why the run has failed or cannot go on.

Kubeflow runs its pipelines as Argo Workflows, so the same reading serves both orchestrators.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from lorimer.cluster.api import Json
from lorimer.cluster.pod_state import read_pod_state
from lorimer.deploy.installation import ADD_ARTIFACT_REPOSITORY
from lorimer.runs.names import STAGES

PICK_UP_SECONDS = 60.0
# The kubelet tries a pull again after 10 s and then after 20 s.
PULL_SECONDS = 45.0

# Each pattern matches what an orchestrator's own containers say, and leads to a part and a remedy.
_KNOWN_MESSAGES = (
    (
        "artifact storage is not configured|cannot get key for artifact location|artifact location not set",
        "artifacts",
        f"Argo has no default artifact repository; {ADD_ARTIFACT_REPOSITORY}",
    ),
    (
        "failed to put file|failed to upload output artifact|failed to open bucket",
        "artifacts",
        "check the address, bucket and keys of the orchestrator's own artifact store",
    ),
    ("workflowtaskresults", "rights", "apply the overlay for your orchestrator from manifests/overlays"),
    ("OOMKilled", "memory", "give the stages more memory with cluster.roles.stage.memory"),
    ("exceeded quota|failed quota", "pods", "raise the namespace's quota, or see manifests/quota"),
    ("violates PodSecurity", "pods", "the namespace must allow Pod Security's baseline profile"),
)


@dataclass(frozen=True)
class Problem:
    """A Problem names the part that does not work, with the cause and the remedy.

    It may pass by itself, so it counts only once it has lasted for `patience_seconds`.
    """

    part: str
    detail: str
    patience_seconds: float = 0


def find_stage_name(pod: Json) -> str | None:
    """Return the stage that a pod runs, or None for another pod, such as one of Kubeflow's drivers."""
    for container in pod["spec"]["containers"]:
        # Each orchestrator puts a launcher of its own in front of `lorimer stage NAME`.
        words = [*container.get("command", ()), *container.get("args", ())]
        for word, next_word in pairwise(words):
            if word == "stage" and next_word in STAGES:
                return str(next_word)
    return None


def find_workflow_blocker(workflow: Json | None, namespace: str, pending_seconds: float) -> Problem | None:
    """Say why a Workflow that has not ended gets no pods."""
    if workflow is None:
        cause = f"the run's Workflow is not in the namespace {namespace}"
        remedy = "check that --namespace and your kubeconfig name the place where the orchestrator runs it"
        return Problem("controller", f"{cause}; {remedy}", PICK_UP_SECONDS)

    status = workflow.get("status") or {}
    if status.get("phase") in (None, "", "Pending"):
        remedy = f"check that Argo's workflow-controller is running, and that it watches {namespace}"
        detail = f"nothing has picked the workflow up; {status.get('message') or remedy}"
        return Problem("controller", detail, PICK_UP_SECONDS)

    for node in (status.get("nodes") or {}).values():
        if node.get("phase") == "Pending" and "is forbidden" in node.get("message", ""):
            known = _recognize(node["message"]) or Problem("pods", node["message"])
            return Problem(known.part, known.detail, pending_seconds)
    return None


def find_pod_blocker(
    pod: Json, mount_failure: str, stage_image: str, pending_seconds: float
) -> Problem | None:
    """Say why a pending pod does not start. `mount_failure` is the kubelet's event about its volumes."""
    state = read_pod_state(pod)
    name = pod["metadata"]["name"]
    if state.unpulled_image:
        remedy = "it is the orchestrator's own image, so ask the cluster's administrator"
        if state.unpulled_image.endswith(stage_image):  # The kubelet may put docker.io/ in front.
            remedy = (
                "push it with `make images REGISTRY=...`; "
                "a private registry also needs a Secret in cluster.roles.all.pull_secrets"
            )
        cause = f"{state.unpulled_image} cannot be pulled ({state.pull_failure[:300]})"
        return Problem("image", f"{cause}; {remedy}", PULL_SECONDS)
    if state.unschedulable:
        remedy = "free some room, or set cluster.roles.all.tolerations or node_selector"
        return Problem(
            "pods", f"{name} cannot be scheduled ({state.unschedulable}); {remedy}", pending_seconds
        )
    if state.never_started:
        return Problem("pods", f"{name} cannot start: {state.never_started}", PULL_SECONDS)
    if mount_failure:
        return Problem("pods", f"{name} cannot mount a volume: {mount_failure}", pending_seconds)
    return None


def explain_failure(workflow: Json, failed_pods: list[tuple[Json, str]]) -> Problem:
    """Say why a Workflow failed. Each failed pod comes with the end of its log, and the earliest is first."""
    for pod, log in failed_pods:
        own_lines = [line for line in log.splitlines() if line.startswith("lorimer: ")]
        if own_lines:
            return Problem(find_stage_name(pod) or "workflow", own_lines[-1].removeprefix("lorimer: "))

    status = workflow["status"]
    nodes = [
        node for node in (status.get("nodes") or {}).values() if node.get("phase") in ("Failed", "Error")
    ]
    messages = [line for pod, log in failed_pods for line in (*_list_exit_messages(pod), *log.splitlines())]
    messages += [node.get("message", "") for node in nodes]
    messages.append(status.get("message", ""))
    for message in messages:
        known = _recognize(message)
        if known:
            return known

    if failed_pods:
        pod, log = failed_pods[0]
        last_words = [*_list_exit_messages(pod), *log.strip().splitlines()[-1:]]
        detail = f"the pod {pod['metadata']['name']} failed: {'; '.join(last_words) or 'it printed nothing'}"
        return Problem(find_stage_name(pod) or "workflow", detail)
    # A DAG's own message only names the child that failed.
    causes = [node.get("message") for node in nodes if node.get("type") == "Pod"]
    return Problem(
        "workflow", next(filter(None, causes), None) or status.get("message") or "it gave no reason"
    )


def _list_exit_messages(pod: Json) -> list[str]:
    """Return what Kubernetes recorded about each container of a pod that ended in failure."""
    messages = []
    for container in [
        *pod["status"].get("initContainerStatuses", ()),
        *pod["status"].get("containerStatuses", ()),
    ]:
        end = container["state"].get("terminated")
        if end and end["exitCode"]:
            reason = end.get("message", "").strip() or end.get("reason", "Error")
            messages.append(f"its container {container['name']} exited with {end['exitCode']} ({reason})")
    return messages


def _recognize(message: str) -> Problem | None:
    for pattern, part, remedy in _KNOWN_MESSAGES:
        if re.search(pattern, message, re.IGNORECASE):
            return Problem(part, f"{message.strip()[:400]}; {remedy}")
    return None
