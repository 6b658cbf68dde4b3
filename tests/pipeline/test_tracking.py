"""The real MLflow, after interruptions and after steps that were taken twice."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from sqlalchemy import Engine, event

from lorimer.core.records.steps import StepMetrics
from lorimer.runs.outputs import UNTRACKED
from lorimer.runs.run import Run
from lorimer.runs.tracking.client import open_client
from lorimer.runs.tracking.step_metrics import build_step_metrics
from lorimer.store.folder import FolderStore
from support.runs import read_json
from support.servers import mlflow_server

pytestmark = pytest.mark.long


@pytest.fixture
def run(tmp_path):
    """Release 0.1.0 stored it, with five steps taken."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Run(FolderStore(str(tmp_path / "run")))


def history(run, name):
    client = MlflowClient(run.tracking_uri, run.tracking_uri)
    experiment = client.get_experiment_by_name(run.config.tracking.experiment).experiment_id
    (found,) = client.search_runs([experiment], f"tags.`lorimer.run` = '{run.file.id}'")
    return sorted((one.step, one.value) for one in client.get_metric_history(found.info.run_id, name))


def interrupt_making(connect, uri):
    def press_ctrl_c(connection, cursor, statement, *_):
        if "CREATE TABLE spans" in statement:
            raise KeyboardInterrupt

    event.listen(Engine, "after_cursor_execute", press_ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            connect(uri)
    finally:
        event.remove(Engine, "after_cursor_execute", press_ctrl_c)


def test_a_half_made_database_is_never_left_and_is_recovered(run, lorimer):
    interrupt_making(open_client, run.tracking_uri)
    assert not run.store.exists("mlflow.db")
    interrupt_making(MlflowClient, run.tracking_uri)  # as the release did
    assert lorimer("sync", run.location).code == 0
    assert len(history(run, "train/reward")) == 5


def test_a_database_with_data_survives_an_interrupted_migration(finished, lorimer, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    with closing(sqlite3.connect(folder / "mlflow.db")) as database, database:
        database.execute("INSERT INTO tags SELECT 'note', 'mine', run_uuid FROM runs")
        database.execute("DROP TABLE spans")
        database.execute("DELETE FROM alembic_version")
    result = lorimer("sync", folder)
    assert result.code == 0, result.err
    client = MlflowClient(*[f"sqlite:///{folder}/mlflow.db"] * 2)
    (version,) = client.search_model_versions()
    assert client.get_run(version.run_id).data.tags["note"] == "mine"
    assert len(client.get_metric_history(version.run_id, "train/reward")) == 6
    assert len(list(folder.glob("mlflow.db.*.backup"))) == 1


def test_sync_fills_a_lost_database_again(finished, lorimer, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("mlflow*"))
    assert lorimer("sync", folder).code == 0
    assert len(MlflowClient(*[f"sqlite:///{folder}/mlflow.db"] * 2).search_model_versions()) == 1


@pytest.fixture(params=["database", "server"])
def tracker(request, tmp_path, monkeypatch):
    if request.param == "database":
        yield
        return
    with mlflow_server(tmp_path) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        yield


def test_a_step_that_was_taken_twice_has_its_second_metrics(run, tracker, lorimer):
    assert lorimer("sync", run.location).code == 0
    before = history(run, "train/gradient_norm")
    # This step's metrics were damaged, so MLflow's are right.
    run.save("round-2/train/update-0001.json", StepMetrics())
    run.save("round-2/train/update-0002.json", StepMetrics(discarded=True))
    assert lorimer("sync", run.location).code == 0
    assert history(run, "train/discarded") == [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1)]
    assert history(run, "train/gradient_norm")[:3] == before[:3]

    step = run.graph.unit("evaluate", 1)
    batch_scores = run.load_scores(step / "episodes.json")
    passed = [episode.model_copy(update={"reward": 1.0}) for episode in batch_scores.episodes]
    run.save(step / "scores.json", batch_scores.model_copy(update={"episodes": passed}))
    run.ledger.finish(step)
    assert history(run, "held_out/pass_at_1")[2:] != [(2, 1.0)]
    assert lorimer("sync", run.location).code == 0
    assert history(run, "held_out/pass_at_1")[2:] == [(2, 1.0)]


def test_a_key_that_the_release_stored_does_not_reach_mlflow(finished, lorimer, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("mlflow*"))
    file = read_json(folder / "run.json")
    file["config"]["engine"]["arguments"] = ["--hf-token", "swordfish"]
    recipe = {"command": "true", "env": {"API_KEY": "swordfish0123456789"}}
    file["harnesses"]["recipes"]["mine.toml"] = recipe
    for build in file["harnesses"]["builds"].values():
        build["version"] = "agent @ https://me:swordfish@localhost/agent.whl"
    del file["checksum"]
    (folder / "run.json").write_text(json.dumps(file))
    summary = folder / "summary.json"
    summary.write_text(summary.read_text().replace('"lorimer ', '"https://me:swordfish@localhost/'))
    assert lorimer("sync", folder).code == 0
    logged = [folder / "mlflow.db", *folder.glob("mlflow-artifacts/*/artifacts/*.*")]
    assert "run.json" in {path.name for path in logged}
    assert not any(b"swordfish" in path.read_bytes() for path in logged)


def test_a_copy_of_a_run_keeps_its_artifacts_to_itself(finished, lorimer, tmp_path):
    original = shutil.copytree(finished[0], tmp_path / "original", ignore=shutil.ignore_patterns("mlflow*"))
    assert lorimer("sync", original).code == 0
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow-artifacts"))
    artifacts = sorted(path.relative_to(original) for path in original.glob("mlflow-artifacts/*/*/*"))
    shutil.rmtree(original)

    (copy / UNTRACKED).touch()
    assert lorimer("sync", copy).code == 0
    assert not original.exists()
    assert sorted(path.relative_to(copy) for path in copy.glob("mlflow-artifacts/*/*/*")) == artifacts != []


def test_a_step_that_trained_on_no_token_logs_no_entropy(finished):
    run = Run(FolderStore(str(finished[0])))
    scores = run.load_scores(run.batch_key(1, 1))
    assert build_step_metrics(scores, StepMetrics(tokens_computed=9, entropy=2))["train/entropy"] == 2
    assert "train/entropy" not in build_step_metrics(scores, StepMetrics(flat_groups=2))
