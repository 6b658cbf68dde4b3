"""This module describes the pod that the current stage runs in, and looks at the run's other stages.

It imports the Kubernetes client only inside a pod, because that import is slow.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from lorimer.cluster.pod_state import read_pod_state
from lorimer.cluster.settings import PendingTimeouts

if TYPE_CHECKING:
    from lorimer.cluster.api import KubernetesApi

# The variables that tell a container about its own pod, and the fields that they come from.
POD_FIELDS = {"LORIMER_POD": "metadata.name", "LORIMER_POD_IP": "status.podIP"}
# Kubeflow runs its pipelines on Argo, so the pods of both orchestrators have this label.
WORKFLOW_LABEL = "workflows.argoproj.io/workflow"
STAGE_LABEL = "app.kubernetes.io/part-of"
COMPONENT_LABEL = "app.kubernetes.io/component"
LORIMER_LABELS = {"app.kubernetes.io/name": "lorimer"}
GPU = "nvidia.com/gpu"

KUBEFLOW_RUN_LABEL = "pipeline/runid"
_START_SECONDS = 3600


@dataclass(frozen=True)
class StagePod:
    """A StagePod is the pod that a stage runs in.

    The pods that the stage starts take their owner, service account and pull secrets from it.
    """

    api: "KubernetesApi"
    name: str
    uid: str
    address: str
    image: str
    labels: dict[str, str] = field(default_factory=dict)
    owners: list[dict[str, Any]] = field(default_factory=list)
    account: str = "default"
    pull_secrets: list[dict[str, str]] = field(default_factory=list)

    @property
    def owner_reference(self) -> dict[str, Any]:
        """The reference that makes Kubernetes delete another object along with this pod."""
        return {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}

    @property
    def workflow(self) -> dict[str, Any] | None:
        """The reference to the Workflow that owns this pod, if one does."""
        return next((owner for owner in self.owners if owner["kind"] == "Workflow"), None)

    @property
    def pipeline_run_name(self) -> str:
        """The orchestrator's name for this run of the pipeline."""
        owner = self.owners[0] if self.owners else self.owner_reference
        return self.labels.get(KUBEFLOW_RUN_LABEL) or f"{owner['name']}-{owner['uid'][:8]}"

    def build_owned_pod(self, component: str, spec: dict[str, Any]) -> dict[str, Any]:
        """Return a pod with this spec, which runs once, has no token, and is deleted with this one."""
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"labels": make_labels(component), "ownerReferences": [self.owner_reference]},
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "imagePullSecrets": self.pull_secrets,
                **spec,
            },
        }


class StuckStage(NamedTuple):
    """A StuckStage says why another stage's pod has not started, and how long it may stay that way."""

    problem: str
    seconds: float


@cache
def get_stage_pod() -> StagePod | None:
    """Return the pod that this process runs in, or None unless a pipeline started it."""
    name = os.environ.get("LORIMER_POD")
    if not name:
        return None

    from lorimer.cluster.api import KubernetesApi

    api = KubernetesApi.from_service_account()
    pod = api.get("pods", name)
    metadata = pod["metadata"]
    containers = pod["spec"]["containers"]
    main = next((container for container in containers if container["name"] == "main"), containers[0])
    # This leaves out blockOwnerDeletion, which only an account with rights over the owner may set.
    owners = [
        {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
        for owner in metadata.get("ownerReferences", ())
    ]
    return StagePod(
        api,
        name,
        uid=metadata["uid"],
        address=os.environ["LORIMER_POD_IP"],
        image=main["image"],
        labels=metadata.get("labels", {}),
        owners=owners,
        account=pod["spec"].get("serviceAccountName", "default"),
        pull_secrets=pod["spec"].get("imagePullSecrets", []),
    )


def find_stuck_stage(stage_pod: StagePod, timeouts: PendingTimeouts) -> StuckStage | None:
    """Look for another stage of this pipeline run whose pod is pending."""
    workflow = stage_pod.labels.get(WORKFLOW_LABEL)
    if workflow is None:
        return None

    pending = stage_pod.api.list("pods", {WORKFLOW_LABEL: workflow}, field_selector="status.phase=Pending")
    for state in map(read_pod_state, pending["items"]):
        if state.unschedulable:
            remedy = "lower cluster.workers, or raise cluster.pending_seconds if room will come"
            problem = f"cannot be scheduled ({state.unschedulable}); {remedy}"
            return StuckStage(problem, state.choose_timeout(timeouts))
        if state.unpulled_image:
            problem = f"cannot pull {state.unpulled_image}; `make images REGISTRY=...` builds and pushes it"
            timeout = timeouts.queue if state.is_pull_failure_transient else timeouts.pending
            return StuckStage(problem, timeout)
        if state.is_placed:
            return StuckStage("has a node, but does not start", _START_SECONDS)
    return None


def make_labels(component: str) -> dict[str, str]:
    """Return the labels for one kind of Lorimer's pods. manifests/base/network.yaml selects pods by them."""
    return {
        **LORIMER_LABELS,
        COMPONENT_LABEL: component,
        # Istio's sidecar would keep a finished pod alive, and hide its traffic from NetworkPolicies.
        "sidecar.istio.io/inject": "false",
    }


def is_owned_by(item: dict[str, Any], uids: Collection[str]) -> bool:
    """Tell whether an object, given as the API server's JSON, has an owner with one of these uids."""
    return any(owner["uid"] in uids for owner in item["metadata"].get("ownerReferences", ()))


def format_url(address: str, port: int) -> str:
    """Return the HTTP URL of an IPv4 or IPv6 address."""
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
