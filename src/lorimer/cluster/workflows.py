"""This module tells whether an Argo Workflow is over. Kubeflow runs its pipelines as such Workflows too."""

from lorimer.cluster.api import Json, KubernetesApi, NotFoundError

_ENDED_PHASES = ("Succeeded", "Failed", "Error")


def is_workflow_over(api: KubernetesApi, name: str, uid: str) -> bool:
    """Tell whether a Workflow has ended, is being shut down or is gone. A retry brings it back."""
    try:
        workflow = api.get("workflows", name)
    except NotFoundError:
        return True
    return workflow["metadata"]["uid"] != uid or has_ended_or_is_ending(workflow)


def has_ended_or_is_ending(workflow: Json) -> bool:
    spec = workflow.get("spec", {})
    has_ended = workflow.get("status", {}).get("phase") in _ENDED_PHASES
    is_stopped_by_argo = bool(spec.get("shutdown"))  # `argo stop` and `argo terminate` set this
    is_terminated_by_kubeflow = spec.get("activeDeadlineSeconds") == 0
    is_being_deleted = "deletionTimestamp" in workflow["metadata"]
    return has_ended or is_stopped_by_argo or is_terminated_by_kubeflow or is_being_deleted
