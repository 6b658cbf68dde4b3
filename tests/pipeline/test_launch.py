"""The train and warm-start stages with real ranks, here and in processes that stand in for pods."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from lorimer.cluster.pod_state import PodState
from lorimer.cluster.trainer import POD_NAME_VARIABLE
from lorimer.core.errors import Damaged, InfrastructureError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.platforms import LocalPlatform
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.launch import pods
from lorimer.pipeline.launch.launcher import plan_trainer
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import live_key
from lorimer.pipeline.stages.train import train
from lorimer.runs.run import Run
from lorimer.store.documents import save
from lorimer.store.folder import FolderStore
from support.runs import stop_at_the_gate
from support.servers import eventually
from support.training import retrain, tensors_in


@pytest.fixture
def untrained(finished, tmp_path):
    """A copy of the tiny run that has round 1's batches, but has not trained on them."""
    run = Run(FolderStore(str(shutil.copytree(finished[0], tmp_path / "run"))))
    run.store.remove("round-1/train")
    return run


@pytest.fixture
def pod_processes(monkeypatch):
    """Start the trainer's pods as processes of this machine, and yield all that have been started."""
    processes = []

    def get_pod(kind, name):
        annotations = {"batch.kubernetes.io/job-completion-index": name[-1]}
        return {"metadata": {"annotations": annotations}, "status": {"podIP": "127.0.0.1"}}

    @contextmanager
    def run_job(stage_pod, job, *_):
        command = [sys.executable, *job.container["command"][1:], *job.container["args"]]
        names = [f"{job.name}-{index}" for index in range(job.pods)]
        started = []
        for name in names:
            variables = {
                POD_NAME_VARIABLE: name,
                "JOB_COMPLETION_INDEX": name[-1],
                "GLOO_SOCKET_IFNAME": "lo",
            }
            started.append(
                subprocess.Popen(command, env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""})
            )
        processes.extend(started)

        def check(seconds):
            time.sleep(seconds)
            assert all(process.poll() is None for process in started)

        # Nothing deletes these pods, so they must exit by themselves.
        yield SimpleNamespace(states=dict.fromkeys(names, PodState(is_ready=True)), check=check)

    def start_ranks(platform, spec):
        stage_pod = SimpleNamespace(image="lorimer", api=SimpleNamespace(get=get_pod))
        return pods.run_ranks_in_pods(platform._run, spec, stage_pod, platform._progress)

    monkeypatch.setattr("lorimer.cluster.trainer.run_job", run_job)
    monkeypatch.setattr(LocalPlatform, "start_ranks", start_ranks)
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def train_round_1(run, progress=None, check=lambda: None):
    train(build_context(run, progress or Progress(), needs_servers=True), 1, check)


