"""Runs whose store, tracker or model server is another process."""

import json
import os
import shutil
import sys

import pytest
from mlflow import MlflowClient

from lorimer.model.loading.source import fingerprint
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.runs import outcome, read_json
from support.servers import SECRET, free_ports, mlflow_server, process

pytestmark = pytest.mark.long

SHORT = (
    "rounds=1",
    "warm_start.demonstrations=0",
    "curriculum.probes=0",
    "train.steps=1",
    "evaluation.episodes=2",
)


def settings(*pairs):
    return [f"--set={pair}" for pair in pairs]


@pytest.fixture(scope="module")
def tracking_uri(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow"), "--allowed-hosts", "127.0.0.1:*") as uri:
        yield uri


@pytest.mark.slow
def test_a_run_in_s3_with_a_model_server_learns_the_same_and_is_linked_in_mlflow(
    lorimer, finished, tiny_config, tiny_model, s3, minio, tracking_uri, monkeypatch
):
    (port,) = free_ports(1)
    monkeypatch.setenv("LORIMER_ENGINE_KEY", "engine-key-0123")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    server = [sys.executable, "-m", "lorimer", "engine", "--model", tiny_model, "--port", port]
    variables = {name: os.environ[name] for name in os.environ if name.startswith(("AWS_", "LORIMER_ENGINE"))}
    command = ("run", tiny_config, "--out", s3, *settings(f"engine.url=http://127.0.0.1:{port}"))
    with process(server, f"http://127.0.0.1:{port}/health", **variables):
        assert lorimer(*command, *settings("rounds=1")).code == 0
        result = lorimer(*command)
    assert result.code == 0 and "warm start" not in result.err, result.err
    run = Run(open_store(s3))
    assert json.loads(run.store.read("summary.json")) == outcome(finished[0])[0]
    assert max(update.logprob_gap for update in run.load_step_metrics(run.graph.unit("train", 2))) < 1e-3
    assert not [name for name in run.store.names("round-2/train") if name.startswith("checkpoint")]
    assert (
        lorimer("status", s3, "--json").json()["finished"]
        and lorimer("report", s3).out == f"{s3}/report.html\n"
    )
    assert not [
        secret
        for secret in (SECRET, "engine-key")
        if secret in result.err + run.store.read("report.html").decode()
    ]

    client = MlflowClient(tracking_uri, tracking_uri)
    version = client.get_model_version_by_alias("lorimer", "candidate")
    logged = client.get_run(version.run_id).data
    assert (version.version, version.source, logged.tags["rounds"]) == ("2", f"{s3}/round-2/train/model", "2")
    assert float(version.tags["held_out.pass_at_1"]) == pytest.approx(
        logged.metrics["held_out/pass_at_1"], abs=1e-4
    )
    assert version.tags["lorimer.tasks_fingerprint"] == run.file.tasks_fingerprint


def test_a_metric_is_logged_for_a_task_of_any_name(lorimer, tiny_config, tracking_uri, tmp_path):
    for letter, name in zip("abcd", ("c++ (50%)", ".. @é", "a/b:c", "x" * 250), strict=True):
        shutil.copytree(tiny_config.parent / "tasks" / letter, tmp_path / "tasks" / f"n{name}")
    more = (f"tasks={tmp_path}/tasks", f"tracking.uri={tracking_uri}", "tracking.experiment=names")
    more += ("evaluation.held_out_share=0.999", "evaluation.episodes=3", "tracking.model_name=names")
    assert lorimer("run", tiny_config, "--out", tmp_path / "run", *settings(*SHORT, *more)).code == 0
    client = MlflowClient(tracking_uri, tracking_uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("names").experiment_id])
    assert sum(name.startswith("by_task/") for name in logged.data.metrics) == 3


def test_doctor_says_what_works_and_how_to_fix_the_rest(lorimer, tiny_config, s3, tracking_uri, monkeypatch):
    def verdicts(*words):
        result = lorimer("doctor", *words, "--json")
        return result.code, {
            one["check"]: f"{one['status']}: {one['detail']}" for one in result.json()["checks"]
        }

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    code, found = verdicts(tiny_config, "--out", s3)
    assert code == 0 and [name for name in found if not found[name].startswith("ok")] == [
        "reward",
        "driver",
        "judge",
        "time",
        "cluster",
        "network",
    ]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri.replace("127.0.0.1", "localhost"))
    code, found = verdicts("--out", "s3://absent/a", "--namespace", "team")
    assert code == 1 and "no bucket absent" in found["store"] and "no kubeconfig" in found["cluster"]
    assert "to its server's --allowed-hosts" in found["tracking"] and found["model"].startswith("skipped")


@pytest.mark.slow
def test_runs_of_a_series_go_on_from_the_last_model_and_pool(lorimer, tiny_config, tmp_path):
    builtin = ("tasks=builtin", "builtin.count=2", "builtin.held_out=1", "series=weekly")
    builtin += ("curriculum.probes=2",)  # an untried task is not rewritten
    for name in ("one", "two", "three", "one"):
        assert lorimer("run", tiny_config, "--out", tmp_path / name, *settings(*SHORT, *builtin)).code == 0
    one, two, three = (Run(open_store(str(tmp_path / name))) for name in ("one", "two", "three"))
    assert (one.file.earlier, three.base_model) == (None, str(tmp_path / "two/model"))
    assert two.file.model_fingerprint == fingerprint(tmp_path / "one/model")
    assert (
        three.load_pool(0) == two.load_pool(1) != two.load_pool(0)
        and three.load_split().held_out == one.load_split().held_out
    )
    assert read_json(tmp_path / "weekly.series/state.json")["latest"] == "three"
    other = lorimer(
        "run", tiny_config, "--out", tmp_path / "four", *settings(*builtin, f"model={tmp_path}/one/model")
    )
    assert other.code == 2 and "began with the model" in other.err
