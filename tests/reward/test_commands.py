"""These tests use a reward through whole commands."""

import asyncio
import json
import shutil

import pytest

import lorimer as api
from benchmarks.report.made_up import begin
from lorimer.api.doctor import check_reward
from lorimer.config.loading import load_config
from lorimer.core.errors import InputError, NonRetryableError, ScoringError
from lorimer.core.progress import Progress
from lorimer.deploy.uploads import upload_inputs
from lorimer.pipeline.context.run_context import build_context
from lorimer.reward.episode import RewardEpisode
from lorimer.reward.function.code import read_reward_code
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from lorimer.store.ledger import JOURNAL
from support.rows import make_questions, write_rows
from support.runs import read_groups, write_inputs
from support.writers import endpoint

CONFIG = """
model = "{model}"
tasks = "rows.jsonl"
rounds = 1
harness = {{ train = ["S0T0O0C0W0"], held_out = [] }}
episode = {{ max_turns = 1, reply_tokens = 8 }}
train = {{ steps = 1, tasks_per_step = 2, group_size = 2 }}
evaluation.episodes = 8

[reward]
function = "reward.py:score"
files = ["bonus.txt"]
"""
REWARD = """
from helper import read_bonus

def score(episode):
    return {"bonus": read_bonus()}
"""


def write_project(folder, model="./absent"):
    write_rows(folder / "rows.jsonl", make_questions(40))
    (folder / "reward.py").write_text(REWARD)
    (folder / "helper.py").write_text("def read_bonus():\n    return float(open('bonus.txt').read())\n")
    (folder / "bonus.txt").write_text("0.25")
    (folder / "config.toml").write_text(CONFIG.format(model=model))
    return folder / "config.toml"


def test_a_mistake_in_the_function_is_named_before_the_model_is_looked_for(lorimer, tmp_path):
    config = write_project(tmp_path)
    (tmp_path / "helper.py").write_text("read_bonus = undefined")
    result = lorimer("run", config, "--out", tmp_path / "run")
    assert result.code == 2
    assert "reward.function: reward.py:score raised NameError" in result.err
    assert 'File "helper.py", line 1' in result.err
    assert not (tmp_path / "run").exists()


def test_a_row_without_an_answer_is_named_before_the_model_is_looked_for(lorimer, tmp_path):
    config = write_project(tmp_path)
    write_rows(
        tmp_path / "rows.jsonl", [*make_questions(9), {"id": "odd", "prompt": "Why?", "answer": "So."}]
    )
    result = lorimer("run", config, "--out", tmp_path / "run", "--set", "reward.match=numeric")
    assert "1 of 10 tasks cannot be scored. The first is odd: its 'answer' is 'So.'" in result.err


def test_the_doctor_loads_the_function(tmp_path):
    config = load_config(write_project(tmp_path)).config
    assert check_reward(config) == "reward.py:score loads, and a run takes a copy of 3 files with it"
    (tmp_path / "bonus.txt").unlink()
    with pytest.raises(InputError, match=r"reward\.files names bonus\.txt, which is not in"):
        check_reward(config)


