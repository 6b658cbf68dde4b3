"""The folder of images: what writing it costs, and how a run gets past its damage and prunes it."""

from unittest.mock import Mock

import pytest

from lorimer.core.errors import Damaged
from lorimer.pipeline.recovery.retries import run_with_recovery
from lorimer.rollout.episode import Assignment
from lorimer.rollout.journal import Journal
from lorimer.runs.series.retention import _prune_episodes
from lorimer.store import images as stored_images
from lorimer.store.bucket import Bucket
from lorimer.store.images import load_image, save_images
from lorimer.store.locations import open_store
from support.screenshots import make_gui_episode, make_screenshot
from support.watching import ScriptedRun

SHARED, OTHER, THIRD = map(make_screenshot, range(3))
KEY = f"images/{SHARED.name}"
STORES = pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=pytest.mark.slow)])


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "run")


def read_as_the_trainer_does(run, steps):
    """Return how many groups each batch has."""
    batches = [run.load_tokens(run.batch_key(1, step)) for step in steps]
    for episode in (episode for batch in batches for group in batch.groups for episode in group):
        for call in episode.calls:
            episode.read_image(call.images[0].name)
    return [len(batch.groups) for batch in batches]


@STORES
def test_a_journal_runs_an_episode_again_whose_image_is_damaged_and_that_mends_it(request, kind):
    store = open_store(request.getfixturevalue(kind))
    journal = Journal(store, ".journal")
    assignment = Assignment("click", None, "h", 0, 0)
    entry = journal.write(assignment, make_gui_episode(OTHER, SHARED))
    assert journal.read(assignment) == entry
    store.write(KEY, OTHER.data)
    assert journal.read(assignment) is None
    entry = journal.write(assignment, make_gui_episode(OTHER, SHARED))
    assert journal.read(assignment) == entry


@pytest.mark.slow
def test_s3_gets_one_request_for_each_different_image(s3, monkeypatch):
    store = open_store(s3)
    requests = []
    send = Bucket._send_once
    monkeypatch.setattr(Bucket, "_send_once", lambda *arguments: requests.append(1) or send(*arguments))
    for _ in range(8):
        save_images(store, [SHARED, OTHER, SHARED])
    assert len(requests) == 2

    store.remove(KEY)  # as another process's recovery does
    monkeypatch.setattr(stored_images, "_TRUSTED_SECONDS", 0)
    save_images(store, [SHARED])
    assert load_image(store, SHARED.name) == SHARED


@pytest.mark.parametrize("is_missing", [False, True])
def test_only_the_batches_that_the_trainer_still_needs_are_discarded(folder, is_missing):
    scripted = ScriptedRun(folder).start_training()
    for image in (SHARED, OTHER, SHARED):
        scripted.take_step([make_gui_episode(THIRD, image)])
    run = scripted.run
    run.store.write("round-1/train/checkpoint-1/state.json", b"{}")
    run.store.remove(KEY)
    if not is_missing:
        run.store.write(KEY, b"edited")

    progress = Mock()
    assert run_with_recovery(run, lambda: read_as_the_trainer_does(run, (2, 3)), progress) == [1, 0]
    progress.warn.assert_called_once_with(
        f"{folder}/{KEY} is damaged; the episodes of round-1/rollout/batch-0003.json are discarded"
    )
    assert run.load_tokens(run.batch_key(1, 1)).groups
    assert run.store.exists(f"kept/1/{KEY}") != is_missing


def test_a_lost_image_may_hold_up_a_later_batch_too_but_never_loops(folder):
    scripted = ScriptedRun(folder).start_training()
    run = scripted.run
    scripted.play(make_gui_episode(SHARED))
    run.store.remove(KEY)

    def train():
        if run.batch_count(1) < 2:
            scripted.store_batch()
        return read_as_the_trainer_does(run, range(1, run.batch_count(1) + 1))

    assert run_with_recovery(run, train, Mock()) == [0, 0]
    with pytest.raises(Damaged, match="it is missing"):
        run_with_recovery(run, lambda: load_image(run.store, SHARED.name), Mock())


@STORES
@pytest.mark.parametrize("others", [[], sorted([OTHER.name, f"{'a' * 24}.json", "mine.png"])])
def test_retention_removes_only_the_images_that_are_ours(request, kind, others):
    scripted = ScriptedRun(request.getfixturevalue(kind)).start_training()
    scripted.take_step([make_gui_episode(SHARED, OTHER)])
    for name in others:
        scripted.store.write(f"images/{name}", THIRD.data)
    assert _prune_episodes(scripted.run)
    assert scripted.store.names("images") == others
    assert ("images" in scripted.store.names()) == bool(others)
