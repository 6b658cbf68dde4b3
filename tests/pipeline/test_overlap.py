"""Runs whose rollouts and updates go on at the same time, and other ways to train."""

import asyncio
import math
import shutil

import pytest
import torch

from lorimer.core.progress import Progress
from lorimer.core.records.episodes import Batch
from lorimer.inference.server.embedded_backend import EmbeddedBackend
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import live_key
from lorimer.pipeline.loop.rollout_loop import RolloutLoop
from lorimer.pipeline.loop.weight_publisher import WeightPublisher
from lorimer.rollout.collect import Collector
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from lorimer.training.scorer import Scorer
from support.embedded_server import server_in_this_process
from support.model_servers import KEY, model_server
from support.runs import outcome
from support.servers import free_ports
from support.training import load_trainer, tensors_in

pytestmark = pytest.mark.long

PLAIN = ("curriculum.select=0", "curriculum.probes=0", "evaluation.episodes=1", "warm_start.demonstrations=0")


@pytest.fixture(scope="module")
def start(finished, lorimer, tiny_config):
    """From the tiny run's warm start."""

    def run(out, *settings):
        model = f"model={finished[0]}/prepare/warm-start/model"
        return lorimer(
            "run", tiny_config, "--out", out, *(f"--set={one}" for one in (model, *PLAIN, *settings))
        )

    return run


@pytest.fixture(scope="module")
def server(tiny_model):
    with model_server(tiny_model) as (_, control), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORIMER_ENGINE_KEY", KEY)
        yield f"engine.url={control.url}"


def opened(folder, number=1):
    run = Run(FolderStore(str(folder)))
    batches = [run.load_batch(run.batch_key(number, at + 1)) for at in range(run.batch_count(number))]
    return batches, run.load_step_metrics(run.graph.unit("train", number))


def versions(batch):
    return {version for episode in batch.episodes for call in episode.calls for version in call.versions}


@pytest.mark.slow
def test_a_slow_group_holds_up_no_step_and_no_token_is_learnt_from_when_too_old(
    start, server, tmp_path, monkeypatch
):
    run_group = RolloutLoop._run_group
    run = tmp_path / "run"

    class Slow(Collector):
        async def collect_into(self, journal, groups):
            collected = await super().collect_into(journal, groups)
            while not (run / "round-1/train/update-0002.json").exists():
                await asyncio.sleep(0.05)
            return collected

    async def first_is_slow(loop, collector, slot, *rest):
        await run_group(loop, Slow(collector.runner, 6) if slot == 0 else collector, slot, *rest)

    monkeypatch.setattr(RolloutLoop, "_run_group", first_is_slow)
    result = start(run, server, "rounds=1", "train.steps=5", "train.max_staleness=1", "train.skip_flat=false")
    assert result.code == 0 and "% sampling), update" in result.err, result.err
    batches, updates = opened(run)
    assert sorted(slot for batch in batches for slot in batch.slots) == list(range(10))
    assert next(at for at, batch in enumerate(batches) if 0 in batch.slots) >= 2
    for steps_done, (batch, update) in enumerate(zip(batches, updates, strict=True)):
        ages = [
            steps_done - one for episode in batch.episodes for call in episode.calls for one in call.versions
        ]
        assert len(ages) == sum(len(call.logprobs) for one in batch.episodes for call in one.calls)
        assert min(ages) >= 0 and update.stale_tokens == sum(age > 1 for age in ages)
        if 0 in ages:
            assert update.mismatch < 1e-3
        else:
            assert update.mismatch is None
        for slot, group in zip(batch.slots, batch.groups, strict=True):
            assert min(versions(Batch(groups=[group]))) >= slot // 2 - 1
    assert updates[1].staleness > 0 and updates[1].logprob_gap > 1e-3
    assert sum(update.sending_seconds for update in updates) > 0
    assert updates[0].weight_gap < 1e-4 and updates[1].weight_gap < 1e-4
    assert updates[1].update_confirmed and "last update confirmed" in result.err


def test_an_ignored_update_stops_the_run_at_staleness_1_before_any_token_comes_from_it(
    start, finished, tmp_path, monkeypatch
):
    async def ignore_weights(backend, model, adapter):
        pass

    monkeypatch.setattr(EmbeddedBackend, "load", ignore_weights)
    monkeypatch.setenv("LORIMER_ENGINE_KEY", KEY)
    with server_in_this_process(finished[0] / "prepare/warm-start/model") as control:
        settings = ("rounds=1", "train.steps=5", "train.max_staleness=1", "train.learning_rate=1e-6")
        result = start(tmp_path, f"engine.url={control.url}", *settings)
        control.load(WeightsRef(model=str(finished[0] / "model")))  # this ends the replies that still wait

    assert result.code == 1 and "will try again" not in result.err
    assert "did not take the update of round 1, step 1" in result.err.splitlines()[-1]
    batches, updates = opened(tmp_path)
    assert len(updates) == 1
    assert all(versions(batch) == {0} for batch in batches)


