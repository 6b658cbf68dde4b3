"""This module checks that a namespace is set up for runs, both from a stage's pod and for the user."""

from collections.abc import Callable, Sequence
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
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def check_stage_pod(stage_pod: StagePod, secrets: list[str]) -> str:
    """Raise unless a stage has its Secrets and permissions. Return a warning, or an empty string."""
    for name in secrets:
        _check_secret_is_mounted(name, stage_pod.api.namespace)
    _check_permissions(stage_pod)

    try:
        return find_missing_policy(stage_pod.api)
    except InputError:
        return f"could not see whether the NetworkPolicy {_POLICY} is there"


def find_missing_policy(api: KubernetesApi) -> str:
    """Return what to say if the namespace lacks the rollout pods' NetworkPolicy, or else an empty string."""
    try:
        api.get("networkpolicies", _POLICY)
    except NotFoundError:
        return _NO_POLICY
    return ""


def find_namespace_problems(
    api: KubernetesApi,
    account: str,
    extra_secrets: Sequence[str],
    warn: Callable[[str], None],
    has_location: bool = False,
) -> list[str]:
    """Return what the user must still set up before stages can run in a namespace under this account.

    A run that `has_location` needs no LORIMER_STORE.
    """
    checks = {
        f"the rights of {account}": lambda: _find_account_problems(api, account),
        "the stages' settings and credentials": lambda: _find_variable_problems(
            api, extra_secrets, has_location, warn
        ),
    }
    problems = []
    for subject, find_problems in checks.items():
        try:
            problems += find_problems()
        except ForbiddenError:
            warn(f"{subject} are not checked: you may not read them in {api.namespace}")

    if _needs_limit_range(api):
        warn(
            f"{api.namespace} has a quota but no LimitRange, so it refuses any container of the "
            "orchestrator's that has no requests; see manifests/quota"
        )
    return problems


def _find_account_problems(api: KubernetesApi, account: str) -> list[str]:
    try:
        subjects = api.get("rolebindings", "lorimer").get("subjects", ())
    except NotFoundError:
        return [f"there is no RoleBinding lorimer; {APPLY_MANIFESTS}"]

    is_bound = any(
        (subject["kind"], subject["name"], subject.get("namespace", api.namespace))
        == ("ServiceAccount", account, api.namespace)
        for subject in subjects
    )
    if not is_bound:
        return [
            f"the stages run as {account}, so add {account} to the RoleBinding lorimer, or {APPLY_MANIFESTS}"
        ]

    try:
        api.get("serviceaccounts", account)
    except NotFoundError:
        remedy = "if your installation uses another, name it in cluster.roles.stage.service_account"
        return [f"there is no ServiceAccount {account} for the stages to run as; {remedy}"]
    return []


def _find_variable_problems(
    api: KubernetesApi, extra_secrets: Sequence[str], has_location: bool, warn: Callable[[str], None]
) -> list[str]:
    """Look for the store's location and keys, in all the objects that a stage takes variables from."""
    keys: set[str] = set()
    absent = []
    for kind, name in [
        ("configmaps", mounts.SETTINGS),
        *(("secrets", one) for one in (mounts.SECRET, *extra_secrets)),
    ]:
        try:
            keys.update(api.get(kind, name).get("data", ()))
        except NotFoundError:
            absent.append(name)

    problems = []
    if mounts.STORE_VARIABLE not in keys and not has_location:
        problems.append(_ask_for_keys("ConfigMap", mounts.SETTINGS, [mounts.STORE_VARIABLE], absent))
    missing_keys = [key for key in _AWS_KEYS if key not in keys]
    if missing_keys and not _has_aws_role(api):
        request = _ask_for_keys("Secret", mounts.SECRET, missing_keys, absent)
        # Amazon's S3 may be opened by a role that cannot be seen from here, such as a Pod Identity.
        may_have_role = not problems and not any(key.startswith("AWS_ENDPOINT_URL") for key in keys)
        if may_have_role:
            warn(f"unless the stages have a cloud role, they cannot open the store: {request}")
        else:
            problems.append(request)
    return problems


def _ask_for_keys(kind: str, name: str, keys: list[str], absent: list[str]) -> str:
    if name in absent:
        return f"there is no {kind} {name}; create it with {' and '.join(keys)}"
    return f"add {' and '.join(keys)} to the {kind} {name}"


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
