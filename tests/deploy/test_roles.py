"""What each kind of pod is given, and `submit --dry-run`. tests/cluster checks them on a real server."""

import json
from pathlib import Path

import pytest

from lorimer.cluster.api import QuotaExceededError
from lorimer.cluster.jobs import Job
from lorimer.cluster.pod_state import read_pod_state
from lorimer.cluster.settings import ClusterConfig, PendingTimeouts, Role
from lorimer.cluster.stage_pod import StagePod
from lorimer.components.form import fill_form
from lorimer.config.loading import load_config
from lorimer.deploy.pipelines import argo
from lorimer.model.loading.source import fingerprint, fingerprint_in_s3, locate_model
from lorimer.runs.run import Run
from lorimer.sandbox.pods.manifest import build_pod_manifest
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import open_store
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.reader import load_task
from support.engines import ENGINES, Failed
from support.roles import ROLES, assert_is_dressed
from support.tasks import make_task

WEEKLY = Path(__file__).parents[2] / "examples/weekly/weekly.toml"
RDMA = Path(__file__).parents[2] / "examples/gpu/rdma.toml"
TIMEOUTS = PendingTimeouts(pending=1, busy=2, queue=3)


@pytest.fixture
def config(tiny_config, tmp_path):
    (tmp_path / "roles.toml").write_text(tiny_config.read_text() + ROLES)
    return tmp_path / "roles.toml"


@pytest.mark.parametrize("target", ENGINES)
def test_stages_get_their_role_and_pass_the_others_on(lorimer, config, tmp_path, target):
    result = lorimer("compile", "--target", target, "--config", config, "--out", tmp_path / "p.yaml")
    started = []
    assert ("Kubeflow cannot set it" in result.err) == (target == "kfp")
    with pytest.raises(Failed):
        ENGINES[target]((tmp_path / "p.yaml").read_text(), started.append).run(run=str(tmp_path / "run"))
    (start,) = started
    pod = {"metadata": {"labels": start.labels}, "spec": start.pod | {"containers": [start.spec]}}
    assert_is_dressed(pod, "stage", is_kubeflows=target == "kfp")
    assert "/etc/lorimer/secrets/private" in json.dumps(start.spec["volumeMounts"])
    assert lorimer(*(word for word in start.command[1:] if "/tmp/outputs" not in word)).code == 0
    assert Run(open_store(str(tmp_path / "run"))).config.cluster == load_config(config).config.cluster


def test_a_gpu_pod_has_sized_shared_memory_and_a_model_cache(config):
    role = load_config(config).config.cluster.role("trainer")
    site = StagePod(None, "stage", "1", "", "image")
    job = Job("a", "trainer", "", "", 2, 8, 1024, {"args": []}, role).build_manifest(site, {})
    pod = job["spec"]["template"]
    assert_is_dressed(pod, "trainer")
    assert job["metadata"]["labels"]["example.com/queue"] == "night"
    assert {"medium": "Memory", "sizeLimit": "32Gi"} in [
        one.get("emptyDir") for one in pod["spec"]["volumes"]
    ]
    assert {"HF_HOME", "LORIMER_MODEL_CACHE"} <= {one["name"] for one in pod["spec"]["containers"][0]["env"]}


def test_a_patch_adds_to_what_a_gpu_pod_has():
    role = load_config(RDMA).config.cluster.role("trainer")
    container = {"args": [], "env": [{"name": "OURS", "value": "1"}]}
    job = Job("a", "trainer", "", "", 2, 8, 1024, container, role)
    manifest = job.build_manifest(StagePod(None, "stage", "1", "", "image"), {})
    (main,) = manifest["spec"]["template"]["spec"]["containers"]
    assert main["name"] == "trainer" and main["resources"]["requests"]["cpu"] == "10"
    assert main["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/rdma_shared_device_a": 1}
    assert main["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert [variable["name"] for variable in main["env"]] == ["OURS", "LORIMER_METRICS_HOST", "NCCL_NET"]


def test_argo_gives_a_stage_its_patch():
    patch = {"containers": [{"name": "main", "env": [{"name": "THEIRS", "value": "1"}]}], "hostIPC": True}
    cluster = ClusterConfig(roles={"stage": Role(patch=patch, runtime_class="kata")})
    workflow = argo.build_workflow("evaluate", fill_form(None, "evaluate") | {"image": "cpu"}, cluster)
    started = []
    with pytest.raises(Failed):
        ENGINES["argo"](argo.to_yaml(workflow), started.append).run()
    (start,) = started
    assert start.pod["hostIPC"] and start.pod["runtimeClassName"] == "kata"
    assert [variable["name"] for variable in start.spec["env"]] == ["LORIMER_POD", "LORIMER_POD_IP", "THEIRS"]


def test_a_patched_affinity_keeps_the_gpu_type_that_a_task_needs(tmp_path):
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    patch = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}}}
    cluster = ClusterConfig(roles={"all": Role(patch=patch)}, gpu_types={"H100": {"gpu": "h100"}})
    task = load_task(make_task(tmp_path, {"task.toml": "[environment]\ngpus = 1\ngpu_types = ['H100']"}))
    site = StagePod(None, "stage", "1", "", "image")
    for _ in range(2):  # One pod's terms must not stay in the role.
        pod = build_pod_manifest(site, Image("a"), [], [], task, None, SandboxConfig(), cluster, None)
        (term,) = pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
        assert term["matchExpressions"] == [zone, {"key": "gpu", "operator": "In", "values": ["h100"]}]


