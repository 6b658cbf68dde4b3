"""Checking, at submit, what a config names in the namespace. A schedule would otherwise find out at night."""

import base64
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import get_args

from lorimer.cluster.api import ForbiddenError, KubernetesApi, NotFoundError, QuotaExceededError
from lorimer.cluster.roles import apply_role, list_volumes, parse_ca_bundle
from lorimer.cluster.settings import Role, RoleName
from lorimer.config.whole import Config
from lorimer.core import mounts
from lorimer.core.errors import InputError
from lorimer.harness.harness_set import HarnessSet
from lorimer.pipeline.startup.secrets import list_required_secrets
from lorimer.runs.series.webhook import check_webhook_url

_KINDS = {
    "secrets": "Secret",
    "configmaps": "ConfigMap",
    "persistentvolumeclaims": "PersistentVolumeClaim",
    "serviceaccounts": "ServiceAccount",
    "localqueues": "LocalQueue",
}
_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def needs_namespace_check(config: Config, roster: HarnessSet) -> bool:
    cluster = config.cluster
    return bool(
        cluster.secrets
        or cluster.roles
        or cluster.registry_secret
        or any(list_required_secrets(config, roster).values())
    )


def check_namespace(
    api: KubernetesApi, config: Config, roster: HarnessSet, warn: Callable[[str], None]
) -> dict[str, str]:
    """Gives the variables that its stages will have, or none if this account may not read them all."""
    look, variables = _Looker(api, warn), dict[str, str]()
    sources = [
        ("configmaps", mounts.SETTINGS),
        ("secrets", mounts.SECRET),
        *(("secrets", name) for name in reversed(config.cluster.secrets)),
    ]
    for kind, name in sources:
        data = look(kind, name, "cluster.secrets" if name in config.cluster.secrets else "every run")
        decode = (lambda text: base64.b64decode(text).decode(errors="replace")) if kind == "secrets" else str
        variables |= {key: decode(text).strip() for key, text in (data or {}).items()}
    for wanted_by, names in list_required_secrets(config, roster).items() if not look.was_refused else ():
        if lacking := [name for name in names if not variables.get(name)]:
            raise InputError(
                f"{wanted_by} needs {lacking[0]}, which is no key "
                f"of {mounts.SECRET} or of any of cluster.secrets"
            )
    are_known = not look.was_refused
    check_webhook_url(variables.get(config.webhook.url_env, ""), config.webhook.url_env)
    if secret := config.cluster.registry_secret:
        _has_key(look("secrets", secret, "cluster.registry_secret"), secret, ".dockerconfigjson")
    for name in get_args(RoleName)[1:]:
        if (role := config.cluster.role(name)) != Role():
            _check_role(api, look, name, role)
    return variables if are_known else {}


class _Looker:
    def __init__(self, api: KubernetesApi, warn: Callable[[str], None]) -> None:
        self._api, self._warn, self.was_refused = api, warn, False
        self._seen: dict[tuple[str, str], dict[str, str] | None] = {}

    def __call__(self, kind: str, name: str, wanted_by: str) -> dict[str, str] | None:
        """Its data, or None if this account may not see it."""
        if (kind, name) not in self._seen:
            try:
                self._seen[kind, name] = self._api.get(kind, name).get("data", {})
            except NotFoundError:
                raise InputError(
                    f"{wanted_by} needs the {_KINDS[kind]} {name}, which is not in {self._api.namespace}"
                ) from None
            except ForbiddenError:
                self._warn(f"the {_KINDS[kind]} {name} is not checked: you may not read it")
                self._seen[kind, name], self.was_refused = None, True
        return self._seen[kind, name]


def _check_role(api: KubernetesApi, look: _Looker, name: str, role: Role) -> None:
    place = f"cluster.roles.{name}"
    for kind, thing in _things(role):
        look(kind, thing, place)
    if role.ca_bundle:
        _has_key(look("configmaps", parse_ca_bundle(role)[0], place), *parse_ca_bundle(role))
    if name == "stage" and role.service_account:
        with suppress(ForbiddenError, NotFoundError):
            if role.service_account not in (
                one["name"] for one in api.get("rolebindings", "lorimer").get("subjects", ())
            ):
                raise InputError(f"{place}: add {role.service_account} to the RoleBinding lorimer")
    # The API server knows its priority and runtime classes. A policy may refuse any pod as bare as this.
    if (refusal := _refusal(api, role)) and refusal != _refusal(api, Role()):
        raise InputError(f"{place}: {refusal}")


def _refusal(api: KubernetesApi, role: Role) -> str | None:
    container = {"name": "trial", "image": "trial", "resources": {"requests": {}}}
    pod = {"metadata": {"name": "lorimer-trial", "labels": {}}, "spec": {"containers": [container]}}
    try:
        api.create("pods", apply_role(pod, role), dry_run=True)
    except (QuotaExceededError, ForbiddenError):
        return None
    except InputError as error:
        return None if "failed quota" in str(error) else str(error)
    return None


def _things(role: Role) -> Iterator[tuple[str, str]]:
    named = [("serviceaccounts", role.service_account), ("localqueues", role.labels.get(_KUEUE_LABEL))]
    named += [("secrets", name) for name in role.pull_secrets]
    for volume in list_volumes(role):
        named += [
            ("persistentvolumeclaims", volume.claim),
            ("configmaps", volume.config_map),
            ("secrets", volume.secret),
        ]
    return ((kind, name) for kind, name in named if name)


def _has_key(data: dict[str, str] | None, name: str, key: str) -> None:
    if data is not None and key not in data:
        raise InputError(f"{name} has no key {key}")
