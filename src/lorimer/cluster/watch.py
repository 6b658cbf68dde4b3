"""One watch for all the pods that carry some labels."""

import threading
from collections.abc import Callable, Collection, Mapping

from lorimer.cluster.api import KubernetesApi, NotFoundError, Watch
from lorimer.cluster.pod_state import DELETED, PodState, read_pod_state
from lorimer.core.errors import LorimerError

_PAUSE_SECONDS = 1.0


class PodWatcher:
    """Calls back from a thread of its own. `expected` names the pods that were made and not yet deleted."""

    def __init__(
        self,
        api: KubernetesApi,
        labels: Mapping[str, str],
        hear: Callable[[str, PodState], None],
        expected: Callable[[], Collection[str]],
    ) -> None:
        self._api, self._labels, self._hear, self._expected = api, labels, hear, expected
        self._stopped = threading.Event()
        self._watch: Watch | None = None

    def start(self) -> None:
        """Nothing that happens after this returns is missed."""
        version = self._catch_up()
        self._watch = self._api.watch(self._labels, version)
        threading.Thread(target=self._follow, args=[version], daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._watch:
            self._watch.interrupt()

    def _follow(self, version: str | None) -> None:
        while not self._stopped.is_set():
            try:
                version = version or self._catch_up()
                self._watch = self._watch or self._api.watch(self._labels, version)
                for event in self._watch:
                    pod = event["object"]
                    version = pod["metadata"]["resourceVersion"]
                    if self._stopped.is_set():
                        return
                    if event["type"] != "BOOKMARK":
                        self._hear(
                            pod["metadata"]["name"],
                            DELETED if event["type"] == "DELETED" else read_pod_state(pod),
                        )
            except NotFoundError:
                version = None
            except LorimerError:
                pass  # whoever makes or deletes a pod will meet the same failure, and report it
            self._watch = None
            self._stopped.wait(_PAUSE_SECONDS)

    def _catch_up(self) -> str:
        unseen, query = set(self._expected()), {"limit": "500"}
        while True:
            page = self._api.list("pods", self._labels, **query)
            for pod in page["items"]:
                unseen.discard(pod["metadata"]["name"])
                self._hear(pod["metadata"]["name"], read_pod_state(pod))
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        for name in unseen:
            self._hear(name, DELETED)
        return str(page["metadata"]["resourceVersion"])
