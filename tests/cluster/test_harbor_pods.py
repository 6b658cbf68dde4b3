"""What is particular to pods about separate verifiers, GPUs and the host's variables."""

import asyncio
import json

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.core import mounts
from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.harbor_contract import SEPARATE
from support.kube import kubectl
from support.servers import eventually
from support.tasks import make_task, steps_task


def pods(site, at_once=None, limits=None, **cluster):
    limits = SandboxConfig(memory_mb=256, **limits or {})
    return PodSandboxes(
        site, {"test": "yes"}, limits, ClusterConfig(sandbox_cpus=0.01, **cluster), at_once=at_once
    )


def verify_together(kind, task):
    """Two episodes hold their agents' pods before either asks for a verifier's."""

    async def run_episode(both_hold_a_pod):
        async with kind.open(task) as sandbox:
            await sandbox.run_oracle()
            await both_hold_a_pod.wait()
            return (await sandbox.verify()).reward

    async def both():
        barrier = asyncio.Barrier(2)
        async with kind.running():
            return await asyncio.gather(run_episode(barrier), run_episode(barrier), return_exceptions=True)

    return asyncio.run(both())


@pytest.fixture
def room_for_two(site, namespace):
    namespace("create", "quota", "few", "--hard=pods=3")  # one is the stage
    eventually(lambda: namespace.get("quota", "few")["status"]["used"])


def test_a_last_steps_verifier_needs_no_more_room_than_its_agent(site, room_for_two, tmp_path):
    task = load_task(make_task(tmp_path / "task", {"task.toml": f'artifacts = ["/app"]\n{SEPARATE}'}))
    assert verify_together(pods(site, at_once=2), task) == [1, 1]


@pytest.mark.long
def test_if_all_episodes_wait_for_a_second_pod_one_gives_way(site, room_for_two, tmp_path):
    task = load_task(make_task(tmp_path / "task", steps_task(f'artifacts = ["/app"]\n{SEPARATE}')))
    outcomes = verify_together(pods(site, at_once=2, pending_seconds=10), task)
    assert {one if one == 1 else type(one) for one in outcomes} == {1, InfrastructureError}


def pod_of(kind, task, namespace, command="true"):
    async def look():
        async with kind.running(), kind.open(task) as sandbox:
            return namespace.ours("sandbox")[0], (await sandbox.run(command, 30)).output

    return asyncio.run(look())


def test_a_pod_gets_a_gpu_on_a_node_of_a_type_that_its_task_accepts(site, namespace, tmp_path):
    pretended = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    kubectl("patch", "node", "node1", "--subresource=status", "--patch", pretended)
    toml = "[environment]\ngpus = 1\ngpu_types = ['H100', 'A100']"
    task = load_task(make_task(tmp_path / "task", {"task.toml": toml}))
    here = {"kubernetes.io/hostname": "node1"}
    elsewhere = {"kubernetes.io/hostname": "node2"}
    pod, _ = pod_of(pods(site, gpu_types={"h100": elsewhere, "a100": here}), task, namespace)
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    with pytest.raises(TaskError, match=r"1 GPU.*node affinity"):
        pod_of(pods(site, gpu_types={"H100": elsewhere, "T4": here}, pending_seconds=1), task, namespace)
    with pytest.raises(TaskError, match=r"H100 or A100.*cluster\.gpu_types"):
        pod_of(pods(site), task, namespace)


def test_a_sidecar_gets_a_host_variable_that_its_spec_does_not_hold(site, namespace, tmp_path, monkeypatch):
    namespace("create", "secret", "generic", "keys", "--from-literal=API=plum-4f9c1d")
    (tmp_path / "secrets/keys").mkdir(parents=True)
    (tmp_path / "secrets/keys/API").touch()
    monkeypatch.setattr(mounts, "_OTHER_SECRETS", str(tmp_path / "secrets"))
    monkeypatch.setenv("API", "plum-4f9c1d")
    compose = """
services:
  main: {volumes: ["shared:/shared"]}
  api:
    image: debian:bookworm
    environment: ["KEY=$$(API)-${API}"]
    command: [sh, -c, "echo $$KEY | rev > /shared/key; sleep infinity"]
    healthcheck: {test: "test -s /shared/key"}
    volumes: ["shared:/shared"]
"""
    task = load_task(make_task(tmp_path / "task", {"environment/docker-compose.yaml": compose}))
    pod, seen = pod_of(pods(site, limits={"host_variables": ["API"]}), task, namespace, "cat /shared/key")
    assert seen.strip()[::-1] == "$(API)-plum-4f9c1d" and "plum" not in json.dumps(pod)
