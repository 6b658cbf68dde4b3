"""One pod for each episode."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from socket import AF_INET, AF_INET6, create_server

from lorimer.cluster.pod_exec import exec_in_pod
from lorimer.cluster.pool import ContainerStartError, ImagePullError, Pod, PodPool, UnschedulableError
from lorimer.cluster.settings import ClusterConfig, PendingTimeouts
from lorimer.cluster.stage_pod import STAGE_LABEL, StagePod, format_url, make_labels
from lorimer.core.errors import InfrastructureError, InputError, SandboxSetupError, TaskError
from lorimer.core.wording import format_count
from lorimer.sandbox import requirements as caveats
from lorimer.sandbox.commands import TIMED_OUT, OutputBuffer, limits_for
from lorimer.sandbox.container.environment import ContainerSandbox, Reach
from lorimer.sandbox.container.images import ImageCache
from lorimer.sandbox.container.shell import LINE_LOST
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.proxy import Proxy, proxy_for, proxy_variables
from lorimer.sandbox.pods.builder import PodBuilder
from lorimer.sandbox.pods.egress import Egress, allowed_phases
from lorimer.sandbox.pods.manifest import container_of, pod_manifest
from lorimer.sandbox.pods.network import CALL_SECONDS, Door
from lorimer.sandbox.pods.proxy import StageProxy
from lorimer.sandbox.protocol import GATEWAY_PORT, CommandResult, HarnessRecipe, Sandbox
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.base import Store
from lorimer.tasks.docker.build_plan import apply_mirrors
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.docker.image import Image, add_mounts, read_unbuilt_image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Phase, Task

_PULL_SECRET = "push it, or add cluster.roles.rollout.pull_secrets"
# Kubernetes runs a command as the container's user, and only root can become another.
_AS_USER = """if [ -n "$0" ] && [ "$(id -u)" = 0 ] && [ "$0" != 0 ] && [ "$0" != root ]
then exec su -s /bin/sh -c "$1" "$(id -nu "${0%:*}")"; else exec sh -c "$1"; fi"""


class PodSandboxes:
    def __init__(
        self,
        site: StagePod,
        labels: Mapping[str, str],
        limits: SandboxConfig,
        cluster: ClusterConfig,
        store: Store | None = None,
        patience: PendingTimeouts | None = None,
        at_once: int | None = None,
    ) -> None:
        """The `store` remembers which images have been built."""
        self._site, self._limits, self._cluster = site, limits, cluster
        self._pool = PodPool(
            site.api, labels, patience or cluster.pending_timeouts(), _kin_of(labels), at_once
        )
        self._online: set[str] = set()
        self._door = Door(site.address)
        self._granted = NetworkPolicy(allowed_hosts=tuple(limits.allowed_hosts))
        self._proxy = StageProxy(site.address)
        self._may_exec = False
        self._switchboard = GatewayPort()
        self._builder = PodBuilder(site, self._pool, self._door, cluster, store)
        self._images = ImageCache(self._builder, limits.mirrors) if cluster.registry else None

    @property
    def is_online(self) -> bool:
        return bool(self._online) or self._granted.allows_any

    def caveats(self, task: Task) -> list[str]:
        unseen = ["its image's ENTRYPOINT, if any, is run only with cluster.registry set"]
        return caveats.everywhere(task, self._granted, bool(self._online)) + (
            unseen if task.image and not self._images else []
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        address = self._site.address
        self._online = await asyncio.to_thread(allowed_phases, self._site.api)
        async with AsyncExitStack() as stack:
            family = AF_INET6 if ":" in address else AF_INET
            listener = stack.enter_context(create_server((address, GATEWAY_PORT), family=family))
            await stack.enter_async_context(self._switchboard.serving(listener))
            await stack.enter_async_context(self._door.running())
            if self._granted.allows_any:
                await stack.enter_async_context(self._proxy.running())
            await stack.enter_async_context(self._pool.running())
            yield

    def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        return open_sandbox(self, task, recipe, self._limits)

    async def prepare(self, task: Task) -> None:
        await self._images_of(task)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[ContainerSandbox]:
        await self._check_sidecar_commands(task)
        if self._limits.network and task.may_use_network and not self._online:
            raise TaskError(
                "sandbox.network cannot be honoured: on a cluster, manifests/egress allows the network"
            )
        site, (image, sidecars) = self._site, await self._images_of(task)
        limits = limits_for(task, self._limits)
        async with AsyncExitStack() as stack:
            proxy = self._proxy_for(task)
            if proxy:
                url = stack.enter_context(self._proxy.admitting(proxy))
                variables = proxy_variables(url, [site.address, *task.compose.host_names])
                image = replace(image, env=image.env | variables)
                sidecars = [replace(one, env=variables | one.env) for one in sidecars]
            command, arrival = await stack.enter_async_context(self._door.expect())
            try:
                manifest = pod_manifest(site, image, sidecars, command, task, recipe, limits, self._cluster)
                egress = Egress(
                    self._pool, self._online, "verifier" if task.is_verifier else "agent", task.steps[0].agent
                )
                manifest["metadata"]["labels"] |= egress.labels
                pod = await stack.enter_async_context(self._pool.pod(manifest, is_second))
                await self._pool.wait_until(pod, arrival, CALL_SECONDS)
            except ImagePullError as error:
                await asyncio.to_thread(self._builder.forget, error.image)
                if recipe and recipe.install.image == error.image:
                    raise SandboxSetupError(
                        f"{error}; correct install.image, or add cluster.roles.rollout.pull_secrets"
                    ) from error
                if recipe and "-harness:" in error.image:
                    remedy = "`make images REGISTRY=... HARNESSES=...` builds and pushes a harness's image"
                    raise SandboxSetupError(f"{error}; {remedy}") from error
                raise TaskError(f"{error}; correct the task's image, {_PULL_SECRET}") from error
            except UnschedulableError as error:
                raise _unschedulable(task, error) from error
            except ContainerStartError as error:
                hint = "" if "sidecar" in str(error) else "; it needs /bin/bash"
                raise TaskError(f"{image.base} did not start{hint} ({error})") from error
            gateway = Reach(self._switchboard, format_url(site.address, GATEWAY_PORT))
            life = _PodLife(pod, egress)
            run_in_sidecar = partial(self._run_in_sidecar, task, pod)
            sandbox = ContainerSandbox(
                task, image, limits, life, arrival.result(), gateway, proxy, run_in_sidecar
            )
            await sandbox.furnish()
            yield sandbox

    def _proxy_for(self, task: Task) -> Proxy | None:
        """Where the administrator allows a network, only an allow-list needs the proxy."""
        has_allow_list = any(policy.allowed_hosts for policy in task.network_policies)
        return None if self._online and not has_allow_list else proxy_for(task, self._granted)

    async def _check_sidecar_commands(self, task: Task) -> None:
        services = {hook.service for step in task.steps for hook in step.collect_hooks}
        verifiers = [step.separate_verifier for step in task.steps if step.separate_verifier]
        services |= {artifact.service for verifier in verifiers for artifact in verifier.artifacts}
        if services <= {"main"} or self._may_exec:
            return
        self._may_exec = await asyncio.to_thread(self._site.api.is_allowed, "create", "pods/exec")
        if not self._may_exec:
            raise TaskError(
                f"it collects from the service {min(services - {'main'})}, "
                "which needs manifests/sidecar-exec/rbac.yaml applied in this namespace"
            )

    async def _run_in_sidecar(
        self, task: Task, pod: Pod, command: ServiceCommand, output: OutputBuffer
    ) -> CommandResult:
        def take(chunk: bytes) -> bool:
            output.add(chunk)
            return not output.is_flooded

        container = container_of(task, command.service)
        if pod.is_over.is_set() or container.startswith("once-"):
            return output.result(1)
        words = ["sh", "-c", _AS_USER, command.user or "", command.command]
        try:
            async with asyncio.timeout(command.timeout_sec):
                succeeded = await exec_in_pod(self._site.api, pod.name, container, words, take)
        except TimeoutError:
            return output.result(TIMED_OUT, notice=f"stopped after {command.timeout_sec:g} s")
        return output.result(0 if succeeded else 1)

    async def _images_of(self, task: Task) -> tuple[Image, list[Sidecar]]:
        if self._images:
            return await self._images.of(task), await self._images.of_sidecars(task)
        image = add_mounts(task, read_unbuilt_image(task))
        mirrors = self._limits.mirrors
        if changed := [one.name for one in task.sidecars if one.extra_lines]:
            raise NeedsContainer(
                f"the service {changed[0]} has mounts or a user, which needs cluster.registry"
            )
        sidecars = [replace(one, image=apply_mirrors(str(one.image), mirrors)) for one in task.sidecars]
        return replace(image, base=apply_mirrors(image.base, mirrors)), sidecars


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
                f"a sandbox's pod was lost: {state.disruption or 'it stopped answering'}"
            )
        return state.ended


def _unschedulable(task: Task, error: UnschedulableError) -> InputError:
    if task.gpus:
        return TaskError(f"it asks for {format_count(task.gpus, 'GPU')}, and {error}")
    return (TaskError if task.cpus or task.memory_mb else InputError)(str(error))


def _kin_of(labels: Mapping[str, str]) -> dict[str, str]:
    """What the sandboxes of all the run's stages carry."""
    return make_labels("sandbox") | {name: value for name, value in labels.items() if name != STAGE_LABEL}
