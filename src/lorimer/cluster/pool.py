"""Short-lived pods. Each costs the API server one request to make it and one to delete it."""

import asyncio
import random
import sys
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from lorimer.cluster.api import PARALLEL_REQUESTS, Json, KubernetesApi, QuotaExceededError
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, PodState
from lorimer.cluster.settings import PendingTimeouts
from lorimer.cluster.watch import PodWatcher
from lorimer.core.errors import InfrastructureError, InputError, LorimerError

T = TypeVar("T")

_LONGEST_QUOTA_PAUSE = 15.0
_CREATION_SECONDS = 1200  # with the pull of a large image
_WAIT_LONGER = "raise cluster.pending_seconds if room will come, as from an autoscaler"


class ImagePullError(InputError):
    def __init__(self, image: str, cause: str) -> None:
        super().__init__(f"the image {image} cannot be pulled ({cause[:300]})")
        self.image = image


class ContainerStartError(InputError):
    """A pod's image does not run its command."""


class UnschedulableError(InputError):
    """No node has had room for a pod in time."""


class Pod:
    def __init__(self, name: str, images: list[str]) -> None:
        self.name, self.images = name, images
        self.state = PodState()
        self.is_made = False
        self.changed = asyncio.Event()
        self.is_over = asyncio.Event()


