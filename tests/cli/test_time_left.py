"""The time left, as a log shows it."""

from types import SimpleNamespace

import pytest

from lorimer.core.live_progress import LiveProgress, TimeLeft


@pytest.mark.parametrize(
    ("expected", "earlier_seconds"),
    [(5000, None), (96, None), (5100, 1)],
    ids=["as planned", "more than planned", "slower than the phase before"],
)
def test_957_of_5000_episodes_in_a_minute_leave_four(monkeypatch, capsys, expected, earlier_seconds):
    progress = LiveProgress()
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr("lorimer.core.live_progress._Phase.seconds", property(lambda _: clock.seconds))
    progress.expect({"probe": expected})
    if earlier_seconds:
        with progress.phase("earlier", "probe", 100):
            clock.seconds = earlier_seconds
    with progress.phase("probing", "probe", 5000) as advance:
        for _ in range(956):
            advance()
        clock.seconds = 60
        monkeypatch.setattr("lorimer.core.live_progress._QUIET_SECONDS", -1)
        advance()
    assert "about 4 min left] probing: 957 of 5000" in capsys.readouterr().err


def test_the_first_of_several_episodes_that_run_side_by_side_gives_no_estimate():
    clock = TimeLeft()
    clock.expect({"evaluation": 24})
    assert clock.estimate("evaluation", done=1, seconds=55, total=12) is None
    assert clock.estimate("evaluation", done=8, seconds=60, total=12) == 120


@pytest.mark.long
def test_a_run_on_the_users_tasks_first_counts_them(lorimer, tiny_config, tmp_path, monkeypatch):
    plans = []

    def stop_at_the_first_plan(progress, work):
        if work:
            plans.append(work)
            raise KeyboardInterrupt

    monkeypatch.setattr(LiveProgress, "expect", stop_at_the_first_plan)
    assert lorimer("run", tiny_config, "--out", tmp_path / "run").code == 130
    # Two probes for each of at most three tasks, and for one rewrite in each of two rounds.
    assert 0 < plans[0]["probe"] <= 10


def test_no_time_is_shown_while_the_work_left_is_unknown():
    time_left = TimeLeft()
    time_left.expect({})
    time_left.record("gate", 10, 1)
    time_left.record("evaluation", 50, 100)
    assert time_left.estimate() is None
