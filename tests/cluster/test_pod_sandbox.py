"""Rollout pods on a real node. It enforces no limit or NetworkPolicy, so those are checked in the specs."""

import asyncio
import json
import multiprocessing
import os
import signal
import time

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import STAGE_LABEL, make_labels
from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.harness.names import load_recipes
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.rollout.resources import ResourceLimiter
from lorimer.sandbox.network.proxy import PROXY_PORT
from lorimer.sandbox.pods.network import SHELL_PORT
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.protocol import GATEWAY_PORT
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.check import check_tasks
from lorimer.tasks.harbor.reader import load_task
from support.contract import SandboxContract
from support.gateway import collect
from support.harnesses import LOOP_RECIPE, NOTE_TASK, fenced
from support.kube import TASK_IMAGE, containerd
from support.mcp_contract import McpContract
from support.models import scripted_gateway
from support.servers import eventually
from support.tasks import make_task

WHITE = "S0T0O0C0W0"


def pods(site, limits=None, pending_seconds=60):
    cluster = ClusterConfig(sandbox_cpus=0.01, pending_seconds=pending_seconds)
    return PodSandboxes(site, {"test": "yes"}, limits or SandboxConfig(memory_mb=256), cluster)


def run_episodes(
    site, folder, replies, count=1, harness=WHITE, boxes=None, files=None, meanwhile=None, **options
):
    runner = EpisodeRunner(
        scripted_gateway(replies), pods(site, **options), 3, 60, boxes or {}, resources=ResourceLimiter(True)
    )
    task = load_task(make_task(folder / "task", files))
    groups = [[Assignment("task", task, harness, 0, seed) for seed in range(count)]]

    async def both():
        return await asyncio.gather(collect(runner, groups, 16), asyncio.to_thread(meanwhile or str))

    return asyncio.run(both())[0]


def one_command(command):
    return lambda prompt: "Done" if command in prompt else fenced("bash", command)


def running_sandboxes():
    """As the node has it, whatever the API server says."""
    tasks = {line.split()[0] for line in containerd("tasks", "ls").splitlines() if "RUNNING" in line}
    return tasks & set(
        containerd("containers", "ls", "-q", 'labels."io.kubernetes.container.name"==task').split()
    )


class TestPods(SandboxContract, McpContract):
    @pytest.fixture
    def sandboxes(self, site):
        return lambda limits: pods(site, limits)

    def test_an_agent_that_wrecks_its_pod_gets_no_reward_and_no_retry(self, episode):
        assert episode("touch done; rm /usr/bin/head /usr/bin/tar")[1].reward is None


