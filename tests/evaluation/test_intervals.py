from itertools import combinations, product

import numpy as np
import pytest
from scipy import stats

from lorimer.core.records.episodes import LostEpisode
from lorimer.evaluation.analysis import analyse_checkpoint
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.intervals import estimate_pass_rate, wilson_interval
from lorimer.evaluation.paired import apply_holm_correction, collect_outcomes, run_paired_test
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from support.simulated import chances, scored

BOXES = ["a", "b", "c", "d"]


def episodes(*tasks, harness="h"):
    return [
        EpisodeScore(task=str(at), harness=harness, reward=reward)
        for at, own in enumerate(tasks)
        for reward in own
    ]


def cells(outcomes):
    return {(str(at), "h"): [bool(one)] for at, one in enumerate(outcomes)}


@pytest.mark.parametrize("passed", [0, 13, 96])
def test_one_episode_a_task_gives_wilsons_interval(passed):
    rate = estimate_pass_rate(episodes(*[[1]] * passed, *[[0]] * (96 - passed)))
    assert (rate.low, rate.high) == pytest.approx(stats.binomtest(passed, 96).proportion_ci(method="wilson"))


def test_repeating_the_same_tasks_does_not_narrow_the_interval():
    assert estimate_pass_rate(episodes([1] * 24, [1] * 24, [0] * 24, [0] * 24)) == estimate_pass_rate(
        episodes([1], [1], [0], [0])
    )


def test_a_partial_reward_is_not_a_pass():
    assert estimate_pass_rate(episodes([0.99], [1])).value == 0.5


def test_pass_at_k_and_pass_all_k_are_means_over_every_pick_of_k_attempts():
    tasks = [[1, 0, 0, 1, 1], [0, 0, 0, 0, 1], [1, 1, 1], [1]]
    mean = analyse_checkpoint(
        ScoredCheckpoint(checkpoint="", scores=BatchScores(episodes=episodes(*tasks)), tasks=[]), k=3
    ).mean
    for figure, rule in ((mean.pass_at_k, any), (mean.pass_all_k, all)):
        assert figure.value == pytest.approx(
            np.mean([np.mean(list(map(rule, combinations(own, 3)))) for own in tasks[:3]])
        )
    assert mean.pass_at_1.value == pytest.approx(np.mean([np.mean(own) for own in tasks]))


def test_dropped_episodes_are_counted_and_never_scored():
    lost = [LostEpisode(task="0", harness=name) for name in ("h", "down", "down")]
    analysis = analyse_checkpoint(
        ScoredCheckpoint(checkpoint="", scores=BatchScores(episodes=episodes([1], [1]), lost=lost), tasks=[])
    )
    assert [
        (one.harness, one.dropped, one.pass_at_1 and one.pass_at_1.value) for one in analysis.harnesses
    ] == [
        ("down", 2, None),
        ("h", 1, 1),
    ]
    assert (analysis.mean.dropped, analysis.mean.pass_at_1.value) == (3, 1)


@pytest.mark.parametrize(("tasks", "attempts", "ease"), [(10, 3, 0), (30, 2, -2)])
@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100(tasks, attempts, ease):
    """In 600 trials, a true 95% lands between 92.3 and 97.7. The worst harness's errs on the wide side."""
    rng = np.random.default_rng(0)
    offsets = ease + np.array([0.4, 0.3, 0, -0.8])
    everything = chances(rng, 200_000, offsets)
    rates = everything.mean(0)
    truth = {
        "one harness": rates[0],
        "mean": rates.mean(),
        "pass@2": (1 - (1 - everything) ** 2).mean(),
        "pass^2": (everything**2).mean(),
        "gap": rates[:2].mean() - rates[2:].mean(),
        "change": -0.3 * rates.mean(),
        "worst": rates.min(),
    }
    hits = []
    naive = []
    for _ in range(600):
        chance = chances(rng, tasks, offsets)
        model = scored(rng, chance, BOXES, attempts, BOXES[:2])
        found = analyse_checkpoint(model, k=2)
        change = run_paired_test(
            collect_outcomes(model), collect_outcomes(scored(rng, 0.7 * chance, BOXES, attempts)), BOXES
        ).change
        mean = found.mean
        estimates = (
            found.harnesses[0].pass_at_1,
            mean.pass_at_1,
            mean.pass_at_k,
            mean.pass_all_k,
            found.gap,
            change,
            found.worst.pass_at_1,
        )
        hits.append(
            [one.low <= true <= one.high for one, true in zip(estimates, truth.values(), strict=True)]
        )
        by_episode = wilson_interval(mean.pass_at_1.value, mean.episodes)
        naive.append(by_episode.low <= truth["mean"] <= by_episode.high)
    covered = dict(zip(truth, np.mean(hits, 0), strict=True))
    assert covered.pop("worst") >= 0.95
    assert covered == pytest.approx(dict.fromkeys(covered, 0.95), abs=0.027)
    assert np.mean(naive) < 0.85  # so the trial would catch intervals that take episodes as the unit


def test_a_change_has_the_paired_t_interval_and_the_sign_flip_test():
    before = [0, 0, 1, 0, 1, 0, 0, 1] * 3
    after = [1, 0, 1, 1, 0, 1, 1, 1] * 3
    test = run_paired_test(cells(before), cells(after), ["h"])
    assert test.change.value == pytest.approx(3 / 8)
    assert (test.change.low, test.change.high) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert test.p == pytest.approx(stats.binomtest(12, 15).pvalue, abs=0.006) and test.verdict == "better"


def test_the_sign_flip_test_matches_trying_every_flip():
    passes = [3, 1, 0, 4, 2, 4, 3, 3]
    before = {(str(at), "h"): [True, False, False, False] for at in range(8)}
    after = {(str(at), "h"): [True] * count + [False] * (4 - count) for at, count in enumerate(passes)}
    changes = np.array(passes) - 1
    exact = np.mean([abs(changes @ signs) >= changes.sum() for signs in product((1, -1), repeat=8)])
    assert run_paired_test(before, after, ["h"]).p == pytest.approx(exact, abs=0.006)


def test_no_change_is_not_reported_as_certain():
    test = run_paired_test(cells([0] * 30), cells([0] * 30), ["h"])
    assert (test.change.low, test.change.high, test.verdict) == (-0.1, 0.1, "noise")


def test_the_tasks_that_a_difference_needs_are_not_guessed_from_one():
    needed = [
        run_paired_test(cells([0] * len(after)), cells(after), ["h"]).tasks_needed for after in ([1], [1, 0])
    ]
    assert needed == [None, 16]


def test_noise_is_seldom_called_a_difference_even_among_many_and_a_real_one_is_found():
    rng = np.random.default_rng(0)
    offsets = np.zeros(2)
    alone = []
    among_five = []
    found = []
    for _ in range(200):
        chance = chances(rng, 40, offsets)
        first, *twins = (collect_outcomes(scored(rng, chance, "ab", 2)) for _ in range(6))
        tests = [run_paired_test(first, twin, "ab") for twin in twins]
        alone += [test.verdict != "noise" for test in tests]
        among_five.append(any(test.verdict != "noise" for test in apply_holm_correction(tests)))
        found.append(
            run_paired_test(first, collect_outcomes(scored(rng, 0.6 * chance, "ab", 2)), "ab").verdict
            == "worse"
        )
    assert 0.015 < np.mean(alone) <= 0.06 and np.mean(among_five) <= 0.06 and np.mean(found) > 0.9
