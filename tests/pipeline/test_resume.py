import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from mlflow import MlflowClient

from lorimer.core.errors import InfrastructureError, InputError, LorimerError
from lorimer.core.progress import Progress
from lorimer.core.records.episodes import Batch
from lorimer.pipeline.context.model_servers import ModelServers
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.drivers.single_stage import run_stage
from lorimer.pipeline.episodes.assignments import plan_step_groups
from lorimer.pipeline.loop.peers import Peers
from lorimer.pipeline.loop.rollout_loop import RolloutLoop
from lorimer.pipeline.stages.train import _complete_round
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import EpisodeRunner
from lorimer.rollout.samplers import RemoteSampler, ServerEndpoint
from lorimer.runs.run import Run
from lorimer.store.batches.index import open_batch
from lorimer.store.folder import FolderStore
from support.runs import outcome, read_json, snapshot

pytestmark = pytest.mark.long


@pytest.mark.slow
def test_ctrl_c_then_the_same_command_ends_as_if_never_stopped(finished, lorimer, tiny_config, tmp_path):
    command = ["run", tiny_config, "--out", tmp_path / "run"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    program = [sys.executable, "-m", "lorimer", *command]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as first:
        next(line for line in first.stderr if "round 1, step 1/3" in line)
        first.send_signal(signal.SIGINT)
        last_words = first.stderr.read()
    assert first.returncode == 130
    assert "The same command resumes" in last_words and "Traceback" not in last_words
    second = lorimer(*command)
    assert second.code == 0 and "warm start" not in second.err
    assert outcome(tmp_path / "run") == outcome(finished[0])


@pytest.mark.parametrize(
    "stop_at",
    [
        pytest.param("prepare/warm-start/manifest.json", marks=pytest.mark.slow),
        "round-1/train/update-0003.json",  # after a checkpoint
        "round-2/train/update-0002.json",  # before one: it learns from the first batch again
        pytest.param("round-2/rollout/batch-0002.json", marks=pytest.mark.slow),  # the stop saves one
        pytest.param("round-2/train/manifest.json", marks=pytest.mark.slow),
        pytest.param("publish/manifest.json", marks=pytest.mark.slow),
    ],
)
def test_a_stop_at_any_write_loses_nothing(finished, lorimer, tiny_config, tmp_path, monkeypatch, stop_at):
    run = tmp_path / "run"
    write = FolderStore.write

    def interrupted(store, key, data):
        if key == stop_at:
            raise KeyboardInterrupt
        write(store, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "write", interrupted)
        assert lorimer("run", tiny_config, "--out", run).code == 130
    batches = {path: path.read_bytes() for path in run.glob("round-*/rollout/batch-*.json")}
    assert lorimer("run", tiny_config, "--out", run).code == 0
    assert outcome(run) == outcome(finished[0])
    assert all(path.read_bytes() == content for path, content in batches.items())
    client = MlflowClient(*[f"sqlite:///{run / 'mlflow.db'}"] * 2)
    (version,) = client.search_model_versions()
    assert len(client.get_metric_history(version.run_id, "train/reward")) == 6


def test_episodes_that_were_lost_before_a_stop_run_on_resuming(lorimer, tiny_config, tmp_path, monkeypatch):
    command = ["run", tiny_config, "--out", tmp_path, "--set=rounds=1", "--set=train.steps=1"]
    run_episode = EpisodeRunner.run

    async def fail_in_round_1(runner, assignment):
        if (tmp_path / "round-1/rollout/started.json").exists():
            raise InfrastructureError("the sandboxes are down")
        return await run_episode(runner, assignment)

    def interrupt(*_):
        raise InputError("stopped before the batch was stored")

    with monkeypatch.context() as patch:
        patch.setattr(EpisodeRunner, "run", fail_in_round_1)
        patch.setattr(RolloutLoop, "_store_batch", interrupt)
        assert "stopped before the batch" in lorimer(*command).err
    assert list(tmp_path.glob("round-1/rollout/.groups/*.json"))

    resumed = lorimer(*command)

    assert resumed.code == 0, resumed.err
    run = Run(FolderStore(str(tmp_path)))
    scores = run.load_scores(run.batch_key(1, 1))
    assert len(scores.episodes) == run.config.train.tasks_per_step * run.config.train.group_size


@pytest.mark.slow
@pytest.mark.parametrize("change", ["groups in format 1", "a damaged episode"])
def test_groups_that_were_finished_before_a_stop_go_into_the_batch(
    lorimer, tiny_config, tmp_path, monkeypatch, change
):
    command = ["run", tiny_config, "--out", tmp_path, "--set=rounds=1", "--set=train.steps=1"]
    with monkeypatch.context() as patch:
        patch.setattr(RolloutLoop, "_store_batch", Mock(side_effect=InputError("stopped")))
        assert "stopped" in lorimer(*command).err
    run = Run(FolderStore(str(tmp_path)))
    keys = [f"round-1/rollout/.groups/{slot}.json" for slot in (0, 1)]
    groups = [run.load_batch(key) for key in keys]
    entries = [entry for key in keys for entry in open_batch(run.store, key).episodes]
    if change == "groups in format 1":
        for key, group in zip(keys, groups, strict=True):
            run.save(key, group)
        run.store.remove("round-1/rollout/.episodes")
        expected_again = [False] * len(entries)
    else:
        run.store.write(entries[0].calls.part, b"damaged")
        expected_again = [entry.calls == entries[0].calls for entry in entries]

    resumed = lorimer(*command)

    assert resumed.code == 0, resumed.err
    pairs = zip(Batch.merge(groups).episodes, run.load_batch(run.batch_key(1, 1)).episodes, strict=True)
    assert [before != after for before, after in pairs] == expected_again


def test_a_trained_rounds_routing_is_removed(finished, tmp_path):
    run = Run(FolderStore(str(shutil.copytree(finished[0], tmp_path / "run"))))
    keys = [run.batch_key(round_number, 3) for round_number in (1, 2)]
    batch = run.load_batch(keys[0])
    calls = batch.episodes[0].calls
    calls[0] = calls[0].model_copy(update={"routing": b"experts"})
    for key in keys:
        run.save_batch(key, batch)

    _complete_round(build_context(run, Progress()), 1)

    assert [run.load_tokens(key).groups[0][0].read_routing() for key in keys] == [[b""], [b"experts"]]


@pytest.mark.slow
def test_a_run_can_be_given_more_rounds_after_moving(finished, lorimer, tiny_config, tmp_path):
    assert lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", "rounds=1").code == 0
    moved = (tmp_path / "run").rename(tmp_path / "Zoë's run #2")
    # In a new process, as for a user: MLflow caches each run's artifact folder in memory.
    subprocess.run([sys.executable, "-m", "lorimer", "run", tiny_config, "--out", moved], check=True)
    assert outcome(moved) == outcome(finished[0])
    assert [path.name for path in tmp_path.iterdir()] == [moved.name]
    client = MlflowClient(*[f"sqlite:///{moved / 'mlflow.db'}"] * 2)
    assert [one.source.startswith(moved.as_uri()) for one in client.search_model_versions()] == [True, True]
    assert [path.relative_to(moved) for path in moved.rglob("state")] == [Path("round-2/train/state")]


def test_running_a_finished_run_again_changes_nothing(finished, lorimer, tiny_config):
    before = snapshot(finished[0])
    assert lorimer("run", tiny_config, "--out", finished[0]).out == finished[1].out
    assert snapshot(finished[0]) == before


def test_a_round_fails_at_once_unless_the_one_before_is_complete(finished, lorimer, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(run / "round-1" / "evaluate")
    result = lorimer("stage", "curriculum", "--run", run, "--round", 2)
    assert result.code == 1 and "round-1/evaluate has not finished" in result.err


@pytest.fixture
def peers(finished, tmp_path):
    run = Run(FolderStore(str(shutil.copytree(finished[0], tmp_path / "run"))))
    return Peers(run, 1, heartbeat_seconds=0.01, timeout_seconds=0.5, grace_seconds=0.05)


def test_a_stage_notices_that_its_peer_has_died(peers):
    with peers.heartbeat("train"):
        pass
    with pytest.raises(LorimerError, match=r"round-1/train was silent for 0\.5 s"):
        peers.wait("train", lambda: False)


def test_a_stage_fails_with_its_peers_reason_less_any_secret(peers, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    with pytest.raises(OSError), peers.heartbeat("train"):
        raise OSError("hf_0123456789 was refused")
    with pytest.raises(LorimerError, match=r"round-1/train failed: \[HF_TOKEN\] was refused"):
        peers.wait("train", lambda: False)


def test_a_stage_retries_by_itself_but_not_bad_input(finished, lorimer, tmp_path, monkeypatch):
    run = shutil.copytree(finished[0], tmp_path / "run")
    write = FolderStore.write
    faults = []

    def failing(store, key, data):
        if key.endswith("plan.json") and faults:
            raise faults.pop()
        write(store, key, data)

    monkeypatch.setattr(FolderStore, "write", failing)
    for fault, count, code, left in ((OSError, 2, 0, 0), (OSError, 4, 1, 1), (InputError, 2, 2, 1)):
        shutil.rmtree(run / "round-1/curriculum")
        faults[:] = [fault("no")] * count
        result = lorimer("stage", "curriculum", "--run", run, "--round", 1, "--retries", 2)
        assert (result.code, len(faults)) == (code, left)


def test_when_a_second_worker_fails_the_first_asks_again(finished, tmp_path, monkeypatch):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    shutil.rmtree(folder / "round-1/rollout")
    file = read_json(folder / "run.json")
    file["config"]["cluster"]["workers"], file["config"]["train"]["steps"] = 2, 1
    del file["checksum"]
    (folder / "run.json").write_text(json.dumps(file))
    run = Run(FolderStore(str(folder)))
    asked = []
    groups = Run(FolderStore(str(finished[0]))).load_batch("round-1/rollout/batch-0001.json").groups

    async def collect(collector, journal, asked_for):
        is_second = asked_for[0][0].seed == second_seed
        asked.append(is_second)
        if is_second and asked.count(True) == 1:
            raise InfrastructureError("the engine did not answer")
        return journal.write_parts(Batch(groups=[groups[is_second]]))

    second_seed = plan_step_groups(run, 1, 1)[1][0].seed
    monkeypatch.setattr(Collector, "collect_into", collect)
    monkeypatch.setattr(
        ModelServers, "load", lambda serving, weights: ServerEndpoint("http://127.0.0.1", None, "m")
    )
    monkeypatch.setattr(RemoteSampler, "open_engine", lambda served, limits: nullcontext())
    monkeypatch.setattr("lorimer.pipeline.loop.weight_checker.record_initial_scores", lambda *_: None)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda worker: run_stage(run, "rollout", 1, worker, 2 - worker, Progress()), (1, 2)))
    assert asked.count(True) == 2 and run.batch_count(1) == 1
    assert run.load_batch(run.batch_key(1, 1)).groups == groups
