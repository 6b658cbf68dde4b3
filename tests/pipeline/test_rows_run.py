"""Whole runs and commands on tasks without tests: rows, and folders that a reward scores."""

import json
import shutil

import pytest

from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from support.rows import make_questions, write_rows
from support.runs import read_groups
from support.tasks import make_task

CONFIG = """
model = "{model}"
tasks = "rows.jsonl"
rounds = 2
rows.shared_files = "shop.db"
reward.function = "reward.py:score"
harness = {{ train = ["S0T0O0C0W0"], held_out = [] }}
episode = {{ max_turns = 1, reply_tokens = 8 }}
train = {{ steps = 2, tasks_per_step = 2, group_size = 2 }}
evaluation.episodes = 2
"""
REWARD = 'def score(episode):\n    return episode.task["answer"]\n'


def write_project(folder, model):
    write_rows(folder / "rows.jsonl", make_questions(40))
    (folder / "shop.db").write_text("tables")
    (folder / "reward.py").write_text(REWARD)
    (folder / "config.toml").write_text(CONFIG.format(model=model))
    return folder / "config.toml"


@pytest.mark.parametrize("command", ["run", "eval"])
def test_rows_without_a_reward_are_refused_before_a_model_is_loaded(lorimer, tiny_model, tmp_path, command):
    rows = write_rows(tmp_path / "rows.jsonl", make_questions(4))
    (tmp_path / "config.toml").write_text('model = "./absent"\ntasks = "rows.jsonl"\n')
    arguments = {
        "run": [tmp_path / "config.toml", "--out", tmp_path / "run"],
        "eval": ["--model", tiny_model, "--harness", "S0T0O0C0W0", "--tasks", rows],
    }
    result = lorimer(command, *arguments[command])
    assert result.code == 2
    assert "nothing would score an episode" in result.err
    assert "loading" not in result.err


def test_a_warm_start_on_rows_is_refused_before_the_model_is_looked_for(lorimer, tmp_path):
    config = write_project(tmp_path, "./absent")
    result = lorimer("run", config, "--out", tmp_path / "run", "--set", "warm_start.demonstrations=4")
    assert "rows have no solutions to demonstrate" in result.err


def test_a_row_without_an_answer_is_named_by_its_line_before_the_model_is_looked_for(lorimer, tmp_path):
    config = write_project(tmp_path, "./absent")
    write_rows(tmp_path / "rows.jsonl", [*make_questions(3), {"prompt": "And this?"}])
    result = lorimer("run", config, "--out", tmp_path / "run", "--set", "reward.match=numeric")
    assert "1 of 4 tasks cannot be scored" in result.err
    assert "(line 4)" in result.err


def test_shared_files_are_refused_without_rows(lorimer, tmp_path):
    result = lorimer(
        "run", write_project(tmp_path, "./absent"), "--out", tmp_path / "run", "--set", "tasks=builtin"
    )
    assert "rows.shared_files is set, but builtin holds no rows" in result.err


def test_tasks_check_splits_rows_and_names_a_bad_line(lorimer, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*make_questions(20), {"prompt": ""}])
    result = lorimer("tasks", "check", rows, "--json")
    printed = json.loads(result.out)
    assert result.code == 1
    assert len(printed["split"]["train"] + printed["split"]["held_out"]) == 20
    assert [task["task"] for task in printed["tasks"] if not task["ok"]] == ["rows.jsonl, line 21"]
    assert "nothing would score" in printed["run_problem"]


def test_a_folder_without_tests_passes_the_gate_only_with_a_reward(lorimer, tmp_path):
    task = make_task(tmp_path / "task", {"tests/test.sh": None})
    assert "tests/test.sh is missing; add it, or set reward.function" in lorimer("tasks", "check", task).out
    assert lorimer("tasks", "check", task, "--set", "reward.match=exact").out == "1 of 1 task ok\n"

    (task / "environment/Dockerfile").write_text("FROM debian:bookworm\nCOPY gone /app\n")
    assert "copies gone" in lorimer("tasks", "check", task, "--set", "reward.match=exact").out


@pytest.fixture(scope="module")
def trained(tmp_path_factory, lorimer, tiny_model):
    """Return the folder of a project, whose run on rows has finished, and what the run printed."""
    folder = tmp_path_factory.mktemp("rows")
    result = lorimer("run", write_project(folder, tiny_model), "--out", folder / "run")
    assert result.code == 0, result.err
    return folder, result.err


@pytest.mark.long
def test_a_run_scores_each_episode_by_its_own_row(trained):
    folder, printed = trained
    run = Run(FolderStore(str(folder / "run")))
    entries = {entry.name: entry for entry in run.load_pool(2)}
    for group in read_groups(folder / "run", run.batch_key(2, 1)):
        row = run.task(entries[group[0]["task"]]).metadata
        assert [episode["reward"] for episode in group] == [row["answer"]] * 2
        assert row["prompt"] in group[0]["transcript"][1]["text"]

    assert "the rows are not probed" in printed
    assert not run.load_pass_rates(0)
    # These rewards are above 1, which would make every row that was tried look always passed.
    assert run.load_pool(2) == run.load_pool(0)
    assert len(list((folder / "run/tasks").iterdir())) == 2
    assert not (folder / "run/new-tasks").exists()


