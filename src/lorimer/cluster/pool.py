"""This module creates and deletes the short-lived pods that sandboxes and image builds run in.

Each pod costs the API server one request to create it and one to delete it. A single watch covers them all.
"""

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

import tenacity

from lorimer.cluster.api import PARALLEL_REQUESTS, Json, KubernetesApi, QuotaExceededError
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, PodState
from lorimer.cluster.settings import PendingTimeouts
from lorimer.cluster.watch import PodWatcher
from lorimer.core.errors import InfrastructureError, InputError, LorimerError

T = TypeVar("T")

_MIN_QUOTA_WAIT_SECONDS = 0.5
_MAX_QUOTA_WAIT_SECONDS = 15.0
# The quota's controller sees a deletion a moment after it happens.
_QUOTA_LAG_SECONDS = 0.25
# This must cover the pull of a large image.
_CREATION_SECONDS = 1200
_WAIT_LONGER = "raise cluster.pending_seconds if room will come, as from an autoscaler"


class ImagePullError(InputError):
    """No node has been able to pull an image."""

    def __init__(self, image: str, cause: str) -> None:
        super().__init__(f"the image {image} cannot be pulled ({cause[:300]})")
        self.image = image


class ContainerStartError(InputError):
    """A pod's image cannot run its command."""


class UnschedulableError(InputError):
    """No node had room for a pod before its timeout."""


class Pod:
    """A Pod is one of a pool's pods, with the latest state that the watch reported."""

    def __init__(self, name: str, images: list[str]) -> None:
        self.name = name
        self.images = images
        self.state = PodState()
        self.is_created = False
        self.changed = asyncio.Event()
        self.is_over = asyncio.Event()


