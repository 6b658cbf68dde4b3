"""The warning for a model that reads text only, in each command that runs episodes."""

import re

import pytest

from lorimer.gateway.recording import Recording
from support.harnesses import LOOP_RECIPE
from support.runs import write_inputs
from support.tasks import make_task
from support.writers import endpoint

WARNING = "the model was sent images"


@pytest.fixture(autouse=True)
def every_episode_has_an_unseen_image(monkeypatch):
    complete = Recording.complete

    def complete_without_an_image(recording, request):
        recording.unseen_images.add("an image")
        return complete(recording, request)

    monkeypatch.setattr(Recording, "complete", complete_without_an_image)


def test_an_evaluation_warns_once_and_so_does_its_report(lorimer, tmp_path):
    make_task(tmp_path / "task")
    with endpoint(lambda _: "Done") as server:
        flags = (
            "--tasks",
            tmp_path / "task",
            "--harness=S0T2O1C0W0",
            "--attempts=2",
            "--out",
            tmp_path / "out",
        )
        result = lorimer("eval", "--model=big", "--endpoint", server.url, *flags)
    assert result.err.count(f"in 2 episodes {WARNING}") == 1 and "an endpoint that takes images" in result.err
    assert f"In 2 episodes {WARNING}" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_a_check_of_a_harness_warns(lorimer, tiny_model, tmp_path):
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    result = lorimer("harness", "check", tmp_path / "mine.toml", "--model", tiny_model)
    assert f"warning: in this episode {WARNING}" in result.err


@pytest.mark.slow
def test_a_run_warns_once_in_each_stage(lorimer, tiny_model, tmp_path):
    settings = ("rounds=1", "curriculum.select=0", "warm_start.demonstrations=4", "train.flat_steps=100")
    flags = [f"--set={setting}" for setting in settings]
    result = lorimer("run", write_inputs(tmp_path, tiny_model), "--out", tmp_path / "run", *flags)
    assert result.code == 0, result.err
    labels = re.findall(rf"warning: (.*): in \d+ episodes {WARNING}", result.err)
    assert labels == [
        "base",
        "warm start",
        "warm-start",
        "measuring pass rates",
        "round 1, step 1",
        "round-1",
    ]
