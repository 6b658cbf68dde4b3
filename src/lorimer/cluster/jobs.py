"""Jobs that a stage starts for itself: model servers, and the trainer."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.cluster.api import Json
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import Role
from lorimer.cluster.stage_pod import GPU, StagePod
from lorimer.core import mounts

_KEPT_SECONDS = 60
# NCCL passes data between a pod's GPUs in /dev/shm, and a container's own 64 MB are too few.
_SHARED_GIB_A_GPU = 4


@dataclass(frozen=True)
class Job:
    """`title` is what messages call one of its pods, and `remedy` what to do if they do not fit."""

    name: str
    component: str
    title: str
    remedy: str
    pods: int
    gpus: int
    memory_mb: int
    container: Json
    role: Role

    def build_manifest(self, site: StagePod, labels: Mapping[str, str]) -> Json:
        shared = self.role.shared_memory or f"{_SHARED_GIB_A_GPU * self.gpus or 1}Gi"
        container = self.container | {
            "name": self.component,
            "args": [word.replace("$", "$$") for word in self.container["args"]],
            "resources": {
                "requests": {"cpu": f"{250 * (self.gpus or 1)}m", "memory": f"{self.memory_mb}Mi"},
                "limits": {GPU: str(self.gpus)} if self.gpus else {},
            },
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [*mounts.VOLUME_MOUNTS, {"name": "shared-memory", "mountPath": "/dev/shm"}],
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
            "serviceAccountName": site.account,  # which may stand for the store's keys
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service called vllm would set VLLM_PORT
            "imagePullSecrets": site.pull_secrets,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "tolerations": [{"key": GPU, "operator": "Exists"}] if self.gpus else [],
            "containers": [container],
            "volumes": [
                *mounts.VOLUMES,
                {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": shared}},
            ],
        }
        template = apply_role({"metadata": {"labels": dict(labels)}, "spec": pod}, self.role)
        owners = site.owners or [site.owner_reference]
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            # Kueue reads the Job's labels, and other queues those of its pods.
            "metadata": {**template["metadata"], "name": self.name, "ownerReferences": owners},
            "spec": {
                "completionMode": "Indexed",
                "completions": self.pods,
                "parallelism": self.pods,
                "backoffLimit": 0,
                "ttlSecondsAfterFinished": _KEPT_SECONDS,
                "template": template,
            },
        }