@pytest.mark.long
def test_a_run_resumes_with_reordered_rows_but_not_with_others(trained, lorimer, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "moved")
    command = ("run", folder / "config.toml", "--out", folder / "run")
    write_rows(folder / "rows.jsonl", make_questions(40)[::-1])
    assert lorimer(*command).code == 0

    (folder / "shop.db").write_text("other tables")
    assert "the shared files differ" in lorimer(*command).err


@pytest.mark.slow
@pytest.mark.parametrize("damaged", ["rows.json", "*/environment/files/shop.db"])
def test_damaged_rows_are_stored_again(trained, lorimer, tmp_path, damaged):
    folder = shutil.copytree(trained[0], tmp_path / "copy")
    (file,) = (folder / "run/tasks").glob(damaged)
    original = file.read_bytes()
    file.write_text("damaged")
    result = lorimer("run", folder / "config.toml", "--out", folder / "run", "--set", "rounds=3")
    assert result.code == 0, result.err
    assert file.read_bytes() == original


@pytest.mark.slow
def test_a_runs_held_out_rows_are_evaluated_and_exported(trained, lorimer, tmp_path):
    folder, _ = trained
    settings = ["--set", f"reward.function={folder}/reward.py:score", "--harness", "S0T0O0C0W0"]
    run = folder / "run"
    result = lorimer("eval", "--model", run, "--tasks", run, *settings, "--out", tmp_path / "scores")
    assert result.code == 0, result.err

    stored = Run(FolderStore(str(run)))
    answers = {entry.name: stored.task(entry).metadata["answer"] for entry in stored.load_split().held_out}
    groups = read_groups(tmp_path / "scores", "episodes.json")
    assert {group[0]["task"]: group[0]["reward"] for group in groups} == answers
    assert lorimer("export", run, "--format", "parquet", "--out", tmp_path / "episodes.parquet").code == 0


@pytest.mark.slow
def test_other_rows_without_the_run_s_shared_files_get_a_warning(trained, lorimer, tmp_path):
    rows = write_rows(tmp_path / "other.jsonl", make_questions(1))
    command = ["eval", "--model", trained[0] / "run", "--tasks", rows, "--harness", "S0T0O0C0W0"]
    assert (
        "shop.db, but these episodes start without any" in lorimer(*command, "--set=reward.match=exact").err
    )


@pytest.mark.slow
def test_a_file_of_rows_is_evaluated_with_its_shared_files(lorimer, tiny_model, tmp_path):
    write_project(tmp_path, tiny_model)
    (tmp_path / "rows.csv").write_text("question;answer\nOne?;1\n;2\n")
    settings = [
        "rows.prompt_field=question",
        f"rows.shared_files={tmp_path}/shop.db",
        "reward.match=numeric",
        "episode.max_turns=1",
        "episode.reply_tokens=4",
    ]
    flags = [word for setting in settings for word in ("--set", setting)]
    tasks = ["--tasks", tmp_path / "rows.csv", "--harness", "S0T0O0C0W0"]
    result = lorimer("eval", "--model", tiny_model, *tasks, *flags, "--out", tmp_path / "scores")
    assert result.code == 0, result.err
    assert "skipped rows.csv, line 3: its prompt is missing or empty" in result.err
    assert len(read_groups(tmp_path / "scores", "episodes.json")) == 1


@pytest.mark.slow
def test_a_continued_run_keeps_each_row_in_its_split(trained, lorimer, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "copy")
    write_rows(folder / "rows.jsonl", make_questions(50)[5:])
    settings = ["rounds=1", "seed=7", "curriculum.probes=1", f"continue_from={folder / 'run'}"]
    flags = [word for setting in settings for word in ("--set", setting)]
    result = lorimer("run", folder / "config.toml", "--out", folder / "next", *flags)
    assert result.code == 0, result.err

    first, second = (Run(FolderStore(str(folder / name))) for name in ("run", "next"))
    split = second.load_split()
    assert (len(split.added), len(split.withdrawn), split.skipped) == (10, 5, [])
    kept = {entry.name for entry in first.load_split().held_out} - set(split.withdrawn)
    assert kept == {entry.name for entry in split.held_out} - set(split.added)
    assert second.load_pass_rates(0).keys() == {entry.name for entry in split.train}


@pytest.mark.slow
def test_a_run_trains_on_folders_without_tests_and_rewrites_none(lorimer, tiny_model, tmp_path):
    for name in "abcd":
        files = {"instruction.md": f"Create the file {name}.", "task.toml": "metadata.answer = 0.5"}
        make_task(tmp_path / "tasks" / name, files | {"tests/test.sh": None})
    config = write_project(tmp_path, tiny_model)
    config.write_text(config.read_text().replace("rows.jsonl", "tasks").replace("rows.shared", "# "))
    result = lorimer("run", config, "--out", tmp_path / "run", "--set", "rounds=1")
    assert result.code == 0, result.err

    run = Run(FolderStore(str(tmp_path / "run")))
    assert not run.load_synthesis(1).rewrites
    assert {rate.mean for rate in run.load_pass_rates(0).values()} == {0.5}
