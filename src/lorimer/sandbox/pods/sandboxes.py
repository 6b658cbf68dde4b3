"""This module starts one pod for each episode, from inside the pod of the stage that runs the episodes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from socket import AF_INET, AF_INET6, create_server

from lorimer.cluster.pod_exec import exec_in_pod
from lorimer.cluster.pool import ContainerStartError, ImagePullError, Pod, PodPool, UnschedulableError
from lorimer.cluster.settings import ClusterConfig, PendingTimeouts
from lorimer.cluster.stage_pod import STAGE_LABEL, StagePod, format_url, make_labels
from lorimer.core.errors import InfrastructureError, InputError, LorimerError, SandboxSetupError, TaskError
from lorimer.core.wording import format_count
from lorimer.sandbox.commands import TIMED_OUT, OutputBuffer
from lorimer.sandbox.container.environment import ContainerEnvironment, GatewayAccess
from lorimer.sandbox.container.images import ImageCache
from lorimer.sandbox.container.shell import DISCONNECTED_EXIT_CODE
from lorimer.sandbox.episode import open_sandbox
from lorimer.sandbox.network.gateway_port import GatewayPort
from lorimer.sandbox.network.proxy import Proxy, build_proxy_variables, create_proxy
from lorimer.sandbox.pods.builder import PodBuilder
from lorimer.sandbox.pods.harness_sharing import HarnessSharing, MountError
from lorimer.sandbox.pods.harness_volume import HarnessVolume
from lorimer.sandbox.pods.manifest import build_pod_manifest, name_sidecar_container
from lorimer.sandbox.pods.network import (
    CONNECT_SECONDS,
    EgressLabel,
    SharedProxyServer,
    ShellServer,
    find_egress_roles,
)
from lorimer.sandbox.protocol import GATEWAY_PORT, CommandResult, HarnessRecipe, Sandbox
from lorimer.sandbox.requirements import apply_task_limits, list_network_caveats
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.base import Store
from lorimer.tasks.docker.build_plan import apply_mirrors
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.errors import NeedsContainer
from lorimer.tasks.docker.image import Image, add_mounts, read_unbuilt_image
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Phase, Task

# This script runs the command $1 as the user $0. Kubernetes itself runs a command as the container's user,
# and only root can become another.
_RUN_AS_USER = """if [ -n "$0" ] && [ "$(id -u)" = 0 ] && [ "$0" != 0 ] && [ "$0" != root ]
then exec su -s /bin/sh -c "$1" "$(id -nu "${0%:*}")"; else exec sh -c "$1"; fi"""


class PodSandboxes:
    """PodSandboxes runs every task in a pod. It is both a `Sandboxes` and a `Runtime`.

    Every pod gets the `labels`. The `store` remembers which images have been built.
    """

    def __init__(
        self,
        stage_pod: StagePod,
        labels: Mapping[str, str],
        config: SandboxConfig,
        cluster: ClusterConfig,
        store: Store | None = None,
        timeouts: PendingTimeouts | None = None,
        at_once: int | None = None,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._stage_pod = stage_pod
        self._config = config
        self._cluster = cluster
        timeouts = timeouts or cluster.pending_timeouts()
        self._pool = PodPool(stage_pod.api, labels, timeouts, _make_run_labels(labels), at_once)

        self._gateway_port = GatewayPort()
        self._shell_server = ShellServer(stage_pod.address)
        self._proxy_server = SharedProxyServer(stage_pod.address)
        self._granted = NetworkPolicy(allowed_hosts=tuple(config.allowed_hosts))
        self._egress_roles: set[str] = set()
        self._may_exec = False

        self._builder = PodBuilder(stage_pod, self._pool, self._shell_server, cluster, store)
        self._images = ImageCache(self._builder, config.mirrors) if cluster.registry else None
        self._harnesses = HarnessSharing(stage_pod, self._pool, cluster, warn)

    @property
    def is_online(self) -> bool:
        return bool(self._egress_roles) or self._granted.allows_any

    def caveats(self, task: Task) -> list[str]:
        caveats = list_network_caveats(task, self._granted, bool(self._egress_roles))
        if task.image and not self._images:
            caveats.append("its image's ENTRYPOINT, if any, is run only with cluster.registry set")
        return caveats

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._egress_roles = await asyncio.to_thread(find_egress_roles, self._stage_pod.api)
        address = self._stage_pod.address
        family = AF_INET6 if ":" in address else AF_INET
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(create_server((address, GATEWAY_PORT), family=family))
            await stack.enter_async_context(self._gateway_port.serving(listener))
            await stack.enter_async_context(self._shell_server.running())
            if self._granted.allows_any:
                await stack.enter_async_context(self._proxy_server.running())
            await stack.enter_async_context(self._pool.running())
            yield

    def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        return open_sandbox(self, task, recipe, self._config)

    async def prepare(self, task: Task) -> None:
        await self._prepare_images(task)

    @asynccontextmanager
    async def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AsyncIterator[ContainerEnvironment]:
        await self._check_exec_permission(task)
        if self._config.network and task.may_use_network and not self._egress_roles:
            raise TaskError(
                "sandbox.network cannot be honoured: on a cluster, manifests/egress allows the network"
            )

        failures: dict[HarnessVolume, str] = {}
        async with AsyncExitStack() as stack:
            while True:  # The last choice is a copy, which raises no MountError.
                try:
                    harness = await self._harnesses.choose(recipe, failures)
                    starting = self._start_pod(task, recipe, harness, is_second)
                    environment = await stack.enter_async_context(starting)
                    break
                except MountError as error:
                    assert harness
                    failures[harness] = str(error)
                except ImagePullError as error:
                    await asyncio.to_thread(self._builder.forget, error.image)
                    raise _explain_pull_error(error, recipe) from error
            if harness:
                self._harnesses.record_start(harness, failures)
            yield environment

    @asynccontextmanager
    async def _start_pod(
        self, task: Task, recipe: HarnessRecipe | None, harness: HarnessVolume | None, is_second: bool
    ) -> AsyncIterator[ContainerEnvironment]:
        """Start and set up one pod. Raise MountError if another volume for its harness may work."""
        image, sidecars = await self._prepare_images(task)
        config = apply_task_limits(task, self._config)
        address = self._stage_pod.address

        async with AsyncExitStack() as stack:
            proxy = self._create_proxy(task)
            if proxy:
                url = stack.enter_context(self._proxy_server.register(proxy))
                proxy_env = build_proxy_variables(url, [address, *task.compose.host_names])
                image = replace(image, env=image.env | proxy_env)
                sidecars = [replace(sidecar, env=proxy_env | sidecar.env) for sidecar in sidecars]

            command, shell = await stack.enter_async_context(self._shell_server.expect())
            manifest = build_pod_manifest(
                self._stage_pod, image, sidecars, command, task, recipe, config, self._cluster, harness
            )
            role = "verifier" if task.is_verifier else "agent"
            egress = EgressLabel(self._pool, self._egress_roles, role, task.steps[0].agent)
            manifest["metadata"]["labels"] |= egress.labels

            try:
                pod = await stack.enter_async_context(self._pool.pod(manifest, is_second))
                async with self._harnesses.limit_wait(pod, harness):
                    await self._pool.wait_until(pod, shell, CONNECT_SECONDS)
            except UnschedulableError as error:
                raise _explain_unschedulable(error, task) from error
            except ContainerStartError as error:
                if harness and harness.is_shared:
                    raise MountError(str(error)) from error
                hint = "" if "sidecar" in str(error) else "; it needs /bin/bash"
                raise TaskError(f"{image.base} did not start{hint} ({error})") from error

            lifecycle = _PodLifecycle(pod, egress)
            gateway = GatewayAccess(self._gateway_port, format_url(address, GATEWAY_PORT))
            run_in_sidecar = partial(self._run_in_sidecar, task, pod)
            environment = ContainerEnvironment(
                task, image, config, lifecycle, shell.result(), gateway, proxy, run_in_sidecar
            )
            await environment.set_up()
            if harness and harness.is_shared:
                problems = (await environment.inspect(harness.build_check())).output.strip()
                if problems:
                    raise MountError(problems.splitlines()[0])
            yield environment

    async def _prepare_images(self, task: Task) -> tuple[Image, list[Sidecar]]:
        """Return the task's image and sidecars. Without a registry, nothing can be built for them."""
        if self._images:
            return await self._images.prepare_main(task), await self._images.prepare_sidecars(task)

        image = add_mounts(task, read_unbuilt_image(task))
        mirrors = self._config.mirrors
        sidecars = []
        for sidecar in task.sidecars:
            if sidecar.extra_lines:
                raise NeedsContainer(
                    f"the service {sidecar.name} has mounts or a user, which needs cluster.registry"
                )
            sidecars.append(replace(sidecar, image=apply_mirrors(str(sidecar.image), mirrors)))
        return replace(image, base=apply_mirrors(image.base, mirrors)), sidecars

    def _create_proxy(self, task: Task) -> Proxy | None:
        """Return a pod's proxy. Where the administrator allows egress, only an allow-list needs one."""
        has_allow_list = any(policy.allowed_hosts for policy in task.network_policies)
        if self._egress_roles and not has_allow_list:
            return None
        return create_proxy(task, self._granted)

    async def _check_exec_permission(self, task: Task) -> None:
        """Raise TaskError if the task runs commands in a sidecar, and the stage may not exec into pods."""
        services = {hook.service for step in task.steps for hook in step.collect_hooks}
        verifiers = [step.separate_verifier for step in task.steps if step.separate_verifier]
        services |= {artifact.service for verifier in verifiers for artifact in verifier.artifacts}
        sidecar_services = services - {"main"}
        if not sidecar_services or self._may_exec:
            return

        self._may_exec = await asyncio.to_thread(self._stage_pod.api.is_allowed, "create", "pods/exec")
        if not self._may_exec:
            raise TaskError(
                f"it collects from the service {min(sidecar_services)}, "
                "which needs manifests/sidecar-exec/rbac.yaml applied in this namespace"
            )

    async def _run_in_sidecar(
        self, task: Task, pod: Pod, command: ServiceCommand, output: OutputBuffer
    ) -> CommandResult:
        def on_output(chunk: bytes) -> bool:
            """Keep a chunk, and tell whether to read on."""
            output.add(chunk)
            return not output.is_flooded

        container = name_sidecar_container(task, command.service)
        if pod.is_over.is_set() or container.startswith("once-"):
            return output.result(1)

        words = ["sh", "-c", _RUN_AS_USER, command.user or "", command.command]
        try:
            async with asyncio.timeout(command.timeout_sec):
                succeeded = await exec_in_pod(self._stage_pod.api, pod.name, container, words, on_output)
        except TimeoutError:
            return output.result(TIMED_OUT, notice=f"stopped after {command.timeout_sec:g} s")
        return output.result(0 if succeeded else 1)


