"""The example of `lorimer init --agent`, submitted to Argo and run as pods."""

import json
import shutil

import pytest

from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.engines import Argo
from support.example import assert_tiny_run_used_every_part, shrink_for_tiny_model
from support.kube import STAGE_IMAGE, TASK_IMAGE, PodLauncher, administrators_token
from support.servers import eventually

pytestmark = pytest.mark.long

ON_THIS_NODE = [
    f"rows.image={TASK_IMAGE}",  # The node reaches no registry.
    "cluster.sandbox_cpus=0.01",
    "sandbox.memory_mb=256",
    "engine.memory_mb=1024",
    "episode.concurrency=3",
]


def test_the_agent_its_rows_and_its_reward_travel_with_the_run(
    lorimer, trial, argo_server, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    assert lorimer("init", "--agent", project).code == 0
    settings = shrink_for_tiny_model(project, tmp_path / "model") + ON_THIS_NODE
    monkeypatch.setenv("ARGO_TOKEN", administrators_token())

    command = ["submit", project / "lorimer.toml", "--target", "argo", "--image", STAGE_IMAGE, "--json"]
    command += ["--host", argo_server, "--namespace", trial.name]
    result = lorimer(*command, *(f"--set={setting}" for setting in settings))
    assert result.code == 0, result.err
    shutil.rmtree(project)

    launcher = PodLauncher(trial)
    Argo(json.dumps(trial.get("workflow", result.json()["id"])), launcher).run()

    location = launcher.logs["start"].partition("the run is ")[2].split()[0]
    run = Run(open_store(location))
    assert_tiny_run_used_every_part(run)
    assert run.store.exists("report.html")
    eventually(lambda: not trial.ours("sandbox") + trial.ours("engine"), 30)
