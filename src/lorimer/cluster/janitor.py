"""This is the janitor's program. It waits until a Workflow is over, and deletes what its stages have left.

An exit handler could not do this, because `argo terminate` runs none. The janitor goes by owners, and not by
a run's labels, because another Workflow may already have resumed the same run. janitor_job.py starts it.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from lorimer.cluster.api import PARALLEL_REQUESTS, Json, KubernetesApi
from lorimer.cluster.stage_pod import (
    COMPONENT_LABEL,
    LORIMER_LABELS,
    WORKFLOW_LABEL,
    is_owned_by,
    make_labels,
)
from lorimer.cluster.workflows import is_workflow_over
from lorimer.core.errors import InfrastructureError

COMPONENT = "janitor"

_POLL_SECONDS = 5.0
# A stage that is told to stop has its trainer save first. By default it is killed after 30 s.
_GRACE_SECONDS = 60.0
_EXIT_HANDLER_LABEL = "workflows.argoproj.io/on-exit"


class Janitor:
    """A Janitor cleans up after the Workflow that has this name and uid."""

    def __init__(self, api: KubernetesApi, name: str, uid: str) -> None:
        self._api = api
        self._name = name
        self._uid = uid
        self._over_since: float | None = None

    def run(self) -> None:
        """Return once the Workflow is over, and nothing of it is left."""
        while True:
            try:
                if self.clean_up_if_over():
                    return
            except InfrastructureError as error:
                print(f"lorimer: {error}", file=sys.stderr)
            time.sleep(_POLL_SECONDS)

    def clean_up_if_over(self) -> bool:
        """Look at the Workflow once, and delete what is due. Return whether the janitor's work is done."""
        if not self._is_over():
            return False

        stages = self._list_stage_pods()
        running = [pod for pod in stages if pod["status"]["phase"] == "Running"]
        if running and self._may_still_work(running):
            return False

        leftovers = self._list_leftovers({self._uid, *(pod["metadata"]["uid"] for pod in stages)})
        if not self._is_over():  # it has just been retried, so some of these may be new
            return False
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            list(pool.map(lambda leftover: self._api.delete(*leftover), leftovers))
        # A stage that is still running may replace what it has lost.
        return not running and self._is_over()

    def _is_over(self) -> bool:
        if not is_workflow_over(self._api, self._name, self._uid):
            self._over_since = None
        elif self._over_since is None:
            self._over_since = time.monotonic()
        return self._over_since is not None

    def _may_still_work(self, stages: list[Json]) -> bool:
        """Tell whether these stages are within their time to stop, or one is in an exit handler."""
        assert self._over_since is not None
        is_in_grace = time.monotonic() - self._over_since < _GRACE_SECONDS
        return is_in_grace or any(_EXIT_HANDLER_LABEL in pod["metadata"]["labels"] for pod in stages)

    def _list_stage_pods(self) -> list[Json]:
        pods = self._api.iterate("pods", make_labels("stage") | {WORKFLOW_LABEL: self._name})
        return [pod for pod in pods if is_owned_by(pod, {self._uid})]

    def _list_leftovers(self, owners: set[str]) -> list[tuple[str, str]]:
        """Return the kind and name of each Job and pod to delete. Kubernetes deletes what those own."""
        # The stages' own pods stay, because the orchestrator shows their logs.
        spared = {"jobs": COMPONENT, "pods": "stage"}
        return [
            (kind, item["metadata"]["name"])
            for kind, component in spared.items()
            for item in self._api.iterate(kind, LORIMER_LABELS)
            if is_owned_by(item, owners) and item["metadata"]["labels"].get(COMPONENT_LABEL) != component
        ]


if __name__ == "__main__":
    Janitor(KubernetesApi.from_service_account(), *sys.argv[1:]).run()
