"""This module lets a weight sync go on with the replicas that work, when others have been lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import urllib3
from pydantic import ValidationError

from lorimer.core.errors import InfrastructureError
from lorimer.core.records import Record
from lorimer.inference.weight_sync import WeightSyncClient, make_headers

T = TypeVar("T")

_STATUS_TIMEOUT = urllib3.Timeout(connect=10, read=30)


class ReplicaStatus(Record):
    """A ReplicaStatus is what a server says of itself. A plain vLLM or an older server may say nothing."""

    mark: str | None = None
    instance: str | None = None
    """This is different each time that a server starts."""
    root: str | None = None
    """This is the location of its model, unless a trainer has sent it the weights."""
    version: int | None = None

    @property
    def has_weights(self) -> bool:
        """Whether it has a whole model, which it lacks during a weight sync and after one that failed."""
        return self.root is not None or self.version is not None

    def has_other_mark(self, mark: str | None) -> bool:
        """Tell whether the server says that it lacks this mark. One that names no mark may well have it."""
        return self.mark is not None and self.mark != mark


class _ModelList(Record):
    data: list[ReplicaStatus]


@dataclass(frozen=True)
class SurvivingReplicas(WeightSyncClient):
    """This client gives up a replica at its first failure, unless all of them fail.

    A replica that it has given up lacks the new mark or weight version, so no reply of it will be used.
    """

    warn: Callable[[str], None]
    lost: set[str] = field(default_factory=set)

    @property
    def replicas(self) -> Sequence[str]:
        return [replica for replica in super().replicas if replica not in self.lost]

    def map_replicas(self, function: Callable[[str], T]) -> list[T]:
        errors: dict[str, InfrastructureError] = {}

        def call_or_note_error(replica: str) -> list[T]:
            try:
                return [function(replica)]
            except InfrastructureError as error:
                errors[replica] = error
                return []

        results = [result for outcome in super().map_replicas(call_or_note_error) for result in outcome]
        if not results:
            raise errors[self.replicas[0]]
        for replica, error in errors.items():
            self.lost.add(replica)
            self.warn(f"{error}; the other replicas go on without it")
        return results


def fetch_statuses(servers: WeightSyncClient) -> dict[str, ReplicaStatus]:
    """Return the status of each replica that answers soon, by its URL."""

    def fetch(replica: str) -> tuple[str, ReplicaStatus | None]:
        try:
            with urllib3.PoolManager(retries=False, timeout=_STATUS_TIMEOUT) as pool:
                response = pool.request("GET", f"{replica}/v1/models", headers=make_headers(servers.key))
            return replica, _ModelList.model_validate_json(response.data).data[0]
        except (urllib3.exceptions.HTTPError, ValidationError, IndexError):
            return replica, None

    return {replica: status for replica, status in servers.map_replicas(fetch) if status}
