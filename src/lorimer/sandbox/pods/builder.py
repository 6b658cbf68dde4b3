"""Building a task's image on a cluster: Buildah in a pod of its own, which pushes it to a registry."""

import asyncio
import hashlib
import json
from shlex import quote
from typing import Any

from lorimer.cluster.pool import ContainerStartError, ImagePullError, PodPool
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import StagePod, make_labels
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.sandbox.commands import OutputBuffer
from lorimer.sandbox.container import archives
from lorimer.sandbox.container.images import REPOSITORY, ImageInfo, facts_of, failure_of, last_lines
from lorimer.sandbox.container.shell import LineLost, Shell
from lorimer.sandbox.pods.network import CALL_SECONDS, Door
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.tasks.docker.build_plan import BuildPlan

_AT_ONCE = 4
_TRANSFER_SECONDS = 1800
_OUTPUT_BYTES = 1 << 20
_WORK, _AUTH = "/work", "/etc/lorimer/registry"
# vfs and chroot need no device and no privilege.
_BUILDAH = f"buildah --root {_WORK}/layers --runroot {_WORK}/run --storage-driver vfs"


class PodBuilder:
    def __init__(
        self, site: StagePod, pool: PodPool, door: Door, cluster: ClusterConfig, store: Store | None
    ) -> None:
        self._site, self._pool, self._door, self._cluster, self._store = site, pool, door, cluster, store
        self._registry = str(cluster.registry).removeprefix("http://")
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def have(self, source: BuildPlan | str, seconds: float) -> ImageInfo:
        tag = source if isinstance(source, str) else f"{self._registry}/{REPOSITORY}:{source.digest}"
        key = _key(tag)
        if self._store and (facts := await asyncio.to_thread(load_if_exists, self._store, key, ImageInfo)):
            return facts
        async with self._slots, self._door.expect() as (command, arrival):
            try:
                async with self._pool.pod(self._manifest(command)) as pod:
                    await self._pool.wait_until(pod, arrival, CALL_SECONDS)
                    facts = await self._make(arrival.result(), source, tag, seconds)
            except (ImagePullError, ContainerStartError) as error:
                raise InputError(f"cluster.builder_image: {error}") from error
            except LineLost as error:
                raise InfrastructureError("a builder's pod was lost") from error
        if self._store:
            await asyncio.to_thread(save, self._store, key, facts)
        return facts

    def forget(self, tag: str) -> None:
        """A registry may have dropped it. The next stage then builds it again."""
        if self._store:
            self._store.remove(_key(tag))

    async def _make(self, shell: Shell, source: BuildPlan | str, tag: str, seconds: float) -> ImageInfo:
        async def buildah(words: str, limit: float = _TRANSFER_SECONDS) -> tuple[int, str]:
            result = await shell.command(f"{_BUILDAH} {words}", limit, OutputBuffer(_OUTPUT_BYTES))
            return result.exit_code, result.output

        await shell.chore(f"mkdir {_WORK}/context")
        await shell.unpack(archives.texts(self._settings(source)), _WORK)
        code, said = await buildah(f"pull --quiet -- {quote(tag)}")  # another run may have built it
        if code and isinstance(source, BuildPlan):
            await shell.unpack(await asyncio.to_thread(archives.as_it_is, source.context), f"{_WORK}/context")
            build = f"build --isolation chroot --file {_WORK}/Dockerfile --tag {tag} {_WORK}/context"
            code, said = await buildah(build, seconds)
            if not code and (pushed := await buildah(f"push --quiet {tag}"))[0]:
                raise InputError(f"cluster.registry: {tag} could not be pushed: {last_lines(pushed[1])}")
        if not code:
            code, said = await buildah(f"inspect --type image -- {quote(tag)} 2>/dev/null")
        if code:
            raise failure_of(source, said)
        return facts_of(tag, json.loads(said)["OCIv1"]["config"])

    def _settings(self, source: BuildPlan | str) -> dict[str, str]:
        registries = 'unqualified-search-registries = ["docker.io"]\n'
        if self._registry != self._cluster.registry:
            registries += f'[[registry]]\nlocation = "{self._registry.partition("/")[0]}"\ninsecure = true\n'
        return {"registries.conf": registries, "Dockerfile": "" if isinstance(source, str) else source.built}

    def _manifest(self, command: list[str]) -> dict[str, Any]:
        env = {"CONTAINERS_REGISTRIES_CONF": f"{_WORK}/registries.conf"}
        mounts: list[dict[str, Any]] = [{"name": "work", "mountPath": _WORK}]
        volumes: list[dict[str, Any]] = [{"name": "work", "emptyDir": {}}]
        if secret := self._cluster.registry_secret:
            env["REGISTRY_AUTH_FILE"] = f"{_AUTH}/.dockerconfigjson"
            mounts.append({"name": "registry", "mountPath": _AUTH, "readOnly": True})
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
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"labels": make_labels("builder"), "ownerReferences": [self._site.owner_reference]},
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "imagePullSecrets": self._site.pull_secrets,
                "containers": [container],
                "volumes": volumes,
            },
        }
        return apply_role(pod, self._cluster.role("build"))


def _key(tag: str) -> str:
    return f"images/{hashlib.sha256(tag.encode()).hexdigest()[:24]}.json"
