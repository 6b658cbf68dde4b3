"""This module reduces a pod's status to the few facts that Lorimer acts on."""

import re
from dataclasses import dataclass
from typing import Any

from lorimer.cluster.settings import PendingTimeouts

# The kubelet retries a pull after 10 s, so this allows for one failed pull.
PULL_TIMEOUT_SECONDS = 20.0

_IMAGE_FAILURES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
# The second is what a containerd before 2.1 says of an image volume.
_IMAGE_VOLUME_FAILURE = re.compile('ImageVolumeMountFailed|failed to mkdir ""')
_TRANSIENT_PULL_FAILURE = re.compile(
    r"\b(429|50\d) [A-Z]|toomanyrequests|connection reset|unexpected EOF|handshake timeout|QPS"
)


@dataclass(frozen=True, slots=True)
class PodState:
    """A PodState says how far a pod has got. A text field is empty, or else gives the reason."""

    is_placed: bool = False  # it has a node
    is_running: bool = False
    is_ready: bool = False
    unschedulable: str = ""
    is_queued: bool = False  # a queue such as Kueue's holds it back
    would_fit: bool = False  # a node could hold it if other pods ended
    unpulled_image: str = ""  # the name of an image that could not be pulled
    pull_failure: str = ""
    never_started: str = ""
    disruption: str = ""  # the cluster or a user evicted or deleted it
    ended: str = ""  # what ran in it has ended
    exit_code: int | None = None

    @property
    def is_pull_failure_transient(self) -> bool:
        """Whether the registry exists but failed. The kubelet shows that until its next pull has ended."""
        return bool(_TRANSIENT_PULL_FAILURE.search(self.pull_failure))

    def choose_timeout(self, timeouts: PendingTimeouts) -> float:
        """Return how long the pod may stay unschedulable."""
        if self.is_queued:
            return timeouts.queue
        return timeouts.busy if self.would_fit else timeouts.pending


DELETED = PodState(disruption="it was deleted")


def read_pod_state(pod: dict[str, Any]) -> PodState:
    """Return the state of a pod, given as the API server's JSON."""
    if pod["metadata"].get("deletionTimestamp"):
        return DELETED

    status = pod.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    problem = (
        _find_eviction(status, conditions.get("DisruptionTarget", {}))
        or _find_scheduling_problem(conditions.get("PodScheduled", {}))
        or _find_init_container_failure(status)
        or _find_blocked_container(status, pod.get("spec", {}))
        or _find_ended_container(status)
    )
    return problem or PodState(
        is_placed=bool(pod["spec"].get("nodeName")),
        is_running=status.get("phase") == "Running",
        is_ready=conditions.get("Ready", {}).get("status") == "True",
    )


def _find_eviction(status: dict[str, Any], disruption: dict[str, Any]) -> PodState | None:
    reason = status.get("reason")
    message = status.get("message", "")

    # A pod that filled its own disk is evicted too, but that is not the cluster's fault.
    exceeded_own_limit = "exceed" in message and "low on resource" not in message
    if reason == "Evicted" and exceeded_own_limit:
        return PodState(is_placed=True, ended=message)
    if reason or disruption.get("status") == "True":
        return PodState(disruption=message or disruption.get("reason") or status.get("reason", "evicted"))
    return None


def _find_scheduling_problem(scheduled: dict[str, Any]) -> PodState | None:
    if scheduled.get("reason") == "SchedulingGated":
        return PodState(unschedulable="it is in its queue", is_queued=True)
    if scheduled.get("reason") != "Unschedulable":
        return None

    # After the reason, the scheduler says of each node whether evicting other pods could help.
    message = scheduled.get("message", "no node fits")
    reason, *rest = re.split(r"\. (?:preemption:|no new claims)", message, maxsplit=1)
    preemption = "".join(rest)
    could_help_somewhere = re.search("victims|Insufficient|Too many", preemption)
    no_node_is_large_enough = "not helpful" in preemption and not could_help_somewhere
    lacks_room = bool(re.search("Insufficient|Too many|pod ?group", reason))
    return PodState(unschedulable=reason, would_fit=lacks_room and not no_node_is_large_enough)


def _find_init_container_failure(status: dict[str, Any]) -> PodState | None:
    """Look at the container that copies a harness in, and at a task's sidecars."""
    phase = status.get("phase")
    for container in status.get("initContainerStatuses", ()):
        end = container["state"].get("terminated")
        has_failed = end and end["exitCode"]
        if has_failed and container["name"] == "harness":
            return PodState(disruption=f"its harness was not copied in: {_describe_end(end)}")
        if has_failed and phase == "Failed" and container["name"].startswith("once-"):
            return PodState(is_placed=True, never_started=f"a sidecar failed: {_describe_end(end)}")

        earlier_end = container.get("lastState", {}).get("terminated")
        if earlier_end and phase == "Pending":
            return PodState(is_placed=True, never_started=f"a sidecar stopped: {_describe_end(earlier_end)}")
    return None


def _find_blocked_container(status: dict[str, Any], spec: dict[str, Any]) -> PodState | None:
    mounted = [volume["image"]["reference"] for volume in spec.get("volumes", ()) if "image" in volume]
    for container in [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]:
        waiting = container["state"].get("waiting", {})
        reason = waiting.get("reason")
        message = waiting.get("message", reason)
        if reason in _IMAGE_FAILURES:
            # A failure to pull a volume's image is reported on the container that mounts it.
            image = next((image for image in mounted if image in message), container["image"])
            return PodState(is_placed=True, unpulled_image=image, pull_failure=message)
        cannot_mount = mounted and _IMAGE_VOLUME_FAILURE.search(f"{reason} {message}")
        if cannot_mount or reason in ("CreateContainerConfigError", "RunContainerError"):
            return PodState(is_placed=True, never_started=message)
    return None


def _find_ended_container(status: dict[str, Any]) -> PodState | None:
    for container in status.get("containerStatuses", ()):
        end = container["state"].get("terminated")
        if not end:
            continue
        if end.get("reason") in ("StartError", "ContainerCannotRun"):
            return PodState(is_placed=True, never_started=_describe_end(end))
        if end.get("reason") in ("Unknown", "ContainerStatusUnknown"):
            # The node restarted, or lost the container.
            return PodState(disruption=_describe_end(end))
        return PodState(is_placed=True, ended=_describe_end(end), exit_code=end["exitCode"])
    return None


def _describe_end(end: dict[str, Any]) -> str:
    summary = f"{end.get('reason', 'Error')}, exit code {end['exitCode']}"
    message = end.get("message", "").strip()[-300:]
    return f"{summary}: {message}" if message else summary
