"""Whole pipelines from compiled YAML: each stage a pod under our RBAC, with the trial's MinIO and MLflow."""

import copy
import json
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from lorimer.model.loading.source import fingerprint
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.engines import ENGINES, Failed, Kubeflow, Schedule
from support.kube import (
    KEYS,
    ROOT,
    STAGE_IMAGE,
    STORE,
    Namespace,
    PodLauncher,
    administrators_token,
    install_type,
    kubeconfig,
    set_gpus,
)
from support.pipelines import compile_without_lorimer, pretending
from support.runs import strip_tags, write_inputs
from support.servers import SECRET, eventually
from support.training import retrain

pytestmark = pytest.mark.long

SMALL = (
    *("rounds=1", "train.steps=2", "train.group_size=3", "evaluation.episodes=2", "curriculum.probes=1"),
    *("cluster.sandbox_cpus=0.01", "sandbox.memory_mb=256", "engine.memory_mb=1024", "episode.concurrency=6"),
    *("cluster.roles.trainer.cpus=0.25", "cluster.roles.engine.cpus=0.25", "cluster.roles.stage.cpus=0.05"),
)
ON_ONE_GPU = {"train_gpus": 1, "engine_gpus": 1, "held_out_harnesses": "[]", "harnesses": "S0T0O0C0W0"}


def literals(values):
    return [f"--from-literal={name}={value}" for name, value in values.items()]


def kubeflow_namespace(trial, keys=KEYS, store=STORE, overlay="kubeflow"):
    namespace = Namespace(overlay)
    namespace("create", "serviceaccount", "pipeline-runner")
    addresses = {"AWS_ENDPOINT_URL": "http://lorimer-minio.lorimer:9000", "LORIMER_STORE": store}
    addresses["MLFLOW_TRACKING_URI"] = "http://lorimer-mlflow.lorimer.svc.cluster.local:5000"
    namespace("create", "configmap", "lorimer-settings", *literals(addresses))
    if keys:
        namespace("create", "secret", "generic", "lorimer-credentials", *literals(keys))
    return namespace


@pytest.fixture(scope="module")
def schedule(trial, lorimer, argo_server, tiny_model, tmp_path_factory):
    """What `lorimer submit --cron` left in Argo, having uploaded the model and the tasks."""
    config = write_inputs(tmp_path_factory.mktemp("inputs"), tiny_model)
    trial("delete", "cronworkflows", "--all")
    settings = (*SMALL, "cluster.workers=2", "harness.train=S0T0O0C0W0,claude-code:compact")
    settings += ("warm_start.demonstrations=4", f"series=weekly-{uuid.uuid4().hex[:4]}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARGO_TOKEN", administrators_token())
        patch.setenv("KUBECONFIG", kubeconfig())
        command = [
            "submit",
            config,
            "--target",
            "argo",
            "--cron",
            "@weekly",
            "--image",
            STAGE_IMAGE,
            "--json",
        ]
        command += ["--host", argo_server, "--namespace", trial.name, *(f"--set={one}" for one in settings)]
        result = lorimer(*command)
    assert result.code == 0, result.err
    return trial.get("cronworkflow", result.json()["id"])


@pytest.fixture(scope="module")
def form(schedule):
    """The same inputs, as someone would type them into Kubeflow's form."""
    given = {one["name"]: one["value"] for one in schedule["spec"]["workflowSpec"]["arguments"]["parameters"]}
    return {name: given[name] for name in ("model", "tasks", "settings", "image", "series")} | {"rounds": 1}


@pytest.fixture(scope="module")
def first(trial, schedule):
    launcher = PodLauncher(trial)
    pipeline = ENGINES["argo"](json.dumps(schedule), launcher)
    pipeline.run()
    return launcher, pipeline, run_of(launcher)


def run_of(launcher):
    return Run(open_store(launcher.logs["start"].partition("the run is ")[2].split()[0]))


def kubeflow(namespace, goal="train"):
    launcher = PodLauncher(namespace, {"pipeline/runid": str(uuid.uuid4())})
    return launcher, ENGINES["kfp"]((ROOT / f"pipelines/compiled/{goal}.kfp.yaml").read_text(), launcher)


