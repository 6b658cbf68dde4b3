"""This module starts a Workflow's janitor, which is a Job of one small pod that runs janitor.py."""

from collections.abc import Callable

from lorimer.cluster import janitor
from lorimer.cluster.api import Json
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import PLACEMENT_KEYS, Role
from lorimer.cluster.stage_pod import StagePod, make_labels
from lorimer.core.errors import LorimerError

_MAX_RESTARTS = 10
_REQUESTS = {"cpu": "10m", "memory": "160Mi"}


def ensure_janitor(stage_pod: StagePod, stage_role: Role, warn: Callable[[str], None]) -> None:
    """Start the janitor of this pod's Workflow, unless it has one. A run can do without, so this only warns.

    Every stage calls this, because a Workflow that is retried has lost its janitor, and skips earlier stages.
    """
    workflow = stage_pod.workflow
    if workflow is None:
        return
    try:
        stage_pod.api.get("workflows", workflow["name"])  # the janitor will need this permission
        stage_pod.api.create("jobs", _build_manifest(stage_pod, workflow, stage_role))
    except LorimerError as error:
        warn(f"there is no janitor, so a Job may stay in its queue if this run is terminated: {error}")


def _build_manifest(stage_pod: StagePod, workflow: Json, stage_role: Role) -> Json:
    container = {
        "name": janitor.COMPONENT,
        "image": stage_pod.image,
        "command": ["python", "-m", janitor.__name__, workflow["name"], workflow["uid"]],
        "resources": {"requests": dict(_REQUESTS)},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 1,
        "serviceAccountName": stage_pod.account,
        "automountServiceAccountToken": True,
        "enableServiceLinks": False,
        "imagePullSecrets": stage_pod.pull_secrets,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }
    # The janitor runs where the stages may run, but needs neither their sizes nor their volumes.
    patch = {field: value for field, value in stage_role.patch.items() if field == "affinity"}
    role = Role(patch=patch, **{key: getattr(stage_role, key) for key in PLACEMENT_KEYS})
    # Without the Workflow's label, neither Argo nor `find_stuck_stage` takes the pod for a stage's.
    template = apply_role({"metadata": {"labels": make_labels(janitor.COMPONENT)}, "spec": spec}, role)
    name = f"lorimer-janitor-{workflow['uid']}"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {**template["metadata"], "name": name, "ownerReferences": [workflow]},
        # A finished Job goes at once, so that its name is free if the Workflow is retried.
        "spec": {"backoffLimit": _MAX_RESTARTS, "ttlSecondsAfterFinished": 0, "template": template},
    }
