"""This module defines what is sent to an orchestrator, and what comes back."""

from dataclasses import dataclass
from typing import Protocol

from lorimer.cluster.settings import ClusterConfig
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.deploy.orchestrator import Orchestrator
from lorimer.runs.names import Goal


@dataclass(frozen=True)
class Submission:
    """A Submission asks for one run or, with `cron`, for a schedule. `form` has the pipeline's parameters."""

    goal: Goal
    form: dict[str, str | int]
    cluster: ClusterConfig
    name: str
    cron: str | None
    host: str
    namespace: str | None


@dataclass(frozen=True)
class Receipt:
    """A Receipt identifies the run or schedule that an orchestrator created, and links to its page."""

    id: str
    url: str


class Client(Protocol):
    """A Client talks to one orchestrator's server. The modules `kubeflow` and `argo` are the two clients."""

    def identify(self, host: str, namespace: str | None) -> Orchestrator: ...

    def check_accepted(self, submission: Submission) -> None: ...

    def submit(self, submission: Submission) -> Receipt: ...

    def terminate(self, host: str, namespace: str | None, run_id: str) -> None: ...


def explain_http_error(
    orchestrator: str, host: str, status: int, message: str, how_to_sign_in: str
) -> LorimerError:
    """Return the error to raise for an orchestrator's HTTP error."""
    one_line = " ".join(message.split())
    text = f"{orchestrator} at {host} answered {status}: {one_line[:400]}"
    if status >= 500:
        return InfrastructureError(text)
    if status in (302, 401, 403):
        return InputError(f"{text}; {how_to_sign_in}")
    return InputError(text)