def assert_nothing_is_left(namespace):
    eventually(
        lambda: not namespace.ours("sandbox") + namespace.ours("engine") + namespace.ours("engine", "jobs"),
        30,
    )


def test_a_scheduled_run_goes_to_the_end(first, trial, mlflow):
    launcher, pipeline, run = first
    assert [spec["spec"]["serviceAccountName"] for spec in launcher.specs] == ["lorimer"] * 12
    episodes = [episode for batch_scores in run.load_round_scores(1) for episode in batch_scores.episodes]
    assert len(episodes) == 12 and {one.harness for one in episodes} == {"S0T0O0C0W0", "claude-code:compact"}
    demonstrated = run.load_batch("prepare/warm-start/demonstrations.json").episodes
    assert {one.harness for one in demonstrated if one.passed} == {"S0T0O0C0W0", "claude-code:compact"}
    started = trial(
        "get", "events", "--field-selector=reason=Started", "-o", "jsonpath={.items[*].involvedObject.name}"
    )
    assert len({name for name in started.split() if name.startswith("lorimer-sandbox")}) >= 12 + 10 + 4
    AutoModelForCausalLM.from_pretrained(run.store.folder("model"))
    assert (
        "From warm-start to round-1" in strip_tags(pipeline.shown["publish"]["report"])
        and "pass@1" in pipeline.shown["evaluate"]["metrics"]
    )
    version = mlflow.get_model_version_by_alias(run.config.series, "candidate")
    assert version.source == run.store.locate("round-1/train/model")
    assert version.tags["lorimer.location"] == run.store.locate() and "held_out.pass_at_1" in version.tags
    assert {"run.json", "tasks.json", "report.html"} <= {
        one.path for one in mlflow.list_artifacts(version.run_id)
    }
    stored = [run.store.read(key).decode() for key in ("run.json", "report.html")]
    assert SECRET not in json.dumps([launcher.logs, launcher.specs, stored, version.tags])
    assert_nothing_is_left(trial)


def test_the_next_run_goes_on_from_it_under_kubeflow_taking_turns_on_one_gpu(first, trial, form, mlflow):
    namespace = kubeflow_namespace(trial)
    launcher, pipeline = kubeflow(namespace)
    turns = f"{form['settings']} engine.kind=embedded train.max_staleness=1"
    pipeline.run(**form | ON_ONE_GPU | {"settings": turns})
    earlier = first[2]
    run = run_of(launcher)
    assert run.file.earlier.location == earlier.store.locate() and run.load_pool(
        0
    ) == earlier.load_candidates(1)
    assert run.file.model_fingerprint == fingerprint(earlier.store.folder("model"))
    assert run.load_split().held_out == earlier.load_split().held_out and list(
        run.load_held_out_scores()
    ) == ["base", "round-1"]
    pulled = namespace(
        "get", "events", "-o", "jsonpath={range .items[*]}{.involvedObject.name} {.message}{'\\n'}{end}"
    )
    assert [line for line in pulled.splitlines() if line.startswith("lorimer-trainer") and "-cuda" in line]
    assert (
        mlflow.get_model_version_by_alias(run.config.series, "candidate").tags["lorimer.base_model"]
        == earlier.last_model
    )
    assert_nothing_is_left(namespace)


