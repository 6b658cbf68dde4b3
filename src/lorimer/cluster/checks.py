"""Whether a namespace is ready for runs."""

from contextlib import suppress
from pathlib import Path

from lorimer.cluster.api import APPLY_MANIFESTS, ForbiddenError, KubernetesApi, NotFoundError
from lorimer.cluster.stage_pod import StagePod
from lorimer.core import mounts
from lorimer.core.errors import InputError

_RIGHTS = (
    *((verb, "pods", "") for verb in ("create", "list", "watch", "patch", "delete", "deletecollection")),
    ("get", "pods/log", ""),
    *((verb, "jobs", "batch") for verb in ("create", "list", "delete")),
)
_ROLE_ANNOTATION = "eks.amazonaws.com/role-arn"
_POLICY = "lorimer-sandbox"
_NO_POLICY = f"there is no NetworkPolicy {_POLICY}, so rollout pods can reach anything; {APPLY_MANIFESTS}"


def check_stage_pod(site: StagePod, secrets: list[str]) -> str:
    """Gives a warning, or nothing."""
    for name in secrets:
        if not (folder := Path(mounts.locate_secret(name))).is_dir():
            raise InputError(
                "cluster.secrets are mounted when a pipeline is compiled; "
                "use `lorimer submit` or `compile --config`"
            )
        if not any(file.is_file() for file in folder.iterdir()):
            raise InputError(
                f"cluster.secrets: there is no Secret {name} in {site.api.namespace}, or it is empty"
            )
    api = site.api
    if lacking := [
        f"{verb} {resource}" for verb, resource, group in _RIGHTS if not api.is_allowed(verb, resource, group)
    ]:
        raise InputError(
            f"the service account {site.account} may not {', '.join(lacking)} in {api.namespace}; "
            + APPLY_MANIFESTS
        )
    try:
        api.get("networkpolicies", _POLICY)
    except NotFoundError:
        return _NO_POLICY
    except InputError:
        return f"could not see whether the NetworkPolicy {_POLICY} is there"
    return ""


def find_namespace_problems(api: KubernetesApi) -> list[str]:
    wanted = {
        ("rolebindings", "lorimer"): f"there is no RoleBinding lorimer; {APPLY_MANIFESTS}",
        ("networkpolicies", _POLICY): _NO_POLICY,
        ("secrets", mounts.SECRET): (
            f"there is no Secret {mounts.SECRET}; create it with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ),
        ("configmaps", mounts.SETTINGS): (
            f"there is no ConfigMap {mounts.SETTINGS}; create it with {mounts.STORE_VARIABLE} in it"
        ),
    }
    needed_keys = [] if _has_cloud_role(api) else ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    problems, keys = [], set[str]()
    for (kind, name), problem in wanted.items():
        try:
            keys |= set(api.get(kind, name).get("data", ()))
        except NotFoundError:
            problems.append(problem)
    if not problems and (lacking := {mounts.STORE_VARIABLE, *needed_keys} - keys):
        problems.append(f"add {' and '.join(sorted(lacking))} to {mounts.SETTINGS} or {mounts.SECRET}")
    with suppress(ForbiddenError):
        counted = {
            name
            for quota in api.list("resourcequotas", {})["items"]
            for name in quota["spec"].get("hard", ())
        }
        if (
            any(name.endswith(("cpu", "memory")) for name in counted)
            and not api.list("limitranges", {})["items"]
        ):
            problems.append(
                "its quota refuses the engine's containers without a LimitRange; see manifests/quota"
            )
    return problems


def _has_cloud_role(api: KubernetesApi) -> bool:
    with suppress(ForbiddenError):
        accounts = api.list("serviceaccounts", {})["items"]
        return any(_ROLE_ANNOTATION in one["metadata"].get("annotations", ()) for one in accounts)
    return False
