"""The same mistake names an argument when it is made in Python, and a flag when it is made in a command."""

import json
import re
import shutil
from pathlib import Path

import pytest

import lorimer as api
from support.tasks import make_task

FLAG = re.compile(r"(?<![\w-])--[a-z]")
HARNESS = "S0T0O0C0W0"


@pytest.fixture
def trained_model(tiny_model, tmp_path, monkeypatch):
    """A model whose run held out no white-box harness, in a working folder that has one task."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    card = {
        "format": 1,
        "checkpoint": "round-1",
        "seen_harnesses": [HARNESS],
        "train": [HARNESS],
        "held_out": ["codex"],
        "episode": {"max_turns": 1, "reply_tokens": 2},
        "sandbox": {},
        "space": {},
    }
    (model / "lorimer.json").write_text(json.dumps(card))
    make_task(tmp_path / "task")
    monkeypatch.chdir(tmp_path)
    return str(model)


@pytest.mark.parametrize(
    ("mistake", "in_python", "in_a_command"),
    [
        ({"settings": {"episode.max_turns": 0}}, "max_turns (from settings)", "max_turns (from --set)"),
        ({"settings": {"rounds": 1}}, "settings rounds=1: evaluate takes", "--set rounds=1: eval takes"),
        ({"settings": {"evaluation.episodes": 2}}, "; attempts sets", "; --attempts sets"),
        (
            {"settings": {"episode.max_turns.x": 1}},
            "settings episode.max_turns.x",
            "--set episode.max_turns.x",
        ),
        ({"harnesses": ["held-out"]}, "harnesses held-out: the model's", "--harness held-out: the model's"),
        ({"model": "./missing"}, "model: there is no folder", "--model: there is no folder"),
        ({"model": "http://127.0.0.1/v1"}, "model takes a folder", "give it as --endpoint"),
    ],
)
def test_a_mistake_in_an_evaluation(lorimer, trained_model, mistake, in_python, in_a_command):
    given = {"model": trained_model, "tasks": "task", "harnesses": [HARNESS], "settings": {}} | mistake
    with pytest.raises(api.InputError) as refusal:
        api.evaluate(**given)
    assert in_python in str(refusal.value)
    assert not FLAG.search(str(refusal.value))

    overrides = [f"--set={key}={value}" for key, value in given["settings"].items()]
    result = lorimer(
        "eval", "--model", given["model"], "--tasks=task", "--harness", *given["harnesses"], *overrides
    )
    assert result.code == 2
    assert in_a_command in result.err


@pytest.mark.parametrize(("key", "value"), [("rounds", 0), ("model", "./missing")])
def test_a_mistake_in_a_run(lorimer, tiny_config, tmp_path, key, value):
    with pytest.raises(api.InputError) as refusal:
        api.run(tiny_config, tmp_path / "run", settings={key: value})
    assert f"{key} (from settings)" in str(refusal.value)
    assert not FLAG.search(str(refusal.value))

    result = lorimer("run", tiny_config, "--out", tmp_path / "run", f"--set={key}={value}")
    assert result.code == 2
    assert f"{key} (from --set)" in result.err


def test_python_and_the_command_give_the_same_scores_and_name_their_own_settings(
    lorimer, trained_model, capsys
):
    (score,) = api.evaluate(trained_model, "task", ["train"], attempts=2)
    assert "use settings to change them" in capsys.readouterr().err

    result = lorimer(
        "eval", "--model", trained_model, "--tasks=task", "--harness=train", "--attempts=2", "--json"
    )
    assert "use --set to change them" in result.err
    (row,) = result.json()["evaluations"]
    assert vars(score).items() <= row.items()
    assert (score.checkpoint, score.seen, score.episodes) == ("round-1", True, 2)


def test_the_api_knows_no_flags():
    files = list((Path(api.__file__).parent / "api").rglob("*.py"))
    assert files
    for file in files:
        text = file.read_text()
        assert "argparse" not in text and not FLAG.search(text), file
