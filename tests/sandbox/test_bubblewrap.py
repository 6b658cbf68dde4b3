import asyncio
import socket

import psutil
import pytest

from lorimer.config import SandboxConfig
from lorimer.errors import InputError
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.tasks.harbor import load_task
from support.tasks import make_task


@pytest.fixture
def episode(tmp_path):
    """Runs commands in one sandbox, then its tests."""

    def play(*commands, files=None, timeout=20, **limits):
        async def go():
            task = load_task(make_task(tmp_path / "task", files))
            async with Bubblewrap(SandboxConfig(**limits)).open(task) as sandbox:
                return *[await sandbox.run(one, timeout) for one in commands], await sandbox.verify()

        return asyncio.run(go())

    return play


def test_files_last_between_commands_but_not_between_episodes(episode):
    _, listing, verdict = episode("touch done", "ls")
    assert (listing.output, verdict.reward) == ("done\n", 1)
    assert episode("ls")[0].output == ""


def test_the_dockerfile_sets_the_folder_the_variables_and_the_files(episode):
    dockerfile = (
        'FROM a\nARG V=2\nENV GREETING="hi there" \\\n  N=$V\nWORKDIR /usr/src/app\n'
        'COPY data/ ./in/\nCOPY ["a b.txt", "/opt/"]\nCMD ["bash"]\n'
    )
    files = {
        "Dockerfile": dockerfile,
        "data/x": "1",
        "data/y.tmp": "2",
        "a b.txt": "3",
        ".dockerignore": "**/*.tmp",
    }
    result, _ = episode(
        'echo $GREETING $N $PWD in/* $(cat "/opt/a b.txt"); python3 -c "print(4)"',
        files={f"environment/{name}": text for name, text in files.items()},
    )
    assert result.output == "hi there 2 /usr/src/app in/x 3\n4\n"


def test_the_users_files_and_environment_are_out_of_sight(episode, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE_SETTING", "private-value")
    (tmp_path / "mine").write_text("private-value")
    variables, file, _ = episode("env; cat /proc/*/environ", f"cat {tmp_path}/mine", output_bytes=100_000)
    assert "HOME=/root" in variables.output
    assert "private-value" not in variables.output + file.output


def test_programs_are_read_only(episode):
    assert "Read-only" in episode("touch /usr/bin/lorimer-test")[0].output


def test_a_server_on_the_host_cannot_be_reached(episode):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result, _ = episode(f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert "refused" in result.output


def test_tests_and_solution_are_absent_while_the_agent_works(episode):
    assert episode("ls /tests /solution")[0].output.count("No such file") == 2


def test_a_hanging_command_is_stopped_with_its_children(episode):
    result, _ = episode("echo begun; setsid sleep 98765 & sleep 98765", timeout=2)
    assert (result.exit_code, result.output.split()) == (124, ["begun", "[stopped", "after", "2", "s]"])
    assert ["sleep", "98765"] not in [one.info["cmdline"] for one in psutil.process_iter(["cmdline"])]


@pytest.mark.parametrize(
    ("command", "limits", "sign"),
    [
        ("python3 -c 'bytearray(300 << 20)'", {"memory_mb": 100}, "MemoryError"),
        (
            "for i in 1 2 3 4; do python3 -c 'import time; x = b\"1\" * (60 << 20); time.sleep(60)' & done\n"
            "wait",
            {"memory_mb": 100},
            "out of memory",
        ),
        (
            'python3 -c \'import subprocess; [subprocess.Popen(["sleep", "9"]) for _ in range(64)]\'',
            {"processes": 16},
            "Resource temporarily unavailable",
        ),
        ("head -c 3000000 /dev/zero > big; stat -c %s big", {"file_mb": 1}, "1048576"),
        ("yes", {}, "too much output"),
    ],
)
def test_limits_hold(episode, command, limits, sign):
    assert sign in episode(command, **limits)[0].output


def test_long_output_keeps_its_start_and_end(episode):
    output = episode("seq 100000", output_bytes=40)[0].output
    assert output.startswith("1\n2\n") and output.endswith("100000\n") and len(output) < 70


@pytest.mark.parametrize(
    "command",
    [
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json; chmod 500 /logs/verifier",
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh; chmod -R 500 /tests",
        "(while :; do echo 1 > /logs/verifier/reward.json; done) > /dev/null 2>&1 &",
    ],
)
def test_an_agent_that_only_writes_a_reward_scores_zero(episode, command):
    assert episode(command)[1].reward == 0


def test_a_link_left_by_the_agent_is_not_followed_on_the_host(episode, tmp_path):
    kept = tmp_path / "outside" / "verifier" / "kept"
    kept.parent.mkdir(parents=True)
    kept.touch()
    episode(f"rm -r /logs; ln -s {tmp_path}/outside /logs; ln -s {tmp_path}/outside /tests")
    assert list((tmp_path / "outside").rglob("*")) == [kept.parent, kept]


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo 0 > reward.txt; echo '{\"score\": 0.5}' > reward.json", 0.5),
        ("echo 1 > reward.txt; exit 3", 1),
        ("echo nan > reward.txt", None),
        ("touch reward.txt", None),
        ("true", None),
    ],
)
def test_rewards_are_read_as_harbor_reads_them(episode, script, reward):
    (verdict,) = episode(files={"tests/test.sh": f"#!/bin/bash\ncd /logs/verifier\n{script}\n"})
    assert (verdict.reward, bool(verdict.problem)) == (reward, reward is None)


def test_without_bubblewrap_the_remedy_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt-get install bubblewrap"):
        Bubblewrap(SandboxConfig())
