"""This module checks, before a run is submitted, that the namespace has what the config names.

A schedule would otherwise fail at its first run, when nobody is watching.
"""

import base64
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from lorimer.cluster.api import ForbiddenError, Json, KubernetesApi, NotFoundError, QuotaExceededError
from lorimer.cluster.jobs import Job
from lorimer.cluster.roles import apply_role, list_volumes, parse_ca_bundle
from lorimer.cluster.settings import Role, RoleName
from lorimer.cluster.stage_pod import StagePod
from lorimer.config.whole import Config
from lorimer.core import mounts
from lorimer.core.errors import InputError
from lorimer.harness.harness_set import HarnessSet
from lorimer.pipeline.startup.secrets import list_required_secrets
from lorimer.runs.series.webhook import check_webhook_url

_KIND_NAMES = {
    "secrets": "Secret",
    "configmaps": "ConfigMap",
    "persistentvolumeclaims": "PersistentVolumeClaim",
    "serviceaccounts": "ServiceAccount",
    "localqueues": "LocalQueue",
}
_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def needs_namespace_check(config: Config, harnesses: HarnessSet) -> bool:
    """Tell whether the config depends on anything in the namespace beyond what every run needs."""
    cluster = config.cluster
    needs_variables = any(list_required_secrets(config, harnesses).values())
    return bool(cluster.secrets or cluster.roles or cluster.registry_secret or needs_variables)


def check_namespace(
    api: KubernetesApi, config: Config, harnesses: HarnessSet, warn: Callable[[str], None]
) -> dict[str, str]:
    """Raise InputError if the namespace lacks something that the config needs.

    Return the variables that the stages will have, or none if this account may not read them all.
    """
    reader = _ObjectReader(api, warn)
    variables = _read_stage_variables(reader, config.cluster.secrets)
    has_all_variables = not reader.was_forbidden
    if has_all_variables:
        _check_required_variables(variables, config, harnesses)
    check_webhook_url(variables.get(config.webhook.url_env, ""), config.webhook.url_env)

    if config.cluster.registry_secret:
        secret = config.cluster.registry_secret
        reader.require_key("secrets", secret, ".dockerconfigjson", "cluster.registry_secret")

    for name in get_args(RoleName):
        role = config.cluster.role(name)
        if name != "all" and role != Role():
            _check_role(api, reader, name, role)
            _check_trial_pod(api, config, name, warn)
    return variables if has_all_variables else {}


def read_stage_variables(api: KubernetesApi, warn: Callable[[str], None]) -> dict[str, str]:
    """Return the variables that the stages of every run have, as far as this account may read them."""
    return _read_stage_variables(_ObjectReader(api, warn), [])


class _ObjectReader:
    """An _ObjectReader reads each object once. It warns about one that this account may not read."""

    def __init__(self, api: KubernetesApi, warn: Callable[[str], None]) -> None:
        self.was_forbidden = False
        self._api = api
        self._warn = warn
        self._cache: dict[tuple[str, str], dict[str, str] | None] = {}

    def read(self, kind: str, name: str) -> dict[str, str] | None:
        """Return an object's data, or None if this account may not read it."""
        if (kind, name) not in self._cache:
            try:
                self._cache[kind, name] = self._api.get(kind, name).get("data", {})
            except ForbiddenError:
                self._warn(f"the {_KIND_NAMES[kind]} {name} is not checked: you may not read it")
                self._cache[kind, name] = None
                self.was_forbidden = True
        return self._cache[kind, name]

    def require(self, kind: str, name: str, needed_by: str) -> dict[str, str] | None:
        """Read an object, and raise InputError if it does not exist."""
        try:
            return self.read(kind, name)
        except NotFoundError:
            raise InputError(
                f"{needed_by} needs the {_KIND_NAMES[kind]} {name}, which is not in {self._api.namespace}"
            ) from None

    def require_key(self, kind: str, name: str, key: str, needed_by: str) -> None:
        data = self.require(kind, name, needed_by)
        if data is not None and key not in data:
            raise InputError(f"{name} has no key {key}")