class PodPool:
    """A PodPool creates pods on demand, and has at most `max_pods` at a time.

    It deletes every pod that has `labels` when it starts and stops. They must therefore be unique to this
    pool, and the same when its stage is retried. Pods that have `peer_labels` are short-lived too, so waiting
    for their room does not count towards a timeout.

    A "second pod" is one that an episode needs while it holds another, such as a separate verifier's. Second
    pods go first and do not count towards `max_pods`, since the pods that wait for them could otherwise fill
    the cluster.
    """

    def __init__(
        self,
        api: KubernetesApi,
        labels: Mapping[str, str],
        timeouts: PendingTimeouts,
        peer_labels: Mapping[str, str],
        max_pods: int | None = None,
    ) -> None:
        self._api = api
        self._labels = dict(labels)
        self._timeouts = timeouts
        self._peer_labels = peer_labels
        self._threads = ThreadPoolExecutor(PARALLEL_REQUESTS, "kubernetes")

        self._pods: dict[str, Pod] = {}
        self._placed_pods: set[str] = set()
        self._unplaced_second_pods: set[str] = set()
        self._pulled_images: set[str] = set()
        self._pull_failures: dict[str, str] = {}

        self._pod_slots = asyncio.Semaphore(max_pods or sys.maxsize)
        self._creation_slots = asyncio.Semaphore(PARALLEL_REQUESTS // 2)
        self._quota_lock = asyncio.Lock()
        self._peer_check_lock = asyncio.Lock()
        self._second_pods_placed = asyncio.Event()
        self._second_pods_placed.set()
        self._pod_removed = asyncio.Event()
        self._room_last_freed = time.monotonic()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watch the pool's pods during the block, and delete any that are left before and after it."""
        loop = asyncio.get_running_loop()

        def forward_change(name: str, state: PodState) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._apply_change, name, state)

        def list_created() -> list[str]:
            # The watcher's thread calls this, so it works on a copy.
            return [pod.name for pod in list(self._pods.values()) if pod.is_created]

        watcher = PodWatcher(self._api, self._labels, forward_change, list_created)
        await self._in_thread(self._api.delete_pods, self._labels)
        await self._in_thread(watcher.start)
        try:
            yield
        finally:
            watcher.stop()
            self._threads.shutdown(cancel_futures=True)  # so that no pod is created after the deletion below
            with suppress(LorimerError):  # the pods exit by themselves, and are deleted with their owner
                self._api.delete_pods(self._labels)

    @asynccontextmanager
    async def pod(self, manifest: Json, is_second: bool = False) -> AsyncIterator[Pod]:
        """Create a pod for the length of the block. Use `wait_until` to wait for it to start."""
        images = _list_images(manifest)
        for image in images:
            if image in self._pull_failures:
                raise ImagePullError(image, self._pull_failures[image])

        pod = Pod(f"lorimer-sandbox-{uuid.uuid4().hex[:16]}", images)
        metadata = manifest["metadata"]
        metadata["name"] = pod.name
        metadata["labels"] = metadata["labels"] | self._labels

        if is_second:
            self._unplaced_second_pods.add(pod.name)
            self._second_pods_placed.clear()
        else:
            await self._pod_slots.acquire()
        self._pods[pod.name] = pod

        try:
            if is_second:
                await self._create_when_quota_allows(manifest)
            else:
                await self._create(manifest)
            pod.is_created = True
            yield pod
        finally:
            await self._remove(pod)
            if not is_second:
                self._pod_slots.release()

    async def label(self, pod: Pod, labels: Mapping[str, str]) -> None:
        await self._in_thread(self._api.label, pod.name, labels)

    async def wait_until(self, pod: Pod, ready: asyncio.Future[Any], running_seconds: float) -> None:
        """Wait until `ready` is done, and raise as soon as it is clear that it never will be.

        The pod may run for `running_seconds` before that.
        """
        ready.add_done_callback(lambda _: pod.changed.set())
        timers: dict[str, float] = {}
        while not ready.done():
            pod.changed.clear()
            seconds_left = await self._check_progress(pod, timers, running_seconds)
            with suppress(TimeoutError):
                await asyncio.wait_for(pod.changed.wait(), seconds_left)

    async def _check_progress(self, pod: Pod, timers: dict[str, float], running_seconds: float) -> float:
        """Return how much longer a pod may stay in its state, or raise if its time is up.

        `timers` records when the pod entered each state.
        """
        state = pod.state
        now = time.monotonic()
        if state.never_started:
            raise ContainerStartError(state.never_started)
        if state.disruption or state.ended:
            raise InfrastructureError(f"a sandbox's pod was lost: {state.disruption or state.ended}")

        if state.unpulled_image and not state.is_pull_failure_transient:
            seconds_left = timers.setdefault("pulling", now) + PULL_TIMEOUT_SECONDS - now
            if seconds_left <= 0 or state.unpulled_image in self._pull_failures:
                raise self._record_pull_failure(state)
        elif state.unschedulable:
            timers.pop("creating", None)
            since = timers.setdefault("queued" if state.is_queued else "unschedulable", now)
            seconds_left = await self._check_wait_for_room(
                pod.name, since, state.choose_timeout(self._timeouts)
            )
            if seconds_left <= 0:
                remedy = "lower the task's cpus or memory_mb, sandbox.memory_mb or cluster.sandbox_cpus"
                raise UnschedulableError(
                    f"a sandbox's pod cannot be scheduled: {state.unschedulable}; {remedy}, or {_WAIT_LONGER}"
                )
        elif state.is_running:
            seconds_left = timers.setdefault("running", now) + running_seconds - now
            if seconds_left <= 0:
                raise InfrastructureError(
                    "a sandbox's pod runs but cannot reach its stage; check NetworkPolicies"
                )
        else:
            seconds_left = (
                timers.setdefault("creating", now) + self._timeouts.pending + _CREATION_SECONDS - now
            )
            if seconds_left <= 0:
                raise InfrastructureError(f"{pod.name} never started; `kubectl get events` may say why")
        return seconds_left

    def _record_pull_failure(self, state: PodState) -> LorimerError:
        """Return the error for a failed pull. An image that no pod has ever pulled is not tried again."""
        image = state.unpulled_image
        if image in self._pulled_images:
            return InfrastructureError(f"a node could not pull {image}: {state.pull_failure}")
        first_failure = self._pull_failures.setdefault(image, state.pull_failure)
        return ImagePullError(image, first_failure)

    async def _check_wait_for_room(self, name: str, since: float, timeout: float) -> float:
        """Return how much longer a pod may wait for a node or for quota.

        The time does not count while this pool or a peer has pods running, since those will free their room.
        """
        if name in self._unplaced_second_pods:
            return self._check_second_pods_wait(since)

        def compute_seconds_left() -> float:
            if self._placed_pods:
                return timeout
            return max(since, self._room_last_freed) + timeout - time.monotonic()

        async with self._peer_check_lock:
            if compute_seconds_left() <= 0:
                peers = await self._in_thread(
                    partial(self._api.list, "pods", self._peer_labels, field_selector="status.phase=Running")
                )
                if peers["items"]:
                    self._room_last_freed = time.monotonic()
        return compute_seconds_left()

    def _check_second_pods_wait(self, since: float) -> float:
        """Return how much longer a second pod may wait.

        If every placed pod is waiting for a second one, none will ever end. One episode then fails, which
        frees its room.
        """
        some_pod_will_end = len(self._placed_pods) > len(self._unplaced_second_pods)
        if some_pod_will_end:
            return self._timeouts.pending

        seconds_left = max(since, self._room_last_freed) + self._timeouts.pending - time.monotonic()
        if seconds_left <= 0:
            self._room_last_freed = time.monotonic()  # so that the others wait for the room that this frees
            raise InfrastructureError(
                "the cluster has no room for a verifier's pod beside its agent's; lower episode.concurrency"
            )
        return seconds_left

    async def _create(self, manifest: Json) -> None:
        """Create a pod. At a full quota only one pod retries, so a longer queue adds no requests."""
        async with self._creation_slots:
            await self._second_pods_placed.wait()
            if not self._quota_lock.locked():
                with suppress(QuotaExceededError):
                    await self._in_thread(self._api.create, "pods", manifest)
                    return
            async with self._quota_lock:
                await self._create_when_quota_allows(manifest)

    async def _create_when_quota_allows(self, manifest: Json) -> None:
        name = manifest["metadata"]["name"]
        started = time.monotonic()
        backoff_started = started

        async def attempt() -> None:
            if name not in self._unplaced_second_pods:
                await self._second_pods_placed.wait()
            self._pod_removed.clear()
            try:
                await self._in_thread(self._api.create, "pods", manifest)
            except QuotaExceededError as error:
                if await self._check_wait_for_room(name, started, error.choose_timeout(self._timeouts)) <= 0:
                    raise InputError(f"{error}; raise the quota, or {_WAIT_LONGER}") from error
                raise

        def choose_wait(_: tenacity.RetryCallState) -> float:
            # Waiting as long again doubles each wait, and lets a removed pod restart the backoff.
            seconds = max(time.monotonic() - backoff_started, _MIN_QUOTA_WAIT_SECONDS)
            return min(seconds, _MAX_QUOTA_WAIT_SECONDS, self._timeouts.pending) * random.uniform(1, 1.5)

        async def sleep_unless_pod_is_removed(seconds: float) -> None:
            nonlocal backoff_started
            with suppress(TimeoutError):
                await asyncio.wait_for(self._pod_removed.wait(), seconds)
                await asyncio.sleep(_QUOTA_LAG_SECONDS)
                backoff_started = time.monotonic()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(QuotaExceededError),
            wait=choose_wait,
            sleep=sleep_unless_pod_is_removed,
        )
        await retrying(attempt)

    async def _remove(self, pod: Pod) -> None:
        # On cancellation the pool is stopping, and its one request for all pods is quicker.
        task = asyncio.current_task()
        is_cancelled = task and task.cancelling()
        if pod.is_created and not is_cancelled:
            with suppress(LorimerError):
                await self._in_thread(self._api.delete, "pods", pod.name)

        del self._pods[pod.name]
        if pod.name in self._placed_pods:
            self._placed_pods.remove(pod.name)
            self._room_last_freed = time.monotonic()
        self._pod_removed.set()
        self._end_priority(pod.name)

    def _end_priority(self, name: str) -> None:
        """Stop holding other pods back for this one, if it is a second pod."""
        self._unplaced_second_pods.discard(name)
        if not self._unplaced_second_pods:
            self._second_pods_placed.set()

    def _apply_change(self, name: str, state: PodState) -> None:
        pod = self._pods.get(name)
        if pod is None or pod.is_over.is_set() or state == pod.state:
            return

        pod.state = state
        pod.changed.set()
        if state.is_placed:
            self._placed_pods.add(name)
            self._end_priority(name)
        if state.is_running:
            self._pulled_images.update(pod.images)
            for image in pod.images:
                self._pull_failures.pop(image, None)
        if state.disruption or state.ended:
            pod.is_over.set()

    async def _in_thread(self, request: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, request, *arguments)


def _list_images(manifest: Json) -> list[str]:
    spec = manifest["spec"]
    mounted = [volume["image"]["reference"] for volume in spec.get("volumes", ()) if "image" in volume]
    return [one["image"] for one in [*spec.get("initContainers", ()), *spec["containers"]]] + mounted
