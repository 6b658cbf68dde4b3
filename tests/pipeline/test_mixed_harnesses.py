"""One run under a white-box and a black-box harness, and what can be done with it afterwards."""

import json
import shutil

import pyarrow.parquet
import pytest

from lorimer.export.atif import write_atif
from lorimer.export.episodes import BatchSource, ExportedEpisode
from support.harnesses import LOOP_RECIPE, fenced, run_episode
from support.models import scripted_gateway
from support.packages import validate_atif
from support.runs import read_groups, read_json, write_inputs

pytestmark = pytest.mark.long

WHITE = "S0T0O0C0W0"
SETTINGS = (
    "rounds=1",
    "curriculum.probes=0",
    "curriculum.select=0",  # the tiny model passes only the very prompts that it was shown
    "evaluation.episodes=2",
    "train.steps=2",
    "episode.reply_tokens=24",
)


def start(lorimer, config, out):
    return lorimer("run", config, "--out", out, *(word for one in SETTINGS for word in ("--set", one)))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, lorimer, tiny_model):
    folder = tmp_path_factory.mktemp("mixed")
    config = write_inputs(folder, tiny_model)
    config.write_text(config.read_text().replace("S1T0O1C1W0", "harnesses/mine.toml"))
    (folder / "harnesses").mkdir()
    (folder / "harnesses/mine.toml").write_text(LOOP_RECIPE)
    result = start(lorimer, config, folder / "run")
    assert result.code == 0, result.err
    return folder


def training_episodes(run):
    files = sorted(run.glob("round-1/rollout/batch-*.json"))
    return [
        episode
        for file in files
        for group in read_groups(run, f"round-1/rollout/{file.name}")
        for episode in group
    ]


def test_both_kinds_of_harness_train_on_policy_in_one_run(mixed):
    run = mixed / "run"
    assert {episode["harness"] for episode in training_episodes(run)} == {WHITE, "mine.toml"}
    updates = [read_json(path) for path in run.glob("round-1/train/update-*.json")]
    batches = [read_json(path) for path in run.glob("round-1/rollout/batch-*.json")]
    uneven = [
        group for batch in batches for group in batch["groups"] if len({one["reward"] for one in group}) > 1
    ]
    assert {group[0]["harness"] for group in uneven} == {WHITE, "mine.toml"}  # flat groups are skipped
    assert max(update["logprob_gap"] for update in updates) < 1e-3
    rows = {(row["harness"], row["seen"]) for row in read_json(run / "summary.json")["evaluations"]}
    assert rows == {(WHITE, True), ("mine.toml", True), ("S2T0O2C0W0", False)}
    assert "calls that extended a branch" in (run / "report.html").read_text()


def test_a_run_knows_its_recipe_by_content(lorimer, mixed, tmp_path):
    moved = shutil.copytree(mixed, tmp_path / "moved")
    assert start(lorimer, moved / "config.toml", moved / "run").code == 0
    (moved / "harnesses/mine.toml").write_text(LOOP_RECIPE.replace("python3", "python3 -I"))
    changed = start(lorimer, moved / "config.toml", moved / "run")
    assert changed.code == 2 and "its recipe mine.toml was different" in changed.err


def test_a_harness_that_will_not_start_stops_a_run_and_an_evaluation(lorimer, mixed, tmp_path):
    broken = tmp_path / "broken.toml"
    broken.write_text('command = "echo Please log in first; exit 3"\nshell_tool = "sh"')
    run = lorimer(
        "run", mixed / "config.toml", "--out", tmp_path / "run", "--set", f"harness.held_out={broken}"
    )
    scored = lorimer(
        "eval", "--model", mixed / "run/model", "--tasks", mixed / "tasks/a", "--harness", WHITE, broken
    )
    for result in (run, scored):
        assert (result.code, result.out) == (1, "")
        assert "broken.toml exited with 3" in result.err and "Please log in first" in result.err


