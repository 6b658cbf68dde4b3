"""Seed tasks can come from a private repository, from S3, and from JSON Lines."""

import json
import os

import pytest

from lorimer.core.errors import InputError
from lorimer.store.locations import open_store
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.rows.settings import RowsConfig
from lorimer.tasks.sources.seeds import open_seed_tasks
from support.listeners import GIT_TOKEN, Repository
from support.rows import make_questions, write_rows
from support.runs import read_json
from support.tasks import PASS_IF, make_task
from support.weeks import add_tasks

LINE = {"image": "debian:bookworm", "instruction": "Create the file done.", "test_command": "test -f done"}


@pytest.fixture
def private(tmp_path, monkeypatch):
    repository = Repository(tmp_path / "repository")
    add_tasks(repository.folder / "suite", [1, 2])
    first = repository.commit()
    repository.git("tag", "--annotate", "--message=one", "v1")
    add_tasks(repository.folder / "suite", [3])
    (repository.folder / "outside").symlink_to(tmp_path)
    repository.commit()
    monkeypatch.setenv("GIT_TOKEN", GIT_TOKEN)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    with repository.hosted() as url:
        yield repository, url, first


def test_rows_in_git_get_the_shared_files_of_their_own_commit(private):
    repository, url, _ = private
    write_rows(repository.folder / "rows.jsonl", make_questions(2))
    (repository.folder / "db").write_text("old")
    pinned = repository.commit()
    (repository.folder / "db").write_text("new")
    repository.commit()

    rows = RowsConfig(shared_files=f"{url}#main:db")
    with open_seed_tasks(f"{url}#main:rows.jsonl", pinned, rows=rows) as seeds:
        task = next(iter(seeds.rows.values()))
        assert (task.build_context / "files/db").read_text() == "old"


def test_a_ref_is_a_branch_a_tag_or_a_commit(private):
    repository, url, first = private
    newest = repository.git("rev-parse", "HEAD")
    for ending, commit, names in (
        ("", newest, ["suite/t1", "suite/t2", "suite/t3"]),
        ("#main:suite", newest, ["t1", "t2", "t3"]),
        ("#v1:suite/", first, ["t1", "t2"]),
        (f"#{first}:suite", first, ["t1", "t2"]),
        (f"#{first[:9]}:suite", first, ["t1", "t2"]),
    ):
        with open_seed_tasks(url + ending) as seeds:
            assert seeds.revision == commit
            assert [name for name in seeds.folders if "outside" not in name] == names


@pytest.mark.parametrize(
    ("ending", "token", "message"),
    [
        ("#mian", GIT_TOKEN, "has no branch or tag mian"),
        ("#abcdef123", GIT_TOKEN, "has no commit abcdef123"),
        ("#main:suit", GIT_TOKEN, "has no suit at main"),
        ("#main:outside", GIT_TOKEN, "has no outside at main"),
        ("#--upload-pack=x", GIT_TOKEN, "is no branch, tag or commit"),
        ("", "wrong-token", "check GIT_TOKEN"),
        ("", "", "check GIT_TOKEN"),
    ],
)
def test_a_wrong_ref_or_token_is_named(private, monkeypatch, ending, token, message):
    monkeypatch.setenv("GIT_TOKEN", token)
    with pytest.raises(InputError, match=message), open_seed_tasks(private[1] + ending):
        pass


def test_a_run_records_its_commit_and_keeps_to_it(lorimer, private, tiny_config, tmp_path):
    repository, url, _ = private
    commit = repository.git("rev-parse", "HEAD")
    out = tmp_path / "run"
    settings = f"tasks={url}#main:suite"
    assert (
        lorimer(
            "stage",
            "start",
            "--run",
            out,
            "--config",
            tiny_config,
            "--goal=synthesize",
            "--settings",
            settings,
        ).code
        == 0
    )
    add_tasks(repository.folder / "suite", [4])
    repository.commit()
    assert lorimer("stage", "prepare", "--run", out).code == 0
    assert read_json(out / "run.json")["tasks_revision"] == commit
    assert GIT_TOKEN not in (out / "run.json").read_text()
    assert sorted(read_json(out / "prepare/tasks/split.json")["seeds"]) == ["t1", "t2", "t3"]
    refused = lorimer("run", tiny_config, "--out", out, "--set=tasks=https://me:word@example.com/a.git")
    assert refused.code == 2
    assert "set GIT_TOKEN" in refused.err
    assert "word@" not in refused.err


