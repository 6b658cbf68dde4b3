"""Model servers that stay up between stages, as real pods with the tiny model."""

import json
import shutil
import uuid
from contextlib import nullcontext
from dataclasses import replace

import orjson
import pytest
from transformers import AutoModelForCausalLM

from lorimer.cluster.api import KubernetesApi
from lorimer.cluster.stage_pod import StagePod
from lorimer.config.whole import Config
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.progress import Progress
from lorimer.inference.server.lease import find_lease
from lorimer.inference.weight_sync import WeightsRef, WeightSyncClient
from lorimer.pipeline.drivers.sequence import STAGE_FUNCTIONS
from lorimer.pipeline.drivers.single_stage import run_stage
from lorimer.pipeline.loop.limits import count_gpu_hours
from lorimer.store.locations import open_store
from support.bare_run import save_bare_run
from support.engines import ENGINES
from support.kube import CONTROL_PLANE, KEYS, ROOT, STAGE_IMAGE, STORE, PodLauncher
from support.models import plain_logprobs, save_tiny_model
from support.runs import write_inputs
from support.servers import eventually

pytestmark = pytest.mark.long

PROMPT = [5, 6, 7, 8]


class Messages(Progress):
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += f"{message}\n"

    warn = say


def upload(folder):
    key = f"inputs-{uuid.uuid4().hex[:8]}"
    with open_store(STORE).new_folder(key) as target:
        shutil.copytree(folder, target, dirs_exist_ok=True)
    return f"{STORE}/{key}"


@pytest.fixture(scope="module")
def models(trial, tmp_path_factory):
    """The folders of two different models, by their location in the store."""
    folders = [save_tiny_model(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1)]
    return {upload(folder): folder for folder in folders}


@pytest.fixture
def team(trial, namespace):
    """A namespace that uses the trial's store."""
    settings = {"AWS_ENDPOINT_URL": "http://lorimer-minio.lorimer:9000", "LORIMER_STORE": STORE}
    for kind, name, field, values in (
        ("ConfigMap", "lorimer-settings", "data", settings),
        ("Secret", "lorimer-credentials", "stringData", KEYS),
    ):
        namespace.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: values})
    return namespace


