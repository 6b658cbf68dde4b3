"""A reward that never reaches 1, in every place that shows a pass rate."""

import json
import statistics

import pytest
from mlflow import MlflowClient
from pyarrow.parquet import read_table

from benchmarks.report.made_up import MadeUp
from lorimer.api.stage_outputs import OUTPUTS
from lorimer.config.whole import Config
from lorimer.core.errors import NonRetryableError
from lorimer.pipeline.loop.flat_rewards import check_rewards_vary
from lorimer.pipeline.publishing.model_card import build_card, render_card_page
from lorimer.runs.tracking.run_log import RunLog
from support.rows import write_rows
from support.runs import packed_in
from support.writers import endpoint

REWARD = """
def score(episode):
    return {"correct": 0.6 * (episode.task["answer"] in episode.final_answer), "length": -0.1}
"""


class Shaped(MadeUp):
    def _episode(self, task, harness, skill):
        episode = super()._episode(task, harness, skill)
        parts = {"function/correct": 0.6 * episode.reward, "function/length": -0.1}
        return episode.model_copy(update={"reward": sum(parts.values()), "parts": parts})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = Config(
        model="m",
        rounds=1,
        builtin={"count": 4, "held_out": 40},
        train={"steps": 1, "tasks_per_step": 2},
        evaluation={"episodes": 80},
    )
    return Shaped(tmp_path_factory.mktemp("run"), config).fill()


def find_row(text, start):
    return next(" ".join(line.split()) for line in text.splitlines() if line.strip().startswith(start))


def average(episodes):
    return statistics.fmean(episode.reward for episode in episodes)


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def test_status_and_compare_show_the_mean_reward_and_its_parts(lorimer, run):
    seen = run.load_held_out_scores()["round-1"].for_harnesses(run.seen_harnesses).episodes
    status = lorimer("status", run.location).out
    assert "Mean reward on held-out tasks" in status and "%" not in status.replace("95%", "")
    assert find_row(status, "round-1").startswith(f"round-1 {average(seen):.2f} (")
    assert find_row(status, "function/length").startswith("function/length base -0.10")

    row = lorimer("status", run.location, "--json").json()["evaluations"][0]
    assert row["passed"] == 0 and row["reward"] == pytest.approx(sum(row["parts"].values()))

    models = (f"{run.location}@base", run.location)
    overall = lorimer("compare", *models, "--json").json()["comparisons"][0]
    assert (overall["measure"], overall["verdict"]) == ("mean reward", "better")
    assert overall["parts"]["function/correct"]["change"]["value"] == pytest.approx(
        overall["change"]["value"]
    )
    table = lorimer("compare", *models).out
    assert f"{overall['before']:.2f} {overall['after']:.2f} +0." in find_row(table, "all harnesses")
    assert f"{overall['before'] + 0.1:.2f}" in find_row(table, "function/correct") and "%" not in table


class AlwaysZero(MadeUp):
    def _episode(self, task, harness, skill):
        return super()._episode(task, harness, skill).model_copy(update={"reward": 0.0})


def test_a_function_that_always_gives_zero_is_not_reported_as_failed_tests(tmp_path):
    train = {"steps": 1, "tasks_per_step": 2, "flat_steps": 1}
    small = {"builtin": {"count": 4, "held_out": 2}, "evaluation": {"episodes": 2}}
    config = Config(model="m", rounds=1, train=train, reward={"function": "reward.py:score"}, **small)
    with pytest.raises(NonRetryableError, match=r"mean reward 0\.00\. Check that the reward"):
        check_rewards_vary(AlwaysZero(tmp_path, config).fill(), 1, 1)


def test_the_orchestrators_metrics_and_the_model_card_show_them(run):
    base, last = (average(scores.episodes) for scores in run.load_held_out_scores().values())
    metrics = OUTPUTS["metrics"](run, 0)
    assert (metrics["base_reward"], metrics["reward"]) == pytest.approx((base, last), abs=1e-4)
    assert metrics["parts/function/length"] == -0.1 and metrics["pass@1"] == 0

    page = render_card_page(run, build_card(run, run.graph.checkpoints[-1]), None)
    assert "## Mean reward on held-out tasks" in page and "| 0/" not in page
    assert f"| `function/correct` | {base + 0.1:.2f} | {last + 0.1:.2f} |" in page


@pytest.mark.slow
def test_mlflow_has_them(run, tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    RunLog(run, uri, lambda run: "").update()
    client = MlflowClient(uri)
    (logged,) = client.search_runs(
        [client.get_experiment_by_name(run.config.tracking.experiment).experiment_id]
    )
    metrics = logged.data.metrics
    last = run.load_held_out_scores()["round-1"]
    assert (
        metrics["held_out/reward_low"] < metrics["held_out/reward"] == pytest.approx(average(last.episodes))
    )
    assert metrics["held_out/parts/function_length"] == metrics["train/parts/function_length"] == -0.1
    harness = last.harnesses[0]
    assert metrics[f"by_harness/{harness}"] == pytest.approx(average(last.for_harnesses([harness]).episodes))


def test_an_evaluation_shows_exports_and_explains_them(lorimer, tmp_path):
    rows = [
        {"prompt": f"Name city {number}.", "answer": city} for number, city in enumerate(["Oslo", "Lima"])
    ]
    write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "reward.py").write_text(REWARD)
    out = tmp_path / "out"
    with endpoint(lambda request: "It is Oslo.") as server:
        result = lorimer(
            *("eval", "--model", "big", "--endpoint", f"http://127.0.0.1:{server.server_port}/v1"),
            *("--tasks", tmp_path / "rows.jsonl", "--harness", "S0T0O0C0W0", "--out", out),
            *("--set", f"reward.function={tmp_path}/reward.py:score"),
        )
    assert find_row(result.out, "S0T0O0C0W0").startswith("S0T0O0C0W0 no 2 0 0.20 (")
    assert find_row(result.out, "function/correct").startswith("function/correct S0T0O0C0W0 0.30 (")
    assert "pass@1" not in result.out

    lorimer("export", out, "--format=parquet", "--out", tmp_path / "all.parquet")
    best = max(read_table(tmp_path / "all.parquet").to_pylist(), key=lambda row: row["reward"])
    parts = {pair["key"]: pair["value"] for pair in best["parts"]}
    scores = {pair["key"]: pair["value"] for pair in best["evidence"]["scores"]}
    assert parts == {"function/correct": 0.6, "function/length": -0.1}
    assert scores["function"]["value"] == best["reward"] == 0.5
    lorimer("export", out, "--format=atif", "--out", tmp_path / "atif")
    trajectory = json.loads((tmp_path / "atif" / f"{best['id']}.json").read_text())
    assert trajectory["extra"]["parts"] == parts
    assert trajectory["agent"]["tool_definitions"] == server.requests[-1]["tools"]

    worst = min(packed_in(out / "report.html", "episodes"), key=lambda episode: episode["reward"])
    assert worst["evidence"]["task_fields"] == [["answer", ["Lima"]]]
    assert worst["evidence"]["final_answer"] == ["It is Oslo."]
