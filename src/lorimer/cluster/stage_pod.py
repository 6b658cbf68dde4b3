"""The pod that this stage runs in, which lends its identity to the pods that it starts."""

import os
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from lorimer.cluster.pod_state import read_pod_state
from lorimer.cluster.settings import PendingTimeouts

if TYPE_CHECKING:
    from lorimer.cluster.api import KubernetesApi

POD_FIELDS = {"LORIMER_POD": "metadata.name", "LORIMER_POD_IP": "status.podIP"}
# Both engines run their steps as Argo's, which carry this.
WORKFLOW_LABEL = "workflows.argoproj.io/workflow"
GPU = "nvidia.com/gpu"
STAGE_LABEL = "app.kubernetes.io/part-of"
_KUBEFLOW_RUN_LABEL = "pipeline/runid"


def make_labels(component: str) -> dict[str, str]:
    """manifests/base/network.yaml selects by these. A sidecar would hold a pod open, and hide its traffic."""
    return {
        "app.kubernetes.io/name": "lorimer",
        "app.kubernetes.io/component": component,
        "sidecar.istio.io/inject": "false",
    }


@dataclass(frozen=True)
class StagePod:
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
        return {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}

    @property
    def pipeline_run_name(self) -> str:
        """The engine's name for this run of the pipeline."""
        owner = self.owners[0] if self.owners else self.owner_reference
        return self.labels.get(_KUBEFLOW_RUN_LABEL) or f"{owner['name']}-{owner['uid'][:8]}"


@cache
def get_stage_pod() -> StagePod | None:
    """None unless a pipeline's component started this process."""
    if not (name := os.environ.get("LORIMER_POD")):
        return None
    from lorimer.cluster.api import KubernetesApi

    api = KubernetesApi.from_inside()
    pod = api.get("pods", name)
    containers = pod["spec"]["containers"]
    main = next((one for one in containers if one["name"] == "main"), containers[0])
    return StagePod(
        api,
        name,
        uid=pod["metadata"]["uid"],
        address=os.environ["LORIMER_POD_IP"],
        image=main["image"],
        labels=pod["metadata"].get("labels", {}),
        # Blocking an owner's deletion takes rights over the owner.
        owners=[
            {key: one[key] for key in ("apiVersion", "kind", "name", "uid")}
            for one in pod["metadata"].get("ownerReferences", ())
        ],
        account=pod["spec"].get("serviceAccountName", "default"),
        pull_secrets=pod["spec"].get("imagePullSecrets", []),
    )


def format_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


_START_SECONDS = 3600


class StuckStage(NamedTuple):
    problem: str
    seconds: float  # for which that is no failure


def find_stuck_stage(site: StagePod, patience: PendingTimeouts) -> StuckStage | None:
    if WORKFLOW_LABEL not in site.labels:
        return None
    labels = {WORKFLOW_LABEL: site.labels[WORKFLOW_LABEL]}
    for pod in site.api.list("pods", labels, fieldSelector="status.phase=Pending")["items"]:
        state = read_pod_state(pod)
        if state.unschedulable:
            remedy = "lower cluster.workers, or raise cluster.pending_seconds if room will come"
            return StuckStage(
                f"cannot be scheduled ({state.unschedulable}); {remedy}", state.choose_timeout(patience)
            )
        if state.unpulled_image:
            remedy = "`make images REGISTRY=...` builds and pushes it"
            return StuckStage(
                f"cannot pull {state.unpulled_image}; {remedy}",
                patience.queue if state.pull_may_pass else patience.pending,
            )
        if state.is_placed:
            return StuckStage("has a node, but does not start", _START_SECONDS)
    return None
