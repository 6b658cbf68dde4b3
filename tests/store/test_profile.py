"""The store on a real SeaweedFS, with a Kubeflow profile's keys. test_store.py has its contract there."""

import io
import os

import pytest
from minio.deleteobjects import DeleteObject
from minio.error import S3Error

from lorimer.store.locations import open_store
from support.mlflow_models import ask_mlflow, ask_transformers, load_registered
from support.profile_store import ProfileStore
from support.runs import read_json
from support.servers import mlflow_server

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=["seaweedfs", pytest.param("old-seaweedfs", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    with ProfileStore(tmp_path_factory.mktemp("seaweedfs"), kind=request.param) as server:
        yield server


@pytest.fixture
def location(server, monkeypatch):
    return server.use(monkeypatch)


def test_the_policy_denies_what_a_profile_is_denied(server):
    client = server.connect_as_profile()
    bucket = server.bucket
    client.put_object(bucket, "private/team/mine", io.BytesIO(b"1"), 1)
    server.client.put_object(bucket, "private/others/theirs", io.BytesIO(b"1"), 1)
    denied = [
        lambda: list(server.connect_as_profile(region=None).list_objects(bucket, "private/team/")),
        lambda: list(client.remove_objects(bucket, [DeleteObject("private/team/mine")])),
        lambda: list(client.list_objects(bucket)),
        lambda: client.put_object(bucket, "lorimer/a", io.BytesIO(b"1"), 1),
        lambda: client.get_object(bucket, "private/others/theirs"),
    ]
    for request in denied:
        with pytest.raises(S3Error, match="AccessDenied"):
            request()


@pytest.mark.parametrize("prefix", ["lorimer/run", "private/others/run"])
def test_a_denied_prefix_is_named_with_those_that_a_profile_may_use(location, lorimer, prefix):
    result = lorimer("status", f"s3://mlpipeline/{prefix}")
    assert result.code == 2 and f"denied access to s3://mlpipeline/{prefix}/" in result.err
    assert "s3://mlpipeline/private/NAMESPACE/" in result.err and "AWS_ACCESS_KEY_ID" not in result.err


def test_a_wrong_key_is_still_blamed(location, lorimer, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "refused the keys" in lorimer("status", location).err


def test_a_released_lock_leaves_no_claim(location):
    store = open_store(location)
    with store.lock("train"):
        assert store.find_last_work_time()
    assert store.find_last_work_time() is None and not store.exists(".locks/train")


def test_one_of_the_profiles_own_folders_can_be_fetched_whole(location):
    store = open_store("s3://mlpipeline/shared")
    store.write("a/task.toml", b"1")
    assert (store.folder("") / "a/task.toml").read_bytes() == b"1"


@pytest.mark.slow
def test_a_whole_run_needs_no_other_rights_and_its_model_generates(
    location, lorimer, tiny_config, finished, tmp_path, monkeypatch
):
    with mlflow_server(tmp_path) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        result = lorimer("run", tiny_config, "--out", location)
        assert result.code == 0, result.err

        store = open_store(location)
        assert read_json(store.folder("") / "summary.json") == read_json(finished[0] / "summary.json")
        assert store.read("model/model.safetensors") == (finished[0] / "model/model.safetensors").read_bytes()
        assert store.find_last_work_time() is None  # no lock is left
        assert "checkpoint-2" not in store.names("round-2/train")  # nor a state that was replaced

        # MLflow keeps its S3 client for a while, unless this variable has changed.
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
        version, model = load_registered(uri, "candidate")
        assert version.source == f"{location}/round-2/train/model"
        assert not list(tmp_path.rglob("*.safetensors"))  # MLflow's own storage
        assert ask_mlflow(model) == ask_transformers(finished[0] / "model")
    assert not store.exists("kept")
