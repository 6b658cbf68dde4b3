"""The config's [cluster] section."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer.core.section import Section, must_match

RoleName = Literal["all", "stage", "trainer", "engine", "rollout", "build"]

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
ObjectName = Annotated[
    str, must_match(_DOMAIN, "a Kubernetes name: lower-case letters, digits, dots and hyphens")
]
_Key = Annotated[str, must_match(rf"({_DOMAIN}/)?{_WORD}", "a label's key, like example.com/pool")]
_Value = Annotated[str, must_match(f"({_WORD})?", "a label's value")]
_Size = Annotated[str, must_match(r"[1-9]\d*(\.\d+)?[MGT]i?", "a size like 64Gi")]
_OWN_LABELS = ("app.kubernetes.io/", "sidecar.istio.io/", "lorimer/")
# The rest could hand a rollout pod what only a trusted one should have, or fits one role alone.
_FOR_ALL = {
    *("tolerations", "node_selector", "priority_class", "labels", "annotations", "scheduler"),
    *("pull_secrets", "runtime_class", "ca_bundle"),
}
_SIZES = {"cpus", "memory", "disk", "shared_memory", "model_cache"}
_UNUSED: dict[str, set[str]] = {
    "stage": {"shared_memory", "model_cache"},
    "rollout": _SIZES,
    "build": _SIZES - {"cpus", "memory", "disk"},
}


def _registry(place: str) -> str:
    if not re.fullmatch(r"(https?://)?[A-Za-z0-9][A-Za-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)*/?", place):
        raise ValueError("it should be like registry.example.com/team, or http://host:5000 without TLS")
    return place.removeprefix("https://").rstrip("/")


class Toleration(Section):
    key: _Key | None = None
    """The taint's key; with none, `"Exists"` tolerates every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`"Exists"` takes any value."""
    value: _Value | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect; with none, any."""
    seconds: NonNegativeInt | None = None
    """How long a pod stays after a `"NoExecute"` taint comes."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError('the operator "Exists" takes no value')
        if self.operator == "Equal" and not self.key:
            raise ValueError('it needs a key, or the operator "Exists"')
        if self.seconds is not None and self.effect != "NoExecute":
            raise ValueError('seconds goes with the effect "NoExecute"')
        return self


class Volume(Section):
    path: Annotated[str, must_match(r"(/[\w.-]*\w[\w.-]*)+", "an absolute path")]
    """Where it is mounted."""
    claim: ObjectName | None = None
    """A PersistentVolumeClaim to mount."""
    config_map: ObjectName | None = None
    """A ConfigMap to mount."""
    secret: ObjectName | None = None
    """A Secret to mount."""
    writable: bool = False
    """Whether the claim may be written to. On a Kubeflow stage it always may."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.claim, self.config_map, self.secret))) != 1:
            raise ValueError("a volume is one of claim, config_map and secret")
        if self.writable and not self.claim:
            raise ValueError("only a claim can be writable")
        return self


class Role(Section):
    """Where one kind of pod runs, and with what."""

    tolerations: list[Toleration] = Field(default_factory=list)
    """Taints that its pods accept. GPU pods tolerate `nvidia.com/gpu` anyway."""
    node_selector: dict[_Key, _Value] = Field(default_factory=dict)
    """Labels that a node must have."""
    priority_class: ObjectName | None = None
    """A PriorityClass. Kubeflow cannot set it on a stage's pod."""
    labels: dict[_Key, _Value] = Field(default_factory=dict)
    """For its pods, and their Job."""
    annotations: dict[_Key, str] = Field(default_factory=dict)
    """For its pods."""
    scheduler: ObjectName | None = None
    """A scheduler's name. Kubeflow cannot set it on a stage's pod."""
    service_account: ObjectName | None = None
    """The trainer and engine have the stage's by default. No other pod gets a token."""
    pull_secrets: list[ObjectName] = Field(default_factory=list)
    """Secrets for pulling images, on top of the stage's own."""
    volumes: list[Volume] = Field(default_factory=list)
    """Claims, ConfigMaps and Secrets to mount. An agent can read those of `rollout`."""
    runtime_class: ObjectName | None = None
    """A RuntimeClass. Kubeflow cannot set it on a stage's pod."""
    ca_bundle: Annotated[str, must_match(rf"{_DOMAIN}(/[\w.-]+)?", "CONFIGMAP or CONFIGMAP/KEY")] | None = (
        None
    )
    """`CONFIGMAP` with `ca.crt`, or `CONFIGMAP/KEY`. It replaces the public authorities, so include any that
    are needed. A build has it for pulling and pushing, not in its `RUN` lines."""
    cpus: float | None = Field(default=None, ge=0.001)
    """Cores to request. Not for `rollout`, whose tasks say."""
    memory: _Size | None = None
    """Memory to request, like `"200Gi"`. The trainer's is otherwise estimated from the model."""
    disk: _Size | None = None
    """Local disk to request. It does nothing on a Kubeflow stage."""
    shared_memory: _Size | None = None
    """The size of `/dev/shm`, for the trainer and engine; by default 4Gi a GPU."""
    model_cache: ObjectName | None = None
    """A claim for the trainer and engine, ReadWriteMany for several nodes. It keeps Hugging Face's cache,
    and the four models from S3 that were last used."""

    @model_validator(mode="after")
    def _leaves_ours_alone(self) -> Self:
        if taken := [key for key in self.labels if key.startswith(_OWN_LABELS)]:
            raise ValueError(f"labels: {taken[0]} is Lorimer's own")
        if len({volume.path for volume in self.volumes}) < len(self.volumes):
            raise ValueError("two volumes have the same path")
        return self


