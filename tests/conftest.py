"""Fixtures import torch themselves, so that the process that only hands out tests never does."""

import contextlib
import gc
import io
import json
import multiprocessing.util
import os
from dataclasses import dataclass

import pytest
import tenacity
from hypothesis import settings

from lorimer.cli.main import main
from support.runs import write_inputs
from support.servers import S3Server

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
multiprocessing.util.get_temp_dir()  # now, or it would be inside the scratch folder of the first run


def pytest_collection_modifyitems(items):
    """In the alphabet's order, the trainer's slow file would run last, and alone."""
    items.sort(key=lambda item: item.path.parent.name != "training")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk torch, transformers and all else that the tests import


@pytest.fixture(scope="session", autouse=True)
def no_real_services(tmp_path_factory):
    """No test may find the developer's own store, tracker, cluster or Docker."""
    own = (
        "AWS_",
        "MLFLOW_TRACKING",
        "KF_PIPELINES",
        "ARGO_",
        "KUBERNETES_",
        "LORIMER_STORE",
        "LORIMER_IMAGE",
        "LORIMER_WEBHOOK",
        "GIT_",
    )
    nowhere = str(tmp_path_factory.mktemp("nowhere") / "none")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(own)]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
        patch.setenv("KUBECONFIG", nowhere)
        patch.setenv("DOCKER_HOST", f"unix://{nowhere}")
        yield


@pytest.fixture(scope="session", autouse=True)
def short_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lorimer.pipeline.recovery.retries._RETRY_SECONDS", 0.1)
        patch.setattr("lorimer.rollout.collect._BACKOFF", tenacity.wait_none())
        yield


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def lorimer():
    def call(*arguments):
        out = io.StringIO()
        err = io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main([str(argument) for argument in arguments])
            except SystemExit as stop:
                code = stop.code
        return Result(code, out.getvalue(), err.getvalue())

    return call


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with S3Server("minio", tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """A new place in a real MinIO."""
    return minio.use(monkeypatch)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def policy(tiny_model):
    from lorimer.model.policy import Policy

    return Policy(tiny_model)


@pytest.fixture(scope="session")
def real_model():
    from lorimer.model.loading.source import locate_model
    from support.models import REAL_MODEL

    return locate_model(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory, tiny_model):
    return write_inputs(tmp_path_factory.mktemp("inputs"), tiny_model)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, lorimer, tiny_config):
    """A finished tiny run and what it printed. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    result = lorimer("run", tiny_config, "--out", folder)
    assert result.code == 0, result.err
    return folder, result
