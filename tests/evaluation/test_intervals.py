import pytest
from scipy import stats

from lorimer.evaluation.intervals import gain, pass_rate
from lorimer.records import Episode


def episodes(*tasks):
    return [
        Episode(task=str(at), harness="", reward=reward, ending="", calls=[], transcript=[])
        for at, rewards in enumerate(tasks)
        for reward in rewards
    ]


@pytest.mark.parametrize("passed", [0, 13, 96])
def test_one_episode_a_task_gives_wilsons_interval(passed):
    rate = pass_rate(episodes(*[[1]] * passed, *[[0]] * (96 - passed)))
    assert (rate.low, rate.high) == pytest.approx(stats.binomtest(passed, 96).proportion_ci(method="wilson"))


def test_repeating_the_same_tasks_does_not_narrow_the_interval():
    assert pass_rate(episodes([1] * 24, [1] * 24, [0] * 24, [0] * 24)) == pass_rate(
        episodes([1], [1], [0], [0])
    )


def test_a_partial_reward_is_not_a_pass():
    assert pass_rate(episodes([0.99], [1])).value == 0.5


def test_a_gain_has_the_paired_t_interval():
    before, after = [0, 0, 1, 0, 1, 0, 0, 1] * 3, [1, 0, 1, 1, 0, 1, 1, 1] * 3
    change = gain(episodes(*zip(before)), episodes(*zip(after)))
    assert change.value == pytest.approx(3 / 8)
    assert (change.low, change.high) == pytest.approx(stats.ttest_rel(after, before).confidence_interval())


def test_no_change_is_not_reported_as_certain():
    same = episodes(*[[0]] * 30)
    assert (gain(same, same).low, gain(same, same).high) == (-0.1, 0.1)
