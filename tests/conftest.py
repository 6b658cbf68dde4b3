import contextlib
import io
import json
from dataclasses import dataclass

import pytest
from hypothesis import settings

from lorimer.cli.main import main
from lorimer.model.policy import Policy
from lorimer.model.source import locate_model
from support.models import REAL_MODEL, save_tiny_model
from support.runs import write_inputs

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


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
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                code = main([str(argument) for argument in arguments])
            except SystemExit as stop:
                code = stop.code
        return Result(code, out.getvalue(), err.getvalue())

    return call


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def policy(tiny_model):
    return Policy(tiny_model)


@pytest.fixture(scope="session")
def real_model():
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