@pytest.mark.slow
def test_an_adapter_goes_on_from_round_to_round_alike_in_one_process_and_over_two_ranks_and_a_server(
    start, server, finished, tmp_path
):
    settings = ("train.lora_rank=4", "train.steps=2", "train.kl=0.01")
    assert start(tmp_path / "one", *settings).code == 0
    result = start(tmp_path / "two", *settings, server, "train.cpu_ranks=2")
    assert result.code == 0 and "ZeRO-3 over 2 ranks" in result.err, result.err
    batches, updates = opened(tmp_path / "two", 2)
    assert list(map(versions, batches)) == [{2}, {3}]
    assert max(update.logprob_gap for update in updates) < 1e-3 and updates[0].kl > 0
    one, two, base = map(
        tensors_in, (tmp_path / "one/model", tmp_path / "two/model", finished[0] / "prepare/warm-start/model")
    )
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)
    assert {name.split(".")[-2][-4:] for name in base if not torch.equal(base[name], two[name])} == {"proj"}
    assert sorted(path.name for path in tmp_path.glob("two/round-*/train/*") if path.is_dir()) == [
        *("adapter", "adapter", "model", "model", "state")
    ]


def test_weights_that_do_not_arrive_stop_the_rollouts_and_not_the_trainer(finished, tmp_path):
    run = Run(FolderStore(str(shutil.copytree(finished[0], tmp_path / "run"))))
    for key in ("round-1/rollout/batch-0002.json", "round-1/rollout/batch-0003.json"):
        run.store.remove(key)
    cue = weight_sync.ServerAnnouncement(id="a", url=f"http://127.0.0.1:{free_ports(1)[0]}")
    run.save(
        live_key(1, "cue"),
        cue,
    )
    publisher = WeightPublisher(build_context(run, Progress()), 1, load_trainer(finished[0] / "model"))
    assert publisher.publish_if_needed(steps_done=1)
    failure = weight_sync.find_server_failure(run, 1, cue).text
    assert "did not arrive" in failure and "did not answer" in failure
    assert weight_sync.find_announcement(run, 1) is None and weight_sync.count_synced_steps(run, 1, cue) == 0


@pytest.mark.slow
def test_a_stop_between_two_batches_loses_no_finished_group(start, server, tmp_path, monkeypatch):
    run = tmp_path / "run"
    write = FolderStore.write
    settings = (server, "rounds=1", "train.steps=2")

    def full(store, key, data):
        if key.endswith("batch-0002.json"):
            raise OSError("the disk is full")
        write(store, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "write", full)
        assert start(run, *settings).code == 1
    stopped = Run(FolderStore(str(run)))
    names = stopped.store.names("round-1/rollout/.groups")
    kept = [stopped.load_batch(f"round-1/rollout/.groups/{name}") for name in names]
    assert start(run, *settings).code == 0 and start(tmp_path / "unbroken", *settings[1:]).code == 0
    assert opened(run)[0][1].groups == Batch.merge(kept).groups
    assert outcome(run)[0] == outcome(tmp_path / "unbroken")[0]


@pytest.mark.slow
def test_steps_that_are_not_finite_are_skipped_and_a_series_of_them_stops_the_run(
    start, tmp_path, monkeypatch
):
    forward = Scorer.forward
    monkeypatch.setattr(Scorer, "forward", lambda *words: tuple(one * math.nan for one in forward(*words)))
    result = start(tmp_path, "train.skip_flat=false", "train.checkpoint_steps=1")
    assert result.code == 1 and result.err.count("was skipped") == 2 and "3 times in a row" in result.err
    saved = tensors_in(tmp_path / "round-1/train")
    assert saved and all(one.isfinite().all() for one in saved.values())


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.gpus=64", "ask for 64 GPUs, but this machine has"),
        ("train.pods=2", "train.pods is for a cluster"),
        ("train.group_size=1", 'unless the algorithm is "ppo"'),
        ("train.zero_stage=4", "train.zero_stage"),
        ("episode.thinking=false", "no switch for it"),
    ],
)
def test_what_cannot_work_here_is_refused_before_the_folder_is_made(start, tmp_path, setting, cause):
    result = start(tmp_path / "run", setting)
    assert result.code == 2 and cause in result.err and not (tmp_path / "run").exists()
