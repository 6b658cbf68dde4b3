import numpy as np
import pytest

from lorimer.core.records.episodes import CAUGHT
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.analysis import analyse_checkpoint
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.comparison import compare_models
from lorimer.evaluation.formatting import describe_scores, format_change, format_score
from lorimer.evaluation.intervals import Estimate, estimate_pass_rate, estimate_score
from lorimer.evaluation.paired import run_paired_test
from lorimer.evaluation.rewards import MEAN_REWARD, PASS_RATE, choose_measure, estimate_rewards
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.similarity import measure_similarity
from lorimer.runs.series.judgement import judge_candidate

# Each turns a task's ease and an episode's luck, both normal, and a uniform draw into a reward.
REWARDS = {
    "smooth": lambda ease, luck, draw: 1 / (1 + np.exp(-ease - luck)),
    "rare success": lambda ease, luck, draw: 0.1 * draw + 0.9 * (ease + luck > 1.8),
    "judge": lambda ease, luck, draw: np.clip(np.round(3.8 + 0.7 * (ease + luck)), 1, 5),
    "rare penalty": lambda ease, luck, draw: (ease + luck > 0) - 5.0 * (draw < 0.08),
    "long tail": lambda ease, luck, draw: -100 * np.exp(0.5 * (ease + luck)),
}


def draw_rewards(rng, kind, ease, attempts):
    shape = (len(ease), attempts)
    return REWARDS[kind](ease[:, None], rng.normal(size=shape), rng.random(shape))


def as_outcomes(rewards):
    return {(str(task), "h"): own.tolist() for task, own in enumerate(rewards)}


def simulate(kind, tasks, attempts, trials, gain=0.5):
    """Return how often the mean's and the change's intervals hold the truth, and how often each is found."""
    rng = np.random.default_rng(0)
    population = rng.normal(size=400_000)
    mean = draw_rewards(rng, kind, population, 1).mean()
    change = draw_rewards(rng, kind, population + gain, 1).mean() - mean

    results = []
    for _ in range(trials):
        ease = rng.normal(size=tasks)
        before, twin, after = (draw_rewards(rng, kind, ease + shift, attempts) for shift in (0, 0, gain))
        estimate = estimate_score([(str(task), value) for task, own in enumerate(before) for value in own])
        test = run_paired_test(as_outcomes(before), as_outcomes(after), ["h"])
        null_test = run_paired_test(as_outcomes(before), as_outcomes(twin), ["h"])
        results.append(
            (
                estimate.low <= mean <= estimate.high,
                test.change.low <= change <= test.change.high,
                test.verdict != "noise",
                null_test.verdict != "noise",
            )
        )
    return np.mean(results, 0)