class Stages:
    """This process runs each stage with the real driver and our account, but with a test's own work in it."""

    def __init__(self, team, models, folder, monkeypatch):
        self._team = team
        self._models = models
        self._monkeypatch = monkeypatch
        api = KubernetesApi.from_kubeconfig(team.kubeconfig_of("lorimer", folder), team.name)
        self._pod = StagePod(api, "stage", "", CONTROL_PLANE, STAGE_IMAGE, account="lorimer")
        for module in ("context.own_servers", "context.run_context", "drivers.single_stage"):
            monkeypatch.setattr(f"lorimer.pipeline.{module}.get_stage_pod", lambda: self._pod)
        self.start_workflow("first")

    def start_workflow(self, name):
        kind = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow"}
        uid = self._team.apply(kind | {"metadata": {"name": name}})["metadata"]["uid"]
        self._pod = replace(self._pod, owners=[kind | {"name": name, "uid": uid}])

    def open_run(self, replicas=1, **settings):
        engine = {"memory_mb": 512, "replicas": replicas, "kind": "embedded"}
        settings |= {"warm_start": {"demonstrations": 0}, "episode": {"context_tokens": 2048}}
        config = Config(model=min(self._models), engine=engine, **settings)
        self.run = save_bare_run(open_store(f"{STORE}/kept-{uuid.uuid4().hex[:8]}"), config)

    def do(self, stage, work):
        """Run a stage, and return what it said."""
        self._monkeypatch.setitem(STAGE_FUNCTIONS, stage, work)
        messages = Messages()
        run_stage(self.run, stage, None, 1, 0, messages)
        return messages.text

    def sample(self, model, then=lambda servers: None):
        """Run a stage that checks that all its servers sample from this model."""

        def work(context):
            endpoint = context.engine.load(WeightsRef(model=model))
            servers = WeightSyncClient(endpoint.url, endpoint.key)
            assert len(servers.replicas) == self.run.config.engine.replicas
            request = orjson.dumps({"prompt": PROMPT, "max_tokens": 4})
            reference = AutoModelForCausalLM.from_pretrained(self._models[model])
            for replica in servers.replicas:
                (reply,) = servers.call(replica, "POST", "/v1/completions", request)["choices"]
                expected = plain_logprobs(reference, PROMPT, reply["token_ids"]).tolist()
                assert reply["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
            then(servers)

        return self.do("prepare", work)

    def list_servers(self):
        pods = self._team.ours("engine")
        running = [pod["metadata"] for pod in pods if pod["status"]["phase"] == "Running"]
        return {pod["name"] for pod in running if "deletionTimestamp" not in pod}

    def wait_until_released(self):
        eventually(lambda: not self._team.ours("engine") + self._team.ours("engine", "jobs"))


@pytest.fixture
def stages(team, models, tmp_path, monkeypatch):
    return Stages(team, models, tmp_path, monkeypatch)


def test_the_next_stage_adopts_servers_whatever_they_hold_and_replaces_those_that_are_broken(stages, models):
    first, second = models
    stages.open_run()

    def send_weights_as_a_trainer(servers):
        for file in models[second].iterdir():
            servers.send(file)
        servers.post_to_each("/check/announce", {"version": 3})  # it samples nothing until a check
        servers.load(WeightsRef(model=None, version=3, mark="old"))

    assert "waits up to 600 s" in stages.sample(first, then=send_weights_as_a_trainer)
    servers = stages.list_servers()
    assert "starting" not in stages.sample(first) + stages.sample(second)
    stages.do("probe", lambda context: None)  # a stage that samples nothing leaves them waiting

    def leave_a_sync_unfinished(servers):
        with pytest.raises(InfrastructureError, match="only vLLM"):
            servers.post_to_each("/transfer/start")

    assert "adopted" in stages.sample(first, then=leave_a_sync_unfinished)
    assert stages.list_servers() == servers
    assert "did not finish its last weight sync" in stages.sample(second)
    assert len(stages.list_servers() - servers) == 1

    stages.do("publish", lambda context: None)
    assert find_lease(stages.run.store) is None
    stages.wait_until_released()


def test_a_lost_replica_spares_the_other_and_a_terminated_run_leaves_neither(stages, models, team):
    first, second = models
    stages.open_run(replicas=2)
    stages.sample(first)
    lost, survivor = stages.list_servers()
    team("delete", "pod", lost)
    (replacement,) = eventually(lambda: stages.list_servers() - {survivor})
    team("wait", "pod", replacement, "--for=condition=Ready", "--timeout=300s")
    said = stages.sample(second)
    assert "adopted" in said and "lost" not in said and stages.list_servers() == {survivor, replacement}

    team(
        "patch",
        "workflow",
        "first",
        "--type=merge",
        "--patch",
        json.dumps({"spec": {"shutdown": "Terminate"}}),
    )
    stages.wait_until_released()
    eventually(lambda: not team.ours("janitor") + team.ours("janitor", "jobs"))


def test_dead_servers_and_another_workflows_are_replaced_and_a_failure_releases_them(stages, models, team):
    model = min(models)
    stages.open_run()
    stages.sample(model)
    team("delete", "pod", *stages.list_servers())
    assert "0 of its 1 pods are ready" in stages.sample(model)
    stages.start_workflow("second")
    assert "belongs to another Workflow" in stages.sample(model)

    def fail(context):
        raise InputError("a setting is wrong")

    with pytest.raises(InputError):
        stages.do("probe", fail)
    stages.wait_until_released()


def test_each_wait_is_metered_and_servers_that_nobody_adopts_stop(stages, models, team, monkeypatch):
    # Only the waits are counted, and each second of them as one GPU-hour.
    monkeypatch.setattr("lorimer.pipeline.context.own_servers._count_gpus", lambda run: 3600)
    monkeypatch.setattr("lorimer.pipeline.context.own_servers.meter_gpus", lambda *_: nullcontext())
    stages.open_run()
    stages.sample(min(models))
    assert 0 < count_gpu_hours(stages.run) < 600

    config = stages.run.config
    cluster = config.cluster.model_copy(update={"keep_servers_seconds": 3})
    stages.run = save_bare_run(stages.run.store, config.model_copy(update={"cluster": cluster}))
    assert "adopted" in stages.sample(min(models))
    eventually(lambda: team.ours("engine", "jobs")[0]["status"].get("succeeded"))
    assert 3 < count_gpu_hours(stages.run) < 600


def test_one_server_pod_serves_a_whole_pipeline(team, models, tmp_path):
    write_inputs(tmp_path, "unused")
    launcher = PodLauncher(team)
    settings = (
        "train.steps=2 train.max_staleness=0 train.tasks_per_step=1 train.group_size=2 evaluation.episodes=1 "
        "curriculum.probes=1 warm_start.demonstrations=0 episode.max_turns=1 episode.reply_tokens=16 "
        "cluster.sandbox_cpus=0.01 sandbox.memory_mb=256 engine.memory_mb=1024"
    )
    ENGINES["argo"]((ROOT / "pipelines/compiled/train.argo.yaml").read_text(), launcher).run(
        model=min(models),
        tasks=upload(tmp_path / "tasks"),
        rounds=1,
        harnesses="S0T0O0C0W0",
        held_out_harnesses="[]",
        settings=settings,
        image=STAGE_IMAGE,
    )
    assert all("adopted the model server" in launcher.logs[name] for name in ("probe", "rollout", "evaluate"))
    assert "".join(launcher.logs.values()).count("starting the model server") == 1
    eventually(lambda: not team.ours("engine") + team.ours("engine", "jobs"), 30)
    eventually(lambda: not team.ours("janitor") + team.ours("janitor", "jobs"))
