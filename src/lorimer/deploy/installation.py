"""This module checks, through Kubernetes, that an orchestrator can run a pipeline in a namespace.

Neither orchestrator checks this itself. Each accepts a run that then fails, or that nothing picks up.
A user may have rights to only one namespace, so a check that needs more rights is left out without them.
"""

import copy
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lorimer.cluster.api import ForbiddenError, Json, KubernetesApi, NotFoundError
from lorimer.cluster.checks import find_namespace_problems
from lorimer.cluster.settings import ClusterConfig
from lorimer.core.errors import InputError
from lorimer.deploy.orchestrator import Kind, Orchestrator, Target

ADD_ARTIFACT_REPOSITORY = (
    "give the namespace a ConfigMap artifact-repositories, like manifests/overlays/trial/artifacts.yaml"
)

_ALL_NAMESPACES = ""
_USUAL_KUBEFLOW_NAMESPACE = "kubeflow"
_KUBEFLOW_API_SERVICE = "ml-pipeline"
_MULTI_USER_SERVICE = "kubeflow-pipelines-profile-controller"
# Kubeflow gives a namespace with this label the ConfigMaps and the Secret that a pipeline's pods need.
_PROFILE_LABEL = "pipelines.kubeflow.org/enabled"
_POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
_DEFAULT_REPOSITORY_ANNOTATION = "workflows.argoproj.io/default-artifact-repository"


@dataclass(frozen=True)
class _ArgoController:
    """An _ArgoController is one pod of Argo's controller. `watches` is empty if it watches all namespaces."""

    namespace: str
    watches: str
    config_map: str


def switch_namespace(api: KubernetesApi, namespace: str) -> KubernetesApi:
    """Return a client for another namespace of the same cluster."""
    other = copy.copy(api)
    other.namespace = namespace
    return other


def infer_orchestrator(api: KubernetesApi, target: Target | None) -> Orchestrator:
    """Tell from the cluster's objects which orchestrator serves a namespace, when no server is named."""
    if target == "argo":
        return Orchestrator(Kind.ARGO)
    if _PROFILE_LABEL in (_read_namespace_labels(api) or {}):
        return Orchestrator(Kind.MULTI_USER)

    home = _find_kubeflow_namespace(api)
    subjects = (_read(api, "rolebindings", "lorimer") or {}).get("subjects", ())
    has_kubeflow_overlay = any(subject["name"] == "pipeline-runner" for subject in subjects)
    if not (target == "kfp" or has_kubeflow_overlay or home == api.namespace):
        return Orchestrator(Kind.ARGO)

    if home:
        is_multi_user = _read(switch_namespace(api, home), "services", _MULTI_USER_SERVICE)
    else:
        is_multi_user = _read(api, "serviceaccounts", "default-editor")
    return Orchestrator(Kind.MULTI_USER if is_multi_user else Kind.STANDALONE)


def enter_run_namespace(api: KubernetesApi, orchestrator: Orchestrator, named: str | None) -> KubernetesApi:
    """Return a client for the namespace in which the run will really be. `named` is the user's choice."""
    if orchestrator.kind is not Kind.STANDALONE:
        return api
    home = _find_kubeflow_namespace(api)
    if home is None:
        return switch_namespace(api, named or _USUAL_KUBEFLOW_NAMESPACE)
    if named and named != home:
        raise InputError(
            f"{orchestrator} runs every pipeline in its own namespace, {home}, and not in {named}; "
            f"prepare {home}, and use --namespace {home}"
        )
    return switch_namespace(api, home)


def check_installation(
    api: KubernetesApi,
    orchestrator: Orchestrator,
    cluster: ClusterConfig,
    warn: Callable[[str], None],
    has_location: bool = False,
) -> None:
    """Raise InputError unless the orchestrator can run the stages in this namespace."""
    try:
        labels = _read_namespace_labels(api, must_exist=True)
    except NotFoundError:
        raise InputError(f"there is no namespace {api.namespace}") from None

    if orchestrator.kind is Kind.MULTI_USER and labels is not None and labels.get(_PROFILE_LABEL) != "true":
        raise InputError(
            f"{api.namespace} is not a Kubeflow profile, since it lacks the label {_PROFILE_LABEL}=true; "
            "name your profile with --namespace"
        )

    account = orchestrator.choose_account(cluster)
    problems = find_namespace_problems(api, account, cluster.secrets, warn, has_location)
    if labels and labels.get(_POD_SECURITY_LABEL) == "restricted":
        problems.append(
            "Pod Security's restricted profile refuses rollout pods, which run as their image's user; "
            f"an administrator can set the label {_POD_SECURITY_LABEL}=baseline"
        )
    if orchestrator.kind is Kind.ARGO:
        problems = _find_argo_problems(api, cluster) + problems
    if problems:
        raise InputError(f"for {orchestrator}, in the namespace {api.namespace}: {'. Also, '.join(problems)}")


