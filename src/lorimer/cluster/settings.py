"""This module defines the config's [cluster] section."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer.cluster.pod_patch import MAIN_CONTAINER, check_patch
from lorimer.core.section import Section, must_match

RoleName = Literal["all", "stage", "trainer", "engine", "rollout", "build"]

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
ObjectName = Annotated[
    str, must_match(_DOMAIN, "a Kubernetes name: lower-case letters, digits, dots and hyphens")
]
_Key = Annotated[str, must_match(rf"({_DOMAIN}/)?{_WORD}", "a label's key, like example.com/pool")]
_Value = Annotated[str, must_match(f"({_WORD})?", "a label's value")]
_ConfigMapKey = Annotated[str, must_match(rf"{_DOMAIN}(/[\w.-]+)?", "CONFIGMAP or CONFIGMAP/KEY")]
_Size = Annotated[str, must_match(r"[1-9]\d*(\.\d+)?[MGT]i?", "a size like 64Gi")]
_RESERVED_LABEL_PREFIXES = ("app.kubernetes.io/", "sidecar.istio.io/", "lorimer/")
# These say where a pod runs, and give it neither volumes nor resources.
PLACEMENT_KEYS = {
    "tolerations",
    "node_selector",
    "priority_class",
    "labels",
    "annotations",
    "scheduler",
    "pull_secrets",
    "runtime_class",
}
# These may be set under `roles.all`. Any other key fits only one role, or could give a rollout pod what only
# a trusted pod should have.
_SHARED_KEYS = PLACEMENT_KEYS | {"ca_bundle", "patch"}
_SHARED_PATCH_FIELDS = ("affinity", "topologySpreadConstraints")
_SIZE_KEYS = {"cpus", "memory", "disk", "shared_memory", "model_cache"}
_UNUSED_KEYS: dict[str, set[str]] = {
    "stage": {"shared_memory", "model_cache"},
    "rollout": _SIZE_KEYS,
    "build": _SIZE_KEYS - {"cpus", "memory", "disk"},
}


def _normalize_registry(address: str) -> str:
    if not re.fullmatch(r"(https?://)?[A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*/?", address):
        raise ValueError("it should be like registry.example.com/team, or http://host:5000 without TLS")
    return address.removeprefix("https://").rstrip("/")


class Toleration(Section):
    """A toleration lets a pod run on nodes that have a matching taint."""

    key: _Key | None = None
    """This is the taint's key. Without a key, the operator `"Exists"` tolerates every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`"Equal"` matches the given value, and `"Exists"` matches any value."""
    value: _Value | None = None
    """This is the taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """This is the taint's effect. By default, any effect matches."""
    seconds: NonNegativeInt | None = None
    """A pod stays for this many seconds after its node gets a `"NoExecute"` taint."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError('the operator "Exists" takes no value')
        if self.operator == "Equal" and not self.key:
            raise ValueError('it needs a key, or the operator "Exists"')
        if self.seconds is not None and self.effect != "NoExecute":
            raise ValueError('seconds goes with the effect "NoExecute"')
        return self


class Volume(Section):
    """A volume mounts one claim, ConfigMap or Secret in a pod."""

    path: Annotated[str, must_match(r"(/[\w.-]*\w[\w.-]*)+", "an absolute path")]
    """The volume is mounted at this path."""
    claim: ObjectName | None = None
    """This names a PersistentVolumeClaim to mount."""
    config_map: ObjectName | None = None
    """This names a ConfigMap to mount."""
    secret: ObjectName | None = None
    """This names a Secret to mount."""
    writable: bool = False
    """This lets the pod write to the claim. On a Kubeflow stage, a claim is always writable."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if sum(map(bool, (self.claim, self.config_map, self.secret))) != 1:
            raise ValueError("a volume is one of claim, config_map and secret")
        if self.writable and not self.claim:
            raise ValueError("only a claim can be writable")
        return self


class Role(Section):
    """A role says where one kind of pod runs, and what it is given."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """The pods tolerate these taints. Pods with GPUs always tolerate `nvidia.com/gpu`."""
    node_selector: dict[_Key, _Value] = Field(default_factory=dict)
    """The pods run only on nodes that have these labels."""
    priority_class: ObjectName | None = None
    """This names the pods' PriorityClass. Kubeflow cannot set it on a stage's pod."""
    labels: dict[_Key, _Value] = Field(default_factory=dict)
    """These labels are added to the pods and to their Job."""
    annotations: dict[_Key, str] = Field(default_factory=dict)
    """These annotations are added to the pods."""
    scheduler: ObjectName | None = None
    """This names the pods' scheduler. Kubeflow cannot set it on a stage's pod."""
    service_account: ObjectName | None = None
    """This names the pods' service account. The trainer and engine use the stage's by default. Only the
    pods of stages, workers and the janitor get a token."""
    pull_secrets: list[ObjectName] = Field(default_factory=list)
    """These Secrets are used to pull images, in addition to the stage's own."""
    volumes: list[Volume] = Field(default_factory=list)
    """These claims, ConfigMaps and Secrets are mounted. An agent can read those of the `rollout` role."""
    runtime_class: ObjectName | None = None
    """This names the pods' RuntimeClass. Kubeflow cannot set it on a stage's pod."""
    ca_bundle: _ConfigMapKey | None = None
    """This names the certificate authorities to trust, as `CONFIGMAP/KEY`, or as `CONFIGMAP` if the key is
    `ca.crt`. They replace the public authorities, so include any that are needed. An image build uses them to
    pull and push, but not in its `RUN` lines."""
    cpus: float | None = Field(default=None, ge=0.001)
    """Each pod requests this many cores. For the trainer and engine, [the default](sharing.md#cpus) goes by
    the GPUs. It cannot be set for `rollout`, where each task decides."""
    memory: _Size | None = None
    """Each pod requests this much memory, like `"200Gi"`. The trainer's default is estimated from the
    model."""
    disk: _Size | None = None
    """Each pod requests this much local disk. It has no effect on a Kubeflow stage."""
    shared_memory: _Size | None = None
    """This is the size of `/dev/shm` for the trainer or engine. The default is 4Gi for each GPU."""
    model_cache: ObjectName | None = None
    """This names a claim in which the trainer or engine keeps Hugging Face's cache, and the four models from
    S3 that were used last. It must be ReadWriteMany if the pods run on several nodes."""
    patch: Annotated[dict[str, Any], AfterValidator(check_patch)] = Field(default_factory=dict)
    """This [patch](sharing.md#patches) is merged into the pods' spec. Kubeflow cannot apply one to a stage's
    pod."""

    @model_validator(mode="after")
    def _check_labels_and_volumes(self) -> Self:
        for key in self.labels:
            if key.startswith(_RESERVED_LABEL_PREFIXES):
                raise ValueError(f"labels: {key} is Lorimer's own")
        if len({volume.path for volume in self.volumes}) < len(self.volumes):
            raise ValueError("two volumes have the same path")
        return self


