"""A run goes on with the tasks that it stored, and says which file has changed if it cannot."""

import hashlib

import pytest

from lorimer.config.loading import load_config
from lorimer.core.errors import InputError
from lorimer.core.records.tasks import PoolTask
from lorimer.pipeline.startup.opening import save_run
from lorimer.pipeline.startup.request import build_request
from lorimer.runs import outputs
from lorimer.store.folder import FolderStore
from lorimer.tasks.files.contents import hash_task, write_texts
from support.tasks import make_task

CACHE = {"tests/.pytest_cache/v/cache/lastfailed": "{}"}
RELEASED_DIGEST = "aa89658d29c2c5d6c67a"  # Release 0.1.0 gave this to `make_task(folder, CACHE)`.


@pytest.fixture
def request_run(tiny_config, tmp_path):
    loaded = load_config(tiny_config, [f"tasks={tmp_path / 'tasks'}"])
    return lambda: build_request(loaded, FolderStore(str(tmp_path / "run")))


def store_run(request_run, task, digest):
    """Store a run of one task, with a fingerprint that is made of this digest."""
    run = save_run(request_run(), FolderStore(str(task.parents[1] / "run")))
    fingerprint = hashlib.sha256(ascii([(task.name, digest)]).encode()).hexdigest()
    run.save(outputs.RUN_FILE, run.file.model_copy(update={"tasks_fingerprint": fingerprint}))
    run.stored_tasks.keep(digest, task)
    entry = PoolTask(name=task.name, digest=digest)
    split = outputs.Split(train=[entry], held_out=[], skipped=[], sides={}, seeds={task.name: digest})
    run.ledger.run_once(run.graph.tasks, lambda: run.save(run.graph.tasks / outputs.SPLIT, split))
    return run, entry


def test_a_run_resumes_after_tools_have_left_their_files_in_a_task(request_run, tmp_path):
    task = make_task(tmp_path / "tasks/greet")
    store_run(request_run, task, hash_task(task))
    litter = (".ruff_cache/a", "solution/.mypy_cache/a", ".git/HEAD", ".instruction.md.swp", "task.toml~")
    write_texts(task, CACHE | dict.fromkeys(litter, ""))
    assert request_run().resumes


@pytest.mark.parametrize("name", ["tests/test.sh", "environment/.git"])
def test_a_changed_file_is_named(request_run, tmp_path, name):
    task = make_task(tmp_path / "tasks/greet")
    store_run(request_run, task, hash_task(task))
    write_texts(task, {name: "changed"})
    with pytest.raises(InputError, match=f"it has other tasks.*: greet/{name} differs"):
        request_run()


def test_a_released_run_resumes_with_the_cache_that_its_task_had(request_run, tmp_path):
    run, entry = store_run(request_run, make_task(tmp_path / "tasks/greet", CACHE), RELEASED_DIGEST)
    assert request_run().resumes
    assert run.task(entry).has_oracle


def test_a_stored_task_is_read_as_the_release_read_it(request_run, tmp_path):
    files = {"instruction.md": "Créez done.".encode("cp1252"), "task.toml": "[verifer]\ntimeout_sec = 5"}
    task = make_task(tmp_path / "tasks/greet", files)
    run, entry = store_run(request_run, task, hash_task(task))
    assert request_run().resumes
    assert run.task(entry).instruction == "Créez done."
