"""This module builds a task's image on a cluster: Buildah runs in a pod, and pushes it to a registry."""

import asyncio
import hashlib
import json
from shlex import quote
from typing import Any

from lorimer.cluster.pool import ContainerStartError, ImagePullError, PodPool
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import StagePod
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.sandbox.commands import OutputBuffer
from lorimer.sandbox.container import archives
from lorimer.sandbox.container.images import (
    REPOSITORY,
    ImageInfo,
    make_image_error,
    parse_image_config,
    summarize_output,
)
from lorimer.sandbox.container.shell import Shell, ShellDisconnected
from lorimer.sandbox.pods.network import CONNECT_SECONDS, ShellServer
from lorimer.sandbox.protocol import CommandResult
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.tasks.docker.build_plan import BuildPlan

_MAX_CONCURRENT_BUILDS = 4
_TRANSFER_SECONDS = 1800
_OUTPUT_BYTES = 1 << 20
_WORK_FOLDER = "/work"
_AUTH_FOLDER = "/etc/lorimer/registry"
# The vfs driver and chroot isolation need no device and no privilege.
_BUILDAH = f"buildah --root {_WORK_FOLDER}/layers --runroot {_WORK_FOLDER}/run --storage-driver vfs"


class PodBuilder:
    """A PodBuilder is the `ImageBuilder` of a cluster. Its `store` remembers which images have been built."""

    def __init__(
        self,
        stage_pod: StagePod,
        pool: PodPool,
        shell_server: ShellServer,
        cluster: ClusterConfig,
        store: Store | None,
    ) -> None:
        self._stage_pod = stage_pod
        self._pool = pool
        self._shell_server = shell_server
        self._cluster = cluster
        self._store = store
        self._registry = str(cluster.registry).removeprefix("http://")
        self._build_slots = asyncio.Semaphore(_MAX_CONCURRENT_BUILDS)

    async def ensure_image(self, source: BuildPlan | str, timeout: float) -> ImageInfo:
        tag = source if isinstance(source, str) else f"{self._registry}/{REPOSITORY}:{source.digest}"
        key = _make_store_key(tag)
        if self._store:
            stored = await asyncio.to_thread(load_if_exists, self._store, key, ImageInfo)
            if stored:
                return stored

        async with self._build_slots, self._shell_server.expect() as (command, shell):
            try:
                async with self._pool.pod(self._build_manifest(command)) as pod:
                    await self._pool.wait_until(pod, shell, CONNECT_SECONDS)
                    info = await self._pull_or_build(shell.result(), source, tag, timeout)
            except (ImagePullError, ContainerStartError) as error:
                raise InputError(f"cluster.builder_image: {error}") from error
            except ShellDisconnected as error:
                raise InfrastructureError("a builder's pod was lost") from error

        if self._store:
            await asyncio.to_thread(save, self._store, key, info)
        return info

    def forget(self, tag: str) -> None:
        """Forget an image that the registry may have dropped, so that the next stage builds it again."""
        if self._store:
            self._store.remove(_make_store_key(tag))

    async def _pull_or_build(
        self, shell: Shell, source: BuildPlan | str, tag: str, timeout: float
    ) -> ImageInfo:
        context = f"{_WORK_FOLDER}/context"
        await shell.evaluate(f"mkdir {context}")
        await shell.unpack(archives.pack_texts(self._build_input_files(source)), _WORK_FOLDER)

        result = await _run_buildah(shell, f"pull --quiet -- {quote(tag)}")  # Another run may have built it.
        if result.exit_code and isinstance(source, BuildPlan):
            await shell.unpack(await asyncio.to_thread(archives.pack_folder, source.context), context)
            build = f"build --isolation chroot --file {_WORK_FOLDER}/Dockerfile --tag {tag} {context}"
            result = await _run_buildah(shell, build, timeout)
            if not result.exit_code:
                await _push(shell, tag)

        if not result.exit_code:
            result = await _run_buildah(shell, f"inspect --type image -- {quote(tag)} 2>/dev/null")
        if result.exit_code:
            raise make_image_error(source, result.output)
        return parse_image_config(tag, json.loads(result.output)["OCIv1"]["config"])

    def _build_input_files(self, source: BuildPlan | str) -> dict[str, str]:
        registries = 'unqualified-search-registries = ["docker.io"]\n'
        is_plain_http = self._registry != self._cluster.registry
        if is_plain_http:
            registries += f'[[registry]]\nlocation = "{self._registry.partition("/")[0]}"\ninsecure = true\n'
        dockerfile = "" if isinstance(source, str) else source.built
        return {"registries.conf": registries, "Dockerfile": dockerfile}

    def _build_manifest(self, command: list[str]) -> dict[str, Any]:
        env = {"CONTAINERS_REGISTRIES_CONF": f"{_WORK_FOLDER}/registries.conf"}
        mounts: list[dict[str, Any]] = [{"name": "work", "mountPath": _WORK_FOLDER}]
        volumes: list[dict[str, Any]] = [{"name": "work", "emptyDir": {}}]
        secret = self._cluster.registry_secret
        if secret:
            env["REGISTRY_AUTH_FILE"] = f"{_AUTH_FOLDER}/.dockerconfigjson"
            mounts.append({"name": "registry", "mountPath": _AUTH_FOLDER, "readOnly": True})
            volumes.append({"name": "registry", "secret": {"secretName": secret, "optional": True}})

        container = {
            "name": "build",
            "image": self._cluster.builder_image,
            "command": command,
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "resources": {"requests": {"cpu": "250m", "memory": "1Gi"}},
            "securityContext": {"privileged": False, "runAsUser": 0},
            "volumeMounts": mounts,
        }
        pod = self._stage_pod.build_owned_pod("builder", {"containers": [container], "volumes": volumes})
        return apply_role(pod, self._cluster.role("build"))


async def _run_buildah(shell: Shell, arguments: str, timeout: float = _TRANSFER_SECONDS) -> CommandResult:
    return await shell.run(f"{_BUILDAH} {arguments}", timeout, OutputBuffer(_OUTPUT_BYTES))


async def _push(shell: Shell, tag: str) -> None:
    result = await _run_buildah(shell, f"push --quiet {tag}")
    if result.exit_code:
        raise InputError(f"cluster.registry: {tag} could not be pushed: {summarize_output(result.output)}")


def _make_store_key(tag: str) -> str:
    return f"images/{hashlib.sha256(tag.encode()).hexdigest()[:24]}.json"