@dataclass(frozen=True)
class PendingTimeouts:
    """PendingTimeouts are the seconds for which a pod may wait to be placed, by the reason for its wait."""

    pending: float  # no node or quota could hold it, even if empty
    busy: float  # other pods are using the nodes or the quota
    queue: float  # a queue such as Kueue's holds it back


class ClusterConfig(Section):
    """These settings apply only to runs on Kubernetes."""

    workers: PositiveInt = 1
    """This many pods [share](workers.md) a stage's work. It can be at most `train.tasks_per_step`."""
    pending_seconds: PositiveFloat = 120
    """A pod may [wait](sharing.md#waiting) this many seconds for a node or for quota."""
    queue_hours: PositiveFloat = 12
    """A pod may wait this many hours in a queue."""
    keep_servers_seconds: float = Field(default=600, ge=0, le=86_400)
    """Idle model servers [wait](jobs.md#between-stages) this many seconds for the next stage to adopt them.
    With 0, each stage starts its own."""
    sandbox_cpus: float = Field(default=0.1, ge=0.001)
    """A rollout pod requests this many cores, unless its task sets a number. It may use up to one core."""
    gpu_types: dict[str, dict[_Key, _Value]] = Field(default_factory=dict)
    """This maps each name in [tasks' `gpu_types`](harbor.md#gpus) to the labels of nodes with that GPU."""
    registry: Annotated[str, AfterValidator(_normalize_registry)] | None = None
    """[Tasks' images](pipelines.md#building-tasks-images) are pushed here, like `registry.example.com/team`.
    Start it with `http://` if the registry has no TLS."""
    registry_secret: ObjectName | None = None
    """This names a Secret of type `kubernetes.io/dockerconfigjson` that can push to the registry."""
    builds_for_writer: bool = False
    """This lets a [writing model](synthesis.md#with-a-model) change the commands that an image build runs."""
    builder_image: str = Field(default="quay.io/buildah/stable:v1", min_length=1)
    """Tasks' images are built in this image. It needs Buildah, bash and tar."""
    image_volumes: bool = True
    """Rollout pods [mount a harness's image](sharing.md#harnesses-in-rollout-pods) if the cluster can. With
    false, they never try."""
    secrets: list[ObjectName] = Field(default_factory=list)
    """The keys of these [Secrets](sharing.md#secrets) become environment variables in each stage."""
    roles: dict[RoleName, Role] = Field(default_factory=dict)
    """[Roles](sharing.md#roles) say where each kind of pod runs, and what it is given."""

    def role(self, name: RoleName) -> Role:
        """Return a role merged with `roles.all`. Tables are combined; for other keys, the role's own wins."""
        shared = self.roles.get("all", Role())
        changes = {}
        for key, value in self.roles.get(name, Role()):
            if value:
                changes[key] = getattr(shared, key) | value if isinstance(value, dict) else value
        return shared.model_copy(update=changes)

    def pending_timeouts(self, is_unattended: bool = False) -> PendingTimeouts:
        """Return how long pods may wait.

        A busy cluster may be full of the run's own pods, which a user who is watching should soon be told.
        So only an unattended run waits for a busy cluster as long as it would in a queue.
        """
        queue = max(self.queue_hours * 3600, self.pending_seconds)
        busy = queue if is_unattended else self.pending_seconds
        return PendingTimeouts(pending=self.pending_seconds, busy=busy, queue=queue)

    @model_validator(mode="after")
    def _check_role_keys(self) -> Self:
        for name, role in self.roles.items():
            given = {key for key, value in role if value}
            refused = given - _SHARED_KEYS if name == "all" else given & _UNUSED_KEYS.get(name, set())
            if refused:
                raise ValueError(f"roles.{name} takes no {min(refused)}")
        return self

    @model_validator(mode="after")
    def _check_patches(self) -> Self:
        for field in self.roles.get("all", Role()).patch:
            if field not in _SHARED_PATCH_FIELDS:
                raise ValueError(
                    "roles.all.patch reaches the pods that agents run in, so it takes only "
                    f"{' and '.join(_SHARED_PATCH_FIELDS)}; put {field} in the role that needs it"
                )
        for container in self.roles.get("rollout", Role()).patch.get("containers", ()):
            if container["name"] == MAIN_CONTAINER and "image" in container:
                raise ValueError("roles.rollout.patch cannot set the image, which each task chooses")
        return self
