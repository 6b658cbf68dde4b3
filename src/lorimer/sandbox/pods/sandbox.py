"""One pod for each episode."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from socket import AF_INET, AF_INET6, create_server

from lorimer.cluster.pool import NeverStarted, Pod, PodPool, Unpulled, Unschedulable
from lorimer.cluster.settings import ClusterConfig, Patience
from lorimer.cluster.site import STAGE_LABEL, Site, labels_of, url_of
from lorimer.errors import InfrastructureError, InputError, TaskError, Unplayable
from lorimer.gateway.api import Switchboard
from lorimer.recipes.recipe import Recipe
from lorimer.sandbox import caveats
from lorimer.sandbox.base import GATEWAY_PORT
from lorimer.sandbox.container.images import Images
from lorimer.sandbox.container.sandbox import ContainerSandbox, Reach
from lorimer.sandbox.container.shell import LINE_LOST
from lorimer.sandbox.pods.builder import PodBuilder
from lorimer.sandbox.pods.door import CALL_SECONDS, Door
from lorimer.sandbox.pods.egress import Egress, allowed_phases
from lorimer.sandbox.pods.manifest import pod_manifest
from lorimer.sandbox.scripts import limits_for
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.base import Store
from lorimer.tasks.compose import Sidecar
from lorimer.tasks.dockerfile import Image, read_unbuilt_image
from lorimer.tasks.harbor import Phase, Task
from lorimer.tasks.mirrors import mirrored

_PULL_SECRET = "push it, or add cluster.roles.rollout.pull_secrets"


class Pods:
    def __init__(
        self,
        site: Site,
        labels: Mapping[str, str],
        limits: SandboxConfig,
        cluster: ClusterConfig,
        store: Store | None = None,
        patience: Patience | None = None,
        at_once: int | None = None,
    ) -> None:
        """The `store` remembers which images have been built."""
        self._site, self._limits, self._cluster = site, limits, cluster
        self._pool = PodPool(site.api, labels, patience or cluster.patience(), _kin_of(labels), at_once)
        self._online: set[str] = set()
        self._door = Door(site.address)
        self._switchboard = Switchboard()
        self._builder = PodBuilder(site, self._pool, self._door, cluster, store)
        self._images = Images(self._builder, limits.mirrors) if cluster.registry else None

    @property
    def is_online(self) -> bool:
        return bool(self._online)

    def caveats(self, task: Task) -> list[str]:
        unseen = ["its image's ENTRYPOINT, if any, is run only with cluster.registry set"]
        return caveats.everywhere(task, self.is_online) + (unseen if task.image and not self._images else [])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        address = self._site.address
        self._online = await asyncio.to_thread(allowed_phases, self._site.api)
        async with AsyncExitStack() as stack:
            family = AF_INET6 if ":" in address else AF_INET
            listener = stack.enter_context(create_server((address, GATEWAY_PORT), family=family))
            await stack.enter_async_context(self._switchboard.serving(listener))
            await stack.enter_async_context(self._door.running())
            await stack.enter_async_context(self._pool.running())
            yield

    @asynccontextmanager
    async def open(self, task: Task, recipe: Recipe | None = None) -> AsyncIterator[ContainerSandbox]:
        if self._limits.network and task.may_use_network and not self._online:
            raise TaskError(
                "sandbox.network cannot be honoured: on a cluster, manifests/egress allows the network"
            )
        site, (image, sidecars) = self._site, await self._images_of(task)
        limits = limits_for(task, self._limits)
        async with AsyncExitStack() as stack:
            command, arrival = await stack.enter_async_context(self._door.expect())
            try:
                manifest = pod_manifest(site, image, sidecars, command, task, recipe, limits, self._cluster)
                egress = Egress(self._pool, self._online, task.steps[0].agent)
                manifest["metadata"]["labels"] |= egress.labels
                pod = await stack.enter_async_context(self._pool.pod(manifest))
                await self._pool.wait_until(pod, arrival, CALL_SECONDS)
            except Unpulled as error:
                await asyncio.to_thread(self._builder.forget, error.image)
                if recipe and recipe.install.image == error.image:
                    raise Unplayable(
                        f"{error}; correct install.image, or add cluster.roles.rollout.pull_secrets"
                    ) from error
                if recipe and "-harness:" in error.image:
                    remedy = "`make images REGISTRY=... HARNESSES=...` builds and pushes a harness's image"
                    raise Unplayable(f"{error}; {remedy}") from error
                raise TaskError(f"{error}; correct the task's image, {_PULL_SECRET}") from error
            except Unschedulable as error:
                raise (TaskError if task.cpus or task.memory_mb else InputError)(str(error)) from error
            except NeverStarted as error:
                hint = "" if "sidecar" in str(error) else "; it needs /bin/bash"
                raise TaskError(f"{image.base} did not start{hint} ({error})") from error
            gateway = Reach(self._switchboard, url_of(site.address, GATEWAY_PORT))
            sandbox = ContainerSandbox(task, image, limits, _PodLife(pod, egress), arrival.result(), gateway)
            await sandbox.furnish()
            yield sandbox

    async def _images_of(self, task: Task) -> tuple[Image, list[Sidecar]]:
        if self._images:
            return await self._images.of(task), await self._images.of_sidecars(task)
        image, mirrors = read_unbuilt_image(task), self._limits.mirrors
        sidecars = [replace(one, image=mirrored(str(one.image), mirrors)) for one in task.sidecars]
        return replace(image, base=mirrored(image.base, mirrors)), sidecars


class _PodLife:
    def __init__(self, pod: Pod, egress: Egress) -> None:
        self._pod, self.is_over, self._egress = pod, pod.is_over, egress

    async def connect(self, role: str, phase: Phase) -> None:
        if not self.is_over.is_set():
            await self._egress.turn_to(self._pod, role, phase)

    def wreck(self) -> str:
        state = self._pod.state
        if not state.ended or state.exit_code == LINE_LOST:
            raise InfrastructureError(
                f"a sandbox's pod was lost: {state.taken_away or 'it stopped answering'}"
            )
        return state.ended


def _kin_of(labels: Mapping[str, str]) -> dict[str, str]:
    """What the sandboxes of all the run's stages carry."""
    return labels_of("sandbox") | {name: value for name, value in labels.items() if name != STAGE_LABEL}
