"""This module runs the worker pods with which a stage shares its gate checks and episodes, as a Job.

The stage can do without any of them. So it does not wait for them, and only warns of their troubles.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from lorimer.cluster.api import Json
from lorimer.cluster.jobs import Job
from lorimer.cluster.pod_state import PodState
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import POD_FIELDS, StagePod, make_labels
from lorimer.cluster.watch import PodWatcher
from lorimer.core import mounts
from lorimer.core.errors import LorimerError

# The NetworkPolicies let only this component talk to sandboxes and model servers.
_COMPONENT = "stage"
# A worker requests as much as a stage does by default.
_CPUS = 1
_MEMORY_MB = 2048
_REPLACEMENTS_PER_POD = 3
_LOG_LINES = 20


@contextmanager
def run_workers(
    stage_pod: StagePod,
    name: str,
    module: str,
    arguments: Sequence[str],
    labels: Mapping[str, str],
    cluster: ClusterConfig,
    warn: Callable[[str], None],
) -> Iterator[None]:
    """Create a Job of `cluster.workers` - 1 pods, yield at once, and delete the Job afterwards.

    Each pod runs `python -m MODULE ARGUMENTS`. `labels` identify the run, and any earlier workers of that run
    are deleted first.
    """
    api = stage_pod.api
    labels = {**make_labels(_COMPONENT), **labels}
    for earlier in api.list("jobs", labels)["items"]:
        api.delete("jobs", earlier["metadata"]["name"])

    reported: set[str] = set()

    def report_problem(pod: str, state: PodState) -> None:
        problem = _describe_problem(state)
        if problem and problem not in reported:
            reported.add(problem)
            log = ""
            with suppress(LorimerError):  # the pod may be gone
                log = api.read_log(pod, _LOG_LINES) if state.ended else ""
            warn(f"the stage goes on without {pod}, which {problem}\n{log}".strip())

    container = _build_container(stage_pod, module, arguments)
    watcher = PodWatcher(api, {"job-name": name}, report_problem)
    watcher.start()
    try:
        api.create("jobs", _build_manifest(stage_pod, name, container, labels, cluster))
        yield
    finally:
        watcher.stop()
        with suppress(LorimerError):  # without their lease, the pods end by themselves
            api.delete("jobs", name)


def _describe_problem(state: PodState) -> str:
    if state.unschedulable:
        return f"has no node yet: {state.unschedulable}"
    if state.unpulled_image:
        return f"cannot pull {state.unpulled_image}"
    if state.never_started:
        return f"did not start: {state.never_started}"
    if state.ended and state.exit_code != 0:
        return f"stopped: {state.ended}"
    return ""


def _build_container(stage_pod: StagePod, module: str, arguments: Sequence[str]) -> Json:
    return {
        "image": stage_pod.image,
        "command": ["python", "-m", module],
        "args": list(arguments),
        "env": [
            {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for variable, path in POD_FIELDS.items()
        ],
    }


def _build_manifest(
    stage_pod: StagePod, name: str, container: Json, labels: Mapping[str, str], cluster: ClusterConfig
) -> Json:
    """Return the Job. Its pods get what a stage's pod gets: its role, its Secrets and its token."""
    pods = cluster.workers - 1
    role = cluster.role("stage")
    job = Job(
        name=name,
        component=_COMPONENT,
        title="the workers",
        remedy="lower cluster.workers",
        pods=pods,
        gpus=0,
        memory_mb=_MEMORY_MB,
        container=container,
        role=role.model_copy(update={"cpus": role.cpus or _CPUS}),
        replacements=_REPLACEMENTS_PER_POD * pods,
    )
    manifest = job.build_manifest(stage_pod, labels)

    spec = manifest["spec"]["template"]["spec"]
    spec["automountServiceAccountToken"] = True  # a worker creates its own sandboxes
    mounts.mount_secrets(cluster.secrets, spec)
    return manifest
