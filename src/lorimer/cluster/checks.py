"""This module checks that a namespace is set up for runs, both from a stage's pod and for the user."""

from contextlib import suppress
from pathlib import Path

from lorimer.cluster.api import APPLY_MANIFESTS, ForbiddenError, KubernetesApi, NotFoundError
from lorimer.cluster.stage_pod import StagePod
from lorimer.core import mounts
from lorimer.core.errors import InputError

# The verbs that a stage needs, for each resource and its API group.
_PERMISSIONS = {
    ("pods", ""): ("create", "list", "watch", "patch", "delete", "deletecollection"),
    ("pods/log", ""): ("get",),
    ("jobs", "batch"): ("create", "list", "delete"),
}
_AWS_ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"
_POLICY = "lorimer-sandbox"
_NO_POLICY = f"there is no NetworkPolicy {_POLICY}, so rollout pods can reach anything; {APPLY_MANIFESTS}"
# The objects that a namespace needs, and what to say if one is missing.
_REQUIRED_OBJECTS = {
    ("rolebindings", "lorimer"): f"there is no RoleBinding lorimer; {APPLY_MANIFESTS}",
    ("networkpolicies", _POLICY): _NO_POLICY,
    ("secrets", mounts.SECRET): (
        f"there is no Secret {mounts.SECRET}; create it with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    ),
    ("configmaps", mounts.SETTINGS): (
        f"there is no ConfigMap {mounts.SETTINGS}; create it with {mounts.STORE_VARIABLE} in it"
    ),
}


def check_stage_pod(stage_pod: StagePod, secrets: list[str]) -> str:
    """Raise unless a stage has its Secrets and permissions. Return a warning, or an empty string."""
    for name in secrets:
        _check_secret_is_mounted(name, stage_pod.api.namespace)
    _check_permissions(stage_pod)

    try:
        stage_pod.api.get("networkpolicies", _POLICY)
    except NotFoundError:
        return _NO_POLICY
    except InputError:
        return f"could not see whether the NetworkPolicy {_POLICY} is there"
    return ""


def find_namespace_problems(api: KubernetesApi) -> list[str]:
    """Return what the user must still set up in a namespace before the first run."""
    needed_keys = {mounts.STORE_VARIABLE}
    if not _has_aws_role(api):
        needed_keys |= {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}

    problems = []
    keys: set[str] = set()
    for (kind, name), problem in _REQUIRED_OBJECTS.items():
        try:
            keys.update(api.get(kind, name).get("data", ()))
        except NotFoundError:
            problems.append(problem)

    missing_keys = sorted(needed_keys - keys)
    if missing_keys and not problems:
        problems.append(f"add {' and '.join(missing_keys)} to {mounts.SETTINGS} or {mounts.SECRET}")
    if _needs_limit_range(api):
        problems.append(
            "its quota refuses the orchestrator's containers without a LimitRange; see manifests/quota"
        )
    return problems


def _check_secret_is_mounted(name: str, namespace: str) -> None:
    folder = Path(mounts.locate_secret(name))
    if not folder.is_dir():
        raise InputError(
            "cluster.secrets are mounted when a pipeline is compiled; "
            "use `lorimer submit` or `compile --config`"
        )
    if not any(file.is_file() for file in folder.iterdir()):
        raise InputError(f"cluster.secrets: there is no Secret {name} in {namespace}, or it is empty")


def _check_permissions(stage_pod: StagePod) -> None:
    api = stage_pod.api
    missing = []
    for (resource, group), verbs in _PERMISSIONS.items():
        missing += [f"{verb} {resource}" for verb in verbs if not api.is_allowed(verb, resource, group)]
    if missing:
        raise InputError(
            f"the service account {stage_pod.account} may not {', '.join(missing)} in {api.namespace}; "
            + APPLY_MANIFESTS
        )


def _has_aws_role(api: KubernetesApi) -> bool:
    """Tell whether a service account has an IAM role, which takes the place of keys."""
    with suppress(ForbiddenError):
        accounts = api.list("serviceaccounts", {})["items"]
        return any(_AWS_ROLE_ANNOTATION in account["metadata"].get("annotations", ()) for account in accounts)
    return False


def _needs_limit_range(api: KubernetesApi) -> bool:
    """Tell whether a quota counts CPU or memory while nothing gives containers a default request."""
    with suppress(ForbiddenError):
        for quota in api.list("resourcequotas", {})["items"]:
            if any(resource.endswith(("cpu", "memory")) for resource in quota["spec"].get("hard", ())):
                return not api.list("limitranges", {})["items"]
    return False
