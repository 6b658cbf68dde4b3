"""What is asked of an engine, and what it answers."""

from dataclasses import dataclass

from lorimer.cluster.settings import ClusterConfig
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.runs.names import Goal


@dataclass(frozen=True)
class Submission:
    goal: Goal
    form: dict[str, str | int]
    cluster: ClusterConfig
    name: str
    cron: str | None
    host: str
    namespace: str | None


@dataclass(frozen=True)
class Receipt:
    id: str
    url: str


def explain_http_error(
    engine: str, host: str, status: int, message: str, how_to_sign_in: str
) -> LorimerError:
    text = f"{engine} at {host} answered {status}: {' '.join(message.split())[:400]}"
    if status >= 500:
        return InfrastructureError(text)
    return InputError(f"{text}; {how_to_sign_in}" if status in (302, 401, 403) else text)
