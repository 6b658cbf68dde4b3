"""This module builds the manifests of the Jobs that a stage starts: model servers and the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lorimer.cluster.api import Json
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import Role
from lorimer.cluster.stage_pod import GPU, StagePod
from lorimer.core import mounts
from lorimer.metrics.address import HOST_VARIABLE, POD_ANNOTATIONS

_METRICS_HOST = {"name": HOST_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
_KEEP_FINISHED_SECONDS = 60
# NCCL passes data between a pod's GPUs through /dev/shm, and the default 64 MB is too small.
_SHARED_GIB_PER_GPU = 4
# Each GPU has a process that keeps a core busy. vLLM also has its API server and its engine's core.
_CPUS_BESIDE_GPUS = 2


@dataclass(frozen=True)
class Job:
    """A Job describes a group of identical pods. `gpus` and `memory_mb` are for each pod.

    Messages call the Job by its `title`, and suggest the `remedy` when its pods do not fit. Kubernetes
    replaces up to `replacements` pods that fail, and at the next failure it stops them all. `save_log` stores
    the log of a pod, and returns its location.
    """

    name: str
    component: str
    title: str
    remedy: str
    pods: int
    gpus: int
    memory_mb: int
    container: Json
    role: Role
    replacements: int = 0
    save_log: Callable[[str, str], str] | None = None

    def build_manifest(self, stage_pod: StagePod, labels: Mapping[str, str]) -> Json:
        """Return an Indexed Job that is deleted along with the stage's workflow."""
        metadata = {"labels": dict(labels), "annotations": POD_ANNOTATIONS | self.role.annotations}
        pod = {"metadata": metadata, "spec": self._build_pod_spec(stage_pod)}
        template = apply_role(pod, self.role)
        owners = stage_pod.owners or [stage_pod.owner_reference]
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            # Kueue reads the Job's labels, and other queues read those of its pods.
            "metadata": {**template["metadata"], "name": self.name, "ownerReferences": owners},
            "spec": {
                "completionMode": "Indexed",
                "completions": self.pods,
                "parallelism": self.pods,
                "backoffLimit": self.replacements,
                "ttlSecondsAfterFinished": _KEEP_FINISHED_SECONDS,
                "template": template,
            },
        }

    def _build_pod_spec(self, stage_pod: StagePod) -> Json:
        shared_memory = self.role.shared_memory or f"{_SHARED_GIB_PER_GPU * self.gpus or 1}Gi"
        return {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "serviceAccountName": stage_pod.account,  # it may have a cloud role that opens the store
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service called vllm would set VLLM_PORT
            "imagePullSecrets": stage_pod.pull_secrets,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "tolerations": [{"key": GPU, "operator": "Exists"}] if self.gpus else [],
            "containers": [self._build_container()],
            "volumes": [
                *mounts.VOLUMES,
                {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
            ],
        }

    def _build_container(self) -> Json:
        cpus = str(self.gpus + _CPUS_BESIDE_GPUS) if self.gpus else "250m"
        return self.container | {
            "name": self.component,
            # Kubernetes would otherwise replace $(NAME) in an argument with that variable.
            "args": [argument.replace("$", "$$") for argument in self.container["args"]],
            "resources": {
                "requests": {"cpu": cpus, "memory": f"{self.memory_mb}Mi"},
                "limits": {GPU: str(self.gpus)} if self.gpus else {},
            },
            "env": [*self.container.get("env", []), _METRICS_HOST],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [*mounts.VOLUME_MOUNTS, {"name": "shared-memory", "mountPath": "/dev/shm"}],
        }
