"""The index follows a run through everything that can happen to it."""

import asyncio
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from lorimer.api.argument_names import PYTHON_NAMES
from lorimer.api.evaluation.folder import EvaluationFolder
from lorimer.core.errors import InfrastructureError
from lorimer.core.progress import Progress
from lorimer.core.records.episodes import Batch
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.export.episodes import list_stored_batches, read_episodes
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment
from lorimer.runs import outputs
from lorimer.runs.series.retention import _prune_episodes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.batches.index import BatchIndex
from lorimer.store.bucket import Bucket
from lorimer.store.folder import FolderStore
from support.runs import snapshot
from support.watching import HARNESS, ScriptedRun, make_episode

TRACEBACK = 'Traceback (most recent call last):\n  File "reward.py", line 3\nKeyError: <answer>'


def test_an_episode_shows_before_its_batch_exists_and_keeps_its_address(run, folder, watch):
    watcher = watch(folder)
    run.play(make_episode("a", 1, "first reply"))
    run.play(make_episode("a", 1, "second reply"))
    from_journal = watcher.episodes()
    assert list(from_journal.values()) == ["a", "a"]
    (found,) = watcher.episodes(q="second")

    run.store_batch()
    assert watcher.episodes() == from_journal
    journal = folder / "round-1/rollout/.episodes/0"
    journal.rename(journal.with_name(".0.removed"))
    assert watcher.episodes() == from_journal
    run.clear_journals()
    for reader in (watcher, watch(folder)):
        assert reader.episodes() == from_journal
        assert list(reader.episodes(q="second")) == [found]
        assert "second reply" in str(reader.view("episode", id=found)["episodes"])
        assert "a flat group of 2" in reader.text("group", id=found)


def test_an_episode_that_moves_between_two_scans_says_so_and_is_still_searchable(run, folder, watch):
    watcher = watch(folder)
    run.play(make_episode("a", 1, "needle"))
    read_words = watcher.follower._read_words
    watcher.follower._read_words = lambda deadline: False
    (episode_id,) = watcher.episodes()

    run.take_step()
    stale = watcher.pages.render_view({"view": "episode", "id": episode_id})
    assert "being moved into its batch" in stale["html"] and not stale["isFinal"]
    read_words(float("inf"))
    watcher.follower._read_words = read_words
    assert list(watcher.episodes(q="needle")) == [episode_id]


@pytest.mark.parametrize("stage", ["prepare/base-scores", "prepare/probes"])
def test_evaluations_and_probes_show_as_they_finish_and_stay(folder, watch, stage):
    run = ScriptedRun(folder)
    run.reach(stage)
    watcher = watch(folder)
    run.play(make_episode("a", 0), stage=stage)
    run.play(make_episode("a", 0), stage=stage)
    live = watcher.episodes(**{"from": stage})
    assert len(live) == 2

    run.finish_stage(stage)
    for reader in (watcher, watch(folder)):
        assert reader.episodes() == live
        page = reader.view("episode", id=next(iter(live)))
        is_probe = stage == "prepare/probes"
        assert bool(page["episodes"]) != is_probe
        assert ("only until its stage has ended" in page["html"]) == is_probe


def test_the_state_follows_the_lock_the_failure_and_the_manifests(folder, watch):
    folder.mkdir()
    watcher = watch(folder)
    assert "waiting" in watcher.status() and "No run has begun" in watcher.text()

    run = ScriptedRun(folder).start_training()
    run.take_step([make_episode("a", 1)])
    with run.store.lock("train"):
        assert "running scripted round 1 of 1: rollout and train 1 of 3 steps 1 episode" in watcher.status()
    assert "stopped" in watcher.status()

    run.run.save(outputs.FAILURE, outputs.Notice(text=TRACEBACK))
    assert "failed" in watcher.status() and "KeyError: <answer>" in watcher.text()

    run.store.remove(outputs.FAILURE)
    run.run.ledger.finish(run.reach("publish"))
    assert "finished" in watcher.status() and "KeyError" not in watcher.text()


async def _collect_a_failure(run):
    class Runner:
        async def run(self, assignment):
            raise InfrastructureError(TRACEBACK)

    journal = run.run.open_journal(run.units["round-1/rollout"], 0)
    return await Collector(Runner(), 1).collect_into(journal, [[Assignment("a", None, HARNESS, 0, 0)]])


def test_a_dropped_episode_shows_its_error_at_once_and_counts_once(run, folder, watch):
    watcher = watch(folder)
    (lost,) = asyncio.run(_collect_a_failure(run)).lost
    assert "1 episode of 1 task" in watcher.text("dropped")
    assert " ".join(TRACEBACK.split()) in watcher.text("dropped")
    assert "1 episode dropped KeyError: <answer>" in watcher.text()

    run.run.save_batch(run.run.batch_key(1, 1), Batch(groups=[[make_episode("b", 1)]], lost=[lost]))
    run.store.remove("round-1/rollout/.episodes/0")
    assert "1 dropped" in watcher.status() and "KeyError" in watcher.text("dropped")


def test_a_dropped_episode_that_a_restart_runs_again_is_no_longer_dropped(run, folder, watch):
    asyncio.run(_collect_a_failure(run))
    journal = run.run.open_journal(run.units["round-1/rollout"], 0)
    journal.write(Assignment("a", None, HARNESS, 0, 0), make_episode("a", 1))
    assert "dropped" not in watch(folder).status()


