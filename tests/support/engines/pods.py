"""What the two engines share, since Kubeflow runs on Argo: how a pod ends, and when it is tried again.

An engine's `launch` takes a Container and runs it. It returns the text of `files` by path, or else an Exit.
None stands for exit code 1. If `launch` has a method `end`, that gets the workflow's last phase.
"""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace


@dataclass
class Container:
    """`stop` is set when the run is terminated, and `launch` must then kill the container."""

    name: str
    spec: dict
    files: list
    labels: dict = field(default_factory=dict)
    pod: dict = field(default_factory=dict)
    annotations: dict = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def command(self):
        return self.spec["command"] + self.spec["args"]


@dataclass(frozen=True)
class Exit:
    """A pod that did not succeed. Argo's phase is Failed for the container's fault, and otherwise Error."""

    code: int
    phase: str = "Failed"


# This is a pod that is gone when the controller looks. If it is still there, it counts as killed.
DELETED = Exit(-1, "Error")


class Failed(Exception):
    """The workflow has ended as Failed or Error. The message names the pods that did."""


class Hung(Exception):
    """The workflow is Running, and nothing will ever change that."""


@dataclass(frozen=True)
class Retries:
    """Argo's retryStrategy. Its default policy is OnFailure."""

    limit: int = 0
    policy: str = "OnFailure"
    expression: str = ""

    def apply_to(self, ended):
        phases = {"Always": ("Failed", "Error"), "OnFailure": ("Failed",), "OnError": ("Error",)}
        if ended.phase not in phases[self.policy]:
            return False
        # The expressions that we write are also Python.
        names = {"asInt": int, "lastRetry": SimpleNamespace(exitCode=str(ended.code), status=ended.phase)}
        return not self.expression or eval(self.expression, names)


def run_pod(launch, container, retries):
    """Return the files of the attempt that succeeded, or the Exit of the last one."""
    for _ in range(retries.limit + 1):
        result = Exit(143) if container.stop.is_set() else launch(container)
        if container.stop.is_set():
            return Exit(143)  # whatever the container did, the controller has marked it as failed
        if isinstance(result, dict):
            return result
        ended = result or Exit(1)
        if not retries.apply_to(ended):
            break
    return ended


def report_end(launch, phase):
    if hasattr(launch, "end"):
        launch.end(phase)


def assert_covers(thing, *keys):
    others = {key for key in thing if thing[key]} - set(keys)
    assert not others, f"not covered: {others}"
