"""A separate verifier's tests/ is a build context, so a writer has no more say there than in environment/."""

import pytest

from lorimer.core.errors import TaskError
from lorimer.curriculum.actions import Action
from lorimer.synthesis.writers.model.replies import apply_reply, is_writable, runs_new_commands
from lorimer.synthesis.writers.model_free.chaining import compute_chain_key
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

DOCKERFILE = "FROM debian:bookworm\nCOPY . /tests/\n"
SEPARATE = {"task.toml": "verifier.environment_mode = 'separate'", "tests/Dockerfile": DOCKERFILE}


def rewritten(tmp_path, dockerfile):
    seed = load_task(make_task(tmp_path / "seed", SEPARATE))
    files = {"instruction.md": "Other.", "solution/solve.sh": "true", "tests/Dockerfile": dockerfile}
    apply_reply(files, seed, Action("increase", "in_depth"), make_task(tmp_path / "draft", SEPARATE))
    return load_task(tmp_path / "draft"), seed


def test_a_writer_chooses_neither_the_verifiers_image_nor_its_services(tmp_path):
    with pytest.raises(TaskError, match="may not gain the line `FROM"):
        rewritten(tmp_path, "FROM mine/own\n")
    assert not is_writable("tests/docker-compose.yaml") and is_writable("tests/data/docker-compose.yaml")


def test_a_new_run_line_of_the_verifiers_is_a_new_build(tmp_path):
    assert not runs_new_commands(*rewritten(tmp_path, DOCKERFILE + "WORKDIR /app\n"))
    assert runs_new_commands(*rewritten(tmp_path, DOCKERFILE + "RUN true\n"))


def test_it_is_not_chained(tmp_path):
    assert compute_chain_key(load_task(make_task(tmp_path / "apart", SEPARATE))) is None
    assert compute_chain_key(load_task(make_task(tmp_path / "shared"))) is not None
