"""When model servers stay up between stages. tests/cluster/test_kept_servers.py has the real pods."""

import threading
import time
from types import SimpleNamespace

import pytest

from lorimer.config.whole import Config
from lorimer.inference.server import lease
from lorimer.inference.server.lease import Handover, LeaseHolder, find_handed_over_lease, find_lease
from lorimer.pipeline.context.own_servers import release_waiting_servers
from lorimer.pipeline.drivers.gpu_turns import must_begin_without_servers, should_keep_servers
from lorimer.pipeline.drivers.sequence import StageCall, list_stages
from lorimer.pipeline.loop.limits import count_gpu_hours, record_coming_wait, record_gpu_seconds
from lorimer.runs import outputs
from lorimer.store.folder import FolderStore
from support.bare_run import save_bare_run

SIDE_BY_SIDE = {"steps": 4, "max_staleness": 1}
TAKING_TURNS = {"steps": 4, "max_staleness": 3}
SAMPLING_STAGES = ("prepare", "probe", "synthesis", "rollout", "evaluate", "judge")


def make_run(folder, goal="train", **settings):
    defaults = {"rounds": 2, "train": SIDE_BY_SIDE, "warm_start": {"demonstrations": 0}}
    config = Config(model="m", **defaults | settings)
    return save_bare_run(FolderStore(str(folder)), config, goal)


def hand_over(store, seconds, since=None):
    holder = LeaseHolder(store, "server")
    with holder.renewing():
        assert find_handed_over_lease(store) is None
        holder.handover = Handover(job="job", seconds=seconds, time=since or time.time(), usage="wait")
    return holder


@pytest.mark.parametrize(
    ("settings", "releasing"),
    [
        ({}, [("evaluate", 2), ("judge", None)]),
        ({"series": "weekly"}, [("judge", None)]),
        ({"series": "weekly", "warm_start": {"demonstrations": 4}}, [("prepare", None), ("judge", None)]),
        ({"series": "weekly", "train": TAKING_TURNS}, [("rollout", 1), ("rollout", 2), ("judge", None)]),
        ({"goal": "evaluate"}, [("prepare", None)]),
        ({"goal": "synthesize"}, [("synthesis", 1)]),
        (
            {"goal": "synthesize", "curriculum": {"probes": 0}},
            [("prepare", None), ("probe", None), ("synthesis", 1)],
        ),
    ],
)
def test_servers_are_kept_unless_a_lone_trainer_or_the_end_comes_next(tmp_path, settings, releasing):
    run = make_run(tmp_path, **settings)
    sampling = [call for call in list_stages(run) if call.stage in SAMPLING_STAGES]
    assert [call for call in sampling if not should_keep_servers(run, call)] == releasing


def test_a_limit_makes_its_round_the_last_to_need_servers(tmp_path):
    run = make_run(tmp_path)
    run.save(outputs.CUTOFF, outputs.Cutoff(round=1, steps=1, reason="a limit was reached"))
    run.reload_cutoff()
    assert should_keep_servers(run, StageCall("rollout", 1))
    assert not should_keep_servers(run, StageCall("evaluate", 1))


def test_only_a_warm_start_with_work_to_do_and_the_last_stage_stop_waiting_servers(tmp_path):
    run = make_run(tmp_path, warm_start={"demonstrations": 4}, train=TAKING_TURNS)

    def list_stopping():
        return [stage for stage, _ in list_stages(run) if must_begin_without_servers(run, stage)]

    assert list_stopping() == ["warm-start", "publish"]
    for unit in (run.graph.tasks, run.graph.warm_start):
        run.ledger.run_once(unit, lambda: None)
    assert list_stopping() == ["publish"]


@pytest.fixture
def waiting_server(tmp_path, monkeypatch):
    """A thread that ends when a server would. An ordinary lease expires at once."""
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.02)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)
    return threading.Thread(
        target=lease.wait_for_expiry, args=[FolderStore(str(tmp_path)), "server"], daemon=True
    )


def test_a_server_outlives_its_stage_once_handed_over_and_ends_when_revoked(tmp_path, waiting_server):
    store = FolderStore(str(tmp_path))
    holder = hand_over(store, 600)
    waiting_server.start()
    waiting_server.join(0.2)
    assert waiting_server.is_alive() and find_handed_over_lease(store).key == holder.key
    lease.revoke_lease(store)
    waiting_server.join(30)
    assert not waiting_server.is_alive()


def test_a_server_that_nobody_adopts_ends(tmp_path, waiting_server, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 600)
    hand_over(FolderStore(str(tmp_path)), 0.1)
    waiting_server.start()
    waiting_server.join(30)
    assert not waiting_server.is_alive()


def test_a_damaged_lease_is_no_handover(tmp_path):
    (tmp_path / ".engine.json").write_text("{")
    assert find_handed_over_lease(FolderStore(str(tmp_path))) is None


@pytest.mark.parametrize(("seconds_ago", "gpu_hours"), [(3600, 8), (100_000, 80), (-3600, 0)])
def test_releasing_counts_the_time_waited_up_to_its_bound(tmp_path, monkeypatch, seconds_ago, gpu_hours):
    deleted = []
    stage_pod = SimpleNamespace(api=SimpleNamespace(delete=lambda *what: deleted.append(what)))
    monkeypatch.setattr("lorimer.pipeline.context.own_servers.get_stage_pod", lambda: stage_pod)
    run = make_run(tmp_path, engine={"gpus": 2, "replicas": 4})
    with LeaseHolder(run.store, "in use").renewing():
        release_waiting_servers(run)
        assert find_lease(run.store) and not deleted

    record_gpu_seconds(run, "wait", 8 * 36_000)
    hand_over(run.store, 36_000, since=time.time() - seconds_ago)
    release_waiting_servers(run)
    assert deleted == [("jobs", "job")] and find_lease(run.store) is None
    assert count_gpu_hours(run) == pytest.approx(gpu_hours, abs=0.5)


@pytest.mark.parametrize(("hours_later", "gpu_hours"), [(0, 0), (1, 8), (100, 80)])
def test_a_wait_counts_towards_the_limit_only_as_it_passes(tmp_path, monkeypatch, hours_later, gpu_hours):
    run = make_run(tmp_path)
    record_coming_wait(run, "wait", 8, 36_000)
    later = SimpleNamespace(time=lambda: time.time() + 3600 * hours_later)
    monkeypatch.setattr("lorimer.pipeline.loop.limits.time", later)
    assert count_gpu_hours(run) == pytest.approx(gpu_hours, abs=0.5)
