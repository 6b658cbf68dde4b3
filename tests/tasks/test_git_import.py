"""`lorimer tasks import git` reads commits and test reports correctly. These tests need no sandbox."""

import subprocess
from importlib.resources import files

import pytest

from lorimer.core.errors import TaskError
from lorimer.synthesis.mining.running_tests import drop_doctests_of_fix
from lorimer.tasks.docker.build_plan import split_dockerfile
from lorimer.tasks.importers.git.environment import MinedEnvironment, build_host_environment
from lorimer.tasks.importers.git.fixes import ChangedFile, Fix, read_fix
from lorimer.tasks.importers.git.history import History
from lorimer.tasks.importers.git.instruction import build_instruction, describe_from_message
from lorimer.tasks.importers.git.interface import describe_interface
from lorimer.tasks.importers.git.roles import FileRoles, find_manifests
from support.repositories import commit


def make_fix(message="", path="pkg/sums.py", before="", after="", tests=""):
    code = [ChangedFile(path, before, after)]
    return Fix(None, message, {path: None}, {}, b"", code, [ChangedFile("t", "", tests)])


def test_a_message_loses_what_quotes_the_fix_or_is_about_the_commit():
    message = (
        "Round totals to cents (#12)\n\nTotals had many digits. Now it does\n`total = round(total, 2)`. "
        "Refunds too. Added a regression test.\n\nFixes #9\nCo-authored-by: test <test@example.com>"
    )
    fix = make_fix(message, after="    total = round(total, 2)\n")
    assert describe_from_message(fix) == "Round totals to cents\n\nTotals had many digits. Refunds too."


@pytest.mark.parametrize(
    "message",
    [
        "fixes https://example.com/a/issues/3",
        "Merge commit from fork",
        "Fix #3\n\n* another try at the old build",
    ],
)
def test_a_message_that_does_not_say_what_is_wanted_is_refused(message):
    with pytest.raises(TaskError, match="says too little"):
        describe_from_message(make_fix(message))


def test_the_interface_is_what_is_new_and_used_by_the_tests():
    before = "def total(items):\n    pass\nclass Cart:\n    def __init__(self):\n        pass\n"
    after = (
        "def total(items, tax=0):\n    result = _helper()\n    raise ValueError('the cart is empty')\n"
        "def _helper():\n    pass\nclass Cart:\n    limit = 3\n    def __init__(self, owner):\n        pass\n"
    )
    tests = "result = total([], tax=1)\nassert Cart('me').limit\nraises(ValueError, match='is empty')"
    assert describe_interface(make_fix(before=before, after=after, tests=tests)) == [
        "`total(items, tax=0)` in `pkg/sums.py`",
        "`Cart.limit` in `pkg/sums.py`",
        "`Cart.__init__(self, owner)` in `pkg/sums.py`",
        "the text `is empty`, from `pkg/sums.py`",
    ]


def test_the_interface_of_other_languages_is_its_new_names():
    after = "exports.total = function (options) {\n  const sum = options.exact // helper\n}"
    tests = "const sum = lib.total({ exact: true }); helper()"
    assert describe_interface(make_fix(path="a.js", after=after, tests=tests)) == [
        "`exact` in `a.js`",
        "`total` in `a.js`",
    ]


def test_doctests_of_the_changed_code_are_not_required():
    names = {"pkg.sums::pkg.sums.total", "pkg.other::pkg.other.a", "tests.test_sums::test_total"}
    assert drop_doctests_of_fix(names, make_fix()) == names - {"pkg.sums::pkg.sums.total"}


def test_files_are_told_apart_by_their_paths():
    roles = FileRoles("./check.sh --all", ("qa/*",))
    tests = [
        "tests/data/a.csv",
        "a/b_test.go",
        "a.test.js",
        "a/conftest.py",
        "Makefile",
        "check.sh",
        "qa/a.py",
    ]
    code = ["src/latest.py", "numpy/testing/tools.py", "index.js"]
    paths = [*tests, *code, "README.md", "docs/conf.py"]
    assert list(filter(roles.belongs_to_tests, paths)) == tests
    assert list(filter(roles.is_code, paths)) == code