def test_two_trainer_pods_give_the_same_update_as_one_rank_and_feed_two_replicas(finished, trial, form):
    namespace = kubeflow_namespace(trial)
    launcher, pipeline = kubeflow(namespace)
    warm = finished[0] / "prepare/warm-start/model"
    model = f"{STORE}/warm"
    with open_store(STORE).new_folder("warm") as folder:
        shutil.copytree(warm, folder, dirs_exist_ok=True)
    settings = (
        f"{form['settings']} train.pods=2 engine.replicas=2 warm_start.demonstrations=0 evaluation.episodes=1"
    )
    settings += " curriculum.probes=0 curriculum.select=0 episode.temperature=1.6"
    pipeline.run(
        **form
        | ON_ONE_GPU
        | {"settings": settings, "series": "", "model": model, "train_gpus": 0, "engine_gpus": 0}
    )
    run = run_of(launcher)
    assert "ZeRO-3 over 2 ranks" in launcher.logs["train"]
    alone, own_updates = retrain(run, model)
    for update, own in zip(run.load_step_metrics(run.graph.unit("train", 1)), own_updates, strict=True):
        assert (
            update.gradient_norm == pytest.approx(own.gradient_norm, rel=1e-3) and update.logprob_gap < 1e-3
        )
    trained = AutoModelForCausalLM.from_pretrained(run.store.folder("model")).state_dict()
    start = AutoModelForCausalLM.from_pretrained(warm).state_dict()
    apart, moved = (
        sum((trained[name] - other[name]).abs().sum() for name in start)
        for other in (alone.state_dict(), start)
    )
    assert apart < moved / 100
    assert not run.store.names(".trainer")  # the pods' lease and reports
    eventually(lambda: not namespace.ours("trainer") + namespace.ours("trainer", "jobs"), 30)
    assert_nothing_is_left(namespace)


def test_when_rollout_and_train_cannot_both_have_a_gpu_the_round_fails_and_says_so(trial, form):
    namespace = kubeflow_namespace(trial)
    launcher, pipeline = kubeflow(namespace)
    settings = f"{form['settings']} engine.kind=embedded cluster.pending_seconds=15"
    settings += " warm_start.demonstrations=0 curriculum.probes=0"
    with pytest.raises(Failed):
        pipeline.run(**form | ON_ONE_GPU | {"settings": settings, "series": "", "rounds": 2})
    assert "Insufficient nvidia.com/gpu" in launcher.logs["rollout"]
    assert all(
        "train.max_staleness=1 to take turns" in launcher.logs[stage] for stage in ("rollout", "train")
    )
    assert (
        "round-1/evaluate has not finished" in launcher.logs["curriculum"] and "publish" not in launcher.logs
    )
    assert_nothing_is_left(namespace)


def test_a_deleted_server_pod_is_replaced_while_the_other_goes_on(trial, form):
    namespace = kubeflow_namespace(trial)
    launcher, pipeline = kubeflow(namespace, "evaluate")
    values = {name: form[name] for name in ("model", "tasks", "image")}
    settings = f"{form['settings']} engine.replicas=2 evaluation.episodes=150"

    def list_servers():
        return {pod["metadata"]["name"] for pod in namespace.ours("engine")}

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pipeline.run, **values, settings=settings)
        eventually(lambda: len(list_servers()) == 2 and namespace.ours("sandbox"), 400)
        deleted, survivor = list_servers()
        namespace("delete", "pod", deleted)
        (replacement,) = eventually(lambda: list_servers() - {deleted, survivor})
        assert survivor in list_servers()
        running.result()

    printed = "".join(launcher.logs.values())
    assert "the model server lost its pod" in printed and "will try again" not in printed
    store = run_of(launcher).store
    assert {f"{pod}.log" for pod in (deleted, survivor, replacement)} <= set(store.names("logs"))
    assert b"serving" in store.read(f"logs/{survivor}.log")
    assert_nothing_is_left(namespace)


def test_a_terminated_run_leaves_no_pod_or_job(trial, form):
    namespace = kubeflow_namespace(trial)
    _, pipeline = kubeflow(namespace, "evaluate")
    values = {name: form[name] for name in ("model", "tasks", "image")}

    def running(component):
        return [pod for pod in namespace.ours(component) if pod["status"]["phase"] in ("Pending", "Running")]

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(pipeline.run, **values, settings=f"{form['settings']} evaluation.episodes=500")
        eventually(lambda: running("engine") and running("sandbox"), 400)
        pipeline.terminate()
        with pytest.raises(Failed):
            run.result()
    assert_nothing_is_left(namespace)
    assert len(namespace.ours("stage")) == 2  # Kubeflow keeps these


