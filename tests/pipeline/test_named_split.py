"""The user's own split, and what `lorimer tasks check` says of a run."""

import json
import shutil

import pytest

from lorimer.config.whole import Config
from lorimer.pipeline.task_pool.holding_out import assign_splits
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.sources.seeds import open_seed_tasks
from support.runs import read_json
from support.tasks import make_task


def write_tasks(folder, **metadata):
    return {
        name: load_task(
            make_task(
                folder / name,
                {"instruction.md": f"Create the file done, {name}.", "task.toml": f"[metadata]\n{own}"},
            )
        )
        for name, own in metadata.items()
    }


def config(*held_out, seed=0):
    return Config(model="m", tasks="mine", seed=seed, evaluation={"held_out": list(held_out)})


def test_naming_a_held_out_task_trains_on_the_rest_but_for_its_group(tmp_path):
    unnamed = {f"t{at}": "" for at in range(8)}
    tasks = write_tasks(
        tmp_path, a='split = "Test"', b='split = "held_out"\ngroup = 1', c="group = 1", **unnamed
    )
    for seed in range(5):
        division = assign_splits(tasks, config(seed=seed))
        assert (division.held_out, division.skipped) == (["a", "b", "c"], [])


def test_a_task_that_is_named_for_training_is_never_drawn(tmp_path):
    tasks = write_tasks(tmp_path, a='split = "train"', b="", c="")
    assert {name for seed in range(20) for name in assign_splits(tasks, config(seed=seed)).held_out} == {
        "b",
        "c",
    }


def test_the_config_names_tasks_by_name_folder_id_or_group(tmp_path):
    metadata = {
        "old/a": "",
        "b": 'id = "B-7"',
        "c": 'group = "pay"',
        "d1": 'split = "train"',
        "e": 'split = "lite"',
    }
    tasks = write_tasks(tmp_path, **metadata)
    division = assign_splits(tasks, config("old", "B-7", "pay", "d*"))
    assert (division.held_out, division.skipped) == (["old/a", "b", "c", "d1"], [])


def test_a_misspelt_split_is_not_trained_on(tmp_path):
    (skipped,) = assign_splits(write_tasks(tmp_path, a='split = "tset"', b="", c=""), config()).skipped
    assert skipped.name == "a" and "its split is 'tset'" in skipped.problems[0]


def test_a_named_split_moves_no_task_that_has_had_a_side(tmp_path):
    first = assign_splits(write_tasks(tmp_path, a='split = "test"', b='split = "train"'), config())
    later = assign_splits(
        write_tasks(tmp_path, a='split = "train"', b='split = "test"'), config(), first.split_by_key
    )
    assert later.held_out == []
    assert {one.name: one.problems for one in later.skipped} == {
        "a": ["it would be trained on, but its id:a has been held out"],
        "b": ["it would be held out, but its id:b has been trained on"],
    }


def test_a_line_names_its_split(tmp_path):
    line = {"image": "a", "test_command": "true"}
    rows = [
        line | {"id": at, "instruction": f"Do {at}.", "split": "test" if at == 3 else None} for at in range(9)
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with open_seed_tasks(str(tmp_path / "tasks.jsonl")) as seeds:
        tasks = {name: load_task(folder) for name, folder in seeds.folders.items()}
        assert assign_splits(tasks, config()).held_out == ["3"]


def test_of_two_copies_the_one_that_is_held_out_stays(lorimer, tmp_path):
    write_tasks(tmp_path, b="", z="")
    shutil.copytree(tmp_path / "z", tmp_path / "a")
    result = lorimer("tasks", "check", tmp_path, "--set", "evaluation.held_out=z")
    assert result.out == "a: it is a copy of z\n2 of 3 tasks ok\n"
    assert "1 to train on, 1 held out, 1 skipped" in result.err and "held out: z" in result.err


def test_a_name_that_matches_no_task_is_refused(lorimer, tmp_path):
    write_tasks(tmp_path, billing="", other="")
    result = lorimer("tasks", "check", tmp_path, "--set", "evaluation.held_out=biling")
    assert result.code == 2 and "'biling' matches no task" in result.err and "mean billing?" in result.err


def test_check_says_that_a_run_would_stop(lorimer, tmp_path):
    write_tasks(tmp_path, a="")
    result = lorimer("tasks", "check", tmp_path)
    assert result.code == 0 and "a run would stop" in result.err and "gives 1 usable task" in result.err


@pytest.mark.long
def test_check_decides_as_a_run_does(lorimer, tiny_config, tmp_path):
    tasks = tmp_path / "tasks"
    write_tasks(tasks, a="", b='split = "test"', theirs='benchmark = "theirs"')
    make_task(tasks / "leaky", {"instruction.md": "Create the file done, theirs. Hint: use touch."})
    make_task(tasks / "long", {"instruction.md": "Create done. " + "Really. " * 4000})
    checked = lorimer("tasks", "check", tasks, "--config", tiny_config, "--json")
    run = tmp_path / "run"
    settings = ("--config", tiny_config, "--goal=synthesize", "--settings", f"tasks={tasks}")
    assert lorimer("stage", "start", "--run", run, *settings).code == 0
    assert lorimer("stage", "prepare", "--run", run).code == 0
    split = read_json(run / "prepare/tasks/split.json")

    assert checked.code == 1 and "1 task from a benchmark, such as theirs" in checked.err
    failed = {one["task"]: one["problems"] for one in checked.json()["tasks"] if not one["ok"]}
    assert failed == {one["name"]: one["problems"] for one in split["skipped"]}
    assert "nearly the same as theirs" in failed["leaky"][0] and "its prompt takes" in failed["long"][0]
    for side, names in (("train", ["a"]), ("held_out", ["b", "theirs"])):
        assert checked.json()["split"][side] == [one["name"] for one in split[side]] == names