def test_lines_become_tasks_whose_names_do_not_depend_on_their_order(s3):
    rows = [
        LINE | {"id": 7, "group": "billing", "solution": "touch done", "note": 1},
        LINE | {"instruction": "Other."},
    ]
    broken = [json.dumps({"image": "a", "instruction": "No test."}), "[1]", "{"]
    fingerprints = []
    for order in (rows, rows[::-1]):
        open_store(s3).write(
            "mine.jsonl", "\r\n".join([*map(json.dumps, order), *broken]).encode("utf-8-sig")
        )
        with open_seed_tasks(f"{s3}/mine.jsonl") as seeds:
            fingerprints.append(seeds.fingerprint)
            task = load_task(seeds.folders["7"])
            assert (task.image, task.metadata, task.has_oracle) == (
                "debian:bookworm",
                {"id": "7", "group": "billing"},
                True,
            )
            assert len(seeds.refused) == 3
            assert seeds.refused[0].problems == ["test_command: this key is required"]
    assert fingerprints[0] == fingerprints[1]


def test_a_task_with_no_oracle_is_unverified_and_must_fail_when_nothing_is_done(lorimer, tmp_path):
    make_task(tmp_path / "fine", {"solution/solve.sh": None})
    make_task(tmp_path / "free", {"solution/solve.sh": None, "tests/test.sh": PASS_IF.format("true")})
    fine, free = lorimer("tasks", "check", tmp_path, "--json").json()["tasks"]
    assert (fine["ok"], fine["oracle_reward"], fine["noop_reward"]) == (
        True,
        None,
        0,
    )
    assert "unverified" in fine["warnings"][0]
    assert free["problems"] == ["doing nothing scores 1, not 0"]


def import_lines(lorimer, folder, *rows):
    (folder / "in.jsonl").write_text("".join(json.dumps(LINE | row) + "\n" for row in rows))
    return lorimer("tasks", "import", "jsonl", folder / "in.jsonl", "--out", folder / "out")


def test_each_id_gets_a_task_of_its_own(lorimer, tmp_path):
    ids = ["任务一", "任务二", "задача", "другая", "hello-c++", "hello-c#", "Hello-C", "काम", "कम"]
    ids += ["长" * 100 + end for end in "ab"]
    for _ in range(2):  # The second import finds its own tasks there.
        assert import_lines(lorimer, tmp_path, *({"id": task_id} for task_id in ids)).code == 0
    names = {load_task(folder).metadata["id"]: folder.name for folder in (tmp_path / "out").iterdir()}
    assert sorted(names) == sorted(ids)
    assert names["задача"] == "задача"


@pytest.mark.parametrize(
    ("row", "message", "tasks"),
    [
        ({"id": "a"}, "an earlier task has the same id", 1),
        ({"image": None}, "image: this key is required", 1),
        ({"work_dir": "/app"}, "no key work_dir; did you mean workdir?", 1),
        ({"Split": "held-out"}, "did you mean split?", 1),
        ({"timeout": 5}, "did you mean agent_seconds?", 1),
        ({"held_out": True}, "did you mean split?", 1),
        ({"test_seconds": True}, "test_seconds: it should be a number, not true", 1),
        ({"test": "false", "test_command": "true"}, "give only one", 1),
        ({"instruction": "Do it.\0"}, "instruction.md: it is not plain text", 1),
        ({"solution": "true\0"}, "solution: it holds a NUL", 1),
        ({"gpus": 1}, "the key gpus is unknown", 2),
    ],
)
def test_a_line_that_is_not_wholly_used_fails_the_import(lorimer, tmp_path, row, message, tasks):
    result = import_lines(lorimer, tmp_path, {"id": "a", "note": "mine", "_source": "me"}, {"id": "b"} | row)
    assert result.code == 1
    assert message in result.out
    assert "_source" not in result.out
    assert len(list((tmp_path / "out").iterdir())) == tasks


def test_a_key_that_is_given_twice_is_not_half_ignored(lorimer, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(LINE)[:-1] + ', "split": "held-out", "split": "train"}')
    result = lorimer("tasks", "import", "jsonl", tmp_path / "in.jsonl", "--out", tmp_path / "out")
    assert result.code == 2
    assert "the key split is given twice" in result.err


@pytest.mark.parametrize(
    "ending",
    ["?private_token=swordfish", "?jwt=swordfish#main", "/swordfish-and-chips", "#swordfish-and-chips"],
)
def test_a_repositorys_address_cannot_hold_a_secret(lorimer, private, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("FORGE_TOKEN", "swordfish-and-chips")
    _, url, _ = private
    address = url + ending
    for words in (["check", address], ["import", "git", address, "--out", tmp_path, "--test-command=pytest"]):
        result = lorimer("tasks", *words)
        assert result.code == 2
        assert "stored with the run" in result.err
        assert "set GIT_TOKEN" in result.err
        assert "swordfish" not in result.out + result.err
