"""Nothing that a task names is written, or taken from, outside its place."""

import json

import pytest

from lorimer.core.errors import InputError, TaskError
from lorimer.store.locations import open_store
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import import_tasks
from support.tasks import make_task

BENCH_TASK = {"task.yaml": "instruction: Go.", "Dockerfile": "FROM a\n", "run-tests.sh": "true\n"}


def test_an_id_is_not_a_path(tmp_path):
    rows = [
        {"id": name, "image": "a", "instruction": "Go.", "test": "true"}
        for name in ("../a", "..", "b/../../c")
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    import_tasks("jsonl", tmp_path / "in.jsonl", tmp_path / "to/out")
    written = {file.parent.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("task.toml")}
    assert written == {"to/out/a", "to/out/task", "to/out/b-c"}


@pytest.mark.parametrize("name", ["../file", "link/new/file"])
def test_a_text_is_not_written_outside_its_task(tmp_path, name):
    (make_task(tmp_path / "task") / "link").symlink_to("..")
    with pytest.raises(TaskError, match="outside the task"):
        write_texts(tmp_path / "task", {name: ""})
    assert [path.name for path in tmp_path.iterdir()] == ["task"]


@pytest.mark.parametrize(("link", "target"), [("__pycache__", ".."), ("back", "../task/tests")])
def test_a_link_that_would_lead_out_of_a_copy_is_refused(tmp_path, link, target):
    (make_task(tmp_path / "task") / link).symlink_to(target)
    with pytest.raises(TaskError, match=f"{link} is a link that leads out"):
        load_task(tmp_path / "task")


@pytest.mark.parametrize("way", ["context", "tests", "solution.sh"])
def test_an_imported_task_takes_nothing_from_beside_it(tmp_path, way):
    write_texts(tmp_path, {"private/solution.sh": "mine"})
    task = tmp_path / "task"
    write_texts(task, BENCH_TASK)
    if way == "context":
        text = "services: {client: {build: {context: ../private, dockerfile: ../task/Dockerfile}}}"
        (task / "docker-compose.yaml").write_text(text)
    else:
        (task / way).symlink_to("../private" if way == "tests" else "../private/solution.sh")
    with pytest.raises(InputError, match=r"is outside it|leads out"):
        import_tasks("terminal-bench", task, tmp_path / "out")


@pytest.mark.parametrize(
    "index", [{"folders": ["../new"]}, {"links": {"../new": "a"}}, {"links": {"up": "..", "up/new": "a"}}]
)
def test_a_folder_in_s3_stays_in_its_place(s3, tmp_path, index):
    store = open_store(s3)
    store.write(".tasks.folder.json", json.dumps({"format": 1, **index}).encode())
    with pytest.raises(InputError, match="leads out of its folder"):
        store.download("tasks", tmp_path / "tasks")
    assert [path.name for path in tmp_path.iterdir()] == ["tasks"]
