"""This module describes the three kinds of installation that run a pipeline, and their releases."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from lorimer.cluster.settings import ClusterConfig
from lorimer.core.errors import InputError

Target = Literal["kfp", "argo"]


class Kind(Enum):
    """A Kind of installation decides where a run's pods go, and which service account they have."""

    STANDALONE = "standalone Kubeflow Pipelines"
    MULTI_USER = "multi-user Kubeflow Pipelines"
    ARGO = "Argo Workflows"


_DEFAULT_ACCOUNTS = {
    Kind.STANDALONE: "pipeline-runner",
    Kind.MULTI_USER: "default-editor",
    Kind.ARGO: "lorimer",
}
_OLDEST_RELEASES = {Kind.STANDALONE: (2, 5), Kind.MULTI_USER: (2, 5), Kind.ARGO: (3, 6)}
_FIRST_KUBEFLOW_TO_RETRY_LOST_PODS = (2, 17)


@dataclass(frozen=True)
class Orchestrator:
    """An Orchestrator is the installation that a run is sent to."""

    kind: Kind
    version: str = ""
    """The version as its server reports it. It is empty if no server was asked."""

    def __str__(self) -> str:
        return f"{self.kind.value} {self.version}" if self.release else self.kind.value

    @property
    def release(self) -> tuple[int, int] | None:
        """The major and minor version, or None for a build that is no release, such as "unknown" or 0.0.0."""
        match = re.match(r"v?([1-9]\d*)\.(\d+)", self.version)
        return (int(match[1]), int(match[2])) if match else None

    def choose_account(self, cluster: ClusterConfig) -> str:
        """Return the service account that the stages will run under."""
        return cluster.role("stage").service_account or _DEFAULT_ACCOUNTS[self.kind]

    def check_release(self, warn: Callable[[str], None]) -> None:
        """Refuse a release that cannot run the pipelines, and warn of one that runs them less safely."""
        if self.release is None:
            return
        major, minor = _OLDEST_RELEASES[self.kind]
        if self.release < (major, minor):
            raise InputError(f"{self} is too old; the pipelines need {major}.{minor} or later")
        if self.kind is not Kind.ARGO and self.release < _FIRST_KUBEFLOW_TO_RETRY_LOST_PODS:
            warn(
                "before 2.17, Kubeflow does not retry a stage whose pod is deleted; --out resumes such a run"
            )
