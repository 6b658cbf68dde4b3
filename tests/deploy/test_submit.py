"""`lorimer submit` and the real `kfp` command, against a stand-in for Kubeflow's API."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lorimer.components.form import FORM
from lorimer.config.loading import build_config
from lorimer.harness.names import load_recipes
from lorimer.store.locations import open_store
from lorimer.tasks.sources.seeds import open_seed_tasks
from support.harnesses import LOOP_RECIPE
from support.kubeflow_api import TOKEN, KubeflowApi, Refusal, check_against_model
from support.servers import SECRET, free_ports
from support.tasks import make_task

ROOT = Path(__file__).parents[2]
PIPELINE = ROOT / "pipelines/compiled/train.kfp.yaml"


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.setattr("kfp.Client._LOCAL_KFP_CONTEXT", str(tmp_path / "none"))
    with KubeflowApi() as server:
        yield server


@pytest.fixture
def submit(lorimer, api):
    def call(*words, config=ROOT / "examples/quickstart.toml"):
        return lorimer(
            "submit", config, "--target", "kfp", "--host", api.url, "--image", "r/lorimer:1", *words
        )

    return call


def form_of(request):
    parameters = request["runtime_config"]["parameters"]
    assert request["experiment_id"] == "e1" and "enableCache" not in json.dumps(request)
    assert request["pipeline_spec"]["platform_spec"]["platforms"]["kubernetes"]
    return parameters


@pytest.fixture
def kfp(api, tmp_path):
    def call(*words):
        command = [Path(sys.executable).with_name("kfp"), "--endpoint", api.url, "--output", "json", *words]
        return subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)

    return call


def test_the_kfp_command_needs_a_profile_and_a_token_under_a_multi_user_kubeflow(api, kfp):
    api.is_multi_user = True
    run = ("run", "create", "-e", "mine", "-f", PIPELINE, "image=r/lorimer:1", "rounds=3", "settings=seed=4")
    assert "needs a namespace" in kfp("--existing-token", TOKEN, *run).stderr
    assert kfp("-n", "team", "--existing-token", TOKEN, *run).returncode == 0

    request = api.created["runs"]
    assert form_of(request) == {"image": "r/lorimer:1", "rounds": 3, "settings": "seed=4"}
    committed = next(yaml.safe_load_all(PIPELINE.read_text()))
    assert request["pipeline_spec"]["pipeline_spec"]["root"] == committed["root"]


def test_the_kfp_command_sends_a_schedules_numbers_as_text_so_they_go_in_settings(api, kfp):
    schedule = ("recurring-run", "create", "--job-name", "weekly", "--experiment-name", "mine")
    schedule += ("--cron-expression", "0 0 2 * * 6", "--pipeline-package-path", PIPELINE, "image=r/lorimer:1")
    assert "rounds requires the type" in kfp(*schedule, "rounds=3").stderr
    assert kfp(*schedule, "settings=rounds=3").returncode == 0
    assert form_of(api.created["recurringruns"])["settings"] == "rounds=3"


@pytest.mark.parametrize(
    "request_", [{"name": "a"}, {"mode": "ON"}, {"trigger": {"cron_schedule": {"cron": 1}}}]
)
def test_the_stand_in_refuses_what_the_published_api_lacks(request_):
    with pytest.raises(Refusal):
        check_against_model(request_, "V2beta1RecurringRun")


@pytest.mark.parametrize("health_from_ui", [None, {"apiServerReady": True}])
def test_submit_says_which_kubeflow_it_faces_and_refuses_an_old_one(submit, api, monkeypatch, health_from_ui):
    api.health_from_ui = health_from_ui
    api.version = "2.4.1"
    assert "2.4.1 is too old" in submit().err and not api.created

    api.version = "2.16.0"
    said = submit("--namespace", "team").err
    assert "is standalone Kubeflow Pipelines 2.16.0" in said and "does not retry a stage" in said
    assert "runs every pipeline in its own namespace" in said

    api.version = "unknown"
    api.is_multi_user = True
    monkeypatch.setenv("KF_PIPELINES_TOKEN", TOKEN)
    result = submit("--namespace", "team")
    assert result.code == 0 and "is multi-user Kubeflow Pipelines\n" in result.err


def test_a_ui_without_its_api_server_or_a_wrong_path_is_not_taken_for_a_standalone_kubeflow(submit, api):
    assert "has no API of Kubeflow Pipelines 2" in submit("--host", f"{api.url}/other").err
    api.health_from_ui = {"apiServerReady": False}
    assert "cannot reach its API server" in submit().err and not api.created


def test_another_users_profile_is_refused_before_anything_is_uploaded(submit, api, s3, monkeypatch, tmp_path):
    api.is_multi_user = True
    monkeypatch.setenv("KF_PIPELINES_TOKEN", TOKEN)
    monkeypatch.setenv("LORIMER_STORE", s3)
    result = submit("--namespace", "theirs", "--set", f"tasks={make_task(tmp_path / 'task')}")
    assert result.code == 2 and "theirs is not a profile that you may use" in result.err
    assert not open_store(s3).names()


def test_an_image_without_a_registry_is_refused_unless_unchecked(submit, api, lorimer, tmp_path):
    assert "names no registry" in submit("--image", "lorimer:0.1.0").err and not api.created
    assert submit("--image", "lorimer:0.1.0", "--unchecked").code == 0
    compiled = lorimer("compile", "--target=argo", "--image=lorimer:0.1.0", "--out", tmp_path / "a.yaml")
    assert compiled.code == 0 and "names no registry" in compiled.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "one of the arguments CONFIG --smoke is required"),
        (["--smoke", "a.toml"], "not allowed with"),
        (["--smoke", "--cron=@daily"], "takes no --cron"),
        (["--smoke"], "set LORIMER_STORE"),
    ],
)
def test_a_mistake_about_the_smoke_run_is_refused(lorimer, api, words, cause):
    result = lorimer("submit", "--target=kfp", "--host", api.url, "--image=r/lorimer:1", *words)
    assert (result.code, api.created) == (2, {}) and cause in result.err


def test_a_kubeconfig_without_a_context_only_leaves_the_namespace_unchecked(submit, monkeypatch, tmp_path):
    (tmp_path / "kubeconfig").write_text("apiVersion: v1\nkind: Config\n")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    result = submit()
    assert result.code == 0 and "is not a usable kubeconfig" in result.err


def test_submit_prints_a_link_to_the_run(submit, api):
    assert submit("--set", "rounds=5", "--out", "s3://runs/mine").out == f"{api.url}/#/runs/details/r1\n"
    form = form_of(api.created["runs"])
    assert (form["rounds"], form["series"], form["run"]) == (5, FORM["series"].default, "s3://runs/mine")


def test_a_schedule_is_a_series_that_never_overlaps_itself(submit, api):
    assert submit("--cron", "0 2 * * sat", "--json").json() == {
        "id": "s1",
        "url": f"{api.url}/#/recurringrun/details/s1",
    }
    request = api.created["recurringruns"]
    assert (request["trigger"]["cron_schedule"]["cron"], request["max_concurrency"]) == ("0 0 2 * * sat", 1)
    assert request["no_catchup"] and form_of(request)["series"] == "quickstart"


def test_a_schedule_takes_the_place_of_an_earlier_one_with_its_name(submit, api):
    earlier = {"a": ("other", "ENABLED"), "b": ("quickstart", "DISABLED"), "c": ("quickstart", "ENABLED")}
    api.schedules = [
        {"recurring_run_id": key, "display_name": name, "status": status, "experiment_id": "e1"}
        for key, (name, status) in earlier.items()
    ]
    assert "disabled the earlier schedule" in submit("--cron", "@weekly").err
    assert [one["recurring_run_id"] for one in api.schedules if one["status"] == "ENABLED"] == ["a", "s1"]


@pytest.mark.parametrize(
    "variable", ["KF_PIPELINES_TOKEN", "KF_PIPELINES_COOKIE", "KF_PIPELINES_SA_TOKEN_PATH"]
)
def test_a_multi_user_kubeflow_takes_a_token_or_a_cookie_and_a_profile(
    submit, api, monkeypatch, tmp_path, variable
):
    api.is_multi_user = True
    assert variable in (refused := submit("--namespace", "team")).err and refused.code == 2
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    values = {"TOKEN": TOKEN, "COOKIE": f"session={TOKEN}", "PATH": str(tmp_path / "token")}
    monkeypatch.setenv(variable, values[variable.rpartition("_")[2]])
    assert "--namespace" in submit().err
    assert submit("--namespace", "team").code == 0
    assert api.created["experiments"]["namespace"] == "team" and TOKEN not in json.dumps(api.created)


def test_a_token_that_the_server_quotes_is_not_printed(submit, api, monkeypatch):
    api.is_multi_user = True
    monkeypatch.setenv("KF_PIPELINES_TOKEN", "stale-0123456789")
    result = submit("--namespace", "team")
    assert "[KF_PIPELINES_TOKEN]" in result.err and "stale-0123456789" not in result.err


def test_local_tasks_and_recipes_go_to_the_store(submit, api, s3, monkeypatch, tmp_path):
    for name in ("a", "deep/b"):
        make_task(tmp_path / "tasks" / name)
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    config = tmp_path / "run.toml"
    config.write_text('model = "org/m"\ntasks = "tasks"\n[harness]\ntrain = ["mine.toml"]')
    assert "set LORIMER_STORE" in submit(config=config).err
    monkeypatch.setenv("LORIMER_STORE", s3)
    assert "uploading" in submit(config=config).err and "uploading" not in submit(config=config).err
    form = form_of(api.created["runs"])
    with open_seed_tasks(form["tasks"]) as sent, open_seed_tasks(str(tmp_path / "tasks")) as own:
        assert sent.fingerprint == own.fingerprint
    harnesses = build_config(
        {"model": "m"}, "form", [f"harness.train={form['harnesses']}"]
    ).config.harness.train
    assert harnesses[0].startswith(s3) and load_recipes(harnesses) == load_recipes(
        [str(tmp_path / "mine.toml")]
    )
    assert SECRET not in json.dumps(api.created)


def test_10000_tasks_put_nothing_large_in_a_parameter(submit, api, lorimer, tiny_model, tmp_path):
    assert submit("--set", "builtin.count=10000").code == 0
    start = yaml.safe_load_all(PIPELINE.read_text()).__next__()["components"]["comp-start"]
    outputs = [f"--output={name}={tmp_path / name}" for name in start["outputDefinitions"]["parameters"]]
    form = form_of(api.created["runs"])
    fields = (f"--field=model={tiny_model}", f"--settings={form['settings']}")
    assert lorimer("stage", "start", "--run", tmp_path / "run", *fields, *outputs).code == 0
    assert "count=10000" in form["settings"] and len(json.dumps(form)) < 1500
    assert max(file.stat().st_size for file in tmp_path.iterdir() if file.is_file()) < 200


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--cron", "0 0 2 * * 6"], "write minute, hour, day, month and weekday"),
        (["--cron", "0 24 * * *"], "'24' is no hour"),
        (["--cron", "0 2 * * 7"], "from 0 to 6"),
        (["--cron", "0 2 * * fri-mon"], "'fri-mon' is no day of the week"),
        (["--cron", "0 2 L * *"], "'l' is no day of the month"),
        (["--cron", "0 2 * * sat#1"], "'sat#1' is no day of the week"),
        (["--cron", "0 2 30-31 feb *"], "it would never fire"),
        (["--cron", "0 2 */2 * sat"], "make one of them *"),
        (["--set", f"cluster.secrets={'s' * 64}"], "over 63 characters"),
        (
            ["--set=engine.gpus=1", "--set=train.lora_rank=8", "--set=train.precision=float32"],
            "LoRA",
        ),
        (["--cron", "*/0 * * * *"], "is no minute"),
        (["--cron", "@daily", "--out", "s3://a/b"], "a schedule makes many"),
        (["--out", "runs/a"], "s3://bucket/folder"),
        (["--set", "tracking.uri=postgresql://me:hunter22@db/mlflow"], "it holds a password in a URL"),
        (["--set", "tracking.experiment={{workflow.uid}}"], "a cluster would replace"),
        (["--set", "cluster.workers=99"], "train.tasks_per_step at most"),
        (["--set", "tasks=nowhere"], "there is no folder nowhere"),
        (["--set", "harness.train=codex:tiny"], "no profile 'tiny'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(submit, api, words, cause):
    result = submit(*words)
    assert (result.code, api.created) == (2, {}) and cause in result.err and "hunter22" not in result.err


@pytest.mark.parametrize("target", ["kfp", "argo"])
def test_a_missing_or_unreachable_orchestrator_is_reported(lorimer, target):
    command = (
        "submit",
        ROOT / "examples/quickstart.toml",
        "--target",
        target,
        "--image",
        "r/lorimer:1",
        "--namespace",
        "n",
    )
    assert "--host or" in lorimer(*command).err
    absent = lorimer(*command, "--host", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert absent.code == 1 and "did not answer" in absent.err
