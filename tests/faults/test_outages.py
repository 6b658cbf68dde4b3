"""One fault at a time, and what the run says of it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lorimer.core.errors import Busy, InfrastructureError, PreemptedError
from lorimer.core.progress import Progress
from lorimer.pipeline.recovery.retries import run_with_retries
from lorimer.rollout.episode import EpisodeRunner
from lorimer.store.folder import FolderStore
from lorimer.store.locations import open_store
from support.model_servers import KEY, model_server
from support.runs import outcome
from support.servers import eventually, free_ports, mlflow_server

pytestmark = pytest.mark.long

SHORT = ("warm_start.demonstrations=0", "curriculum.probes=0", "curriculum.select=0", "evaluation.episodes=2")


@pytest.fixture
def run(lorimer, tiny_config, tmp_path):
    return lambda *settings, name="run": lorimer(
        "run", tiny_config, "--out", tmp_path / name, *(f"--set={one}" for one in settings)
    )


@pytest.mark.slow
def test_training_goes_on_without_mlflow_and_its_records_catch_up(run, lorimer, tmp_path):
    (port,) = free_ports(1)
    settings = (*SHORT, "rounds=1", "series=weekly", f"tracking.uri=http://127.0.0.1:{port}")
    result = run(*settings, name="one")
    assert result.code == 0 and "its records will catch up" in result.err and "lorimer sync" in result.err
    assert lorimer("sync", tmp_path / "one").code == 1
    with mlflow_server(tmp_path, port=port) as uri:
        assert run(*settings, name="two").code == 0
        client = MlflowClient(uri, uri)
        versions = {one.tags["lorimer.location"]: one for one in client.search_model_versions()}
        for name in ("one", "two"):
            history = client.get_metric_history(versions[str(tmp_path / name)].run_id, "train/reward")
            assert sorted(one.step for one in history) == [1, 2, 3]
        assert (
            client.get_model_version_by_alias("weekly", "latest-kept")
            .tags["lorimer.location"]
            .endswith("two")
        )


@pytest.mark.slow
def test_a_restarted_server_does_not_pass_for_the_checkpoint(
    run, finished, tiny_model, tmp_path, monkeypatch
):
    """It comes back with the model that it was started with, here just as the warm start is to be scored."""
    monkeypatch.setenv("LORIMER_ENGINE_KEY", KEY)
    run_episode = EpisodeRunner.run
    (port,) = free_ports(1)
    restarts = []
    first, second = (model_server(tiny_model, port=port) for _ in range(2))
    control = first.__enter__()[1]

    async def restarting(runner, assignment):
        if (tmp_path / "run/prepare/warm-start-scores").exists() and not restarts:
            restarts.append(first.__exit__(None, None, None) or second.__enter__())
        return await run_episode(runner, assignment)

    monkeypatch.setattr(EpisodeRunner, "run", restarting)
    try:
        result = run(
            f"engine.url={control.url}",
            "rounds=1",
            "train.steps=1",
            "curriculum.probes=0",
            "curriculum.select=0",
        )
    finally:
        (second if restarts else first).__exit__(None, None, None)
    assert result.code == 0 and "has been restarted, or given other weights" in result.err
    rows = [
        [row for row in outcome(one)[0]["evaluations"] if row["checkpoint"] == "warm-start"]
        for one in (tmp_path / "run", finished[0])
    ]
    assert rows[0] == rows[1] and any(row["passed"] for row in rows[0])


def test_when_most_episodes_are_lost_the_run_stops_and_a_resume_runs_only_those(run, monkeypatch):
    run_episode = EpisodeRunner.run
    seeds = []

    async def mostly_failing(runner, assignment):
        if seeds[:1] not in ([], [assignment.seed]) and is_down:
            raise InfrastructureError("the node is gone")
        seeds.append(assignment.seed)
        return await run_episode(runner, assignment)

    monkeypatch.setattr(EpisodeRunner, "run", mostly_failing)
    is_down = True
    result = run(*SHORT, "rounds=1")
    assert result.code == 1 and "3 of 4 episodes failed; the last one because the node is gone" in result.err
    is_down = False
    assert run(*SHORT, "rounds=1").code == 0 and seeds.count(seeds[0]) == 2  # once for each checkpoint


@pytest.mark.slow
def test_a_run_in_which_no_group_has_any_signal_stops_and_says_why(run):
    result = run(*SHORT, "train.flat_steps=4")
    assert (
        result.code == 1
        and "for 4 steps, no group's episodes have differed" in result.err
        and "0 of 48 passed" in result.err
    )
    assert run(*SHORT, "train.flat_steps=0").code == 0


@pytest.mark.slow
def test_sigterm_leaves_a_checkpoint(run, finished, tmp_path, monkeypatch):
    write = FolderStore.write

    def terminated(store, key, data):
        if key == "round-1/rollout/scores-0002.json":
            os.kill(os.getpid(), signal.SIGTERM)
        write(store, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "write", terminated)
        assert run().code == 130
    assert (tmp_path / "run/round-1/train/checkpoint-1/state.json").exists()
    assert "round 1, step 1/3" not in run().err and outcome(tmp_path / "run") == outcome(finished[0])


def test_only_failures_with_no_progress_between_them_add_up():
    def trying(faults, done):
        def work():
            if faults:
                raise faults.pop()("no")

        return run_with_retries(work, "it", 2, Progress(), done)

    faults = [InfrastructureError] * 9
    trying(faults, lambda: len(faults))
    trying([PreemptedError] * 9, lambda: 0)
    with pytest.raises(InfrastructureError):
        trying([InfrastructureError] * 3, lambda: 0)


HOLDER = """
import sys, time, lorimer.store.lease as lease
from lorimer.store.locations import open_store
lease._RENEW_SECONDS = 0.2
with open_store(sys.argv[1]).lock("train"):
    print("held", flush=True)
    time.sleep(100)
"""


def test_a_second_process_is_refused_and_one_that_only_seemed_dead_gives_way(s3, monkeypatch):
    monkeypatch.setattr("lorimer.store.lease._RENEW_SECONDS", 0.2)
    monkeypatch.setattr("lorimer.store.lease._EXPIRY_SECONDS", 2)
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, s3], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as first:
        try:
            first.stdout.readline()
            with pytest.raises(Busy), open_store(s3).lock("train"):
                pass
            first.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            with open_store(s3).lock("train"):
                first.send_signal(signal.SIGCONT)
                assert first.wait(30) == 1 and b"another process has taken over" in first.stderr.read()
        finally:
            first.kill()


def test_the_next_process_removes_what_a_killed_one_left(tmp_path):
    script = (
        "import tempfile, sys, lorimer.core.scratch as s; s.use_scratch_folder(); "
        "print(tempfile.mkdtemp(), flush=True); input()"
    )
    command = [sys.executable, "-c", script]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    one, two = (
        subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **options) for _ in range(2)
    )
    killed, alive = (process.stdout.readline().strip() for process in (one, two))
    one.kill()
    one.communicate()
    subprocess.run(
        command, env=os.environ | {"TMPDIR": str(tmp_path)}, input=b"\n", check=True, capture_output=True
    )
    assert (Path(killed).exists(), Path(alive).exists()) == (False, True)
    two.communicate("\n")
    eventually(lambda: not list(tmp_path.iterdir()), 5)
