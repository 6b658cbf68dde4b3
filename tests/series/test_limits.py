"""A run that reaches a limit still evaluates and publishes, and says so."""

import time

import pytest
import tenacity

from lorimer.config.whole import Config
from lorimer.core.progress import Progress
from lorimer.pipeline.loop.limits import count_gpu_hours, meter_gpus
from lorimer.runs.run import Run
from lorimer.runs.series.webhook import notify
from lorimer.store.locations import open_store
from support.listeners import ScriptedModel, listening, webhook
from support.runs import read_json

pytestmark = pytest.mark.long

SHORT = ("warm_start.demonstrations=0", "curriculum.probes=0", "curriculum.select=0", "evaluation.episodes=1")


def assert_ended_after_one_step(lorimer, folder, key):
    status = lorimer("status", folder, "--json").json()
    assert (
        status["finished"]
        and (status["steps"], status["planned_steps"]) == (1, 6)
        and key in status["cutoff"]
    )
    assert {row["checkpoint"] for row in read_json(folder / "summary.json")["evaluations"]} == {
        "base",
        "round-1",
    }
    assert key in (folder / "report.html").read_text() and key in (folder / "model/README.md").read_text()
    assert not (folder / "round-2/curriculum").exists()


def test_hours(lorimer, tiny_config, tmp_path, monkeypatch):
    command = (
        "run",
        tiny_config,
        "--out",
        tmp_path,
        *(f"--set={one}" for one in (*SHORT, "limits.hours=1e-6")),
    )
    with webhook() as (url, heard):
        monkeypatch.setenv("LORIMER_WEBHOOK", url)
        assert lorimer(*command).code == 0
    assert_ended_after_one_step(lorimer, tmp_path, "limits.hours")
    assert [one["event"] for one in heard] == ["limit"]
    assert "takes no more rounds" in lorimer(*command, "--set=rounds=3").err
    assert "nothing to do" in lorimer("stage", "train", "--run", tmp_path, "--round=2").err


@pytest.mark.slow
def test_gpu_hours_while_rollouts_run_ahead(lorimer, tiny_config, tmp_path):
    with listening(ScriptedModel(lambda *_: False)) as url:
        more = (
            f"engine.url={url}",
            "limits.gpu_hours=1",
            "train.max_staleness=1",
            "train.max_mismatch=100",
            "train.weight_check=false",
            "episode.reply_tokens=64",
        )
        settings = [*SHORT, *more]
        assert (
            lorimer(
                "stage", "start", "--run", tmp_path, "--config", tiny_config, "--settings", " ".join(settings)
            ).code
            == 0
        )
        run = Run(open_store(str(tmp_path)))
        with meter_gpus(run, gpus=36_000):
            time.sleep(0.1)
        assert 1 <= count_gpu_hours(run) < 100
        result = lorimer("run", tiny_config, "--out", tmp_path, *(f"--set={one}" for one in settings))
    assert result.code == 0, result.err
    assert_ended_after_one_step(lorimer, tmp_path, "limits.gpu_hours")


def test_pods_are_shared_out_among_workers():
    sizes = {"cluster": {"workers": 2}, "train": {"pods": 2}, "engine": {"replicas": 3}}
    assert Config(model="m", limits={"pods": 29}, **sizes).max_sandboxes_per_worker == 10
    assert Config(model="m", limits={"pods": 28}, **sizes).max_sandboxes_per_worker == 9  # one is the janitor
    assert Config(model="m", limits={"pods": 10}, **sizes).max_sandboxes_per_worker == 1
    with pytest.raises(ValueError, match="pods must be 10 or more"):
        Config(model="m", limits={"pods": 9}, **sizes)


def test_a_webhook_is_tried_again_and_its_failure_stops_nothing(monkeypatch):
    monkeypatch.setattr("lorimer.runs.series.webhook._BACKOFF", tenacity.wait_none())
    progress = Progress()
    warnings = []
    progress.warn = warnings.append
    with webhook(statuses=[503]) as (url, heard):
        monkeypatch.setenv("LORIMER_WEBHOOK", url)
        notify(None, "failed", "run", f"<!channel> {url}", progress)
    assert [one["text"] for one in heard] == ["Lorimer, run: failed: &lt;!channel&gt; [LORIMER_WEBHOOK]"] * 2
    notify(None, "failed", "run", "again", progress)
    assert warnings == ["the webhook in LORIMER_WEBHOOK did not answer (ConnectionError)"]
