"""This module follows the state of many pods through a single watch."""

import threading
from collections.abc import Callable, Collection, Mapping

from lorimer.cluster.api import KubernetesApi, NotFoundError, PodEvents
from lorimer.cluster.pod_state import DELETED, PodState, read_pod_state
from lorimer.core.errors import LorimerError

_RECONNECT_SECONDS = 1.0
_PAGE_SIZE = 500


class PodWatcher:
    """A PodWatcher calls `on_change`, from its own thread, for each change to a pod that has some labels.

    `list_expected` names the pods that should exist. After a gap in the watch, any of them that is missing is
    reported as deleted.
    """

    def __init__(
        self,
        api: KubernetesApi,
        labels: Mapping[str, str],
        on_change: Callable[[str, PodState], None],
        list_expected: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._api = api
        self._labels = labels
        self._on_change = on_change
        self._list_expected = list_expected
        self._stopped = threading.Event()
        self._events: PodEvents | None = None

    def start(self) -> None:
        """Start watching. No change that happens after this returns is missed."""
        resource_version = self._report_all_pods()
        self._events = self._api.watch(self._labels, resource_version)
        threading.Thread(target=self._follow, args=[resource_version], daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._events:
            self._events.interrupt()

    def _follow(self, resource_version: str | None) -> None:
        """Report events until stopped, and reconnect whenever the watch ends."""
        while not self._stopped.is_set():
            try:
                if not resource_version:
                    resource_version = self._report_all_pods()
                if self._events is None:
                    self._events = self._api.watch(self._labels, resource_version)

                for event in self._events:
                    if self._stopped.is_set():
                        return
                    pod = event["object"]
                    resource_version = pod["metadata"]["resourceVersion"]
                    if event["type"] == "DELETED":
                        self._on_change(pod["metadata"]["name"], DELETED)
                    elif event["type"] != "BOOKMARK":
                        self._on_change(pod["metadata"]["name"], read_pod_state(pod))
            except NotFoundError:
                resource_version = None  # it is too old to resume from, so list the pods again
            except LorimerError:
                pass  # whoever next creates or deletes a pod will meet the same failure, and report it

            self._events = None
            self._stopped.wait(_RECONNECT_SECONDS)

    def _report_all_pods(self) -> str:
        """Report every pod's present state, and return the resource version to watch from."""
        missing = set(self._list_expected())
        page_token = None
        while True:
            page = self._api.list("pods", self._labels, limit=_PAGE_SIZE, page_token=page_token)
            for pod in page["items"]:
                name = pod["metadata"]["name"]
                missing.discard(name)
                self._on_change(name, read_pod_state(pod))
            page_token = page["metadata"].get("continue")
            if not page_token:
                break

        for name in missing:
            self._on_change(name, DELETED)
        return str(page["metadata"]["resourceVersion"])
