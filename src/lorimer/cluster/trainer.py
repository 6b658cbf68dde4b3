"""This module runs the trainer's pods, as an Indexed Job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lorimer.cluster.gang import JobPods, run_job
from lorimer.cluster.images import name_gpu_image
from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import PendingTimeouts, Role
from lorimer.cluster.stage_pod import StagePod
from lorimer.core.errors import InfrastructureError
from lorimer.core.mounts import find_secret_with_key

# A trainer pod finds its own name here. LORIMER_POD would make it take itself for a stage's pod.
POD_NAME_VARIABLE = "LORIMER_TRAINER_POD"
_INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"


@dataclass(frozen=True)
class TrainerJob:
    """A TrainerJob describes the trainer's pods, which each run `python -m MODULE ARGUMENTS`.

    `gpus` and `memory_mb` are for each pod. `remedy` is the advice to give if the pods do not fit.
    The pods do not mount `cluster.secrets`, and get only the `secret_variables` from them.
    """

    name: str
    module: str
    arguments: Sequence[str]
    pods: int
    gpus: int
    memory_mb: int
    role: Role
    remedy: str
    secret_variables: Sequence[str] = ()


class TrainerPods:
    """TrainerPods are the running pods of a TrainerJob."""

    def __init__(self, pods: JobPods, first_address: str) -> None:
        self.names = sorted(pods.states)
        self.first_address = first_address
        self._pods = pods

    def check(self, seconds: float = 0) -> None:
        """Wait up to `seconds` for news of the pods, and raise if one has stopped."""
        self._pods.check(seconds)
        # These pods run until their Job is deleted, so even a clean exit is a failure.
        for state in self._pods.states.values():
            if state.ended:
                raise InfrastructureError(f"the trainer stopped ({state.ended})")


@contextmanager
def run_trainer_job(
    stage_pod: StagePod,
    trainer: TrainerJob,
    labels: Mapping[str, str],
    timeouts: PendingTimeouts,
    say: Callable[[str], None],
) -> Iterator[TrainerPods]:
    """Create the Job, yield once all its pods are running, and delete it afterwards."""
    container = {
        "image": name_gpu_image(stage_pod.image) if trainer.gpus else stage_pod.image,
        "command": ["python", "-m", trainer.module],
        "args": list(trainer.arguments),
        "env": _list_variables(trainer),
    }
    job = Job(
        name=trainer.name,
        component="trainer",
        title="the trainer",
        remedy=trainer.remedy,
        pods=trainer.pods,
        gpus=trainer.gpus,
        memory_mb=trainer.memory_mb,
        container=container,
        role=trainer.role,
    )
    say(f"starting the trainer {trainer.name}")
    with run_job(stage_pod, job, labels, timeouts, say) as pods:
        yield TrainerPods(pods, _find_first_address(stage_pod, pods))


def _list_variables(trainer: TrainerJob) -> list[dict[str, object]]:
    """Return the container's variables. A secret is given by reference, so the Job never holds its value."""
    variables: list[dict[str, object]] = [
        {"name": POD_NAME_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    ]
    for name in trainer.secret_variables:
        secret = find_secret_with_key(name)
        if secret:
            variables.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}})
    return variables


def _find_first_address(stage_pod: StagePod, pods: JobPods) -> str:
    for name in sorted(pods.states):
        pod = stage_pod.api.get("pods", name)
        if pod["metadata"]["annotations"][_INDEX_ANNOTATION] == "0":
            return str(pod["status"]["podIP"])
    raise InfrastructureError("the trainer's Job has no pod with the index 0")
