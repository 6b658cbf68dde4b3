"""The little that matters of a pod's status."""

import re
from dataclasses import dataclass
from typing import Any

from lorimer.cluster.settings import PendingTimeouts

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff"}
_BAD_IMAGES = {"InvalidImageName", "ErrImageNeverPull"}
_PASSING = re.compile(
    r"\b(429|50\d) [A-Z]|toomanyrequests|connection reset|unexpected EOF|handshake timeout|QPS"
)
# The kubelet tries again after 10 s, so this allows for one failed pull.
PULL_TIMEOUT_SECONDS = 20.0


@dataclass(frozen=True, slots=True)
class PodState:
    """Each text is empty unless it is so, and otherwise says why."""

    is_placed: bool = False
    is_running: bool = False
    is_ready: bool = False
    unschedulable: str = ""
    is_queued: bool = False
    would_fit: bool = False  # on a node that other pods are using
    unpulled_image: str = ""
    pull_failure: str = ""
    never_started: str = ""
    disruption: str = ""  # by the cluster or its users
    ended: str = ""  # by what ran in it
    exit_code: int | None = None

    @property
    def pull_may_pass(self) -> bool:
        """The registry is there, but failed. The kubelet shows that for as long as its next try takes."""
        return bool(_PASSING.search(self.pull_failure))

    def choose_timeout(self, patience: PendingTimeouts) -> float:
        """While it is unschedulable."""
        return patience.queue if self.is_queued else patience.busy if self.would_fit else patience.pending


DELETED = PodState(disruption="it was deleted")


def read_pod_state(pod: dict[str, Any]) -> PodState:
    status = pod.get("status", {})
    conditions = {one["type"]: one for one in status.get("conditions", ())}
    if pod["metadata"].get("deletionTimestamp"):
        return DELETED
    message = status.get("message", "")
    if status.get("reason") == "Evicted" and "exceed" in message and "low on resource" not in message:
        return PodState(is_placed=True, ended=message)  # it filled its own disk
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True" or status.get("reason"):
        return PodState(disruption=message or disruption.get("reason") or status.get("reason", "evicted"))
    if (scheduled := conditions.get("PodScheduled", {})).get("reason") == "SchedulingGated":
        return PodState(unschedulable="it is in its queue", is_queued=True)
    if scheduled.get("reason") == "Unschedulable":
        why, *rest = re.split(
            r"\. (?:preemption:|no new claims)", scheduled.get("message", "no node fits"), maxsplit=1
        )
        # The scheduler says of each node whether evicting others could help.
        is_hopeless = (
            rest and "not helpful" in rest[0] and not re.search("victims|Insufficient|Too many", rest[0])
        )
        return PodState(
            unschedulable=why,
            would_fit=bool(re.search("Insufficient|Too many|pod ?group", why)) and not is_hopeless,
        )
    for container in status.get("initContainerStatuses", ()):
        end = container["state"].get("terminated")
        if container["name"] == "harness" and end and end["exitCode"]:
            return PodState(disruption=f"its harness was not copied in: {_how_it_ended(end)}")
        if (
            end
            and end["exitCode"]
            and status.get("phase") == "Failed"
            and container["name"].startswith("once-")
        ):
            return PodState(is_placed=True, never_started=f"a sidecar failed: {_how_it_ended(end)}")
        if (end := container.get("lastState", {}).get("terminated")) and status.get("phase") == "Pending":
            return PodState(is_placed=True, never_started=f"a sidecar stopped: {_how_it_ended(end)}")
    for container in [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]:
        waiting = container["state"].get("waiting", {})
        if (reason := waiting.get("reason")) in _PULL_FAILURES | _BAD_IMAGES:
            failure = waiting.get("message", reason)
            return PodState(is_placed=True, unpulled_image=container["image"], pull_failure=failure)
        if reason in ("CreateContainerConfigError", "RunContainerError"):
            return PodState(is_placed=True, never_started=waiting.get("message", reason))
    for container in status.get("containerStatuses", ()):
        if end := container["state"].get("terminated"):
            if end.get("reason") in ("StartError", "ContainerCannotRun"):
                return PodState(is_placed=True, never_started=_how_it_ended(end))
            # The node restarted, or lost the container.
            if end.get("reason") in ("Unknown", "ContainerStatusUnknown"):
                return PodState(disruption=_how_it_ended(end))
            return PodState(is_placed=True, ended=_how_it_ended(end), exit_code=end["exitCode"])
    return PodState(
        is_placed=bool(pod["spec"].get("nodeName")),
        is_running=status.get("phase") == "Running",
        is_ready=conditions.get("Ready", {}).get("status") == "True",
    )


def _how_it_ended(end: dict[str, Any]) -> str:
    said = end.get("message", "").strip()[-300:]
    return f"{end.get('reason', 'Error')}, exit code {end['exitCode']}" + (f": {said}" if said else "")
