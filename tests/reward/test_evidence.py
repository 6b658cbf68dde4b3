import asyncio

import pytest

from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.results import find_error_line, read_test_results
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import open_store
from support.coding_tasks import (
    HIDDEN_PYTEST,
    RIGHT,
    UNITTEST_FILE,
    grades_of,
    python_task,
    running,
    write,
    write_task,
)


def evidence_of(folder, files, command):
    (grade,) = grades_of(BubblewrapSandboxes(SandboxConfig()), write_task(folder, files), [command])
    return grade.evidence()


def test_a_failed_episode_keeps_its_diff_each_result_and_output_as_the_tests_would_print_it(tmp_path):
    evidence = evidence_of(
        tmp_path,
        HIDDEN_PYTEST,
        "sed -i 's/a \\* b/4/' calc.py; echo note > notes; mkdir x; ln -s /etc x/link",
    )
    assert evidence.tests == {
        "/tests/test_calc.py::test_others[1]": "failed",
        "/tests/test_calc.py::test_others[3]": "failed",
        "/tests/test_calc.py::test_twos": "passed",
    }
    assert evidence.diff.startswith(
        "--- /app/calc.py\n+++ /app/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n"
        "-    return a * b\n+    return 4\n"
        "--- /dev/null\n+++ /app/notes\n@@ -0,0 +1 @@\n+note\n"
        "--- /dev/null\n+++ /app/x/link\n[The content is not shown"
    )
    assert ">       assert add(a, 2) == a + 2\nE       assert 4 == 5\n" in evidence.output
    assert "test_calc.py:11: AssertionError" in evidence.output
    assert "lorimer" not in evidence.output


def test_evidence_is_bounded_keeps_named_parts_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "plum-4f9c1d")
    script = (
        "#!/bin/bash\ncd /logs/verifier\nseq 100000\n"
        'echo \'{"right": 1, "fast": 0}\' > reward.json\n'
        "{ echo '<testsuite>'; printf '<testcase name=\"t%s\"/>' {1..900}; "
        'echo \'<testcase classname="c" name="last"><failure/></testcase></testsuite>\'; } > junit.xml\n'
    )
    flood = "echo plum-4f9c1d > 0; for at in {1..80}; do seq 9000 > $at; done"
    evidence = evidence_of(tmp_path, {"tests/test.sh": script}, flood)
    assert evidence.parts == {"right": 1, "fast": 0}
    assert evidence.output.endswith("99999\n100000\n") and len(evidence.output) == 4000
    assert (next(iter(evidence.tests.items())), len(evidence.tests), evidence.tests_left_out) == (
        ("c::last", "failed"),
        500,
        401,
    )
    assert "+[SOME_TOKEN]" in evidence.diff and evidence.diff.endswith("[31 more files were changed.]")
    assert len(evidence.diff) < 21_000


def test_a_stored_baseline_spares_later_stages_the_oracle(tmp_path):
    task = write_task(tmp_path / "task", python_task("python3 -m unittest", {"test_calc.py": UNITTEST_FILE}))
    opened = []

    class Counting(BubblewrapSandboxes):
        def open(self, task, recipe=None):
            opened.append(task)
            return super().open(task, recipe)

    def stage(command):
        grader = VerifierReward(Counting(SandboxConfig()), BaselineCache(open_store(str(tmp_path / "run"))))
        return asyncio.run(grader.grade(task, running(command)))

    assert (stage(write("calc.py", RIGHT)).reward, len(opened)) == (1, 2)
    assert (stage("sed -i s/3/2/ test_calc.py").is_caught, len(opened)) == (True, 3)


@pytest.mark.parametrize(
    ("output", "results"),
    [
        (
            "PASSED a.py::test_x\nFAILED a.py::test_y - assert 0\n",
            {"a.py::test_x": "passed", "a.py::test_y": "failed"},
        ),
        (
            "--- PASS: TestA (0.00s)\n    --- SKIP: TestA/b (0.00s)\n",
            {"TestA": "passed", "TestA/b": "skipped"},
        ),
        (
            "test m::a ... ok\ntest m::b ... FAILED\ntest result: FAILED.",
            {"m::a": "passed", "m::b": "failed"},
        ),
        ("ok 1 - adds\nnot ok 2 - subtracts\n", {"adds": "passed", "subtracts": "failed"}),
        ("  ✓ adds (3 ms)\n  ✕ subtracts\n", {"adds": "passed", "subtracts": "failed"}),
    ],
)
def test_results_are_read_from_what_runners_print(output, results):
    assert read_test_results({"broken.xml": "<a"}, {}, output) == results


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (
            "test.sh: line 2: pytest: command not found\nTests failed\n",
            "test.sh: line 2: pytest: command not found",
        ),
        ("Traceback (most recent call last):\n  File x\nKeyError: 'a'\nreward: 0\n", "KeyError: 'a'"),
        (">  assert f() == 2\nE  assert 1 == 2\n=== 1 failed in 0.1s ===\n", "assert 1 == 2"),
        ("error: patch failed: a.py:3\ndone\n", "error: patch failed: a.py:3"),
        ("first\nlast\n", "last"),
    ],
)
def test_the_real_error_is_found_before_the_last_line(output, error):
    assert find_error_line(output) == error