def test_a_cached_model_is_fetched_again_only_when_it_changes(s3, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LORIMER_MODEL_CACHE", str(tmp_path))
    for name in "abcde":
        for file in tiny_model.iterdir():
            open_store(s3).write(f"{name}/{file.name}", file.read_bytes())
    (locate_model(f"{s3}/a") / "mark").touch()
    assert (locate_model(f"{s3}/a") / "mark").exists()
    open_store(s3).write("a/notes.txt", b"")
    again = locate_model(f"{s3}/a") / "mark"
    assert not again.exists()
    assert fingerprint(again.parent) == fingerprint(tiny_model) == fingerprint_in_s3(f"{s3}/a")
    assert {locate_model(f"{s3}/{name}") for name in "bcde"} == {
        one for one in tmp_path.iterdir() if one.is_dir()
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("engine.nodeSelector.a=b", "did you mean node_selector?"),
        ("trainers.memory=1Gi", "it should be 'all', 'stage', 'trainer'"),
        ("trainer.memory=64 GB", "'64 GB' is not a size like 64Gi"),
        ("all.node_selector.pool=a b", "'a b' is not a label's value"),
        ("all.tolerations=[{key='a', effect='NoScheduling'}]", "it should be 'NoSchedule'"),
        ("all.tolerations=[{operator='Exists', value='a'}]", "takes no value"),
        ("all.volumes=[{path='/a', secret='b'}]", "roles.all takes no volumes"),
        ("rollout.labels={'app.kubernetes.io/component'='stage'}", "is Lorimer's own"),
        ("stage.priority_class=high", "Kubeflow Pipelines cannot set that"),
        ("stage.patch.hostNetwork=true", "Kubeflow Pipelines cannot set that"),
        ("all.patch.hostNetwork=true", "reaches the pods that agents run in"),
        ("engine.patch.spec.hostNetwork=true", "so it has no spec"),
        ("engine.patch.tolerations=[]", "set the role's tolerations"),
        ("engine.patch.containers=[{name='engine'}]", "call it main"),
        ("engine.patch.containers=[{name='main', args=[]}]", "cannot set args"),
        ("engine.patch.containers=[{name='main', env={A='1'}}]", "a list of tables that each have a name"),
        ("engine.patch.affinity={'$patch'='merge'}", "the only directives"),
        ("engine.patch.activeDeadlineSeconds=inf", "an infinite number"),
        ("rollout.patch.containers=[{name='main', image='a'}]", "each task chooses"),
        ("engine.priority_class=high", "takes a kubeconfig"),
    ],
)
def test_a_wrong_scheduling_field_is_refused_at_submit(lorimer, tiny_config, setting, message):
    where = ("--target=kfp", "--host=http://127.0.0.1:1", "--image=r/lorimer:1")
    result = lorimer("submit", tiny_config, *where, f"--set=cluster.roles.{setting}")
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    ("reason", "message", "seconds"),
    [
        ("SchedulingGated", "", 3),
        (
            "Unschedulable",
            "1 Insufficient nvidia.com/gpu. preemption: "
            "1 No preemption victims found, 4 Preemption is not helpful",
            2,
        ),
        (
            "Unschedulable",
            "1 Insufficient nvidia.com/gpu. preemption: 1 Preemption is not helpful for scheduling.",
            1,
        ),
        ("Unschedulable", "1 node(s) didn't match Pod's node affinity/selector.", 1),
    ],
)
def test_queued_and_busy_are_told_from_impossible(reason, message, seconds):
    status = {"conditions": [{"type": "PodScheduled", "reason": reason, "message": message}]}
    assert read_pod_state({"metadata": {}, "status": status}).choose_timeout(TIMEOUTS) == seconds


def test_a_busy_quota_is_told_from_one_that_is_too_small():
    said = (
        "exceeded quota: a, requested: pods=1,requests.memory={}, used: "
        "pods=9, limited: pods=9,requests.memory=1Gi"
    )
    assert QuotaExceededError(said.format("900Mi")).choose_timeout(TIMEOUTS) == TIMEOUTS.busy
    assert QuotaExceededError(said.format("2Gi")).choose_timeout(TIMEOUTS) == TIMEOUTS.pending


@pytest.mark.slow
def test_a_dry_run_bounds_what_the_run_then_takes(lorimer, tiny_config, finished):
    estimate = lorimer("submit", tiny_config, "--target=argo", "--dry-run", "--json").json()
    run = Run(open_store(str(finished[0])))
    files = list(finished[0].rglob("*"))
    episodes_by_kind = {
        "training": [
            one
            for number in (1, 2)
            for batch_scores in run.load_round_scores(number)
            for one in batch_scores.episodes
        ],
        "evaluation": [
            one for batch_scores in run.load_held_out_scores().values() for one in batch_scores.episodes
        ],
    }
    assert all(estimate["episodes"][kind] == len(own) for kind, own in episodes_by_kind.items())
    assert (
        0.3
        < sum(one.output_tokens for own in episodes_by_kind.values() for one in own)
        / estimate["sampled_tokens"]
        <= 1
    )
    weights = sum(
        one.stat().st_size for one in files if one.name == "model.safetensors" and "mlflow" not in str(one)
    )
    assert weights == pytest.approx(estimate["storage_bytes"]["models"], rel=0.05)
    assert (
        sum(one.stat().st_size for one in files if one.is_file() and "/rollout/batch-" in str(one))
        < estimate["storage_bytes"]["episodes"]
    )


def test_the_weekly_example_compiles_and_is_estimated(lorimer, tiny_model, tmp_path):
    assert lorimer("compile", "--target=kfp", "--config", WEEKLY, "--out", tmp_path / "p.yaml").code == 0
    tiny = [f"model={tiny_model}", "episode.context_tokens=2048", "episode.reply_tokens=256", "tasks=builtin"]
    result = lorimer("submit", WEEKLY, "--target=kfp", "--dry-run", *(f"--set={setting}" for setting in tiny))
    assert result.code == 0 and "Nothing was uploaded or submitted" in result.out