def test_a_pod_has_the_tasks_resources_and_nothing_of_ours(site, namespace, tmp_path):
    files = {
        "task.toml": '[environment]\ndocker_image = "python:3.12-bookworm"\ncpus = 0.5\nmemory_mb = 300\n'
    }
    task = load_task(make_task(tmp_path / "task", files | {"environment/Dockerfile": "FROM a\nRUN make"}))

    async def look():
        async with (kind := pods(site)).running(), kind.open(task) as sandbox:
            probe = "env; grep -E 'CapEff|NoNewPrivs' /proc/self/status; ls /var/run/secrets /etc/lorimer"
            assert running_sandboxes()
            return (await sandbox.run(probe, 30)).output, namespace.ours("sandbox")

    seen, (pod,) = asyncio.run(look())
    assert (
        "CapEff:\t0000000000000000" in seen and "NoNewPrivs:\t1" in seen and seen.count("No such file") == 2
    )
    assert "KUBERNETES" not in seen and "AWS" not in seen
    (container,) = pod["spec"]["containers"]
    assert container["image"] == "python:3.12-bookworm" and pod["metadata"]["ownerReferences"] == [
        site.owner_reference
    ]
    size = {"cpu": "500m", "memory": "332Mi"}
    assert container["resources"] == {
        "requests": size | {"ephemeral-storage": "0"},
        "limits": size | {"ephemeral-storage": "4Gi"},
    }
    policy = namespace.get("networkpolicy", "lorimer-sandbox")["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert policy["policyTypes"] == ["Ingress", "Egress"] and "ingress" not in policy
    ((target,), ports) = [rule[key] for rule in policy["egress"] for key in ("to", "ports")]
    assert target["podSelector"]["matchLabels"].items() <= make_labels("stage").items()
    assert [one["port"] for one in ports] == [GATEWAY_PORT, SHELL_PORT, PROXY_PORT]


def test_a_harness_in_a_pod_reaches_the_gateway(site, tmp_path):
    (tmp_path / "loop.toml").write_text(LOOP_RECIPE)
    boxes = {
        name: BlackBox(name, one, None) for name, one in load_recipes([str(tmp_path / "loop.toml")]).items()
    }
    replies = [fenced("sh", "cat note.txt"), fenced("sh", "echo plum > out.txt"), "Done"]
    (episode,) = run_episodes(
        site, tmp_path, replies, harness="loop.toml", boxes=boxes, files=NOTE_TASK
    ).episodes
    assert (episode.reward, episode.ending, [call.parent for call in episode.calls]) == (
        1,
        "finished",
        [None, 0, 1],
    )


def test_a_deleted_pod_is_run_again_and_not_scored(site, namespace, tmp_path):
    asked = []

    def replies(prompt):
        asked.append(prompt)
        return (
            "Done"
            if "touch done" in prompt
            else fenced("bash", f"sleep {50 if len(asked) == 1 else 0}; touch done")
        )

    def delete():
        eventually(lambda: asked)
        namespace("delete", "pods", "-l", "test=yes")

    batch = run_episodes(site, tmp_path, replies, meanwhile=delete)
    assert ([episode.reward for episode in batch.episodes], batch.dropped, len(asked)) == ([1], 0, 3)


def test_a_pod_that_loses_its_line_is_not_scored(site, tmp_path):
    async def cut():
        async with (kind := pods(site)).running(), kind.open(load_task(make_task(tmp_path))) as sandbox:
            sandbox._environment._shell.close()
            await sandbox.verify()

    with pytest.raises(InfrastructureError, match="stopped answering"):
        asyncio.run(cut())


@pytest.mark.long
def test_a_worker_waits_behind_the_pods_of_another(site, namespace, tmp_path):
    namespace("create", "quota", "few", "--hard=pods=2")
    labels = ",".join(map("=".join, (make_labels("sandbox") | {"test": "yes"}).items()))
    eventually(
        lambda: namespace(
            "run", "other", f"--image={TASK_IMAGE}", f"--labels={labels}", "--restart=Never", "sleep", "8"
        )
    )
    namespace("wait", "pod/other", "--for=condition=Ready")
    kind = PodSandboxes(
        site, {"test": "yes", STAGE_LABEL: "rollout-2"}, SandboxConfig(), ClusterConfig(pending_seconds=3)
    )
    (result,) = asyncio.run(check_tasks({"a": make_task(tmp_path)}, kind))
    assert result.ok


def test_a_quota_makes_pods_wait_their_turn(site, namespace, tmp_path):
    namespace("create", "quota", "few", "--hard=pods=3")
    eventually(lambda: namespace.get("quota", "few")["status"]["used"])
    batch = run_episodes(site, tmp_path, one_command("touch done"), count=6)
    assert [episode.reward for episode in batch.episodes] == [1] * 6


def test_a_quota_with_no_room_at_all_is_named(site, namespace, tmp_path):
    namespace("create", "quota", "none", "--hard=pods=1")
    eventually(lambda: namespace.get("quota", "none")["status"]["used"])
    with pytest.raises(InputError, match=r"exceeded quota: none.*raise the quota"):
        run_episodes(site, tmp_path, ["Done"], count=3, pending_seconds=2)


def test_a_pod_that_no_node_can_take_is_named(site, namespace, tmp_path):
    with pytest.raises(LorimerError, match=r"Insufficient cpu.*lower the task's cpus"):
        run_episodes(
            site,
            tmp_path,
            ["Done"],
            count=3,
            files={"task.toml": "[environment]\ncpus = 500"},
            pending_seconds=2,
        )
    assert not namespace.ours("sandbox")


def test_a_task_whose_image_is_of_no_use_is_named_and_the_others_pass(site, tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.cluster.pool.PULL_TIMEOUT_SECONDS", 1)
    images = {"absent": "localhost/absent:1", "no-bash": "localhost/pause:local", "fine": "debian:bookworm"}
    folders = {
        name: make_task(tmp_path / name, {"environment/Dockerfile": f"FROM {image}\nWORKDIR /app"})
        for name, image in images.items()
    }
    absent, no_bash, fine = asyncio.run(check_tasks(folders, pods(site), concurrency=3))
    assert (
        "localhost/absent:1 cannot be pulled" in absent.problems[0] and "pull_secrets" in absent.problems[0]
    )
    assert "needs /bin/bash" in no_bash.problems[0] and fine.ok


def test_a_pod_has_its_sidecars_and_its_users_without_a_build(site, tmp_path):
    probe = "{test: [CMD, bash, -c, ': </dev/tcp/localhost/8000']}"
    serve = "{image: 'debian:bookworm', command: 'python3 -m http.server', healthcheck: " + probe + "}"
    files = {
        "task.toml": "[agent]\nuser = 'nobody'",
        "environment/docker-compose.yaml": f"services: {{api: {serve}}}",
    }
    batch = run_episodes(
        site, tmp_path, [fenced("bash", ": </dev/tcp/api/8000 && whoami"), "Done"], files=files
    )
    assert [said.text for said in batch.episodes[0].transcript if said.role == "tool"] == ["nobody"]


def test_a_harness_whose_image_was_never_built_stops_the_run(site, tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.cluster.pool.PULL_TIMEOUT_SECONDS", 1)
    boxes = {"codex": BlackBox("codex", load_recipes(["codex"])["codex"], None)}
    with pytest.raises(LorimerError, match=r"lorimer-harness:\w+ cannot be pulled.*make images"):
        run_episodes(site, tmp_path, ["Done"], harness="codex", boxes=boxes)


def test_a_missing_permission_is_named(site, namespace, tmp_path):
    namespace("delete", "rolebinding", "lorimer")
    eventually(lambda: not site.api.is_allowed("create", "pods"))
    with pytest.raises(InputError, match=r"cannot deletecollection.*manifests/overlays"):
        run_episodes(site, tmp_path, ["Done"])


@pytest.mark.parametrize(
    "blow",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)],
    ids=["killed", "its node is lost"],
)
def test_pods_stop_when_their_stage_does_and_its_retry_sweeps_them(
    site, namespace, tmp_path, monkeypatch, blow
):
    monkeypatch.setattr("lorimer.sandbox.container.shell._HEARTBEAT_TIMEOUT_SECONDS", 8)
    monkeypatch.setattr("lorimer.sandbox.container.shell._HEARTBEAT_SECONDS", 1)
    stage = multiprocessing.get_context("fork").Process(
        target=run_episodes, args=[site, tmp_path, one_command("sleep 50"), 2]
    )
    stage.start()

    def phases():
        return [pod["status"]["phase"] for pod in namespace.ours("sandbox")]

    try:
        eventually(lambda: phases() == ["Running"] * 2)
        time.sleep(10 if blow == signal.SIGSTOP else 0)
        assert phases() == ["Running"] * 2
        os.kill(stage.pid, blow)
        eventually(lambda: len(phases()) == 2 and "Running" not in phases(), 40)
    finally:
        stage.kill()
        stage.join()
    run_episodes(site, tmp_path, ["Done"])
    eventually(lambda: not phases(), 30)


@pytest.mark.long
def test_200_rollouts_leave_nothing_behind(site, namespace, tmp_path):
    batch = run_episodes(site, tmp_path, one_command("touch done"), count=200)
    assert ([episode.reward for episode in batch.episodes], batch.dropped) == ([1] * 200, 0)
    eventually(lambda: [pod["metadata"]["name"] for pod in namespace.get("pods")["items"]] == ["stage"], 30)
    eventually(lambda: not running_sandboxes(), 30)
    print(json.dumps({"rollouts": 200, "seconds": round(batch.seconds)}))