def test_eval_takes_a_recipe_file_and_knows_that_training_used_it(lorimer, mixed):
    arguments = ("--tasks", mixed / "tasks/a", "--harness", mixed / "harnesses/mine.toml", "--json")
    (row,) = lorimer("eval", "--model", mixed / "run/model", *arguments).json()["evaluations"]
    assert (row["harness"], row["seen"], row["episodes"]) == ("mine.toml", True, 1)


def test_eval_says_so_when_it_scores_a_compact_profile_in_place_of_one_too_long(lorimer, mixed):
    command = ("eval", "--model", mixed / "run/model", "--tasks", mixed / "tasks/a", "--json", "--harness")
    result = lorimer(*command, "codex")
    insisted = lorimer(*command, "codex:stock")
    assert [row["harness"] for row in result.json()["evaluations"]] == ["codex:compact"]
    assert "codex:compact is scored instead" in " ".join(result.err.split())
    assert insisted.code == 1 and "does not fit" in insisted.err


def test_parquet_holds_every_training_episode_token_for_token(lorimer, mixed, tmp_path):
    command = ("export", mixed / "run", "--format", "parquet", "--kind", "training", "--out")
    assert lorimer(*command, tmp_path / "all.parquet").code == 0
    rows = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    stored = training_episodes(mixed / "run")
    for episode in stored:  # JSON leaves an empty list of images out, and a column cannot.
        episode["calls"] = [{"images": []} | call for call in episode["calls"]]
    for field in ("calls", "reward", "task", "harness"):
        assert [row[field] for row in rows] == [episode[field] for episode in stored]
    assert len({row["id"] for row in rows}) == 24 and len({(row["step"], row["group"]) for row in rows}) == 4

    assert lorimer(*command, tmp_path / "passed.parquet", "--passed").code == 0
    passed = pyarrow.parquet.read_table(tmp_path / "passed.parquet").to_pylist()
    assert passed == [row for row in rows if row["reward"] == 1]
    (call,) = [call for said in passed[0]["transcript"] for call in said["tool_calls"]]
    assert "done" in next(iter(json.loads(call["arguments"]).values()))
    assert "exists" in lorimer(*command, tmp_path / "all.parquet").err


def test_harbors_validator_accepts_the_atif_export(lorimer, mixed, tmp_path):
    assert lorimer("export", mixed / "run", "--format", "atif", "--out", tmp_path / "atif").code == 0
    files = list((tmp_path / "atif").iterdir())
    assert {file.name.partition("-")[0] for file in files} == {"demonstration", "round", "evaluation"}
    assert validate_atif(files) == ""
    files[0].write_text(json.dumps(read_json(files[0]) | {"reward": 1}))
    assert "reward" in validate_atif(files[:1])


@pytest.mark.parametrize("harness", ["S0T0O0C2W2", "claude-code:compact"])
def test_atif_pairs_each_result_with_its_call(tmp_path, harness):
    reply = f"<think>Hm.</think>{fenced('bash', 'echo one')}\n{fenced('bash', 'echo two')}"
    episode = run_episode(tmp_path, harness, scripted_gateway([reply]), max_turns=6)
    exported = ExportedEpisode("e", BatchSource("training", "step"), 0, episode, episode.calls, episode.texts)
    write_atif([exported], "m", tmp_path / "atif")
    written = read_json(tmp_path / "atif/e.json")
    assert validate_atif([tmp_path / "atif/e.json"]) == ""
    steps = [step for step in written["steps"] if step["source"] == "agent"]
    assert [step["metrics"]["prompt_token_ids"] for step in steps] == episode.prompts()
    step = next(step for step in steps if "observation" in step)
    commands = {call["tool_call_id"]: call["arguments"]["command"] for call in step["tool_calls"]}
    assert {
        one["source_call_id"]: f"echo {one['content']}" for one in step["observation"]["results"]
    } == commands
    assert step["reasoning_content"] == "Hm."
