"""These tests run reward functions in real worker processes."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InputError, NonRetryableError, ScoringError
from lorimer.reward.checks import load_function
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function.code import read_reward_code
from lorimer.reward.function.returned import BadReturnValue, read_returned
from lorimer.reward.function.scorer import open_function
from lorimer.reward.settings import RewardConfig


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr("lorimer.reward.function.scorer._RETRY_SECONDS", (0, 0))


def write_function(folder, source, beside=None, **settings):
    for name, text in {"reward.py": textwrap.dedent(source), **(beside or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return RewardConfig(function=f"{folder}/reward.py:score", **settings)


def score_all(config, rows):
    """Score an episode of each row at once. Return each one's score or error."""

    async def main():
        async with open_function(read_reward_code(config), config) as scorer:
            episodes = [RewardEpisode(row, prompt=str(row)) for row in rows]
            return await asyncio.gather(*map(scorer.score, episodes), return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("returned", "value", "parts"),
    [
        (True, 1, {}),
        (-2.5, -2.5, {}),
        ({"right": 1, "short": 0.25}, 1.25, {"right": 1, "short": 0.25}),
        ({"reward": 0.5, "rows": 40, "explanation": "Close."}, 0.5, {"rows": 40}),
    ],
)
def test_parts_are_summed_unless_one_is_named_reward(returned, value, parts):
    score = read_returned(returned)
    assert (score["value"], score.get("parts", {})) == (value, parts)


@pytest.mark.parametrize(
    "returned",
    [None, float("nan"), float("inf"), 10**400, "1", [1], 1j, {}, {"a": None}, {1: 1}, {"a": {"b": 1}}],
)
def test_what_is_no_score_is_refused(returned):
    with pytest.raises(BadReturnValue):
        read_returned(returned)


def test_a_function_runs_with_its_modules_and_data_but_without_heavy_imports(tmp_path, capfd):
    source = """
        import asyncio, sys
        from lorimer import RewardEpisode

        def score(episode: RewardEpisode):
            from helpers.text import BONUS
            print("scoring")
            asyncio.run(asyncio.sleep(0))
            heavy = {"torch", "numpy", "pydantic"} & set(sys.modules)
            data = int(open("data/n").read())
            return {"row": episode["task"]["x"] + BONUS, "data": data, "heavy": len(heavy)}
    """
    beside = {
        "helpers/__init__.py": "",
        "helpers/text.py": "from .deep import BONUS",
        "helpers/deep.py": "BONUS = 10",
        "data/n": "3",
        "agent.py": "",
        ".env": "",
    }
    config = write_function(tmp_path, source, beside, files=["data/"])
    (tmp_path / "data/empty").mkdir()
    assert set(read_reward_code(config).files) == {"reward.py", *beside} - {"agent.py", ".env"}
    (score,) = score_all(config, [{"x": 1}])
    assert score.parts == {"row": 11, "data": 3, "heavy": 0}
    assert capfd.readouterr() == ("", "scoring\n")