class PodPool:
    """`labels` must be this pool's alone, and the same for a retry: it deletes all that carry them.

    Pods with the labels `kin` will end soon too, so waiting behind them is no failure.
    """

    def __init__(
        self,
        api: KubernetesApi,
        labels: Mapping[str, str],
        patience: PendingTimeouts,
        kin: Mapping[str, str],
        most: int | None = None,
    ) -> None:
        self._kin, self._asking = kin, asyncio.Lock()
        self._api, self._labels, self._waits = api, dict(labels), patience
        self._room = asyncio.Semaphore(most or sys.maxsize)
        self._pods: dict[str, Pod] = {}
        self._placed: set[str] = set()
        self._seconds: set[str] = set()  # second pods that are not yet placed
        self._no_second_waits = asyncio.Event()
        self._no_second_waits.set()
        self._last_freed = time.monotonic()
        self._pulled: set[str] = set()
        self._unpulled: dict[str, str] = {}
        self._making = asyncio.Semaphore(PARALLEL_REQUESTS // 2)
        self._at_quota = asyncio.Lock()
        self._freed = asyncio.Event()
        self._threads = ThreadPoolExecutor(PARALLEL_REQUESTS, "kubernetes")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()

        def hear(name: str, state: PodState) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(self._hear, name, state)

        watcher = PodWatcher(
            self._api, self._labels, hear, lambda: [one.name for one in [*self._pods.values()] if one.is_made]
        )
        await self._call(self._api.delete_pods, self._labels)
        await self._call(watcher.start)
        try:
            yield
        finally:
            watcher.stop()
            self._threads.shutdown(cancel_futures=True)  # so that no pod is made after the sweep
            with suppress(LorimerError):  # they exit by themselves, and go with their owner
                self._api.delete_pods(self._labels)

    @asynccontextmanager
    async def pod(self, manifest: Json, is_second: bool = False) -> AsyncIterator[Pod]:
        """A second pod is for an episode that holds one already. It goes first, and is not among `most`."""
        for image in _images(manifest):
            if image in self._unpulled:
                raise ImagePullError(image, self._unpulled[image])
        pod = Pod(f"lorimer-sandbox-{uuid.uuid4().hex[:16]}", _images(manifest))
        manifest["metadata"] |= {"name": pod.name, "labels": manifest["metadata"]["labels"] | self._labels}
        if is_second:
            self._seconds.add(pod.name)
            self._no_second_waits.clear()
        else:
            await self._room.acquire()
        self._pods[pod.name] = pod
        try:
            await (self._make_when_allowed(manifest) if is_second else self._make(manifest))
            pod.is_made = True
            yield pod
        finally:
            task = asyncio.current_task()
            if pod.is_made and not (task and task.cancelling()):  # else the sweep is quicker
                with suppress(LorimerError):
                    await self._call(self._api.delete, "pods", pod.name)
            del self._pods[pod.name]
            self._free(pod.name)
            self._stop_waiting(pod.name)
            if not is_second:
                self._room.release()

    async def label(self, pod: Pod, labels: Mapping[str, str]) -> None:
        await self._call(self._api.label, pod.name, labels)

    async def wait_until(self, pod: Pod, ready: asyncio.Future[Any], running_seconds: float) -> None:
        """Raises if the pod will never be ready. Waiting behind the pool's other pods is no failure."""
        ready.add_done_callback(lambda _: pod.changed.set())
        since: dict[str, float] = {}
        while not ready.done():
            pod.changed.clear()
            state, now = pod.state, time.monotonic()
            if state.never_started:
                raise ContainerStartError(state.never_started)
            if state.disruption or state.ended:
                raise InfrastructureError(f"a sandbox's pod was lost: {state.disruption or state.ended}")
            if state.unpulled_image and not state.pull_may_pass:
                patience = since.setdefault("pull", now) + PULL_TIMEOUT_SECONDS - now
                if patience <= 0 or state.unpulled_image in self._unpulled:
                    raise self._pull_failure(state)
            elif state.unschedulable:
                since.pop("create", None)
                patience = await self._patience(
                    pod.name,
                    since.setdefault(f"schedule {state.is_queued}", now),
                    state.choose_timeout(self._waits),
                )
                if patience <= 0:
                    remedy = "lower the task's cpus or memory_mb, sandbox.memory_mb or cluster.sandbox_cpus"
                    raise UnschedulableError(
                        f"a sandbox's pod cannot be scheduled: {state.unschedulable}; "
                        f"{remedy}, or {_WAIT_LONGER}"
                    )
            elif state.is_running:
                patience = since.setdefault("run", now) + running_seconds - now
                if patience <= 0:
                    raise InfrastructureError(
                        "a sandbox's pod runs but cannot reach its stage; check NetworkPolicies"
                    )
            else:
                patience = since.setdefault("create", now) + self._waits.pending + _CREATION_SECONDS - now
                if patience <= 0:
                    raise InfrastructureError(f"{pod.name} never started; `kubectl get events` may say why")
            with suppress(TimeoutError):
                await asyncio.wait_for(pod.changed.wait(), patience)

    def _pull_failure(self, state: PodState) -> LorimerError:
        if state.unpulled_image in self._pulled:
            return InfrastructureError(f"a node could not pull {state.unpulled_image}: {state.pull_failure}")
        return ImagePullError(
            state.unpulled_image, self._unpulled.setdefault(state.unpulled_image, state.pull_failure)
        )

    async def _patience(self, name: str, since: float, seconds: float) -> float:
        if name in self._seconds:
            return self._patience_of_second(since)

        def left() -> float:
            waited = 0 if self._placed else time.monotonic() - max(since, self._last_freed)
            return seconds - waited

        async with self._asking:
            if left() <= 0:
                running = partial(self._api.list, "pods", self._kin, fieldSelector="status.phase=Running")
                if (await self._call(running))["items"]:
                    self._last_freed = time.monotonic()
        return left()

    def _patience_of_second(self, since: float) -> float:
        """If every placed pod waits for a second one, none will end, so one episode gives up its room."""
        if len(self._placed) > len(self._seconds):
            return self._waits.pending
        left = max(since, self._last_freed) + self._waits.pending - time.monotonic()
        if left <= 0:
            self._last_freed = time.monotonic()  # so that the others wait for the room that this frees
            raise InfrastructureError(
                "the cluster has no room for a verifier's pod beside its agent's; lower episode.concurrency"
            )
        return left

    async def _make(self, manifest: Json) -> None:
        """At a full quota only one pod goes on asking, so requests do not grow with the queue."""
        async with self._making:
            await self._no_second_waits.wait()
            if not self._at_quota.locked():
                with suppress(QuotaExceededError):
                    await self._call(self._api.create, "pods", manifest)
                    return
            async with self._at_quota:
                await self._make_when_allowed(manifest)

    async def _make_when_allowed(self, manifest: Json) -> None:
        name = manifest["metadata"]["name"]
        since = time.monotonic()
        pause = 0.5
        while True:
            if name not in self._seconds:
                await self._no_second_waits.wait()
            self._freed.clear()
            try:
                await self._call(self._api.create, "pods", manifest)
                return
            except QuotaExceededError as full:
                if await self._patience(name, since, full.choose_timeout(self._waits)) <= 0:
                    raise InputError(f"{full}; raise the quota, or {_WAIT_LONGER}") from full
            with suppress(TimeoutError):
                await asyncio.wait_for(self._freed.wait(), pause * random.uniform(1, 1.5))
                pause = 0.25  # the quota's controller sees the deletion a moment later
                await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_QUOTA_PAUSE, self._waits.pending)

    def _stop_waiting(self, name: str) -> None:
        self._seconds.discard(name)
        if not self._seconds:
            self._no_second_waits.set()

    def _hear(self, name: str, state: PodState) -> None:
        if (pod := self._pods.get(name)) and state != pod.state and not pod.is_over.is_set():
            pod.state = state
            pod.changed.set()
            if state.is_placed:
                self._placed.add(name)
                self._stop_waiting(name)
            if state.is_running:
                self._pulled.update(pod.images)
                self._unpulled = {
                    image: why for image, why in self._unpulled.items() if image not in pod.images
                }
            if state.disruption or state.ended:
                pod.is_over.set()

    def _free(self, name: str) -> None:
        if name in self._placed:
            self._placed.remove(name)
            self._last_freed = time.monotonic()
        self._freed.set()

    async def _call(self, request: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, request, *arguments)


def _images(manifest: Json) -> list[str]:
    spec = manifest["spec"]
    return [container["image"] for container in [*spec.get("initContainers", ()), *spec["containers"]]]
