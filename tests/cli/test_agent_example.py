"""The example that `lorimer init --agent` writes."""

import runpy
import sqlite3

import pytest

from lorimer.config.loading import load_config
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.reward.episode import RewardEpisode
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.example import (
    assert_tiny_run_used_every_part,
    evaluate_scripted,
    read_questions,
    shrink_for_tiny_model,
    solve,
    write_query,
)
from support.harnesses import fenced


@pytest.fixture
def project(lorimer, tmp_path):
    assert lorimer("init", "--agent", tmp_path / "my agent").code == 0
    return tmp_path / "my agent"


def run_example(lorimer, project, settings):
    flags = [f"--set={setting}" for setting in settings]
    result = lorimer("run", project / "lorimer.toml", "--out", project / "run", *flags)
    assert result.code == 0, result.err
    return Run(open_store(str(project / "run")))


def test_the_config_finds_its_files_from_another_folder_and_uses_only_the_agent(project):
    config = load_config(project / "lorimer.toml").config
    harnesses = resolve_harnesses(config.harness, config.seed)

    assert config.tasks == str(project / "questions.jsonl")
    assert config.rows.shared_files == str(project / "shop.sql")
    assert config.reward.function == f"{project}/reward.py:score"
    assert (harnesses.train, harnesses.held_out) == (["agent.py"], [])


@pytest.mark.parametrize("name", ["agent.py", "reward.py", "shop.sql", "questions.jsonl", "lorimer.toml"])
def test_nothing_is_written_beside_a_file_that_would_be_replaced(lorimer, tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = lorimer("init", "--agent", tmp_path)
    assert result.code == 2
    assert name in result.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_answers_are_right_and_no_held_out_product_is_trained_on(project):
    database = sqlite3.connect(":memory:")
    database.executescript((project / "shop.sql").read_text())
    products = {"train": set(), "held-out": set()}
    for question in read_questions(project):
        assert database.execute(write_query(question)).fetchall() == [(question["answer"],)]
        products[question["split"]].add(question["id"].split("-")[0])

    assert (len(products["train"]), len(products["held-out"])) == (32, 16)
    assert products["train"].isdisjoint(products["held-out"])


@pytest.mark.parametrize(
    ("output", "final_answer", "reward"),
    [
        ("Result: 47", "It costs $47.00.", 1),
        ("Result: lamp, 47", "", 0.5),
        ("Result: 47", "It is 46, 47 or 48.", 0.5),
        ("Result: 47", "It is 147.", 0.5),
        ("Result: lamp, 47, 12, 80", "47", 0.1),
        ("No rows.", "47", 0),
        ('Error: near "47": syntax error', "47", 0),
    ],
)
def test_only_an_answer_that_a_query_found_earns_the_whole_reward(project, output, final_answer, reward):
    score = runpy.run_path(str(project / "reward.py"))["score"]
    episode = RewardEpisode({"answer": 47}, [{"role": "tool", "content": output}], final_answer)
    assert sum(score(episode).values()) == reward


def test_the_agent_survives_bad_calls_and_a_right_query_passes(project, tiny_model):
    question = read_questions(project)[0]
    bad_calls = iter([fenced("python", "1"), fenced("sql", "DROP TABLE products; x"), fenced("schema", "")])

    def reply(prompt):
        return next(bad_calls, None) or solve(question)(prompt)

    score, engine = evaluate_scripted(project, tiny_model, [question], reply)

    assert (score.episodes, score.passed) == (1, 1)
    for output in ("Error: call sql", "Error: You can only execute one statement", "CREATE TABLE products"):
        assert output in engine.text(-1)


@pytest.mark.slow
def test_a_tiny_model_trains_in_it(lorimer, project, tmp_path):
    """tests/cluster runs the same as a pipeline."""
    settings = shrink_for_tiny_model(project, tmp_path / "model")
    assert_tiny_run_used_every_part(run_example(lorimer, project, settings))


@pytest.mark.slow
def test_its_real_model_gets_a_gradient_from_the_first_step(lorimer, project):
    run = run_example(lorimer, project, ["train.steps=1", "evaluation.episodes=4"])

    (scores,) = run.load_round_scores(1)
    assert len({episode.reward for episode in scores.episodes}) > 1
    assert not any(episode.ending.startswith("harness exited") for episode in scores.episodes)
    (step,) = run.load_step_metrics(run.graph.unit("train", 1))
    assert step.gradient_norm > 0