def test_a_set_up_command_sees_the_oldest_tree_with_the_same_dependencies(tmp_path):
    commit(tmp_path, "Start", {"a.py": "1", "requirements.txt": "six"})
    changed = commit(tmp_path, "Need more", {"requirements.txt": "six\nrich"})
    commit(tmp_path, "Work on", {"a.py": "2"})
    history = History(tmp_path)
    manifests = find_manifests(history.read_tree(history.head), "pip install -r requirements.txt")
    assert history.find_last_change(history.head, manifests).startswith(changed)
    built, rest = split_dockerfile(MinedEnvironment("python", True, "pip install .").build_dockerfile())
    assert "ADD setup/" in built
    assert rest == "ADD repository/shared-*.tar.gz /app/"


def test_junit_xml_is_read_as_runners_write_it():
    report = """<?xml version="1.0"?><testsuites><testsuite name="pytest">
      <testcase classname="a" name="b[&quot;x>&amp;]" time="1"/>
      <testcase
        name='fails'><failure message="no">&lt;testcase name="escaped"/></failure></testcase>
      <testcase name="prints">
        <system-out><![CDATA[<testcase name="forged"/><failure>]]></system-out></testcase>
      <!-- <testcase name="comment"/> -->
      <testcase name="skips"><skipped/></testcase><testcase name="ends badly"><error/></testcase>
      <testsuite name="inner"><testcase name="twice"/><testcase name="twice"><failure/></testcase></testsuite>
      <testcase name="off" status="notrun"/><testcase name="cut off">"""
    program = files("lorimer.tasks.importers.git") / "results.awk"
    result = subprocess.run(["awk", "-f", program], input=report, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [
        'passed\ta::b["x>&]',
        "failed\tfails",
        "passed\tprints",
        "skipped\tskips",
        "failed\tends badly",
        "passed\tinner::twice",
        "failed\tinner::twice #2",
        "skipped\toff",
    ]


def test_declared_packages_are_copied_but_never_the_project_or_a_python_that_it_brings(tmp_path):
    repository = tmp_path / "project"
    pyproject = '[project]\nname = "Pygments"\n[dependency-groups]\ndev = ["ruff", "pytest-absent"]\n'
    brought = f"#!/bin/sh\ntouch {tmp_path}/ran\n"
    declaring = {"pyproject.toml": pyproject, "requirements/test.txt": "-e .\ntomlkit>=0.1  # settings\n"}
    commit(repository, "Start", {**declaring, ".venv/bin/python": brought})
    (repository / ".venv/bin/python").chmod(0o755)
    environment = build_host_environment(History(repository), "pytest", ["filelock"], tmp_path / "packages")
    assert {"pytest", "pluggy", "tomlkit", "filelock"} <= set(environment.package_names)
    assert {"pygments", "ruff"}.isdisjoint(environment.package_names)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "setup(\n    name='iniconfig',\n)"},
        {"setup.cfg": "[metadata]\nname = iniconfig\n"},
        {"pyproject.toml": "[tool.poetry]\nname = 'iniconfig'"},
    ],
)
def test_a_released_copy_of_a_python_project_is_left_out_however_it_is_named(tmp_path, files):
    commit(tmp_path / "code", "Start", files)
    names = build_host_environment(
        History(tmp_path / "code"), "pytest", [], tmp_path / "packages"
    ).package_names
    assert "pytest" in names
    assert "iniconfig" not in names


def test_a_node_project_is_not_named_after_its_author(tmp_path):
    files = {"package.json": '{"author": {"name": "me"}, "name": "sums"}'}
    commit(tmp_path / "code", "Start", files | {"node_modules/sums/a.js": "", "node_modules/other/a.js": ""})
    packages = build_host_environment(History(tmp_path / "code"), "mocha", [], tmp_path / "packages").packages
    assert [file.path for file in packages] == ["node_modules/other/a.js"]


def test_a_tests_name_is_given_as_it_is_written():
    instruction = build_instruction(
        make_fix(), "Keep it.", "sums", ["test_url[a=1&copy=2]", "it&#x27;s kept"]
    )
    assert "- test_url[a=1&copy=2]\n- it's kept\n" in instruction


def test_a_vast_commit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.tasks.importers.git.fixes._MAX_CHANGED_FILES", 2)
    commit(tmp_path, "Start", {"a": ""})
    commit(tmp_path, "Bring in a library", dict.fromkeys("bcd", ""))
    history = History(tmp_path)
    with pytest.raises(TaskError, match="changes over 2 files"):
        read_fix(history, FileRoles("pytest"), next(history.iter_commits()))
