import pytest

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.runs import outputs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    small = {
        "model": "m",
        "builtin": {"count": 2, "held_out": 60},
        "train": {"steps": 1},
        "evaluation": {"episodes": 240},
    }
    white = {"train": ["S0T0O0C0W0"], "held_out": ["S1T0O0C0W0", "codex"]}
    for name, harness in {
        "a": white,
        "b": white | {"train": ["S0T0O0C0W0", "codex"], "held_out": ["S1T0O0C0W0"]},
        "apart": {"train": ["S2T0O0C0W0"], "held_out": []},
    }.items():
        MadeUp(folder / name, Config.model_validate(small | {"harness": harness})).fill()
    longer = {"harness": white | {"held_out": ["S1T0O0C0W0"]}, "episode": {"max_turns": 50}}
    MadeUp(folder / "longer", Config.model_validate(small | longer)).fill()
    run = MadeUp(folder / "other", Config.model_validate(small | {"harness": white})).fill()
    renewed = [task.model_copy(update={"digest": f"new{task.digest}"}) for task in run.load_split().held_out]
    run.save(run.graph.tasks / outputs.SPLIT, run.load_split().model_copy(update={"held_out": renewed}))
    return folder


def test_a_run_alone_sets_its_checkpoints_against_the_first(lorimer, runs):
    rows = lorimer("compare", runs / "a", "--json").json()["comparisons"]
    assert [
        (row["candidate"][-7:], row["harnesses"], row["tasks"], row["dropped"], row["verdict"])
        for row in rows[4:]
    ] == [
        ("round-2", "all harnesses", 60, 2, "better"),
        ("round-2", "seen harnesses", 60, 0, "better"),
        ("round-2", "unseen harnesses", 60, 0, "better"),
        ("round-2", "codex (unseen)", 60, 2, "better"),
    ]
    assert "B is worse" in lorimer("compare", runs / "a", f"{runs / 'a'}@base").out


def test_two_runs_that_differ_by_chance_are_said_to(lorimer, runs):
    printed = lorimer("compare", runs / "a", runs / "b").out
    assert "On 60 tasks, the difference is within noise" in printed and "codex (seen by one)" in printed


def test_other_limits_and_harnesses_are_pointed_out(lorimer, runs):
    warnings = lorimer("compare", runs / "a", runs / "longer").err
    assert "episode.max_turns was 12 for" in warnings and "not both scored under codex" in warnings


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a other", "have no task in common"),
        ("a apart", "never ran a task under the same harness"),
        ("a a@round-7", "choose from base, round-1, round-2"),
        ("a@base", "nothing to compare"),
        ("a nowhere", "neither a run nor"),
        ("a b --tasks a", "--tasks and --harness go together"),
    ],
)
def test_what_cannot_be_compared_is_said_to_be(lorimer, runs, monkeypatch, words, cause):
    monkeypatch.chdir(runs)
    result = lorimer("compare", *words.split())
    assert (result.code, result.out) == (2, "") and cause in result.err
