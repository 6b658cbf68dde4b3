"""A registered version loads with the real MLflow. tests/store/test_profile.py does so from S3."""

import json
import os
import shutil
import subprocess
import sys

import mlflow
import pytest
from mlflow import MlflowClient

from lorimer.gateway.settings import EpisodeConfig
from lorimer.runs.run import Run
from lorimer.runs.tracking.model_format import build_mlmodel, build_support_files
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import open_store
from support.mlflow_models import MESSAGES, ask_mlflow, ask_transformers, load_registered
from support.runs import snapshot
from support.servers import mlflow_server
from support.vision import VISION_MODELS, save_vision_model

pytestmark = pytest.mark.long

LAST = "round-2/train/model"
ADDED = ("MLmodel", "requirements.txt", "python_env.yaml", "components")
WITHOUT_LORIMER = """
import json, sys
sys.modules["lorimer"] = None
import mlflow
name, messages = sys.argv[1], json.loads(sys.argv[2])
(answer,) = mlflow.pyfunc.load_model(name).predict({"messages": messages})
(chat,) = mlflow.transformers.load_model(name)(messages, max_new_tokens=12, do_sample=False)
print(json.dumps([answer, chat["generated_text"][-1]["content"]]))
"""


def copy_untracked(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("mlflow*"))


def test_a_version_generates_from_the_runs_own_weights(finished):
    folder = finished[0]
    _, model = load_registered(f"sqlite:///{folder}/mlflow.db", "candidate")
    assert ask_mlflow(model) == ask_transformers(folder / "model")

    (registered,) = folder.glob("mlflow-artifacts/*/artifacts/checkpoints/round-2")
    assert (registered / "model.safetensors").samefile(folder / LAST / "model.safetensors")
    assert ask_transformers(verify_checksums(registered, "")) == ask_transformers(folder / "model")


@pytest.mark.slow
def test_a_servers_champion_loads_in_both_flavours_without_lorimer(finished, lorimer, tmp_path, monkeypatch):
    folder = copy_untracked(finished, tmp_path)
    with mlflow_server(tmp_path) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert lorimer("sync", folder).code == 0
        (version,) = MlflowClient(uri, uri).search_model_versions()
        MlflowClient(uri, uri).set_registered_model_alias(version.name, "champion", version.version)
        arguments = [f"models:/{version.name}@champion", json.dumps(MESSAGES)]
        printed = subprocess.check_output([sys.executable, "-c", WITHOUT_LORIMER, *arguments], env=os.environ)
    answer, greedy = json.loads(printed.splitlines()[-1])
    assert 0 < answer["usage"]["completion_tokens"] <= 16  # the run's episode.reply_tokens
    assert greedy.lstrip() == ask_transformers(folder / "model")


def test_sync_makes_an_older_version_load_and_moves_no_alias(finished, lorimer, tmp_path):
    folder = copy_untracked(finished, tmp_path)
    assert lorimer("sync", folder).code == 0
    uri = f"sqlite:///{folder}/mlflow.db"
    client = MlflowClient(uri, uri)
    (version,) = client.search_model_versions()
    client.delete_registered_model_alias(version.name, "candidate")
    client.set_registered_model_alias(version.name, "champion", version.version)
    (registered,) = folder.glob("mlflow-artifacts/*/artifacts/checkpoints/round-2")
    for name in ADDED:
        open_store(str(registered)).remove(name)
    with pytest.raises(mlflow.MlflowException, match="MLmodel"):
        load_registered(uri, "champion")

    checkpoint = snapshot(folder / LAST)
    assert lorimer("sync", folder).code == 0
    assert ask_mlflow(load_registered(uri, "champion")[1]) == ask_transformers(folder / "model")
    assert list(client.get_registered_model(version.name).aliases) == ["champion"]
    assert len(client.search_model_versions()) == 1 and snapshot(folder / LAST) == checkpoint


def test_mlflows_files_count_as_the_runs_own_until_they_are_edited(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    own_files = Run(open_store(str(folder))).own_files
    (registered,) = folder.glob("mlflow-artifacts/*/artifacts/checkpoints/round-2")
    key = str(registered.relative_to(folder))
    checksums = own_files.recorded_checksums([key])
    assert own_files.find_user_model_files(key, checksums) == []

    edited = ["MLmodel", "components/tokenizer/chat_template.jinja"]
    for name in edited:
        (registered / name).write_text("mine")
    assert own_files.find_user_model_files(key, checksums) == [f"{key}/{name}" for name in edited]


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_a_vision_model_answers_text(tmp_path, kind):
    folder = save_vision_model(tmp_path, kind)
    files = build_support_files(folder) | {"MLmodel": build_mlmodel(folder, EpisodeConfig())}
    for name, data in files.items():
        open_store(str(folder)).write(name, data)
    model = mlflow.pyfunc.load_model(str(folder), model_config={"do_sample": False})
    assert ask_mlflow(model) == ask_transformers(folder)
