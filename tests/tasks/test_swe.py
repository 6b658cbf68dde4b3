"""`lorimer tasks import swe` makes gradable tasks. A small repository stands in for the published images."""

import asyncio
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.editing import edit_task_file
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.swe import read_log
from support.repositories import commit, git

# It prints both `pytest -v`'s lines and `pytest -rA`'s. Each file in tests/ is one test.
PYTEST = """#!/bin/bash
for file in tests/test_*.py; do
  PYTHONPATH=. python3 -B "$file" && status=PASSED || status=FAILED
  printf '%s\\n' "$file::it $status" "$status $file::it"
done
"""
GOOD = "one = 1\ntwo = 2\n"
BAD = "one = 1\ntwo = 3\n"
TESTS = {"FAIL_TO_PASS": ["tests/test_two.py::it"], "PASS_TO_PASS": ["tests/test_one.py::it"]}
PATCH = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+b\n"
ROW = {
    "problem_statement": "Two is wrong.",
    "base_commit": "abc",
    "patch": PATCH,
    "test_patch": PATCH,
    **TESTS,
}
SMITH = {key: value for key, value in ROW.items() if key != "test_patch"}
REBENCH = {"install_config": {"test_cmd": "pytest -rA", "install": None}, "docker_image": "team/sums:1"}


def import_rows(lorimer, folder, rows, *options):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lorimer(
        "tasks", "import", "swe", folder / "rows.jsonl", "--out", folder / "out", "--json", *options
    )


@pytest.mark.parametrize(
    ("row", "image", "is_benchmark", "command"),
    [
        (
            ROW | {"instance_id": "django__django-1", "repo": "django/django", "version": "4.0"},
            "swebench/sweb.eval.x86_64.django_1776_django-1:latest",
            True,
            "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 a\n",
        ),
        (
            ROW
            | {"instance_id": "a__b-1", "repo": "a/b", "image": "team/b:1"}
            | {"eval_script": "their script", "log_parser": "parse_log_sympy"},
            "team/b:1",
            True,
            "their script",
        ),
        (
            ROW | {"instance_id": "Project-MONAI__MONAI-1", "repo": "Project-MONAI/MONAI"},
            "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1:latest",
            False,
            "pytest -rA a.py\n",
        ),
        (ROW | REBENCH | {"instance_id": "a__b-1", "repo": "a/b"}, "team/sums:1", False, "pytest -rA a.py\n"),
        (
            SMITH | {"instance_id": "getmoto__moto.694ce1f4.pr_1", "repo": "swesmith/getmoto__moto.694ce1f4"},
            "swebench/swesmith.x86_64.getmoto_1776_moto.694ce1f4",
            False,
            "--verbose tests/test_one.py tests/test_two.py\n",
        ),
    ],
)
def test_each_data_set_has_its_image_its_command_and_its_side(
    lorimer, tmp_path, row, image, is_benchmark, command
):
    row = row | {"FAIL_TO_PASS": json.dumps(row["FAIL_TO_PASS"])}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert lorimer("tasks", "import", "swe", tmp_path / "rows.parquet", "--out", tmp_path / "out").code == 0
    (folder,) = (tmp_path / "out").iterdir()
    task = load_task(folder)
    assert (task.image, task.is_benchmark) == (image, is_benchmark)
    assert command in (folder / "tests/eval.sh").read_text()


def test_rows_that_cannot_be_graded_are_refused_and_the_others_go_on(lorimer, tmp_path):
    good = ROW | REBENCH | {"repo": "a/b"}
    changes = [
        {"docker_image": None},
        {"install_config": {"test_cmd": "go test", "log_parser": "parse_log_gotest"}},
        {"install_config": None},
        {"FAIL_TO_PASS": "[]"},
        {"problem_statement": " "},
        {},
        {},
    ]
    rows = [good | change | {"instance_id": f"row-{number}"} for number, change in enumerate(changes)]
    result = import_rows(lorimer, tmp_path, rows, "--most=1", "--benchmark").json()
    assert result["imported"] == ["row-5"]
    causes = ["no docker_image", "parse_log_gotest is not", "not a known repository", "is empty", "is empty"]
    for refusal, cause in zip(result["refused"], causes, strict=True):
        assert cause in refusal["problems"][0]
    assert load_task(tmp_path / "out/row-5").is_benchmark