def test_a_failure_in_the_first_of_three_rounds_ends_the_run_and_the_next_firing_trains(
    trial, schedule, form
):
    """The node has one GPU for the first firing, and the two that a round needs for the second."""
    settings = f"{form['settings']} engine.kind=embedded cluster.pending_seconds=15 cluster.queue_hours=0.005"
    settings += " warm_start.demonstrations=0 curriculum.probes=0 curriculum.select=0"
    values = (
        form | ON_ONE_GPU | {"settings": settings, "series": f"{form['series']}-b", "rounds": 3, "workers": 1}
    )
    manifest = copy.deepcopy(schedule)
    for parameter in manifest["spec"]["workflowSpec"]["arguments"]["parameters"]:
        parameter["value"] = str(values.get(parameter["name"], parameter["value"]))
    weekly = Schedule(json.dumps(manifest))

    failing = PodLauncher(trial)
    assert weekly.fire(failing).phase == "Failed"
    assert "Insufficient nvidia.com/gpu" in failing.logs["train"] and "evaluate" not in failing.logs
    assert "--round=2" not in json.dumps(failing.specs)
    assert_nothing_is_left(trial)

    training = PodLauncher(trial)
    set_gpus(2)
    try:
        workflow = weekly.fire(training)
    finally:
        set_gpus(1)
    assert workflow.phase == "Succeeded"
    assert list(run_of(training).load_held_out_scores()) == ["base", "round-1", "round-2", "round-3"]
    AutoModelForCausalLM.from_pretrained(open_store(workflow.outputs["location"]).folder(""))


def test_a_pipeline_of_our_components_gives_the_model_to_its_next_step(trial, form, tmp_path):
    namespace = kubeflow_namespace(trial)
    launcher = PodLauncher(namespace, {"pipeline/runid": str(uuid.uuid4())})
    pipeline = Kubeflow(compile_without_lorimer("tests/support/own_pipeline.py", tmp_path), launcher)
    settings = f"{form['settings']} harness.train=S0T0O0C0W0 harness.held_out=[] warm_start.demonstrations=0"
    pipeline.run(**{name: form[name] for name in ("model", "tasks", "image")}, settings=settings)

    store = run_of(launcher).store
    weights = sum(one.numel() for one in load(store.read("model/model.safetensors")).values())
    assert f"{store.locate('model')} has {weights} weights" in launcher.logs["count-weights"]
    assert_nothing_is_left(namespace)


def test_the_example_points_kserve_at_the_promoted_model(tmp_path):
    """Only its last step runs. KServe's type is installed without a schema, and without its controller."""
    install_type("serving.kserve.io", "v1beta1", "InferenceService")
    namespace = Namespace("kubeflow")
    namespace("create", "serviceaccount", "pipeline-runner")
    namespace("create", "role", "serve", "--verb=create,patch", "--resource=inferenceservices")
    account = f"--serviceaccount={namespace.name}:pipeline-runner"
    namespace("create", "rolebinding", "serve", "--role=serve", account)
    launcher = PodLauncher(namespace)

    def launch(container):
        return launcher(container) if container.name == "deploy" else pretending([])(container)

    text = compile_without_lorimer("examples/kubeflow/train_and_deploy.py", tmp_path)
    for gpus in (1, 2):  # The second run changes the service that the first made.
        Kubeflow(text, launch).run(image=STAGE_IMAGE, serving_gpus=gpus)
        model = namespace.get("inferenceservice", "agent")["spec"]["predictor"]["model"]
        assert model["storageUri"] == "s3://runs/a/model"
        assert model["resources"]["limits"]["nvidia.com/gpu"] == str(gpus)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"keys": None}, "in the Secret lorimer-credentials"),
        ({"store": "s3://absent/runs"}, "has no bucket absent"),
        ({"overlay": None}, "apply the overlay for your orchestrator"),
    ],
)
def test_the_first_stage_names_what_the_namespace_lacks(trial, form, change, remedy):
    launcher, pipeline = kubeflow(kubeflow_namespace(trial, **change))
    with pytest.raises(Failed, match="start"):
        pipeline.run(**form)
    assert remedy in launcher.logs["start"] and "Traceback" not in launcher.logs["start"]
