import shutil

import pytest
from mlflow import MlflowClient
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.models import save_tiny_model
from support.runs import packed_in, read_json, snapshot
from support.tasks import make_task


def test_a_run_ends_with_a_summary_a_model_and_a_table(finished):
    run, result = finished
    summary = read_json(run / "summary.json")
    sides = [("S0T0O0C0W0", True, 3), ("S1T0O1C1W0", True, 3), ("S2T0O2C0W0", False, 6)]
    assert summary["format"] == 1
    assert [tuple(row.values())[:4] for row in summary["evaluations"]] == [
        (checkpoint, *side) for checkpoint in ("base", "warm-start", "round-1", "round-2") for side in sides
    ]
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.hidden_size == 48
    assert AutoTokenizer.from_pretrained(run / "model").chat_template
    for shown in ("RL's gain over warm-start", str(run / "report.html"), str(run / "model")):
        assert shown in result.out
    assert "left]" in result.err


def test_every_step_trains_on_policy_and_each_round_moves_the_weights(finished):
    run, _ = finished
    updates = [read_json(path) for path in run.glob("round-*/train/update-*.json")]
    assert len(updates) == 6 and max(update["logprob_gap"] for update in updates) < 1e-3
    assert len({path.read_bytes() for path in run.glob("*/*/model/model.safetensors")}) == 3


def test_each_batch_is_its_own_steps_groups_from_the_newest_weights(finished):
    run = Run(open_store(str(finished[0])))
    batches = [scores for number in (1, 2) for scores in run.load_round_scores(number)]
    assert [scores.slots for scores in batches] == [[0, 1], [2, 3], [4, 5]] * 2
    assert [scores.versions for scores in batches] == [[version] for version in range(6)]
    assert not any(scores.waiting_seconds for scores in batches)
    assert not list(finished[0].glob("round-*/rollout/.*"))


def test_held_out_tasks_and_harnesses_never_reach_training(finished):
    run, _ = finished
    (held_out,) = read_json(run / "prepare/tasks/split.json")["held_out"]
    files = [*run.glob("round-*/rollout/batch-*.json"), run / "prepare/warm-start/demonstrations.json"]
    episodes = [episode for file in files for group in read_json(file)["groups"] for episode in group]
    assert {episode["task"][0] for episode in episodes} == set("abcd") - {held_out["name"]}
    assert {episode["harness"] for episode in episodes} == {"S0T0O0C0W0", "S1T0O1C1W0"}


def test_a_task_meets_the_other_harness_on_the_next_step(finished):
    for folder in (finished[0] / "round-1", finished[0] / "round-2"):
        first, second, _ = (read_json(file)["groups"] for file in sorted(folder.glob("rollout/batch-*.json")))
        for one, other in zip(first, second, strict=True):
            (before,), (after,) = (
                {(each["task"], each["harness"]) for each in group} for group in (one, other)
            )
            assert before[0] == after[0] and before[1] != after[1]


def test_the_report_holds_the_runs_own_episodes_and_counts_their_tokens(finished):
    run = finished[0]
    shown = [one for one in packed_in(run / "report.html", "episodes") if one["source"] == "round-2"]
    stored = Run(open_store(str(run))).load_batch("round-2/evaluate/episodes.json").episodes

    def read_shown(episode):
        reply = episode["messages"][2]
        text = "".join(reply["text"])
        return text, ("".join(reply["written"]) or text).strip(), episode["input_tokens"]

    def read_stored(episode):
        reply = episode.transcript[2]
        return reply.text, (reply.written or reply.text).strip(), sum(map(len, episode.prompts()))

    assert sorted(map(read_shown, shown)) == sorted(map(read_stored, stored))


def test_the_run_names_broken_tasks_and_trains_on_rewrites(finished):
    run, result = finished
    report = (run / "report.html").read_text()
    assert "skipped broken: the oracle scores 0" in result.err and "the oracle scores 0" in report
    for folder in (run / "round-1", run / "round-2"):
        pool = read_json(folder / "synthesis/pool.json")
        trained_on = {
            group[0]["task"]
            for file in folder.glob("rollout/batch-*.json")
            for group in read_json(file)["groups"]
        }
        assert trained_on == {task["name"] for task in pool["tasks"]}
    assert trained_on - set("abcd") and trained_on == {path.name for path in (run / "new-tasks").iterdir()}


def test_text_from_tasks_stays_text_in_the_report(finished):
    report = (finished[0] / "report.html").read_text()
    assert "&lt;script&gt;" in report and report.count("<script") == 1 and "<b>" not in report


def test_mlflow_holds_parameters_metrics_and_checkpoints(finished):
    uri = f"sqlite:///{finished[0] / 'mlflow.db'}"
    client = MlflowClient(uri, uri)
    version = client.get_model_version_by_alias("lorimer", "candidate")
    logged = client.get_run(version.run_id)
    assert (logged.info.status, logged.data.params["train.group_size"]) == ("FINISHED", "6")
    for metric, steps in (("train/reward", range(1, 7)), ("held_out/unseen", range(4))):
        assert sorted(point.step for point in client.get_metric_history(version.run_id, metric)) == list(
            steps
        )
    assert len(client.list_artifacts(version.run_id, "checkpoints")) == 3
    assert AutoModelForCausalLM.from_pretrained(version.source.removeprefix("file://"))