def test_the_fingerprint_follows_the_code_but_not_its_folder(tmp_path):
    def fingerprint(folder, helper):
        config = write_function(tmp_path / folder, "import helper", {"helper.py": helper, "other.py": folder})
        return read_reward_code(config).fingerprint

    assert fingerprint("a", "X = 1") == fingerprint("b", "X = 1") != fingerprint("c", "X = 2")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(episode)\n  pass", r'(?s)SyntaxError.*File "reward.py", line 1'),
        ("import no_such_module", "(?s)No module named 'no_such_module'.*installed where Lorimer runs"),
        ("def scores(episode): pass", "is not in that file; did you mean scores"),
        ("def score(prompt, completion): pass", r"takes \(prompt, completion\), but it is called with one"),
        ("score = 1", "is not a function"),
        ("open('key.txt')", "reward.files"),
        ("import os; os._exit(3)", "exit code 3"),
    ],
)
def test_a_mistake_in_the_file_is_named_on_loading(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        load_function(write_function(tmp_path, source), print)


def test_a_file_that_the_code_names_but_that_would_stay_behind_gets_a_warning(tmp_path):
    config = write_function(tmp_path, "def score(episode): return open('shop.db')", {"shop.db": ""})
    warnings = []
    load_function(config, warnings.append)
    assert "names shop.db" in warnings[0]


@pytest.mark.parametrize(
    ("kind", "statement", "message"),
    [
        ("def", "1 / 0", 'File "reward.py", line 4, in score'),
        ("async def", "sys.exit(0)", "raised SystemExit"),
        ("def", "return None", "returned None"),
        ("def", "os._exit(0)", "ended its process with the exit code 0"),
        ("def", "os.kill(os.getpid(), 9)", "signal 9"),
        ("def", "while True: pass", 'File "reward.py", line 4 in score'),
        ("def", "re.match('(a+)+$', 'a' * 99 + 'b')", "was stopped after 0.3 s"),
        ("async def", "await asyncio.sleep(99)", 'File "reward.py", line 4, in score'),
        ("async def", "await asyncio.sleep(0); time.sleep(99)", "was stopped after 0.3 s"),
    ],
)
def test_a_failure_is_an_error_that_says_where_and_spares_other_episodes(tmp_path, kind, statement, message):
    source = f"""import asyncio, os, re, sys, time
{kind} score(episode):
    if episode.task["is_bad"]:
        {statement}
    return 1
"""
    rows = [{"is_bad": False}, {"is_bad": True}, {"is_bad": False}]
    before, failure, after = score_all(write_function(tmp_path, source, seconds=0.3), rows)
    assert isinstance(failure, ScoringError)
    assert message in str(failure)
    assert (before.value, after.value) == (1, 1)


def test_a_passing_failure_is_retried(tmp_path):
    source = """
        results = iter([None, None, 0.5])
        def score(episode):
            return next(results)
    """
    assert score_all(write_function(tmp_path, source), [{}])[0].value == 0.5


def test_a_function_that_always_fails_stops_the_run_but_one_bad_row_does_not(tmp_path):
    config = write_function(tmp_path, "def score(episode): return episode.task['missing']")
    assert {type(error) for error in score_all(config, [{}] * 16)} == {ScoringError}

    last = score_all(config, [{"row": number} for number in range(8)])
    (stop,) = [error for error in last if isinstance(error, NonRetryableError)]
    assert "KeyError: 'missing'" in str(stop)


def test_512_episodes_do_not_wait_for_one_slow_call(tmp_path):
    # The first call returns only once the last has been made.
    source = f"""
        import pathlib, time
        last = pathlib.Path("{tmp_path}/last")
        def score(episode):
            if episode.task["number"] == 511:
                last.touch()
            while episode.task["number"] == 0 and not last.exists():
                time.sleep(0.01)
            return episode.task["number"]
    """
    scores = score_all(write_function(tmp_path, source), [{"number": number} for number in range(512)])
    assert [score.value for score in scores] == list(range(512))


def test_async_calls_wait_together_in_one_process(tmp_path):
    source = """
        import asyncio
        barrier = asyncio.Barrier(512)
        async def score(episode):
            return await barrier.wait()
    """
    scores = score_all(write_function(tmp_path, source, workers=1), [{}] * 512)
    assert sorted(score.value for score in scores) == list(range(512))


def test_a_traceback_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_API_KEY", "a-made-up-key-for-this-test")
    source = "import os\ndef score(episode): raise ValueError(os.environ['GRADER_API_KEY'])"
    (failure,) = score_all(write_function(tmp_path, source), [{}])
    assert "ValueError: [GRADER_API_KEY]" in str(failure)


def wait_for_end(pid):
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_what_a_function_has_started_ends_with_its_worker(tmp_path):
    source = "import subprocess\ndef score(episode): return subprocess.Popen(['sleep', '99']).pid"
    (score,) = score_all(write_function(tmp_path, source), [{}])
    wait_for_end(int(score.value))


@pytest.mark.slow
def test_a_hung_worker_ends_although_lorimer_was_killed(tmp_path):
    source = "import os\ndef score(episode):\n  print(os.getpid())\n  while True: pass"
    config = write_function(tmp_path, source, seconds=2)
    program = f"from test_function import *; score_all(RewardConfig(**{config.model_dump()}), [{{}}])"
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE) as lorimer:
        worker = int(lorimer.stderr.readline())
        lorimer.send_signal(signal.SIGKILL)
        wait_for_end(worker)


@pytest.mark.slow
def test_a_function_that_always_hangs_is_found_out_before_every_episode_has_been_tried(tmp_path):
    source = f"""
        import time
        def score(episode):
            open("{tmp_path}/called-" + episode.prompt, "w")
            time.sleep(99)
    """
    config = write_function(tmp_path, source, seconds=0.1, workers=4)

    async def main():
        async with open_function(read_reward_code(config), config) as scorer:

            async def score(number):
                with suppress(ScoringError):
                    await scorer.score(RewardEpisode({}, prompt=str(number)))

            await gather_or_cancel(map(score, range(512)))

    with pytest.raises(NonRetryableError, match="was stopped after"):
        asyncio.run(main())
    assert len(list(tmp_path.glob("called-*"))) < 20
