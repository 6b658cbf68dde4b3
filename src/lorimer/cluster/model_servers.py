"""This module runs a stage's model servers as a Job."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from lorimer.cluster.gang import run_job
from lorimer.cluster.images import name_gpu_image
from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import PendingTimeouts, Role
from lorimer.cluster.stage_pod import StagePod, format_url

_PORT = 8000


class EngineSettings(Protocol):
    """These are the keys of the config's [engine] section that decide the Job's size and image."""

    @property
    def replicas(self) -> int: ...

    @property
    def gpus(self) -> int: ...

    @property
    def memory_mb(self) -> int: ...

    @property
    def is_vllm(self) -> bool: ...


@contextmanager
def run_model_servers(
    stage_pod: StagePod,
    name: str,
    arguments: list[str],
    labels: Mapping[str, str],
    engine: EngineSettings,
    role: Role,
    timeouts: PendingTimeouts,
    say: Callable[[str], None],
) -> Iterator[str]:
    """Start the servers, and yield their URLs, joined by commas, once all of them answer."""
    needs_cuda = engine.gpus or engine.is_vllm
    container = {
        "image": name_gpu_image(stage_pod.image) if needs_cuda else stage_pod.image,
        "command": ["lorimer", "engine", "--host", "$(POD_IP)", "--port", str(_PORT)],
        "args": arguments,
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": _PORT},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
        },
    }
    job = Job(
        name=name,
        component="engine",
        title="the model server",
        remedy="lower engine.gpus, engine.replicas or engine.memory_mb",
        pods=engine.replicas,
        gpus=engine.gpus,
        memory_mb=engine.memory_mb,
        container=container,
        role=role,
    )

    with run_job(stage_pod, job, labels, timeouts, say) as pods:
        addresses = [stage_pod.api.get("pods", pod)["status"]["podIP"] for pod in sorted(pods.states)]
        yield ",".join(format_url(address, _PORT) for address in addresses)
