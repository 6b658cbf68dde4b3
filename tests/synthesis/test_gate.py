import asyncio

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapEnvironment, BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.check import check_tasks
from support.tasks import PASS_IF, make_task, steps_task


@pytest.mark.parametrize(
    ("files", "rewards", "cause"),
    [
        ({"solution/solve.sh": "#!/bin/bash\ntuoch done"}, (0, 0), "tuoch: command not found"),
        ({"tests/test.sh": PASS_IF.format("true")}, (1, 1), "doing nothing scores 1, not 0"),
        ({"tests/test.sh": "#!/bin/bash\necho oops"}, (None, None), "the tests wrote neither"),
        ({"solution/solve.sh": "#!/bin/bash\necho 42 > done"}, (1, 0), "it scores 1 with done corrupted"),
        (
            {
                "instruction.md": "Create done and a.txt.",
                "solution/solve.sh": "#!/bin/bash\ntouch done a.txt",
            },
            (1, 0),
            "it scores 1 with a.txt corrupted",
        ),
        (
            {
                "environment/Dockerfile": "FROM a\nWORKDIR /app\nCOPY . .",
                "environment/go": "# hi\r\ntouch  done\r\n",
            },
            (1, 0),
            "environment/go puts solution/solve.sh into the image",
        ),
        ({"environment/Dockerfile": "FROM a\nWORKDIR /app\nCOPY . /tests/"}, (1, 0), "copies into /tests"),
        ({"tests/a\nb": ""}, (1, 0), "control character"),
        ({"tests/test.sh": PASS_IF.format("false && pip install pytest")}, (0, 0), "tasks import harbor"),
        (steps_task(**{"steps/two/workdir/setup.sh": "exit 3"}), (0.5, 0), "setup.sh of step two failed"),
        (
            {"task.toml": '[environment.healthcheck]\ncommand = "false"\nretries = 1'},
            (None, None),
            "healthcheck",
        ),
        ({"environment/Dockerfile": "FROM a\nRUN true"}, (None, None), "uses RUN"),
        ({"environment/Dockerfile": "FROM a\nENV ''=x"}, (None, None), "setenv failed"),
        (
            {"tests/test.sh": "#!/bin/bash\nsleep 60", "task.toml": "[verifier]\ntimeout_sec = 0.3"},
            (None, None),
            "ran over 0.3 s",
        ),
    ],
)
def test_a_bad_task_fails_with_its_cause_beside_a_good_one(lorimer, tmp_path, files, rewards, cause):
    make_task(tmp_path / "bad", files)
    make_task(tmp_path / "good")
    result = lorimer("tasks", "check", tmp_path, "--json", "--set", "sandbox.containers=none")
    bad, good = result.json()["tasks"]
    assert result.code == 1
    assert good == {
        **{"task": "good", "ok": True, "oracle_reward": 1, "noop_reward": 0, "problems": []},
        **{"damaged_rewards": {"done": 0}, "warnings": [], "output": ""},
    }
    assert (bad["ok"], bad["oracle_reward"], bad["noop_reward"]) == (False, *rewards)
    assert len(bad["problems"]) == 1 and cause in bad["problems"][0]


@pytest.mark.parametrize(
    ("dockerfile", "solution"),
    [
        ("COPY --chmod=+x tool /usr/local/bin", "tool"),
        ('COPY [ "tool", "/opt" ]\nUSER root:root', "sh /opt/tool"),
        ("ARG D=/srv\nARG D\nCOPY tool $D", "sh /srv/tool"),
        ("", "echo working > /dev/stderr && touch /var/tmp/x /home/x done"),
        ("", "touch x; tar cf x.tar --owner 1000 x; tar xf x.tar && touch done"),
    ],
)
def test_what_works_in_a_container_works_here(lorimer, tmp_path, dockerfile, solution):
    files = {
        "environment/Dockerfile": f"FROM a\nWORKDIR /app\n{dockerfile}",
        "environment/tool": "#!/bin/sh\ntouch /app/done\n",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
    }
    assert lorimer("tasks", "check", make_task(tmp_path, files)).out == "1 of 1 task ok\n"