def score(rewards, harnesses=("h",), parts=lambda reward: {}):
    """`rewards` has a row for each task, and a column for each harness."""
    episodes = [
        EpisodeScore(task=str(task), harness=harness, reward=reward, parts=parts(reward))
        for task, row in enumerate(rewards)
        for harness, reward in zip(harnesses, np.atleast_1d(row), strict=True)
    ]
    tasks = [PoolTask(name=str(task), digest=str(task)) for task in range(len(rewards))]
    return ScoredCheckpoint(
        checkpoint="any", scores=BatchScores(episodes=episodes), tasks=tasks, seen=list(harnesses[:1])
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", REWARDS)
@pytest.mark.parametrize(("tasks", "attempts"), [(12, 4), (50, 1), (50, 4)])
def test_intervals_cover_the_truth_and_noise_is_seldom_called_a_change(kind, tasks, attempts, monkeypatch):
    monkeypatch.setattr("lorimer.evaluation.paired._SIGN_FLIP_DRAWS", 499)
    covers_mean, covers_change, power, false_alarms = simulate(kind, tasks, attempts, trials=1000)
    print(f"{kind} {tasks}x{attempts}: {covers_mean=:.3} {covers_change=:.3} {power=:.3} {false_alarms=:.3}")
    assert min(covers_mean, covers_change) >= 0.92 and false_alarms <= 0.065


def test_episodes_of_one_task_count_as_one_cluster(monkeypatch):
    monkeypatch.setattr("lorimer.evaluation.paired._SIGN_FLIP_DRAWS", 99)
    covers_mean, covers_change, power, false_alarms = simulate("smooth", 20, 8, trials=150)
    assert min(covers_mean, covers_change) >= 0.91 and power > 0.9 and false_alarms <= 0.09


def test_the_mean_of_passes_and_failures_is_their_pass_rate():
    episodes = score([1, 0, 0, 1, 1]).scores.episodes
    assert choose_measure(episodes) == PASS_RATE and describe_scores(episodes) == "3 of 5 passed"
    assert estimate_rewards(episodes).mean == estimate_pass_rate(episodes)


@pytest.mark.parametrize("rewards", [[0.3], [0.3] * 9, [-2.0] * 9, [7.0], [0.1 + 0.2, 0.3]])
def test_rewards_that_never_varied_still_get_an_interval_with_some_width(rewards):
    mean = estimate_rewards(score(rewards).scores.episodes).mean
    assert mean.low <= mean.value == pytest.approx(rewards[0]) and mean.value <= mean.high
    assert mean.high - mean.low > 0.2


def test_a_part_is_averaged_over_the_episodes_that_have_it():
    episodes = score([0.2, 0.4, 0.9], parts=lambda reward: {"style": 2 * reward} if reward < 0.5 else {})
    assert describe_scores(episodes.scores.episodes) == "mean reward 0.50 (style 0.60)"


def test_a_part_that_only_repeats_the_reward_is_not_shown():
    episodes = score([0, 1], parts=lambda reward: {"function/correct": reward}).scores.episodes
    caught = EpisodeScore(task="0", harness="h", reward=0, ending=CAUGHT)
    assert describe_scores([*episodes, caught]) == "1 of 3 passed"


@pytest.mark.parametrize(("factor", "offset"), [(1e-7, 0), (250, -400)])
def test_no_conclusion_depends_on_the_rewards_unit(factor, offset):
    rng = np.random.default_rng(1)
    harnesses = ("S0T0O0C0W0", "S1T0O0C0W0", "S0T1O0C0W0", "S1T1O0C0W0")
    before = 0.3 + 0.2 * rng.random((30, 4)) + [0, 0.2, 0, 0.2]
    after = before + rng.normal(0.05, 0.05, before.shape)

    def conclude(factor, offset):
        models = {
            "a": score(before * factor + offset, harnesses),
            "b": score(after * factor + offset, harnesses),
        }
        analysis = analyse_checkpoint(models["a"])
        overall = compare_models(models)[0]
        changes = [overall.change, analysis.gap, *(effect.change for effect in analysis.effects)]
        ends = [end / factor for change in changes for end in (change.low, change.high)]
        return (overall.verdict, overall.p, analysis.worst.harness), ends

    conclusion, ends = conclude(1, 0)
    assert conclusion[0] == "better" and ends[4] < 0.2 < ends[5] and ends[6] < 0 < ends[7]
    assert conclude(factor, offset) == (conclusion, pytest.approx(ends))


def test_distances_between_harnesses_are_in_the_rewards_unit_and_leave_out_noise():
    rewards = np.random.default_rng(2).normal([5, 5, 7], 1, (2000, 3))
    distances = measure_similarity([score(rewards, "abc")]).distances
    assert distances[0][1] < 0.4 and distances[0][2] == pytest.approx(2, abs=0.15)


def test_thousands_of_tasks_with_different_changes_get_the_p_value_of_a_normal_test():
    changes = np.random.default_rng(3).normal(size=3000)
    changes += 2 * changes.std() / np.sqrt(len(changes)) - changes.mean()
    test = run_paired_test(as_outcomes(np.zeros((3000, 1))), as_outcomes(changes[:, None]), ["h"])
    assert test.p == pytest.approx(0.0455, abs=0.008)


def test_a_series_promotes_a_higher_mean_reward_although_nothing_ever_passes():
    rewards = np.linspace([0.1, 0.1], [0.5, 0.5], 40)
    champion = score(rewards, ("ours", "theirs"), lambda reward: {"style": reward / 2})

    def judge(gains, tolerance=0.0):
        candidate = score(rewards + gains, ("ours", "theirs"), lambda reward: {"style": reward / 2})
        return judge_candidate(candidate, champion, champion, "old", ["theirs"], tolerance)

    promoted = judge([0.2, 0.2])
    assert promoted.ruling == "promote" and "+0.20 (" in promoted.reason and "mean reward" in promoted.reason
    assert promoted.against_champion.parts["style"].change.value == pytest.approx(0.1)
    assert judge([-0.1, -0.1]).ruling == "set-aside"
    assert "theirs fell from 0.30 to 0.29" in judge([0.3, -0.01]).reason
    assert judge([0.3, -0.01], tolerance=0.02).ruling == "promote"


@pytest.mark.parametrize(
    ("ends", "mean", "change"),
    [
        ((0.54, 0.43, 0.65), "0.54 (0.43 to 0.65)", "+0.54 (+0.43 to +0.65)"),
        ((-1200, -1500, -0.001), "-1,200.00 (-1,500.00 to 0.00)", "-1,200.00 (-1,500.00 to +0.00)"),
        ((0.0021, 0.0011, 0.0031), "0.0021 (0.0011 to 0.0031)", "+0.0021 (+0.0011 to +0.0031)"),
    ],
)
def test_a_mean_reward_has_the_decimals_that_its_interval_needs(ends, mean, change):
    estimate = Estimate(value=ends[0], low=ends[1], high=ends[2])
    assert (format_score(estimate, MEAN_REWARD), format_change(estimate, MEAN_REWARD)) == (mean, change)