def test_a_run_that_starts_again_from_nothing_replaces_the_old_one(run, folder, watch):
    run.take_step([make_episode("old", 1, "needle")])
    watcher = watch(folder)
    (old_id,) = watcher.episodes()

    shutil.rmtree(folder)
    assert "waiting" in watcher.status()
    ScriptedRun(folder).start_training().take_step([make_episode("new", 0)])
    assert watcher.tasks() == ["new"] and watcher.tasks(q="needle") == []
    assert "no such episode" in watcher.text("episode", id=old_id)


def test_pruning_keeps_the_scores_and_the_addresses(run, folder, watch):
    run.take_step([make_episode("a", 1, "needle"), make_episode("a", 0)])
    watcher = watch(folder)
    before = watcher.episodes()
    _prune_episodes(run.run)
    for reader in (watcher, watch(folder)):
        assert reader.episodes() == before and reader.tasks(q="needle") == []
        assert "kept only its score" in reader.text("episode", id=next(iter(before)))
        assert "Pass rate 50%" in reader.text()


def test_a_damaged_batch_is_named_and_the_rest_still_shows(run, folder, watch):
    run.take_step([make_episode("a", 1)])
    run.take_step([make_episode("b", 1)])
    path = folder / "round-1/rollout/batch-0001.json"
    intact = path.read_bytes()
    path.write_text("{")
    watcher = watch(folder)
    assert watcher.tasks() == ["b"] and "batch-0001.json is damaged" in watcher.text()

    path.write_bytes(intact)
    assert watcher.tasks() == ["a", "b"] and "damaged" not in watcher.text()


def test_a_run_of_the_first_release_opens_whole_by_exported_ids_and_is_not_touched(tmp_path, watch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "run"
    before = (snapshot(folder), sorted(folder.rglob("*")))
    watcher = watch(folder)

    assert "stopped" in watcher.status() and "5 of 6 steps" in watcher.status()
    assert len(watcher.episodes(step="3", **{"from": "round-2/rollout"})) == 12
    store = FolderStore(str(folder))
    exported = list(read_episodes(store, list_stored_batches(store)[1], ("training", "evaluation"), False))
    for episode in exported[::17]:
        (view,) = watcher.view("episode", id=episode.id)["episodes"].values()
        assert (view["task"], view["reward"]) == (episode.outcome.task, episode.outcome.reward)
        assert "".join(view["messages"][-1]["text"]) == episode.texts.transcript[-1].text
    assert watcher.tasks(q=exported[0].id) == [exported[0].outcome.task]
    assert watcher.tasks(q="Create the file done")
    for view in ("", "groups", "tasks", "steps", "dropped"):
        assert watcher.text(view)
    assert (snapshot(folder), sorted(folder.rglob("*"))) == before


def test_an_evaluation_is_followed_from_its_journal_to_its_results(folder, watch):
    evaluation = EvaluationFolder(str(folder), PYTHON_NAMES, Progress())
    with evaluation.open_journal({}) as journal:
        watcher = watch(folder)
        entries = [
            journal.write(Assignment("a", None, HARNESS, 0, reward), make_episode("a", reward))
            for reward in (0, 1)
        ]
        assert "running" in watcher.status() and "evaluating, 2 so far" in watcher.status()
        live = watcher.episodes()

        batch = BatchIndex(groups=[entries])
        stored = StoredEvaluation(
            checkpoint="mine",
            model="my-model",
            scores=BatchScores.from_batch(batch),
            tasks=[PoolTask(name="a", digest="a")],
            k=1,
            sandbox=SandboxConfig(),
            seed=0,
            skipped=[],
        )
        evaluation.save(stored, batch, [])

    assert "finished my-model" in watcher.status() and "mine 50%" in watcher.text()
    assert len(live) == 2 and watcher.episodes() == live
    assert "Winners 1" in watcher.text("group", id="evaluation-mine-0000-01")


@pytest.mark.slow
def test_a_continued_run_begins_with_the_curves_of_its_earlier_part(
    lorimer, finished, tiny_config, folder, watch
):
    settings = [f"continue_from={finished[0]}", "train.learning_rate=2e-3", "rounds=1"]
    result = lorimer("run", tiny_config, "--out", folder, *(f"--set={setting}" for setting in settings))
    assert result.code == 0, result.err

    watcher = watch(folder)
    assert "train.learning_rate from 0.001 to 0.002" in watcher.text()
    assert re.findall(r"(earlier run 1, )?round \d, step \d", watcher.text("steps")) == [
        *[""] * 3,
        *["earlier run 1, "] * 6,
    ]


@pytest.mark.long
def test_a_run_in_s3_is_followed_with_few_requests(s3, watch, monkeypatch):
    watcher = watch(s3)
    assert "waiting" in watcher.status()
    run = ScriptedRun(s3).start_training()
    run.take_step([make_episode("a", 1), make_episode("a", 0, "needle")])
    run.play(make_episode("b", 1, "needle"), slot=2)
    with run.store.lock("rollout"):
        assert "running" in watcher.status()
    live = watcher.episodes()
    assert watcher.tasks(q="needle") == ["a", "b"]

    run.take_step()
    assert watcher.episodes() == live and "stopped" in watcher.status()

    requests = []
    send = Bucket._send
    monkeypatch.setattr(Bucket, "_send", lambda bucket, request: requests.append(1) or send(bucket, request))
    watcher.follower.catch_up()
    assert len(requests) == 6