def _read_stage_variables(reader: _ObjectReader, extra_secrets: list[str]) -> dict[str, str]:
    """Return the keys of the ConfigMap and the Secrets that a stage mounts. A later source wins."""
    sources = [("configmaps", mounts.SETTINGS), ("secrets", mounts.SECRET)]
    sources += [("secrets", name) for name in reversed(extra_secrets)]

    variables = {}
    for kind, name in sources:
        if name in extra_secrets:
            reader.require(kind, name, "cluster.secrets")
        data = None
        with suppress(NotFoundError):  # An account with an IAM role needs no Secret.
            data = reader.read(kind, name)
        for key, value in (data or {}).items():
            text = base64.b64decode(value).decode(errors="replace") if kind == "secrets" else value
            variables[key] = text.strip()
    return variables


def _check_required_variables(variables: dict[str, str], config: Config, harnesses: HarnessSet) -> None:
    for needed_by, names in list_required_secrets(config, harnesses).items():
        for name in names:
            if not variables.get(name):
                raise InputError(
                    f"{needed_by} needs {name}, which is no key "
                    f"of {mounts.SECRET} or of any of cluster.secrets"
                )


def _check_role(api: KubernetesApi, reader: _ObjectReader, name: str, role: Role) -> None:
    setting = f"cluster.roles.{name}"
    for kind, object_name in _list_referenced_objects(role):
        reader.require(kind, object_name, setting)
    if role.ca_bundle:
        config_map, key = parse_ca_bundle(role)
        reader.require_key("configmaps", config_map, key, setting)


def _check_trial_pod(api: KubernetesApi, config: Config, name: RoleName, warn: Callable[[str], None]) -> None:
    """Have the API server check a role's patch and its priority and runtime classes, in a dry run."""
    setting = f"cluster.roles.{name}"
    role = config.cluster.role(name)
    gpus = {"trainer": config.train.gpus, "engine": config.engine.gpus}.get(name)
    try:
        refusal = _try_dry_run(api, _build_trial_pod(api, role, gpus))
    except ForbiddenError:
        if role.patch:
            warn(f"{setting}.patch is not checked: you may not create pods")
        return

    # A policy may refuse any pod like the trial's, so a refusal counts only if the role has changed it.
    if refusal and refusal != _try_dry_run(api, _build_trial_pod(api, Role(), gpus)):
        raise InputError(f"{setting}: {refusal}")


def _build_trial_pod(api: KubernetesApi, role: Role, gpus: int | None) -> Json:
    """Return a pod with a role. It is a Job's pod if `gpus` is given, and otherwise a bare one."""
    if gpus is None:
        container = {"name": "trial", "image": "trial", "resources": {"requests": {}}}
        pod = apply_role({"metadata": {"labels": {}}, "spec": {"containers": [container]}}, role)
    else:
        job = Job(
            name="trial",
            component="trial",
            title="the trial",
            remedy="",
            pods=1,
            gpus=gpus,
            memory_mb=1,
            container={"image": "trial", "args": []},
            role=role,
        )
        stage_pod = StagePod(api, name="trial", uid="", address="", image="trial")
        pod = job.build_manifest(stage_pod, {})["spec"]["template"]
    pod["metadata"]["name"] = "lorimer-trial"
    return pod


def _try_dry_run(api: KubernetesApi, pod: Json) -> str | None:
    """Return why the API server would refuse a pod, unless that is for quota."""
    try:
        api.create("pods", pod, dry_run=True)
    except ForbiddenError:
        raise
    except QuotaExceededError:
        return None
    except InputError as error:
        return None if "failed quota" in str(error) else str(error)
    return None


def _list_referenced_objects(role: Role) -> list[tuple[str, str]]:
    """Return the kind and name of each object that a role refers to."""
    objects = [("serviceaccounts", role.service_account), ("localqueues", role.labels.get(_KUEUE_LABEL))]
    objects += [("secrets", name) for name in role.pull_secrets]
    for volume in list_volumes(role):
        objects += [
            ("persistentvolumeclaims", volume.claim),
            ("configmaps", volume.config_map),
            ("secrets", volume.secret),
        ]
    return [(kind, name) for kind, name in objects if name]
