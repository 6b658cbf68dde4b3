"""This module runs a stage's model servers as a Job, or adopts the Job that an earlier stage has kept."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Protocol

from lorimer.cluster.gang import JobPods, find_job, follow_job, run_job
from lorimer.cluster.images import name_gpu_image
from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import PendingTimeouts, Role
from lorimer.cluster.stage_pod import StagePod, format_url, is_owned_by
from lorimer.core.errors import InfrastructureError, LorimerError
from lorimer.core.progress import Progress

_TITLE = "the model server"
_PORT = 8000
_MAX_REPLACEMENTS = 10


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


class ServerPods:
    """ServerPods are the pods of a stage's replicas. Their Job replaces one that stops, at a new address."""

    def __init__(self, stage_pod: StagePod, pods: JobPods, warn: Callable[[str], None]) -> None:
        self._api = stage_pod.api
        self._pods = pods
        self._warn = warn
        self._urls: dict[str, str] = {}  # by pod
        self._stopped: set[str] = set()

    def list_urls(self) -> list[str]:
        """Return the addresses of the servers that have become ready, and report any that has stopped."""
        self._pods.update()
        for pod, state in sorted(self._pods.states.items()):
            if pod in self._stopped:
                continue
            if state.disruption or state.ended or state.never_started:
                self._stopped.add(pod)
                self._urls.pop(pod, None)
                self._pods.save_log(pod)
                try:
                    self._pods.raise_if_failed(pod, state)
                except LorimerError as error:
                    self._warn(str(error))
            elif state.is_ready and pod not in self._urls:
                self._urls[pod] = format_url(self._api.get("pods", pod)["status"]["podIP"], _PORT)
        return list(self._urls.values())

    def discard(self, url: str) -> None:
        for pod, pod_url in self._urls.items():
            if pod_url == url:
                self._api.delete("pods", pod)

    def save_logs(self) -> None:
        for pod in list(self._pods.states):
            if pod not in self._stopped:
                self._pods.save_log(pod)

    def keep(self) -> str:
        """Leave the Job running after its block, and return its name."""
        self._pods.is_kept = True
        return self._pods.job_name


@contextmanager
def run_model_servers(
    stage_pod: StagePod,
    name: str,
    arguments: list[str],
    labels: Mapping[str, str],
    engine: EngineSettings,
    role: Role,
    timeouts: PendingTimeouts,
    progress: Progress,
    save_log: Callable[[str, str], str],
) -> Iterator[ServerPods]:
    """Start the servers, and yield once all answer. `save_log` stores a pod's log, and says where."""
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
        title=_TITLE,
        remedy="lower engine.gpus, engine.replicas or engine.memory_mb",
        pods=engine.replicas,
        gpus=engine.gpus,
        memory_mb=engine.memory_mb,
        container=container,
        role=role,
        # Without its only server a stage fails, and then starts a new Job.
        replacements=_MAX_REPLACEMENTS if engine.replicas > 1 else 0,
        save_log=save_log,
    )

    with (
        run_job(stage_pod, job, labels, timeouts, progress.say) as pods,
        _use_servers(stage_pod, pods, progress) as servers,
    ):
        yield servers


@contextmanager
def adopt_model_servers(
    stage_pod: StagePod, job_name: str, progress: Progress, save_log: Callable[[str, str], str]
) -> Iterator[ServerPods]:
    """Yield the servers of a Job that was kept. Unless all are ready, delete it and raise."""
    with follow_job(stage_pod, job_name, _TITLE, save_log) as pods:
        job = find_job(stage_pod, job_name)
        if job is None:
            raise InfrastructureError("its Job is gone")
        if not is_owned_by(job, {owner["uid"] for owner in stage_pod.owners}):
            raise InfrastructureError("it belongs to another Workflow, and would be deleted with that")

        if job["status"].get("failed", 0) > _MAX_REPLACEMENTS // 2:
            raise InfrastructureError("its Job has used most of the replacements that it may make")

        pods.update()
        ready = {pod: state for pod, state in pods.states.items() if state.is_ready}
        replicas = job["spec"]["parallelism"]
        if len(ready) < replicas:
            for pod in pods.states:
                pods.save_log(pod)
            raise InfrastructureError(f"{len(ready)} of its {replicas} pods are ready")

        pods.states = ready  # the others have been replaced, which is no news
        with _use_servers(stage_pod, pods, progress) as servers:
            yield servers


@contextmanager
def _use_servers(stage_pod: StagePod, pods: JobPods, progress: Progress) -> Iterator[ServerPods]:
    servers = ServerPods(stage_pod, pods, progress.warn)
    try:
        yield servers
    finally:
        with suppress(LorimerError):
            servers.list_urls()  # this reports a server that has stopped, which may be why the stage ends
        servers.save_logs()