@pytest.fixture(scope="module", params=["pull request", "bug"])
def task(request, lorimer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swe")
    repository = folder / "testbed"
    base = commit(
        repository, "Start", {"sums.py": BAD, "tests/test_one.py": "import sums\nassert sums.one == 1\n"}
    )
    commit(
        repository,
        "The later fix",
        {"sums.py": GOOD, "tests/test_two.py": "import sums\nassert sums.two == 2\n"},
    )
    if request.param == "bug":
        patch = git(repository, "diff", "HEAD", base, "--", "sums.py")
        row = SMITH | {"instance_id": "a__sums.12345678.flip_1", "patch": patch}
    else:
        row = ROW | REBENCH | {"instance_id": "a__sums-1", "base_commit": base}
        row["patch"] = git(repository, "diff", base, "HEAD", "--", "sums.py")
        row["test_patch"] = git(repository, "diff", base, "HEAD", "--", "tests")
        git(repository, "checkout", "--quiet", base)
    (name,) = import_rows(lorimer, folder, [row | {"repo": "a/sums"}]).json()["imported"]
    task = folder / "out" / name
    with edit_task_file(task) as values:
        del values["environment"]["docker_image"]
    dockerfile = "FROM debian\nCOPY testbed /testbed\nCOPY --chmod=755 pytest /opt/miniconda3/bin/pytest\n"
    write_texts(task / "environment", {"Dockerfile": dockerfile, "pytest": PYTEST})
    shutil.copytree(repository, task / "environment/testbed")
    return task


@pytest.mark.long
def test_the_oracle_passes_the_gate(lorimer, task):
    (result,) = lorimer("tasks", "check", task, "--json").json()["tasks"]
    assert (result["problems"], result["oracle_reward"], result["noop_reward"]) == ([], 1, 0)


def test_the_fix_is_out_of_reach_and_only_a_change_to_the_code_counts(task):
    commands = [
        "git cat-file --batch-all-objects --batch | grep -ac 'two = 2'; ls . tests; git status --short",
        "echo > tests/test_two.py",
        "sed -i s/3/2/ sums.py; echo 1/0 > tests/test_two.py; git add .",
    ]
    outputs = []

    async def run_episodes():
        sandboxes = LocalSandboxes(SandboxConfig())
        grader = VerifierReward(sandboxes)
        rewards = []
        for command in commands:

            async def act(sandbox, step, command=command):
                outputs.append((await sandbox.run(command, 60)).output)

            rewards.append((await grader.grade(load_task(task), act)).reward)
        return rewards

    assert asyncio.run(run_episodes()) == [0, 0, 1]
    assert outputs[0].split() == ["0", ".:", "sums.py", "tests", "tests:", "test_one.py"]


@pytest.mark.parametrize(
    ("log_format", "log", "statuses"),
    [
        ("summary", "PASSED a::b[x y]\nFAILED a::c - no\n PASSED z", {"a::b[x": "PASSED", "a::c": "FAILED"}),
        ("short-paths", "PASSED a[/tmp/1/b]\nPASSED a[//c/d]", {"a[/b]": "PASSED", "a[//c/d]": "PASSED"}),
        ("matplotlib", "XFAIL a[MouseButton.LEFT]", {"a[1]": "XFAIL"}),
        ("whole-names", "\x1b[32mPASSED\x1b[0m a[x y]\nb FAILED", {"a[x y]": "PASSED", "b": "FAILED"}),
        ("first-words", "PASSED a[x y]\nFAILED [ 50%] b - no", {"a[x": "PASSED", "b": "FAILED"}),
        ("seaborn", "a PASSED [ 1%]\nFAILED b - no", {"a": "PASSED", "b": "FAILED"}),
        ("verbose", "a PASSED [ 1%]\nb[x y] PASSED\nc SKIPPED (no)", {"a": "PASSED", "c": "SKIPPED"}),
        ("workers", "[gw0] [ 50%] PASSED a\n[gw1] FAILED b", {"a": "PASSED", "b": "FAILED"}),
        (
            "unittest",
            "a (m.C) ... ok\nb (m.C) ... noise\nok\nc (m.C) ... FAIL\nd (m.C) ... skipped 'no'",
            {"a (m.C)": "PASSED", "b (m.C)": "PASSED", "c (m.C)": "FAILED", "d (m.C)": "SKIPPED"},
        ),
        ("sympy", "test_a ok\ntest_b F\ntest_c f", {"test_a": "PASSED", "test_b": "FAILED"}),
    ],
)
def test_each_log_format_names_tests_as_its_data_set_does(log_format, log, statuses):
    whole = f"PASSED early\n+ : '>>>>> Start Test Output'\n{log}\n+ : '>>>>> End Test Output'\nPASSED late"
    assert read_log.statuses_in(whole, log_format) == statuses


def test_only_a_test_that_was_to_stay_green_may_be_skipped_and_none_may_be_missing():
    statuses = {"skipped": "SKIPPED", "known": "XFAIL", "cut[a b]": "PASSED", "mixed[a b]": "PASSED"}
    statuses["mixed[a c]"] = "FAILED"
    assert read_log.shortfalls(statuses, ["known", "cut[a"], ["skipped"]) == []
    assert read_log.shortfalls(statuses, ["skipped", "mixed[a"], ["gone"]) == ["gone", "skipped", "mixed[a"]


def test_a_column_may_be_json_text_and_a_wrong_one_is_named(lorimer, tmp_path):
    good = ROW | REBENCH | {"repo": "a/b", "install_config": json.dumps(REBENCH["install_config"])}
    changes = [{}, {"FAIL_TO_PASS": "['a']"}, {"patch": float("nan")}, {"base_commit": " abc "}]
    rows = [good | change | {"instance_id": f"row-{number}"} for number, change in enumerate(changes)]
    result = import_rows(lorimer, tmp_path, rows)
    assert result.code == 1
    assert result.json()["imported"] == ["row-0"]
    first, second, third = (refusal["problems"][0] for refusal in result.json()["refused"])
    assert "its FAIL_TO_PASS is not valid JSON" in first
    assert second == "its patch is not text"
    assert "is not the hash of a commit" in third