class _PodLifecycle:
    """A _PodLifecycle is the `Lifecycle` of a pod."""

    def __init__(self, pod: Pod, egress: EgressLabel) -> None:
        self.has_ended = pod.is_over
        self._pod = pod
        self._egress = egress

    async def switch_network(self, role: str, phase: Phase) -> None:
        if not self.has_ended.is_set():
            await self._egress.update(self._pod, role, phase)

    def explain_end(self) -> str:
        state = self._pod.state
        if not state.ended or state.exit_code == DISCONNECTED_EXIT_CODE:
            raise InfrastructureError(
                f"a sandbox's pod was lost: {state.disruption or 'it stopped answering'}"
            )
        return state.ended


def _explain_pull_error(error: ImagePullError, recipe: HarnessRecipe | None) -> LorimerError:
    """Return the error for an image that cannot be pulled, which is the harness's or else the task's."""
    add_secrets = "add cluster.roles.rollout.pull_secrets"
    if recipe and recipe.install.image == error.image:
        return SandboxSetupError(f"{error}; correct install.image, or {add_secrets}")
    if recipe and "-harness:" in error.image:
        remedy = "`make images REGISTRY=... HARNESSES=...` builds and pushes a harness's image"
        return SandboxSetupError(f"{error}; {remedy}")
    return TaskError(f"{error}; correct the task's image, push it, or {add_secrets}")


def _explain_unschedulable(error: UnschedulableError, task: Task) -> InputError:
    """Return the error for a pod that fits no node. The task is to blame if it chose its own resources."""
    if task.gpus:
        return TaskError(f"it asks for {format_count(task.gpus, 'GPU')}, and {error}")
    if task.cpus or task.memory_mb:
        return TaskError(str(error))
    return InputError(str(error))


def _make_run_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return the labels that the sandboxes of all the run's stages carry."""
    return make_labels("sandbox") | {name: value for name, value in labels.items() if name != STAGE_LABEL}
