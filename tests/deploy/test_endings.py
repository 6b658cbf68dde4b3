"""How a pipeline ends in the engines' stand-ins, when a stage fails, a pod is lost or it is terminated."""

import lzma
from collections import Counter

import pytest

from support.engines import DELETED, ENGINES, Exit, Failed, Schedule
from support.pipelines import ROOT, engine, pretending

WEEKLY = (ROOT / "pipelines/compiled/train-weekly.argo.yaml").read_text()
RELEASED = lzma.decompress((ROOT / "tests/fixtures/train-weekly-0.1.0.argo.yaml.xz").read_bytes()).decode()
THREE_ROUNDS = {"round_numbers": "[1, 2, 3]"}


def failing(stage, round_number=None, how=None):
    def ends(container):
        is_in_round = round_number is None or f"--round={round_number}" in container.command
        return (how or Exit(1)) if container.name == stage and is_in_round else None

    return ends


def list_rounds(started):
    return sorted({word for one in started for word in one.command if word.startswith("--round=")})


@pytest.mark.parametrize("stage", ["curriculum", "rollout", "train", "evaluate"])
@pytest.mark.parametrize("round_number", [1, 2, 3])
def test_on_argo_a_failed_round_ends_the_run_and_the_next_firing_trains(stage, round_number):
    schedule = Schedule(WEEKLY)
    started = []
    assert schedule.fire(pretending(started, failing(stage, round_number), **THREE_ROUNDS)).phase == "Failed"
    assert len(list_rounds(started)) == round_number and "publish" not in {one.name for one in started}

    started.clear()
    assert schedule.fire(pretending(started, **THREE_ROUNDS)).phase == "Succeeded"
    assert len(list_rounds(started)) == 3


def test_the_yaml_of_the_first_release_hangs_and_blocks_its_schedule():
    schedule = Schedule(RELEASED)
    assert schedule.fire(pretending([], **THREE_ROUNDS)).phase == "Succeeded"
    assert schedule.fire(pretending([], failing("train", 1), **THREE_ROUNDS)).phase == "Running"
    assert schedule.fire(pretending([])) is None


def test_on_kubeflow_later_rounds_start_but_end_at_their_first_stage():
    def ends(container):
        return failing("train", 1)(container) or failing("curriculum", 2)(container)

    started = []
    with pytest.raises(Failed, match="train"):
        engine("kfp", "train", pretending(started, ends)).run(image="cpu")
    assert not {"evaluate", "publish"} & {one.name for one in started}
    assert [one.name for one in started if "--round=2" in one.command] == ["curriculum"]


@pytest.mark.parametrize(
    ("target", "options", "stage", "how", "attempts"),
    [
        ("argo", {}, "prepare", DELETED, 11),
        ("argo", {}, "prepare", Exit(137), 11),
        ("argo", {}, "prepare", Exit(1), 1),
        ("argo", {}, "start", Exit(2), 1),
        ("kfp", {"version": (2, 17)}, "prepare", Exit(137), 1),
        ("kfp", {"version": (2, 17)}, "start", Exit(1), 1),
        ("kfp", {"version": (2, 16)}, "prepare", DELETED, 1),
        ("kfp", {"version": (2, 16)}, "prepare", Exit(137), 3),
        ("kfp", {"version": (2, 16)}, "start", Exit(1), 1),
    ],
)
def test_which_pods_are_started_again(target, options, stage, how, attempts):
    started = []
    with pytest.raises(Failed, match=stage):
        engine(target, "evaluate", pretending(started, failing(stage, how=how)), **options).run(image="cpu")
    assert Counter(one.name for one in started)[stage] == attempts


@pytest.mark.parametrize("target", ENGINES)
def test_a_pod_that_is_lost_in_a_round_does_not_end_the_rounds(target):
    losses = [DELETED]
    started = []
    launch = pretending(started, lambda one: losses.pop() if losses and one.name == "train" else None)
    engine(target, "train", launch).run(image="cpu")
    assert Counter(one.name for one in started)["train"] == 3


@pytest.mark.parametrize("target", ENGINES)
def test_a_terminated_run_starts_and_retries_nothing_more(target):
    def ends(container):
        if container.name == "synthesis":
            pipeline.terminate()
            return Exit(137)

    started = []
    pipeline = engine(target, "train", pretending(started, ends))
    with pytest.raises(Failed):
        pipeline.run(image="cpu")
    assert [one.name for one in started][-2:] == ["curriculum", "synthesis"]


def test_without_an_artifact_repository_argo_fails_at_the_first_stage():
    started = []
    with pytest.raises(Failed):
        engine("argo", "train", pretending(started), has_artifact_repository=False).run(image="cpu")
    assert {one.name for one in started} == {"start"}
