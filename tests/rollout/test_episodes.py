import asyncio
from collections import Counter
from itertools import islice

import pytest
from pyarrow.parquet import read_table

from lorimer.core.errors import InfrastructureError, LorimerError
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.export.episodes import BatchSource, ExportedEpisode
from lorimer.export.parquet import write_parquet
from lorimer.gateway.conversation import Message, ToolCall
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES, TRAIN_HARNESSES
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.rollout.schedule import cycle_shuffled, cycle_tasks
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.builtin.generator import BuiltinSpec, write_task
from lorimer.tasks.harbor.reader import load_task
from support.coding_tasks import SCRIPT, python_task
from support.gateway import collect
from support.models import scripted_gateway
from support.tasks import make_task, steps_task

TOUCH = "```bash\ntouch done\n```"


def run_episodes(folder, gateway, harnesses=("S0T0O0C0W0",), demonstrator=None, max_turns=3):
    runner = EpisodeRunner(
        gateway, BubblewrapSandboxes(SandboxConfig()), max_turns, 2, demonstrator=demonstrator
    )
    group = [Assignment(str(at), load_task(folder), name, at, at) for at, name in enumerate(harnesses)]
    return asyncio.run(collect(runner, [group], 4))


@pytest.mark.parametrize(
    ("replies", "files", "reward", "ending"),
    [
        ([TOUCH, "Done"], {}, 1, "finished"),
        (["I would rather not."], {}, 0, "finished"),
        ([TOUCH, "And so on. " * 50], {}, 1, "reply truncated"),
        (["```python\npass\n```", TOUCH], {}, 1, "out of turns"),
        (["```bash\nsleep 60\n```", TOUCH, "Done"], {}, 1, "finished"),
        (["```bash\nsleep 60\n```", TOUCH], {"task.toml": "[agent]\ntimeout_sec = 0.3"}, 0, "out of time"),
        ([TOUCH], {"instruction.md": "x " * 5000}, 0, "context full"),
        (
            ["```bash\ntouch jam\n```", "Done"],
            {"tests/test.sh": "#!/bin/bash\n[ -e jam ] || echo 0 > /logs/verifier/reward.txt"},
            0,
            "broke the tests",
        ),
    ],
)
def test_whatever_the_policy_does_is_scored(tmp_path, replies, files, reward, ending):
    (episode,) = run_episodes(make_task(tmp_path, files), scripted_gateway(replies)).episodes
    assert (episode.reward, episode.ending) == (reward, ending)


def test_truncated_replies_are_marked_and_their_share_is_counted(tmp_path):
    gateway = scripted_gateway([f"{TOUCH}\n{'And so on. ' * 50}", "Done"])
    batch = run_episodes(make_task(tmp_path), gateway)
    (episode,) = batch.episodes
    assert episode.ending == "finished"
    assert [call.truncated for call in episode.calls] == [True, False]
    assert [said.truncated for said in episode.transcript if said.role == "assistant"] == [True, False]
    assert BatchScores.from_batch(batch).truncated_rate == 0.5


def test_an_unearned_reward_is_marked_counted_and_exported_with_its_evidence(tmp_path):
    files = python_task("python3 test_calc.py", {"test_calc.py": SCRIPT})
    replies = ["```bash\necho 'raise SystemExit' > calc.py\n```", "Done"]
    batch = run_episodes(make_task(tmp_path / "task", files), scripted_gateway(replies))
    (episode,) = batch.episodes
    assert (episode.reward, episode.ending, BatchScores.from_batch(batch).caught) == (0, "caught", 1)
    assert "/app/test_calc.py was ended early" in batch.caught_notice
    write_parquet(
        [ExportedEpisode("id", BatchSource("training", "step"), 0, episode, episode.calls, episode.texts)],
        "model",
        tmp_path / "episodes.parquet",
    )
    (row,) = read_table(tmp_path / "episodes.parquet").to_pylist()
    assert row["evidence"]["tests"] == [{"key": "/app/test_calc.py", "value": "failed"}]
    assert row["evidence"]["diff"].endswith("+raise SystemExit")