def _find_argo_problems(api: KubernetesApi, cluster: ClusterConfig) -> list[str]:
    controllers = _list_argo_controllers(api)
    watching = [one for one in controllers if one.watches in (_ALL_NAMESPACES, api.namespace)]
    if controllers and not watching:
        watched = ", ".join(sorted({controller.watches for controller in controllers}))
        return [f"nothing would pick a workflow up, because Argo's controller watches only {watched}"]

    problems = []
    if watching and all(_lacks_artifact_repository(api, controller) for controller in watching):
        problems.append(f"Argo has no default artifact repository; {ADD_ARTIFACT_REPOSITORY}")

    # An account of the user's own may have the executor's rights from another role.
    role = None if cluster.role("stage").service_account else _read(api, "roles", "lorimer")
    if role and not any("workflowtaskresults" in rule.get("resources", ()) for rule in role["rules"]):
        problems.append("the Role lorimer does not let Argo report outputs; apply manifests/overlays/argo")
    return problems


def _list_argo_controllers(api: KubernetesApi) -> list[_ArgoController]:
    """Return the controllers that carry the label from Argo's own manifests, if this account may see them."""
    flags = ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--namespaced", nargs="?", const="true", default="false")
    flags.add_argument("--managed-namespace")
    flags.add_argument("--configmap", default="workflow-controller-configmap")

    controllers = []
    for pod in _list_everywhere(api, "pods", {"app": "workflow-controller"}):
        container = pod["spec"]["containers"][0]
        given, _ = flags.parse_known_args([*container.get("command", ()), *container.get("args", ())])
        namespace = pod["metadata"]["namespace"]
        watches = (given.managed_namespace or namespace) if given.namespaced == "true" else _ALL_NAMESPACES
        if "$(" in watches:  # Kubernetes fills this in from a variable, so it could be any namespace.
            watches = _ALL_NAMESPACES
        controllers.append(_ArgoController(namespace, watches, given.configmap))
    return controllers


def _lacks_artifact_repository(api: KubernetesApi, controller: _ArgoController) -> bool:
    """Tell whether it is certain that neither the namespace nor the controller has a default repository."""
    try:
        with suppress(NotFoundError):
            own = api.get("configmaps", "artifact-repositories")
            if own["metadata"].get("annotations", {}).get(_DEFAULT_REPOSITORY_ANNOTATION) in own.get(
                "data", {}
            ):
                return False
        settings = switch_namespace(api, controller.namespace).get("configmaps", controller.config_map)
    except (ForbiddenError, NotFoundError):
        return False
    # It may be a key of its own, a part of the key `config`, or a reference in `workflowDefaults`.
    return "artifactRepository" not in str(settings.get("data", {}))


def _find_kubeflow_namespace(api: KubernetesApi) -> str | None:
    """Return the namespace of Kubeflow's API server. Of several, the client's own comes first."""
    for namespace in (api.namespace, _USUAL_KUBEFLOW_NAMESPACE):
        if _read(switch_namespace(api, namespace), "services", _KUBEFLOW_API_SERVICE):
            return namespace
    services = _list_everywhere(api, "services", {}, f"metadata.name={_KUBEFLOW_API_SERVICE}")
    return services[0]["metadata"]["namespace"] if services else None


def _read_namespace_labels(api: KubernetesApi, must_exist: bool = False) -> dict[str, str] | None:
    """Return the namespace's labels, or None if they cannot be read."""
    ignored = (ForbiddenError,) if must_exist else (ForbiddenError, NotFoundError)
    with suppress(*ignored):
        namespace = switch_namespace(api, _ALL_NAMESPACES).get("namespaces", api.namespace)
        return dict(namespace["metadata"].get("labels", {}))
    return None


def _read(api: KubernetesApi, kind: str, name: str) -> Json | None:
    with suppress(ForbiddenError, NotFoundError):
        return api.get(kind, name)
    return None


def _list_everywhere(
    api: KubernetesApi, kind: str, labels: dict[str, str], field_selector: str | None = None
) -> list[Json]:
    with suppress(ForbiddenError):
        return list(switch_namespace(api, _ALL_NAMESPACES).list(kind, labels, field_selector)["items"])
    return []