def test_scratch_files_and_data_that_the_tests_share_are_no_fault(lorimer, tmp_path):
    script = "#!/bin/bash\ntouch done; date > scratch.txt; cp data.csv /tmp; sed -i s/1/2/ data.csv"
    files = {
        "environment/Dockerfile": "FROM a\nWORKDIR /app\nCOPY data.csv .",
        **dict.fromkeys(("environment/data.csv", "tests/data.csv"), "1,2"),
        "instruction.md": "Look at data.csv, and create done.",
        "environment/unused.sh": script,
        "solution/solve.sh": script,
    }
    assert lorimer("tasks", "check", make_task(tmp_path, files)).out == "1 of 1 task ok\n"


def test_the_end_of_a_failing_oracles_test_output_is_shown(lorimer, tmp_path):
    script = PASS_IF.format("seq 100 >&2 && false")
    lines = lorimer("tasks", "check", make_task(tmp_path, {"tests/test.sh": script})).out.splitlines()
    assert lines[1:] == [*(f"    {number}" for number in range(86, 101)), "0 of 1 task ok"]


def test_an_oracle_that_passes_only_once_is_flaky(tmp_path, monkeypatch):
    solve = BubblewrapEnvironment.run_oracle
    runs = iter([True, False])
    monkeypatch.setattr(
        BubblewrapEnvironment, "run_oracle", lambda self: solve(self) if next(runs) else self.run(":", 9)
    )
    (result,) = asyncio.run(check_tasks({"a": make_task(tmp_path)}, BubblewrapSandboxes(SandboxConfig())))
    assert "flaky" in result.problems[0]


def test_of_near_duplicates_only_the_first_passes_unless_they_are_only_evaluated(tmp_path):
    text = "Create the file done, in the working folder, with any command that you like, and then stop."
    texts = {"a": text, "b": text, "c": f"Please: {text}", "d": "Leave a file called done."}
    folders = {name: make_task(tmp_path / name, {"instruction.md": texts[name]}) for name in texts}
    results = asyncio.run(check_tasks(folders, BubblewrapSandboxes(SandboxConfig())))
    assert [one.problems for one in results] == [[], ["it is a copy of a"], ["it is nearly a copy of a"], []]
    assert all(
        one.ok
        for one in asyncio.run(
            check_tasks(folders, BubblewrapSandboxes(SandboxConfig()), is_eval_only=lambda *_: True)
        )
    )


def test_a_file_name_in_another_encoding_is_no_fault(lorimer, tmp_path):
    assert lorimer("tasks", "check", make_task(tmp_path, {"environment/caf\udce9.csv": ""})).code == 0


def test_a_task_that_is_too_large_is_refused(lorimer, tmp_path):
    with (make_task(tmp_path) / "huge").open("wb") as file:
        file.truncate(2 << 30)
    assert "2,048 MB" in lorimer("tasks", "check", tmp_path).out


def test_a_network_that_is_asked_for_and_not_given_is_named(lorimer, tmp_path):
    result = lorimer(
        "tasks", "check", make_task(tmp_path, {"task.toml": "[environment]\nallow_internet = true"})
    )
    assert result.code == 0 and "asks for the public network" in result.err


@pytest.mark.parametrize("files", [{}, steps_task()])
def test_a_task_saved_on_windows_passes(lorimer, tmp_path, files):
    for path in make_task(tmp_path, files).rglob("*"):
        if path.is_file() and path.name != "name":  # data is left as it is
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert lorimer("tasks", "check", tmp_path).out == "1 of 1 task ok\n"


def test_generated_tasks_pass_and_edits_are_never_overwritten(lorimer, tmp_path):
    generate = ("tasks", "generate", "--count", 20, "--out", tmp_path)
    assert lorimer(*generate).code == lorimer(*generate).code == 0
    assert lorimer("tasks", "check", tmp_path).out == "20 of 20 tasks ok\n"
    edited = next(tmp_path.glob("*/instruction.md"))
    edited.write_text("mine")
    assert (lorimer(*generate).code, edited.read_text()) == (2, "mine")


def test_sandboxes_that_fail_for_many_tasks_are_not_blamed_on_the_tasks(tmp_path, monkeypatch):
    def failing(self, task, recipe=None):
        raise InfrastructureError("the node is draining")

    monkeypatch.setattr(BubblewrapSandboxes, "open", failing)
    folders = {name: make_task(tmp_path / name) for name in "ab"}
    (alone,) = asyncio.run(check_tasks({"a": folders["a"]}, BubblewrapSandboxes(SandboxConfig())))
    assert alone.problems == ["the node is draining"]
    with pytest.raises(InfrastructureError, match="the sandboxes of 2 tasks failed"):
        asyncio.run(check_tasks(folders, BubblewrapSandboxes(SandboxConfig())))
