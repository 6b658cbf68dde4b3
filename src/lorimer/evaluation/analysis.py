"""This module describes how one model does across harnesses: its scores, its worst harness and its gap."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from pydantic import Field

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore, compute_truncated_rate
from lorimer.evaluation.effects import Effect, estimate_factor_effects
from lorimer.evaluation.intervals import (
    TAIL,
    Estimate,
    MeanEstimate,
    estimate_mean,
    estimate_mean_change,
    estimate_pass_rate,
    estimate_rate,
    estimate_score,
    find_range,
    mean_by_task,
)
from lorimer.evaluation.rewards import PASS_RATE, Measure, choose_measure, estimate_rewards, has_passes
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint
from lorimer.evaluation.summary import SEEN, UNSEEN, split_seen_and_unseen


class EpisodeStatistics(Record):
    """Episode statistics sum up a set of episodes.

    An estimate is None where nothing was scored. Turns and tokens are means for one episode.
    """

    episodes: int
    passed: int
    dropped: int
    caught: int = 0
    truncated_rate: float = 0.0
    pass_at_1: Estimate | None = None
    pass_at_k: Estimate | None = None
    """The chance that at least one of k attempts passes."""
    pass_all_k: Estimate | None = None
    """The chance that all of k attempts pass, which is written pass^k."""
    reward: Estimate | None = None
    """The mean reward."""
    parts: dict[str, Estimate] = Field(default_factory=dict)
    """The mean of each part of the reward."""
    turns: MeanEstimate | None = None
    input_tokens: MeanEstimate | None = None
    output_tokens: MeanEstimate | None = None


class HarnessStatistics(EpisodeStatistics):
    """Harness statistics sum up the episodes under one harness."""

    harness: str
    seen: bool


class WorstHarness(Record):
    """The worst harness is the one with the lowest mean reward, which may be a pass rate."""

    harness: str
    pass_at_1: Estimate
    reward: Estimate


class Analysis(Record):
    """An analysis holds all that `lorimer eval` says about one model."""

    tasks: int
    k: int
    measure: Measure = PASS_RATE
    """This says what the gap and the effects are differences of."""
    has_passes: bool = True
    """This is false under a shaped reward whose highest value was not 1, where pass rates say nothing."""
    harnesses: list[HarnessStatistics]
    mean: EpisodeStatistics
    """The statistics over all harnesses together."""
    worst: WorstHarness | None
    gap: Estimate | None
    """The measure under seen harnesses minus the measure under unseen ones."""
    effects: list[Effect]

    @property
    def seen_to_unseen(self) -> Estimate | None:
        """The gap as people are shown it: a fall under unseen harnesses is negative."""
        gap = self.gap
        return Estimate(value=-gap.value, low=-gap.high, high=-gap.low) if gap else None


def analyse_checkpoint(scored: ScoredCheckpoint, k: int = 1) -> Analysis:
    episodes = scored.scores.episodes
    dropped = Counter(lost.harness for lost in scored.scores.lost)
    by_harness: dict[str, list[EpisodeScore]] = {harness: [] for harness in scored.scores.harnesses}
    for episode in episodes:
        by_harness[episode.harness].append(episode)

    harnesses = []
    for harness, harness_episodes in by_harness.items():
        statistics = _summarize(harness_episodes, dropped[harness], k)
        harnesses.append(HarnessStatistics(harness=harness, seen=harness in scored.seen, **dict(statistics)))

    return Analysis(
        tasks=len({episode.task for episode in episodes}),
        k=k,
        measure=choose_measure(episodes),
        has_passes=has_passes(episodes),
        harnesses=sorted(harnesses, key=lambda statistics: not statistics.seen),
        mean=_summarize(episodes, dropped.total(), k),
        worst=_find_worst_harness(by_harness),
        gap=_estimate_gap(episodes, scored.seen),
        effects=estimate_factor_effects(episodes, scored.space),
    )


def _summarize(episodes: Sequence[EpisodeScore], dropped: int, k: int) -> EpisodeStatistics:
    if not episodes:
        return EpisodeStatistics(episodes=0, passed=0, dropped=dropped)

    outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for episode in episodes:
        outcomes[episode.task, episode.harness].append(episode.passed)

    rewards = estimate_rewards(episodes)
    return EpisodeStatistics(
        episodes=len(episodes),
        passed=sum(episode.passed for episode in episodes),
        dropped=dropped,
        caught=sum(episode.is_caught for episode in episodes),
        truncated_rate=compute_truncated_rate(episodes),
        pass_at_1=_estimate_over_attempts(outcomes, 1, _chance_that_all_pass),
        pass_at_k=_estimate_over_attempts(outcomes, k, _chance_that_any_passes),
        pass_all_k=_estimate_over_attempts(outcomes, k, _chance_that_all_pass),
        reward=rewards.mean,
        parts=rewards.parts,
        turns=estimate_mean((episode.task, episode.turns) for episode in episodes),
        input_tokens=estimate_mean((episode.task, episode.input_tokens) for episode in episodes),
        output_tokens=estimate_mean((episode.task, episode.output_tokens) for episode in episodes),
    )


def _chance_that_any_passes(attempts: int, passes: int, k: int) -> float:
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


def _chance_that_all_pass(attempts: int, passes: int, k: int) -> float:
    return math.comb(passes, k) / math.comb(attempts, k)


def _estimate_over_attempts(
    outcomes: Mapping[tuple[str, str], Sequence[bool]], k: int, chance: Callable[[int, int, int], float]
) -> Estimate | None:
    """Estimate a chance over every way to pick k of the attempts, which is unbiased.

    Each pair of a task and a harness counts once, however many of its attempts were dropped. A pair
    with fewer than k attempts left is skipped.
    """
    measurements = []
    independent_picks = 0
    for (task, _), attempts in outcomes.items():
        if len(attempts) >= k:
            measurements.append((task, chance(len(attempts), sum(attempts), k)))
            independent_picks += len(attempts) // k
    return estimate_rate(measurements, independent_picks) if measurements else None


def _find_worst_harness(by_harness: Mapping[str, Sequence[EpisodeScore]]) -> WorstHarness | None:
    """Return the harness with the lowest mean reward, if at least two were scored.

    The lowest of many noisy means is biased downwards, so the interval's upper end has a Bonferroni
    correction for the number of harnesses.
    """
    harnesses = [harness for harness, episodes in by_harness.items() if episodes]
    if len(harnesses) < 2:
        return None

    def estimate(harness: str, tail: float) -> Estimate:
        episodes = by_harness[harness]
        if choose_measure(episodes) == PASS_RATE:
            return estimate_rate(_compute_task_means(episodes).items(), len(episodes), tail)
        return estimate_score([(episode.task, episode.reward) for episode in episodes], tail)

    means = {harness: estimate(harness, TAIL) for harness in harnesses}
    worst = min(means, key=lambda harness: means[harness].value)
    low = min(mean.low for mean in means.values())
    high = min(estimate(harness, TAIL / len(harnesses)).high for harness in harnesses)
    reward = Estimate(value=means[worst].value, low=low, high=high)
    is_pass_rate = all(choose_measure(episodes) == PASS_RATE for episodes in by_harness.values())
    pass_rate = reward if is_pass_rate else estimate_pass_rate(by_harness[worst])
    return WorstHarness(harness=worst, pass_at_1=pass_rate, reward=reward)


def _estimate_gap(episodes: Sequence[EpisodeScore], seen: Sequence[str]) -> Estimate | None:
    """Estimate the seen mean reward minus the unseen one, over the tasks that ran under both kinds."""
    sides = split_seen_and_unseen(episodes, set(seen))
    seen_means = _compute_task_means(sides.get(SEEN, []))
    unseen_means = _compute_task_means(sides.get(UNSEEN, []))
    gaps = [seen_means[task] - unseen_means[task] for task in seen_means if task in unseen_means]
    if not gaps:
        return None
    span = find_range([episode.reward for episode in episodes]).span
    return estimate_mean_change(gaps, min(len(sides[SEEN]), len(sides[UNSEEN])), span)


def _compute_task_means(episodes: Sequence[EpisodeScore]) -> dict[str, float]:
    return mean_by_task((episode.task, episode.reward) for episode in episodes)
