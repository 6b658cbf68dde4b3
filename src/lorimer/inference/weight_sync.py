"""Changing the weights of model servers. Episodes in flight go on with the new ones."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import orjson
import urllib3

from lorimer.core.errors import Damaged, InfrastructureError, InputError, first_line
from lorimer.core.records import Record

VERSION_HEADER, MARK_HEADER = "lorimer-version", "lorimer-mark"


class WeightsRef(Record):
    """Locations. Without a `model`, it is the one whose files were just sent to the server.

    With `keeps_model`, a server that has the model of that name need not read it again. A server
    answers with the last `mark` that it was given, so one that has been restarted shows.
    """

    model: str | None
    revision: str | None = None
    adapter: str | None = None
    version: int | None = None
    keeps_model: bool = False
    mark: str | None = None


T = TypeVar("T")

# Loading a large model includes fetching it.
_TIMEOUT = urllib3.Timeout(connect=10, read=3600)


class CannotReload(InputError):
    """The server has no route for changing its weights."""


class ServerUnreachable(InfrastructureError):
    """The server did not answer at all."""


def replicas_in(url: str) -> list[str]:
    return [one.strip().rstrip("/").removesuffix("/v1") for one in url.split(",")]


def headers_for(key: str | None) -> dict[str, str]:
    return {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})


@dataclass(frozen=True)
class WeightSyncClient:
    """`url` names each replica, with commas between."""

    url: str
    key: str | None

    @property
    def replicas(self) -> Sequence[str]:
        return replicas_in(self.url)

    def load(self, weights: WeightsRef) -> None:
        self.post_to_each("/weights", weights.model_dump())

    def send(self, file: Path) -> None:
        """One file of a model, to be loaded by `load`."""

        def put(base: str) -> None:
            with file.open("rb") as body:
                self.call(base, "PUT", f"/weights/{file.name}", body)

        self.map_replicas(put)

    def post_to_each(self, route: str, body: object = None) -> None:
        self.map_replicas(lambda base: self.call(base, "POST", route, orjson.dumps(body or {})))

    def map_replicas(self, work: Callable[[str], T]) -> list[T]:
        with ThreadPoolExecutor(len(self.replicas)) as pool:
            return list(pool.map(work, self.replicas))

    def call(self, base: str, method: str, route: str, body: Any = None) -> Any:
        headers = headers_for(self.key)
        try:
            with urllib3.PoolManager(retries=False, timeout=_TIMEOUT, blocksize=1 << 20) as pool:
                answer = pool.request(method, base + route, body=body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ServerUnreachable(
                f"the model server at {base} did not answer: {first_line(error)}"
            ) from error
        if answer.status == 404:
            raise CannotReload(f"{base} cannot load other weights; start it with `lorimer engine`")
        if answer.status >= 300:
            said = answer.data[:400].decode(errors="replace")
            kind = InputError if answer.status == 401 else InfrastructureError
            raise kind(f"the model server at {base} answered {answer.status}: {said}") from _damage_in(
                answer.data
            )
        return orjson.loads(answer.data)


def _damage_in(error_body: bytes) -> Damaged | None:
    """Return the damaged file that a server's error names, so that the run can recover from it."""
    try:
        damaged = orjson.loads(error_body)["error"]["damaged"]
        return Damaged(str(damaged["location"]), str(damaged["problem"]))
    except (ValueError, LookupError, TypeError):
        return None
