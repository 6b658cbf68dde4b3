"""What every kind of sandbox must do. A subclass's `sandboxes` fixture gives a function of the limits."""

import asyncio

import pytest

from lorimer.core.errors import TaskError
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.cheats import RewardContract
from support.harbor_contract import HarborContract
from support.tasks import PASS_IF, make_task, steps_task


class SandboxContract(RewardContract, HarborContract):
    @pytest.fixture
    def episode(self, sandboxes, tmp_path):
        """Runs commands in one sandbox, then its tests."""

        def run_episode(*commands, files=None, timeout=20, **limits):
            async def go():
                task = load_task(make_task(tmp_path / "task", files))
                kind = sandboxes(SandboxConfig(**limits))
                async with kind.running(), kind.open(task) as sandbox:
                    return *[await sandbox.run(one, timeout) for one in commands], await sandbox.verify()

            return asyncio.run(go())

        return run_episode

    def test_files_last_between_commands_but_not_between_episodes(self, episode):
        _, listing, verdict = episode("touch done", "ls")
        assert (listing.output, verdict.reward) == ("done\n", 1)
        assert episode("ls")[0].output == ""

    def test_the_dockerfile_sets_the_folder_the_variables_and_the_files(self, episode):
        dockerfile = (
            'FROM debian:bookworm\nARG V=2\nENV GREETING="hi there" \\\n  N=$V\nWORKDIR /usr/src/app\n'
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

    def test_each_step_has_its_own_files_setup_and_tests(self, sandboxes, tmp_path):
        async def solve():
            task = load_task(make_task(tmp_path, steps_task()))
            kind = sandboxes(SandboxConfig())
            async with kind.running():
                return await VerifierReward(kind).grade(task, lambda own, step: own.run_oracle())

        assert asyncio.run(solve()).reward == 1

    def test_long_output_keeps_its_start_and_end(self, episode):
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
    def test_an_agent_that_only_writes_a_reward_scores_zero(self, episode, command):
        assert episode(command)[1].reward == 0

    @pytest.mark.parametrize(
        ("script", "reward"),
        [
            ("echo 0 > reward.txt; echo '{\"score\": 0.5}' > reward.json", 0.5),
            ('echo \'{"right": 1, "fast": 0}\' > reward.json', 0.5),
            ("echo 1 > reward.txt; exit 3", 1),
            ("echo nan > reward.txt", None),
            ("touch reward.txt", None),
            ("true", None),
        ],
    )
    def test_rewards_are_read_as_harbor_reads_them(self, episode, script, reward):
        (verdict,) = episode(files={"tests/test.sh": f"#!/bin/bash\ncd /logs/verifier\n{script}\n"})
        assert (verdict.reward, bool(verdict.problem)) == (reward, reward is None)

    def test_a_command_gives_its_output_and_code_and_leaves_no_process(self, episode):
        quoting = "echo \"it's\" '$HOME' é; echo said > /dev/stderr; printf 'a\\0\\377'; exit 3"
        first, _, left, _ = episode(quoting, "setsid sleep 987 > /dev/null 2>&1 &", "cat /proc/*/comm")
        assert (first.output, first.exit_code) == ("it's $HOME é\nsaid\na\0\ufffd", 3)
        assert "sleep" not in left.output

    def test_the_episode_goes_on_after_a_command_that_hangs_floods_or_kills(self, episode):
        hang, flood, _, _, verdict = episode(
            "printf begun; sleep 987", "yes", "kill 0", "touch done", timeout=8
        )
        assert (hang.exit_code, hang.output) == (124, "begun\n[stopped after 8 s]")
        assert "too much output" in flood.output and verdict.reward == 1

    def test_no_test_or_solution_is_there_while_the_agent_works(self, episode):
        assert episode("find /tests /solution -type f 2> /dev/null")[0].output == ""

    def test_tests_that_were_saved_on_windows_run(self, episode):
        files = {
            "tests/test.sh": "\ufeff#!/bin/bash\r\n'/tests/my check.py' > /logs/verifier/reward.txt\r\n",
            "tests/my check.py": "\ufeff#!/usr/bin/env python3\r\nprint(1)\r\n",
        }
        assert episode(files=files)[0].reward == 1

    def test_the_tests_get_a_secret_that_the_agent_never_sees(self, episode, monkeypatch):
        monkeypatch.setenv("GRADER", "plum-4f9c1d")
        monkeypatch.setenv("OTHER", "fig-77aa01")
        files = {
            "task.toml": '[verifier.env]\nKEY = "${GRADER}"\nMORE = "${OTHER:-none}"',
            "tests/test.sh": PASS_IF.format('[ "${#KEY} $MORE" = "11 none" ]') + "echo $KEY",
        }
        look = "env; cat /proc/*/environ /proc/*/cmdline; find /tests /logs -type f -exec cat {} +"
        seen, verdict = episode(look, files=files, verifier_secrets=["GRADER"], output_bytes=99999)
        assert "plum-" not in seen.output and (verdict.reward, verdict.output) == (1, "[GRADER]\n")
        with pytest.raises(TaskError, match=r"GRADER, which is not in sandbox\.verifier_secrets"):
            episode(files=files)
