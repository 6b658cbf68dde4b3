"""A MiniWoB page in its own image, under Podman and in a pod."""

import asyncio

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import open_store
from lorimer.synthesis.gate.check import check_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.screen.oracle import read_oracle_actions
from support.containers import REGISTRY, podman, podman_in, push_to_registry, registry_in
from support.kube import cluster_folder
from support.models import scripted_gateway
from support.screens import calling

pytestmark = pytest.mark.long

MISS = {"tool": "click", "x": 1, "y": 1}


@pytest.fixture(scope="module")
def task(lorimer, tmp_path_factory):
    """It is imported under Podman. The registry and Podman both have its image, as after a build."""
    image = (cluster_folder() / "miniwob/image").read_text().strip()
    (wheel,) = cluster_folder().glob("miniwob/*.whl")
    name = image.replace("localhost/", "team/")
    out = tmp_path_factory.mktemp("miniwob") / "tasks"
    with registry_in(tmp_path_factory.mktemp("registry")), podman_in(tmp_path_factory.mktemp("pm")):
        push_to_registry(image, name)
        podman("pull", "--tls-verify=false", f"{REGISTRY}/{name}")
        podman("tag", f"{REGISTRY}/{name}", image)
        flags = ("--page=click-test", "--seeds=1", "--set=sandbox.containers=podman")
        result = lorimer("tasks", "import", "miniwob", wheel, "--out", out, *flags)
        assert result.code == 0, result.err
        yield load_task(out / "click-test-0")


def assert_it_can_be_played(task, make_sandboxes):
    (result,) = asyncio.run(check_tasks({"page": task.folder}, make_sandboxes()))
    assert (result.problems, result.noop_reward, result.oracle_reward) == ([], 0, 1)

    requests = []
    clicks = calling([MISS, *read_oracle_actions(task.steps[0].oracle, task.screen)], requests)
    gateway = scripted_gateway([], reply_tokens=20_000, context_tokens=200_000)
    sandboxes = make_sandboxes()

    async def play():
        async with sandboxes.running():
            runner = EpisodeRunner(gateway, sandboxes, 12, 60, {}, clicks)
            return await runner.run(Assignment("page", task, "S0T0O0C0W0", 0, 0))

    assert asyncio.run(play()).reward == 1
    assert sum(len(message.images) for message in requests[1].messages) == 2


def test_a_page_is_clicked_under_podman(task):
    assert_it_can_be_played(task, lambda: LocalSandboxes(SandboxConfig(containers="podman")))


def test_a_page_is_clicked_in_a_pod(task, site, tmp_path):
    cluster = ClusterConfig(
        sandbox_cpus=0.01, registry=f"http://{REGISTRY}/team", builder_image="localhost/builder:local"
    )
    store = open_store(str(tmp_path))
    assert_it_can_be_played(
        task, lambda: PodSandboxes(site, {"test": "yes"}, SandboxConfig(), cluster, store)
    )