@dataclass(frozen=True)
class PendingTimeouts:
    """Seconds for a pod that no node could take, for one whose nodes or quota are in use, and in a queue."""

    pending: float
    busy: float
    queue: float


class ClusterConfig(Section):
    workers: PositiveInt = 1
    """Rollout stages that share each batch; at most `train.tasks_per_step`."""
    pending_seconds: PositiveFloat = 120
    """How long a pod may [wait](sharing.md#waiting) for a node or a quota."""
    queue_hours: PositiveFloat = 12
    """How long a pod may wait in a queue."""
    sandbox_cpus: float = Field(default=0.1, ge=0.001)
    """What a rollout pod requests, unless its task says; it may use one core."""
    gpu_types: dict[str, dict[_Key, _Value]] = Field(default_factory=dict)
    """For each name in [tasks' `gpu_types`](harbor.md#gpus), the labels of the nodes that have it."""
    registry: Annotated[str, AfterValidator(_registry)] | None = None
    """Where [tasks' images](pipelines.md#building-tasks-images) go, like `registry.example.com/team`;
    with `http://` if it has no TLS."""
    registry_secret: ObjectName | None = None
    """A Secret of type `kubernetes.io/dockerconfigjson` that may push there."""
    builds_for_writer: bool = False
    """Let a [writing model](synthesis.md#with-a-model) change what a build runs."""
    builder_image: str = Field(default="quay.io/buildah/stable:v1", min_length=1)
    """Any with Buildah, bash and tar."""
    secrets: list[ObjectName] = Field(default_factory=list)
    """[Secrets](sharing.md#secrets) whose keys become the stages' variables."""
    roles: dict[RoleName, Role] = Field(default_factory=dict)
    """[Where each kind of pod runs](sharing.md#roles), and with what."""

    def role(self, name: RoleName) -> Role:
        """Tables are merged with those of `all`. Its other keys give way."""
        shared, own = self.roles.get("all", Role()), self.roles.get(name, Role())
        changes = {
            key: getattr(shared, key) | value if isinstance(value, dict) else value
            for key, value in own
            if value
        }
        return shared.model_copy(update=changes)

    def pending_timeouts(self, is_unattended: bool = False) -> PendingTimeouts:
        """What is busy may be held by the run itself, which someone who is watching should soon be told."""
        queue = max(self.queue_hours * 3600, self.pending_seconds)
        return PendingTimeouts(self.pending_seconds, queue if is_unattended else self.pending_seconds, queue)

    @model_validator(mode="after")
    def _roles_take_their_keys(self) -> Self:
        for name, role in self.roles.items():
            given = {key for key, value in role if value}
            if unfit := given - _FOR_ALL if name == "all" else given & _UNUSED.get(name, set()):
                raise ValueError(f"roles.{name} takes no {min(unfit)}")
        return self
