"""This module finds out how a cluster's rollout pods can share a harness, instead of each copying it.

The methods are tried in order: an image volume, a claim, and a copy. No API says whether a node's runtime can
mount an image, so an episode's pod tries it, and is replaced by one with the next method if that fails.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from lorimer.cluster.api import ForbiddenError, Json, NotFoundError, QuotaExceededError
from lorimer.cluster.images import has_moving_tag, name_harness_image
from lorimer.cluster.pool import ImagePullError, Pod, PodPool
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import StagePod
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.sandbox.pods.harness_volume import CLAIM, UNPRIVILEGED, HarnessVolume, Method
from lorimer.sandbox.protocol import HarnessRecipe

_SHARING_METHODS: tuple[Method, ...] = ("image volume", "claim")
_FILL_SECONDS = 900
# A kubelet that cannot mount a volume keeps trying, and the pod's status does not show that.
_MOUNT_SECONDS = 300.0
_POLL_SECONDS = 1


class MountError(InfrastructureError):
    """A pod with a shared harness did not start properly. The harness's volume may be the cause."""


class HarnessSharing:
    """A HarnessSharing chooses each pod's HarnessVolume, and remembers which ones work on this cluster."""

    def __init__(
        self, stage_pod: StagePod, pool: PodPool, cluster: ClusterConfig, warn: Callable[[str], None]
    ) -> None:
        self._stage_pod = stage_pod
        self._pool = pool
        self._cluster = cluster
        self._warn = warn
        self._problems: dict[HarnessVolume, str] = {}  # The text is empty if a volume is worth trying.
        self._proven: set[HarnessVolume] = set()
        self._locks: dict[HarnessVolume, asyncio.Lock] = {}

    async def choose(
        self, recipe: HarnessRecipe | None, failures: Mapping[HarnessVolume, str]
    ) -> HarnessVolume | None:
        """Return the best volume that is not among an episode's `failures`, or None if it needs none."""
        if not recipe or not (recipe.install.packages or recipe.install.image):
            return None
        programs = recipe.install
        image = programs.image or name_harness_image(self._stage_pod.image, programs.digest)
        copy = HarnessVolume(image, programs.path, is_own_image=not programs.image, method="copy")

        for method in _SHARING_METHODS:
            volume = replace(copy, method=method)
            async with self._locks.setdefault(volume, asyncio.Lock()):
                if volume not in self._problems:
                    self._problems[volume] = await self._prepare(volume)
            if not self._problems[volume] and volume not in failures:
                return volume
        return copy

    def record_start(self, volume: HarnessVolume, failures: Mapping[HarnessVolume, str]) -> None:
        """Note that a pod has started. That shows that the task was not to blame for its earlier failures."""
        for failed, problem in failures.items():
            if failed not in self._proven:  # Otherwise only some nodes cannot mount it.
                self._problems[failed] = problem

        if not volume.is_shared and volume not in self._proven:
            reasons = []
            for method in _SHARING_METHODS:
                shared = replace(volume, method=method)
                reasons.append(f"{method}: {failures.get(shared) or self._problems[shared]}")
            self._warn(
                f"rollout pods each copy the harness from {volume.image} ({'; '.join(reasons)}); "
                "manifests/harness-claim lets them share one copy"
            )
        self._proven.add(volume)

    @asynccontextmanager
    async def limit_wait(self, pod: Pod, volume: HarnessVolume | None) -> AsyncIterator[None]:
        """Raise MountError if the pod stays on its node for long, while no pod has mounted its volume."""
        if volume is None or not volume.is_shared or volume in self._proven:
            yield
            return

        async def expire_if_stuck(limit: asyncio.Timeout) -> None:
            while not pod.state.is_placed:
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.sleep(_MOUNT_SECONDS)
            if volume not in self._proven:
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watchdog = asyncio.create_task(expire_if_stuck(limit))
                try:
                    yield
                finally:
                    watchdog.cancel()
        except TimeoutError:
            raise MountError(f"no pod started with it within {_MOUNT_SECONDS:g} s") from None

    async def _prepare(self, volume: HarnessVolume) -> str:
        """Make a volume ready for pods. Return why they cannot use it, or an empty text."""
        if volume.method == "image volume":
            return await asyncio.to_thread(self._check_image_volume, volume)
        return await asyncio.to_thread(self._check_claim, volume) or await self._fill_claim(volume)

    def _check_image_volume(self, volume: HarnessVolume) -> str:
        """Ask the API server, which refuses or drops an image volume unless its feature gate is on."""
        if not self._cluster.image_volumes:
            return "cluster.image_volumes is false"

        pod = self._build_filler(volume)
        pod["metadata"]["name"] = "lorimer-trial"
        pod["spec"]["volumes"][0] = volume.build_volume()
        (container,) = pod["spec"]["containers"]
        container["volumeMounts"][0] = volume.build_mount()
        container["securityContext"] = UNPRIVILEGED  # A policy against root must not decide the trial.
        try:
            accepted = self._stage_pod.api.create("pods", pod, dry_run=True)
        except QuotaExceededError:
            return ""  # The quota is checked last.
        except InputError:
            return "the API server refuses it"
        is_kept = any("image" in kept for kept in accepted["spec"].get("volumes", ()))
        return "" if is_kept else "the API server drops it"

    def _check_claim(self, volume: HarnessVolume) -> str:
        try:
            claim = self._stage_pod.api.get("persistentvolumeclaims", CLAIM)
        except NotFoundError:
            return f"there is no {CLAIM}"
        except ForbiddenError:
            return f"the stage may not read {CLAIM}"

        if "ReadWriteMany" not in claim["spec"]["accessModes"]:
            return f"{CLAIM} is not ReadWriteMany"
        if has_moving_tag(volume.image):
            return "it would keep an old copy of an image whose tag is latest"
        return ""

    async def _fill_claim(self, volume: HarnessVolume) -> str:
        never = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_FILL_SECONDS), self._pool.pod(self._build_filler(volume)) as pod:
                with suppress(InfrastructureError):  # This is how the pool reports that a pod has ended.
                    await self._pool.wait_until(pod, never, _FILL_SECONDS)
        except ImagePullError:
            raise
        except TimeoutError:
            return f"{CLAIM} was not filled within {_FILL_SECONDS} s"
        except LorimerError as error:
            return f"{CLAIM} was not filled: {error}"

        state = pod.state
        if state.exit_code == 0:
            return ""
        return f"{CLAIM} was not filled: {state.ended or state.disruption or 'its pod did not start'}"

    def _build_filler(self, volume: HarnessVolume) -> Json:
        spec = {
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            **volume.build_filler_spec(),
        }
        pod = self._stage_pod.build_owned_pod("sandbox", spec)
        # The patch is left out, because it may name volumes that only an episode's pod has.
        return apply_role(pod, self._cluster.role("rollout").model_copy(update={"patch": {}}))