@pytest.mark.slow
def test_sigterm_between_steps_saves_the_state_and_the_next_launch_resumes_exactly(
    untrained, finished, monkeypatch
):
    run = untrained
    second_batch = run.store.read(run.batch_key(1, 2))
    run.store.remove(run.batch_key(1, 2))
    said = []
    progress = Progress()
    progress.say = said.append
    terminated = threading.Event()
    monkeypatch.setattr("lorimer.pipeline.stages.train.terminated", terminated)

    def terminate_after_step_1():
        if "step 1/3" in "".join(said):
            terminated.set()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_round_1(run, progress, terminate_after_step_1)
    assert said[-1] == "saving a checkpoint after step 1"
    assert run.store.exists("round-1/train/checkpoint-1/state.json")
    assert not run.ledger.is_done(run.graph.unit("train", 1))

    said.clear()
    run.store.write(run.batch_key(1, 2), second_batch)
    train_round_1(run, progress)
    assert [line.partition(":")[0] for line in said[1:]] == ["round 1, step 2/3", "round 1, step 3/3"]
    resumed = tensors_in(run.store.folder("round-1/train/model"))
    torch.testing.assert_close(resumed, tensors_in(finished[0] / "round-1/train/model"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_damaged_batch_that_a_pod_finds_is_raised_in_its_stage(untrained, pod_processes):
    key = untrained.batch_key(1, 1)
    untrained.store.write(key, b"{")
    with pytest.raises(Damaged) as raised:
        train_round_1(untrained)
    assert raised.value.location == untrained.store.locate(key)
    assert [process.wait(60) for process in pod_processes] == [0]


@pytest.mark.long
@pytest.mark.parametrize("victim", ["ranks", "earlier stage"])
def test_servers_are_replaced_if_the_trainer_dies_while_sending_them_weights(untrained, monkeypatch, victim):
    run = untrained
    servers = weight_sync.ServerAnnouncement(id="a", url="unused")
    run.save(live_key(1, weight_sync.ANNOUNCEMENT), servers)
    if victim == "earlier stage":
        run.save(live_key(1, weight_sync.SENDING), servers)

    def die_while_sending(platform, spec):
        if victim == "ranks":
            run.save(live_key(1, weight_sync.SENDING), servers)
        raise InfrastructureError("the trainer lost its pod")

    monkeypatch.setattr(LocalPlatform, "start_ranks", die_while_sending)
    with pytest.raises(InfrastructureError):
        train_round_1(run)
    assert "did not arrive" in weight_sync.find_server_failure(run, 1, servers).text
    assert not run.store.exists(live_key(1, weight_sync.SENDING))


@pytest.mark.slow
def test_two_pods_warm_start_and_train_as_one_rank_does(
    lorimer, tiny_config, finished, tmp_path, pod_processes, monkeypatch
):
    monkeypatch.setattr("lorimer.pipeline.drivers.whole_run.check_gpus", lambda config: None)
    settings = (
        "train.pods=2",
        "rounds=1",
        "curriculum.select=0",
        "curriculum.probes=0",
        "evaluation.episodes=1",
    )
    result = lorimer("run", tiny_config, "--out", tmp_path, *(f"--set={setting}" for setting in settings))
    assert result.code == 0 and "ZeRO-3 over 2 ranks" in result.err, result.err
    eventually(lambda: [process.poll() for process in pod_processes] == [0] * 4, 60)

    run = Run(FolderStore(str(tmp_path)))
    of_one_rank = Run(FolderStore(str(finished[0]))).load_step_metrics(run.graph.warm_start)
    losses = [update.loss for update in run.load_step_metrics(run.graph.warm_start)]
    assert len(losses) == len(of_one_rank)
    assert losses[:3] == pytest.approx([update.loss for update in of_one_rank[:3]], rel=1e-3)

    _, alone = retrain(run, run.store.locate("prepare/warm-start/model"))
    updates = run.load_step_metrics(run.graph.unit("train", 1))
    assert any(update.gradient_norm for update in updates)
    for update, expected in zip(updates, alone, strict=True):
        assert update.gradient_norm == pytest.approx(expected.gradient_norm, rel=1e-3)
        assert update.logprob_gap < 1e-3  # so the server had been sent the weights


@pytest.mark.parametrize(("lease_holder", "exit_code"), [(None, 0), ("a-later-job", 0), ("this-job", 1)])
def test_a_pod_exits_when_its_lease_is_gone_replaced_or_not_renewed(
    tmp_path, monkeypatch, capsys, lease_holder, exit_code
):
    monkeypatch.setenv(POD_NAME_VARIABLE, "pod")
    monkeypatch.setattr(pods, "_EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(pods, "_POLL_SECONDS", 0.02)
    if lease_holder:
        lease = pods.TrainerLease(job=lease_holder, renewals=0, pods=[], first_address="")
        save(FolderStore(str(tmp_path)), pods._LEASE_KEY, lease)
    assert pods.main([str(tmp_path), "1", "this-job"]) == exit_code
    assert ("has not been heard from" in capsys.readouterr().err) == bool(exit_code)


def test_a_pod_outlasts_an_outage_of_the_store_that_is_longer_than_its_lease(tmp_path, monkeypatch):
    store = FolderStore(str(tmp_path))
    save(store, pods._LEASE_KEY, pods.TrainerLease(job="job", renewals=0, pods=[], first_address=""))
    monkeypatch.setenv(POD_NAME_VARIABLE, "pod")
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(pods, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    read = store.read

    def read_after_an_outage(key):
        clock.seconds += 90
        return read(key)

    monkeypatch.setattr(store, "read", read_after_an_outage)
    pod = pods._TrainerPod(store, "job")
    pod._check_lease()
    pod._check_lease()

    clock.seconds += 61
    with pytest.raises(InfrastructureError, match="has not been heard from"):
        pod._check_lease()


@pytest.mark.long
def test_the_pods_get_the_key_of_a_users_servers_by_reference(untrained, tmp_path, monkeypatch):
    secret = tmp_path / "secrets" / "team-keys"
    secret.mkdir(parents=True)
    (secret / "LORIMER_ENGINE_KEY").write_text("the-value-of-the-key")
    monkeypatch.setattr("lorimer.core.mounts._OTHER_SECRETS", str(secret.parent))
    engine = untrained.config.engine.model_copy(update={"url": "http://servers.example:8000"})
    untrained.config = untrained.config.model_copy(update={"engine": engine})
    jobs = []

    def record_job(stage_pod, job, *_):
        jobs.append(job)
        raise InfrastructureError("this cluster starts nothing")

    monkeypatch.setattr("lorimer.cluster.trainer.run_job", record_job)
    spec = plan_trainer(build_context(untrained, Progress()), 1)
    launch = pods.run_ranks_in_pods(untrained, spec, SimpleNamespace(image="lorimer"), Progress())
    with pytest.raises(InfrastructureError, match="starts nothing"), launch:
        pass

    reference = {"secretKeyRef": {"name": "team-keys", "key": "LORIMER_ENGINE_KEY"}}
    assert {"name": "LORIMER_ENGINE_KEY", "valueFrom": reference} in jobs[0].container["env"]
    assert "the-value-of-the-key" not in repr(jobs[0])


@pytest.mark.slow
def test_two_pods_make_the_memory_trial_and_exit(lorimer, tiny_config, tmp_path, pod_processes, monkeypatch):
    monkeypatch.setattr("lorimer.pipeline.drivers.whole_run.check_gpus", lambda config: None)
    stop_at_the_gate(monkeypatch)
    settings = ("train.pods=2", "train.memory_trial=true", "episode.context_tokens=512")
    result = lorimer("run", tiny_config, "--out", tmp_path, *(f"--set={setting}" for setting in settings))
    assert result.code == 130 and "the trial step fits in memory" in result.err, result.err
    eventually(lambda: [process.poll() for process in pod_processes] == [0, 0], 60)