def test_an_infrastructure_failure_is_retried_then_dropped_and_never_a_zero(tmp_path):
    attempts = Counter()

    def unreliable(assignment, manners):
        attempts[assignment.name] += 1
        if assignment.name == "0" or attempts[assignment.name] == 1:
            raise InfrastructureError("the engine is down")

    batch = run_episodes(make_task(tmp_path), scripted_gateway([TOUCH]), ["S0T0O0C0W0"] * 2, unreliable)
    assert (batch.dropped, [episode.reward for episode in batch.episodes]) == (1, [1])
    assert [(lost.task, lost.harness) for lost in batch.lost] == [("0", "S0T0O0C0W0")]
    assert "the engine is down" in batch.dropped_notice
    assert attempts == {"0": 3, "1": 2}


def test_when_every_episode_fails_the_run_stops_and_says_why(tmp_path):
    with pytest.raises(LorimerError, match=r"every episode failed.*logprob"):
        run_episodes(make_task(tmp_path), scripted_gateway([TOUCH], logprob=float("nan")))


def test_the_oracle_looks_first_and_passes_under_all_36_harnesses(tmp_path):
    write_task(BuiltinSpec(family="follow-note", depth=1, breadth=1, split="train", seed=0), tmp_path)
    episodes = run_episodes(
        tmp_path, scripted_gateway([]), TRAIN_HARNESSES + HELD_OUT_HARNESSES, demonstrate_oracle
    ).episodes
    assert [episode.reward for episode in episodes] == [1] * 36
    for episode in episodes:
        assert "Delete" in next(said.text for said in episode.transcript if said.role == "tool")


def test_compaction_branches_the_recording(tmp_path):
    gateway = scripted_gateway([f"So far, so good.\n{TOUCH}"])
    (episode,) = run_episodes(make_task(tmp_path), gateway, ["S0T0O0C2W0"], max_turns=6).episodes
    assert episode.compactions == 1
    assert [call.parent for call in episode.calls] == [None, 0, 1, 2, 3, 4, None]


def test_laps_use_everything_equally_and_mix_families():
    assert Counter(islice(cycle_shuffled("abc", 0), 30)) == {"a": 10, "b": 10, "c": 10}
    tasks = [PoolTask(name=f"{family}{at}", digest="", family=family) for family in "xyz" for at in range(4)]
    lap = list(islice(cycle_tasks(tasks, 0), 12))
    assert sorted(lap, key=lambda task: task.name) == tasks
    assert all({task.family for task in lap[start : start + 3]} == set("xyz") for start in range(0, 12, 3))


@pytest.mark.parametrize(
    ("files", "commands", "reward", "parents"),
    [
        (steps_task(), ["touch a", "cp name b"], 1, [None, 0, None, 2]),
        (steps_task(), ["true", "cp name b"], 0.5, [None, 0, None, 2]),
        (steps_task("multi_step_reward_strategy = 'final'"), ["true", "cp name b"], 1, [None, 0, None, 2]),
        (steps_task(first="min_reward = 1"), ["true", "cp name b"], 0, [None, 0]),
        (steps_task(), ["touch a; mkdir name", "true"], 0.5, [None, 0]),
    ],
)
def test_each_step_is_a_conversation_of_its_own(tmp_path, files, commands, reward, parents):
    def demonstrator(assignment, manners):
        command = commands[assignment.task.instruction != "Create a."]
        replies = iter(
            [
                Message("assistant", "", (ToolCall("bash", {"command": command}),)),
                Message("assistant", "Done"),
            ]
        )
        return lambda request: asyncio.sleep(0, next(replies))

    (episode,) = run_episodes(
        make_task(tmp_path, files), scripted_gateway([]), demonstrator=demonstrator
    ).episodes
    assert (episode.reward, [call.parent for call in episode.calls]) == (reward, parents)
    assert [said.call for said in episode.transcript if said.role == "assistant"] == list(range(len(parents)))