def test_status_and_report_read_a_run(finished, lorimer, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    assert (
        lorimer("status", run, "--json").json()["evaluations"]
        == read_json(run / "summary.json")["evaluations"]
    )
    for later in ("publish", "round-2", "round-1", "prepare/probes", "prepare/base-scores", "prepare"):
        shutil.rmtree(run / later)
        assert f"next is {later}" in lorimer("status", run).out
        assert lorimer("report", run).code == 0
    assert "has not finished" in (run / "report.html").read_text()
    assert lorimer("status", tmp_path).code == 2


def test_eval_scores_a_trained_model(finished, lorimer, tiny_config):
    flags = ["--harness", "held-out", "s0t0o0c0w0", "--attempts", 5, "--json"]
    result = lorimer(
        "eval", "--model", finished[0] / "model", "--tasks", tiny_config.parent / "tasks", *flags
    )
    unseen, seen = result.json()["evaluations"]
    assert tuple(unseen.values())[:4] == ("round-2", "S2T0O2C0W0", False, 20)
    assert tuple(seen.values())[:4] == ("round-2", "S0T0O0C0W0", True, 20)
    assert seen["passed"] > 0 and "skipped broken" in result.err


def test_any_checkpoint_is_scored_on_the_runs_own_tasks_and_compared(finished, lorimer, tmp_path):
    run = finished[0]
    exam = ("--tasks", finished[0], "--harness", "S0T0O0C0W0", "--attempts", 6)
    for name in ("base", "round-1"):
        result = lorimer("eval", "--model", f"{run}@{name}", *exam, "--json", "--out", tmp_path / name)
        (row,) = result.json()["evaluations"]
        assert (row["checkpoint"], row["seen"], row["passed"] > 0) == (name, name != "base", name != "base")
    stored = lorimer("compare", tmp_path / "base", tmp_path / "round-1", "--json").json()["comparisons"]
    fresh = lorimer("compare", f"{run}@base", f"{run}@round-1", *exam, "--json").json()["comparisons"]
    assert stored[0]["after"] == fresh[0]["after"] == row["passed"] / 6
    assert stored[0]["verdict"] == "noise"  # one task proves nothing


def test_a_run_is_scored_by_its_published_model_once_its_checkpoints_are_deleted(finished, lorimer, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(finished[0], run)
    for folder in run.glob("round-*/train/model"):
        shutil.rmtree(folder)
    exam = ("--tasks", run, "--harness", "S0T0O0C0W0", "--attempts", 6, "--json")
    (row,) = lorimer("eval", "--model", run, *exam).json()["evaluations"]
    assert row["checkpoint"] == "round-2" and row["passed"] > 0
    assert "round-1/train/model" in lorimer("eval", "--model", f"{run}@round-1", *exam).err


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("seed=1", "its seed is 0, not 1"),
        ("rounds=1", "it has gone beyond round 1"),
        ("model={}/model", "it started from other weights"),
        ("tasks={}/tasks", "it has other tasks"),
    ],
)
def test_a_different_run_is_never_overwritten(finished, lorimer, tiny_config, tmp_path, override, cause):
    save_tiny_model(tmp_path / "model", seed=1)
    make_task(tmp_path / "tasks")
    before = snapshot(finished[0])
    result = lorimer("run", tiny_config, "--out", finished[0], "--set", override.format(tmp_path))
    assert result.code == 2 and f"holds a different run ({cause}" in result.err
    assert snapshot(finished[0]) == before


def test_a_folder_of_other_files_is_refused(lorimer, tiny_config, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert lorimer("run", tiny_config, "--out", tmp_path).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("out", ["s3://bucket/run", "{}/why?"])
def test_a_place_that_cannot_hold_a_run_is_refused(lorimer, tiny_config, tmp_path, out):
    assert lorimer("run", tiny_config, "--out", out.format(tmp_path)).code == 2
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_too_few_usable_tasks_are_refused_and_the_folder_stays_free(lorimer, tiny_config, tmp_path):
    for name, files in {"a": {}, "copy": {}, "long": {"instruction.md": "x " * 3000}}.items():
        make_task(tmp_path / "tasks" / name, files)
    command = ["run", tiny_config, "--out", tmp_path / "run", "--set", f"tasks={tmp_path / 'tasks'}"]
    result = lorimer(*command)
    assert result.code == 2
    for said in ("skipped copy: it is a copy of a", "skipped long: its prompt takes", "gives 1 usable task"):
        assert said in result.err
    make_task(tmp_path / "tasks" / "b", {"instruction.md": "Another."})
    retry = lorimer(*command, "--set", "warm_start.demonstrations=0", "--set", "rounds=1")
    assert retry.code == 0 and "round 1 taught nothing" in retry.err