def test_an_unfinished_evaluation_refuses_another_reward(lorimer, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_project(tmp_path)
    write_rows(tmp_path / "rows.jsonl", make_questions(1))
    monkeypatch.setattr("lorimer.api.evaluation.folder.EvaluationFolder.save_reward", interrupt)
    with endpoint(lambda request: "OK") as server:
        command = (
            *("eval", "--model=policy", "--endpoint", server.url, "--harness=S0T0O0C0W0"),
            *("--tasks", tmp_path / "rows.jsonl", "--out", tmp_path / "out"),
            *("--set", f"reward.function={tmp_path}/reward.py:score", "--set", "reward.files=['bonus.txt']"),
        )
        assert lorimer(*command).code == 130
        assert lorimer(*command, "--set", "reward.seconds=5").code == 130

        (tmp_path / "helper.py").write_text("def read_bonus():\n    return 1\n")
        refused = lorimer(*command)
    assert refused.code == 2
    assert "differs in its reward;" in refused.err


@pytest.mark.slow
def test_an_oracle_s_demonstrations_are_scored_by_the_tests_alone(lorimer, tiny_model, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lorimer.pipeline.stages.warm_start._train", interrupt)
    (tmp_path / "never.py").write_text("def score(episode):\n    return 0\n")
    settings = [
        f"reward.function={tmp_path}/never.py:score",
        "warm_start.demonstrations=2",
        "evaluation.episodes=1",
    ]
    flags = [f"--set={setting}" for setting in settings]
    assert lorimer("run", write_inputs(tmp_path, tiny_model), "--out", tmp_path / "run", *flags).code == 130

    unit = Run(FolderStore(str(tmp_path / "run"))).graph.warm_start
    groups = read_groups(tmp_path / "run", unit / outputs.DEMONSTRATIONS)
    assert [group[0]["reward"] for group in groups] == [1, 1]


def test_a_function_that_has_scored_episodes_is_not_taken_to_be_broken(tmp_path, monkeypatch):
    """A resumed step runs only the episodes that were dropped, so all of its first calls may fail."""
    monkeypatch.setattr("lorimer.reward.function.scorer._RETRY_SECONDS", ())
    config = load_config(write_project(tmp_path)).config
    (tmp_path / "bonus.txt").write_text("a quarter")
    run = begin(tmp_path / "run", config)
    run.reward_code = read_reward_code(config.reward)

    async def list_errors():
        async with build_context(run, Progress())._open_scoring() as scoring:
            calls = [scoring.scorers["function"].score(RewardEpisode({}, prompt=str(n))) for n in range(8)]
            return {type(error) for error in await asyncio.gather(*calls, return_exceptions=True)}

    assert NonRetryableError in asyncio.run(list_errors())
    run.store.write(run.graph.checkpoints[0].scored_by / f"{JOURNAL}/all/episode.json", b"{}")
    assert asyncio.run(list_errors()) == {ScoringError}


@pytest.mark.long
def test_the_function_travels_to_a_cluster_with_its_modules_and_data(tmp_path, s3):
    config = load_config(write_project(tmp_path, "org/model")).config
    sent = upload_inputs(config, s3, print).reward
    assert sent.function.startswith(f"{s3}/inputs/")
    assert read_reward_code(sent) == read_reward_code(config.reward)
    assert set(read_reward_code(sent).files) == {"reward.py", "helper.py", "bonus.txt"}


@pytest.mark.slow
def test_a_script_that_holds_its_own_reward_does_not_recurse(lorimer, tmp_path):
    config = write_project(tmp_path)
    (tmp_path / "reward.py").write_text(f"import lorimer\nlorimer.run('{config}', '{tmp_path}/run')")
    assert 'if __name__ == "__main__"' in lorimer("run", config, "--out", tmp_path / "run").err


@pytest.mark.slow
def test_a_run_stops_for_a_broken_function_and_keeps_to_the_mended_one(lorimer, tiny_model, tmp_path):
    config = write_project(tmp_path, tiny_model)
    command = ("run", config, "--out", tmp_path / "run")
    (tmp_path / "bonus.txt").write_text("a quarter")
    stopped = lorimer(*command)
    assert stopped.code == 1
    assert "keeps failing" in stopped.err
    assert 'File "helper.py", line 2, in read_bonus' in stopped.err

    (tmp_path / "bonus.txt").write_text("0.25")
    assert lorimer(*command).code == 0
    run = Run(FolderStore(str(tmp_path / "run")))
    episodes = [episode for group in read_groups(tmp_path / "run", run.batch_key(1, 1)) for episode in group]
    assert [(episode["reward"], episode["parts"]) for episode in episodes] == [
        (0.25, {"function/bonus": 0.25})
    ] * 4

    (tmp_path / "bonus.txt").write_text("0.5")
    assert f"its reward function is {run.reward_config.function}" in lorimer(*command).err

    # An evaluation on the run's tasks has the run's own copy, unless it is given another.
    evaluate = ("eval", "--model", tiny_model, "--tasks", tmp_path / "run", "--harness", "S0T0O0C0W0")
    evaluate += ("--set", "episode.reply_tokens=4", "--set", "episode.max_turns=1")
    edited = f"reward.function={tmp_path}/reward.py:score"
    assert lorimer(*evaluate, "--out", tmp_path / "own", "--trust-reward").code == 0
    assert lorimer(*evaluate, "--out", tmp_path / "edited", "--set", edited).code == 0
    assert read_groups(tmp_path / "own", "episodes.json")[0][0]["reward"] == 0.25
    assert read_groups(tmp_path / "edited", "episodes.json")[0][0]["reward"] == 0.5
    compared = lorimer("compare", tmp_path / "own", tmp_path / "edited")
    assert "the reward was reward.py:score" in compared.out + compared.err

    shutil.rmtree(tmp_path / "run/reward")
    copy = tmp_path / "copy"
    copy.mkdir()
    assert api.run(write_project(copy, tiny_model), tmp_path / "run", quiet=True).evaluations
    assert Run(run.store).reward_code.files["bonus.txt"] == b"0.25"


@pytest.mark.slow
def test_a_series_says_when_its_reward_has_changed(lorimer, tiny_model, tmp_path):
    config = write_project(tmp_path, tiny_model)
    assert lorimer("run", config, "--out", tmp_path / "week-1", "--set", "series=sums").code == 0
    (tmp_path / "bonus.txt").write_text("0.5")
    second = lorimer("run", config, "--out", tmp_path / "week-2", "--set", "series=sums")

    assert "the series' reward was reward.py:score" in second.err
    first_event, second_event = json.loads((tmp_path / "sums.series/state.json").read_text())["history"]
    assert "new reward" not in first_event["text"]
    assert "new reward" in second_event["text"]
    assert second_event["kind"] == "kept"  # Scored again, the champion has the higher reward too.
