"""A .harborignore keeps files out of /tests and /solution, by the rules of a .gitignore."""

import io
import tarfile

import pytest

from lorimer.core.errors import TaskError
from lorimer.sandbox.container import archives
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.reader import load_task
from support.repositories import git
from support.tasks import PASS_IF, make_task

FILES = ("a.py", "b.py", "#1", "end ", "cache", "data/a.py", "data/b.log", "data/cache/c", "data/deep/a.py")
RULES = [
    *(
        "a.py",
        "/a.py",
        "data/a.py",
        "cache",
        "cache/",
        "*.py\n!a.py",
        "data\n!data/a.py",
        "data/*\n!data/a.py",
    ),
    *("data/**", "data/**/a.py", "**/cache/c", "*\n!*/\n!*.py", "[!a].py", "#1", "\\#1", "a.py  ", "end\\ "),
]


@pytest.mark.parametrize("inner_rules", ["", "!a.py\n/*.log"])
@pytest.mark.parametrize("rules", RULES)
def test_it_leaves_out_what_git_does(tmp_path, rules, inner_rules):
    tests = tmp_path / "tests"
    write_texts(tests, dict.fromkeys(FILES, "") | {".harborignore": rules, "data/.harborignore": inner_rules})
    git(tmp_path, "init")
    listed = git(tests, "ls-files", "-z", "--others", "--exclude-per-directory=.harborignore")
    expected = {name for name in listed.split("\0") if name in FILES}
    with tarfile.open(fileobj=io.BytesIO(archives.pack_task_folders([tests]))) as archive:
        assert {member.name for member in archive if member.isfile()} == expected


def test_an_ignored_test_does_not_reach_the_sandbox(lorimer, tmp_path):
    files = {
        "tests/.harborignore": "test_draft.py",
        "tests/test_draft.py": "def test_draft():\n    assert True\n",
        "tests/test.sh": PASS_IF.format("[ -f /app/done ] && ! python3 /tests/test_draft.py"),
    }
    assert lorimer("tasks", "check", make_task(tmp_path / "task", files)).out == "1 of 1 task ok\n"


def test_a_task_cannot_ignore_its_own_script(tmp_path):
    with pytest.raises(TaskError, match=r"leaves out solution/solve\.sh"):
        load_task(make_task(tmp_path, {"solution/.harborignore": "*.sh"}))
